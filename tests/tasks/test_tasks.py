"""GSM8K's download, against a loopback server, and a user's file from disk to a run."""

import hashlib
import http.server
import json
import threading
from functools import partial

import pytest

import tiny
from plain_grpo import cli
from plain_grpo.errors import UserError
from plain_grpo.tasks import gsm8k, splits

CONTENT = {name: json.dumps({"question": name, "answer": "so\n#### 1"}).encode() for name in gsm8k.SHA256}


@pytest.fixture
def server(tmp_path, monkeypatch):
    served = tmp_path / "served"
    served.mkdir()
    for name, content in CONTENT.items():
        (served / name).write_bytes(content)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(gsm8k, "URL", f"http://127.0.0.1:{httpd.server_port}")
        for name, content in CONTENT.items():
            monkeypatch.setitem(gsm8k.SHA256, name, hashlib.sha256(content).hexdigest())
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        httpd.shutdown()


def test_gsm8k_is_downloaded_once_and_a_damaged_copy_again(server):
    folder = gsm8k.download()
    (server / "train.jsonl").unlink()
    (folder / "test.jsonl").write_text("{")
    task = gsm8k.load(cli.resolve({"task": "gsm8k"}))
    assert (task.train[0]["prompt"], task.test[0]["prompt"]) == ("train.jsonl", "test.jsonl")


@pytest.mark.parametrize("content, message", [(None, "could not download"), (b"<html>", "wrong SHA-256")])
def test_a_failed_download_says_so_and_leaves_nothing(server, content, message, tmp_path):
    (server / "train.jsonl").write_bytes(content) if content else (server / "train.jsonl").unlink()
    with pytest.raises(UserError, match=f"{message}.*--data FOLDER"):
        gsm8k.download()
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_folder_skips_the_download(server, tmp_path):
    cfg = cli.resolve({"data": str(server)})
    assert cfg.task == "gsm8k" and gsm8k.load(cfg).test[0]["prompt"] == "test.jsonl"
    assert not (tmp_path / "cache").exists()


def test_the_pinned_digests_are_gsm8ks():
    for name, digest in gsm8k.SHA256.items():
        assert hashlib.sha256((tiny.gsm8k_folder() / name).read_bytes()).hexdigest() == digest


def test_the_held_out_slice_is_seeded_disjoint_and_announced(tmp_path, capsys):
    data = tiny.write_lines(tmp_path / "d.jsonl", [{"prompt": f"q{i % 40}", "answer": 1} for i in range(80)])
    a, b, whole = (splits.load(cli.resolve({"data": data} | f)) for f in ({}, {"seed": 5}, {"eval_every": 0}))
    assert a.test == b.test and (len(a.test), len(a.train), len(whole.train), whole.test) == (4, 72, 80, [])
    assert not {row["prompt"] for row in a.test} & {row["prompt"] for row in a.train}
    assert "held out a seeded slice of 4" in capsys.readouterr().out


def test_a_file_from_excel_gives_the_same_run_as_a_clean_one(text_flags, tmp_path):
    lines = ["My sums;", "", "Question;ANSWER"] + [
        f"{r['question']};{r['answer']}" for r in tiny.read_lines("data.jsonl")
    ]
    (tmp_path / "excel.csv").write_bytes("\r\n".join([*lines, ";", ""]).encode("utf-16"))
    for name in ("data.jsonl", "excel.csv"):
        tiny.train(tmp_path / name[:4], **text_flags | {"data": name, "reward_funcs": ["last_number", "random"]})
    assert tiny.results(tmp_path / "data") == tiny.results(tmp_path / "exce")


def test_broken_data_is_refused_before_the_model_is_looked_at(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"prompt": "a", "answer": 1}\n{"prompt": ')
    with pytest.raises(UserError, match=r"d\.jsonl, line 2"):
        tiny.train(tmp_path / "run", data="d.jsonl", model=str(tmp_path))
