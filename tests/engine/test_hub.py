"""Models by their id, from a hub on this machine that serves files and lists none, and that can fail."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from transformers import AutoModelForSequenceClassification

import tiny
from plain_grpo.engine import pretrained
from plain_grpo.errors import UserError
from plain_grpo.tasks.graders.calls import load_reward_model
from plain_grpo.tasks.tokenizer import load_tokenizer

NAME = "some/model"
CPU = torch.device("cpu")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.state == "silent":
            return hub.closing.wait(20)
        file = hub.folder / self.path.rpartition("/")[2]
        status, headers, body = 200, {"X-Repo-Commit": "a" * 40}, b""
        if "/resolve/" not in self.path:
            status = 403
        elif hub.state == "gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept its licence first."}
        elif hub.state == "down" or file.name == hub.state:
            status = 400
        elif not file.exists() and hub.state in (403, 404):  # as a mirror may say it
            status, headers = hub.state, {}
        elif not file.exists():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            body = file.read_bytes()
        self.send_response(status)
        for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def as_a_new_process():
    pretrained.hub_fault.cache_clear(), pretrained._download.cache_clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(folder=tmp_path / "served", state="up", requests=0, closing=threading.Event())
        address = f"http://127.0.0.1:{server.server_port}"
        settings = dict(
            ENDPOINT=address, HUGGINGFACE_CO_URL_TEMPLATE=address + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(tmp_path / "cache"), HF_HUB_ETAG_TIMEOUT=2, HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        )  # fmt: skip
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()
    as_a_new_process()


def assert_loads(hub):
    assert torch.equal(tiny.logits(tiny.ours(NAME), [1, 2, 3]), tiny.logits(tiny.ours(hub.folder), [1, 2, 3]))
    assert load_tokenizer(pretrained.locate(NAME)).chat([{"role": "user", "content": "x"}]) == "[u]x[a]"


@pytest.mark.parametrize("shard, state", [("1GB", "up"), ("20KB", "up"), ("20KB", 404), ("1GB", 403)])
def test_a_hub_that_lists_no_files(hub, shard, state):
    hub.state = state
    tiny.save_checkpoint(hub.folder, shard=shard)
    assert not list(pretrained.locate(NAME).glob("*.safetensors")), "the weights wait until they are needed"
    assert_loads(hub)


@pytest.mark.parametrize("state", ["silent", "down", "gated", "offline"])
def test_a_cached_model_loads_after_one_request_at_most(hub, state, monkeypatch, capsys):
    for file in tiny.save_checkpoint(hub.folder, shard="20KB").iterdir():
        hf_hub_download(NAME, file.name)  # as another program would, so the cache does not know which files are absent
    hub.state, hub.requests = state, 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", state == "offline")
    assert_loads(hub)
    assert hub.requests == capsys.readouterr().out.count("HF_HUB_OFFLINE=1") == (state != "offline")


@pytest.mark.parametrize("load", [pretrained.locate, lambda name: load_reward_model(name, CPU)])
def test_a_gated_model_gives_the_hubs_explanation_and_how_to_log_in(hub, load):
    hub.state = "gated"
    with pytest.raises(UserError, match=r"gated repo.*Accept its licence first.*hf auth login.*HF_TOKEN"):
        load(NAME)


def test_weights_that_are_not_cached_when_the_hub_fails(hub):
    tiny.save_checkpoint(hub.folder)
    pretrained.locate(NAME)
    as_a_new_process()
    hub.state = "down"
    with pytest.raises(UserError, match=r"model\.safetensors of some/model is not cached, and the hub failed: .*Bad"):
        pretrained.open_files(NAME)


def test_a_file_that_fails_to_come_is_not_taken_for_absent(hub):
    tiny.save_checkpoint(hub.folder)
    hub.state = "chat_template.jinja"
    with pytest.raises(UserError, match=r"chat_template\.jinja of some/model could not be fetched"):
        pretrained.locate(NAME)


def test_an_adapter_on_the_hub_loads_on_its_base_and_then_from_the_cache(hub, text_flags):
    tiny.train("run", **text_flags, lora_rank=2)
    hub.folder = Path("run/adapter")
    expected = tiny.theirs("run/model")(torch.tensor([[1, 2, 3]])).logits[0]
    for hub.state in ("up", "down"):
        as_a_new_process()
        tiny.assert_near(tiny.logits(tiny.make_run(**text_flags | dict(model=NAME)).policy, [1, 2, 3]), expected)


def test_a_cached_reward_model_loads_when_the_hub_is_silent(hub, checkpoints):
    AutoModelForSequenceClassification.from_pretrained(checkpoints["llama"], num_labels=1).save_pretrained(hub.folder)
    tiny.save_tokenizer(hub.folder)
    for file in hub.folder.iterdir():
        hf_hub_download(NAME, file.name)
    hub.state, hub.requests = "silent", 0
    assert load_reward_model(NAME, CPU)(["a"], ["b"]) == load_reward_model(str(hub.folder), CPU)(["a"], ["b"])
    assert hub.requests == 1
