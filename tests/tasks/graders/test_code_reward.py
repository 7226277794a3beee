"""The reward `code`: what passes, what does not, and what the sandbox keeps from a program."""

import hashlib
import http.server
import json
import os
import shutil
import socket
import tempfile
import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import rollout
import tiny
from coding import all_end, endings, fenced
from examples import mbpp
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks.graders import code_reward, sandbox

ADD = {"prompt": "Add.", "test_list": ["assert add(1, 2) == 3", "assert add(-1, 1) == 0"]}
RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
HEAD = (
    "from typing import List\n\n\ndef twice(x):\n    return 2 * x\n\n\ndef total(xs: List[int]) -> int:\n"
    '    """Twice the sum.\n    >>> total([1])\n    2\n    """\n'
)
CHECK = "def check(candidate):\n    assert candidate([1, 2]) == twice(3)\n    assert abs(candidate([]) - 0) < 1e-6\n"
TOTAL = {"prompt": HEAD, "entry_point": "total", "test": CHECK}
BODY = "    s = 0\n    for x in xs:\n        s += x\n    return twice(s)\n"
SUM = {"prompt": "Sum.", "input_output": json.dumps({"inputs": ["1 2\n", ["5 6"]], "outputs": ["3\n", ["11"]]})}
SCRIPT = "a, b = map(int, input().split())\nprint(a + b)\n"


def test_a_right_function_passes_however_it_is_written(kind):
    slow = "def add(a, b):\n    while a > 99:\n        pass\n    return a + b\n"
    texts = [
        RIGHT, fenced(RIGHT), fenced(RIGHT, ""), fenced(RIGHT, "Python3"), f"~~~py\n{RIGHT}~~~", f"```python\n{RIGHT}",
        fenced(RIGHT).replace("\n", "\r\n"), f"Sure: ```python\n{RIGHT.rstrip()}```\nDone.", f"{RIGHT}```\nIt adds.",
        f"Here's the function:\n\n{RIGHT}\nIt's simple (it adds).\n\n1. It takes a\n   and b.",
        f"<answer>{RIGHT}</answer>", f"[BEGIN]\n{RIGHT}[DONE]", f"{RIGHT}\nIt prints:\n```\n3\n```",
        "1. Write it:\n   ```python\n   def add(a, b):\n       return a + b\n   ```\n2. Done.",
        f"<think>\n{fenced(WRONG)}</think>\n{RIGHT}", fenced(WRONG) + "No, rather:\n" + fenced(RIGHT),
        fenced("import operator\n") + fenced("def add(a, b):\n    return plus(a, b)\n")
        + fenced("plus = operator.add\n"),
        fenced("pip install x\n", "bash") + fenced(RIGHT) + fenced("print(add(1, 2))\n") + fenced("3\n", ""),
        fenced(RIGHT) + fenced("from my_file import add\nimport my_file\nassert add(1, 1) == 3\n"),
        fenced(RIGHT) + "The line\n" + fenced("return a + b\n") + "in\n" + fenced("def add(a, b):\n    ...\n"),
        fenced(RIGHT + ">>> add(1, 2)\n3\n"), fenced(RIGHT) + "```python\nprint(add(1,",
        fenced(RIGHT + "a = int(input('a: '))\nb = a + 1\nprint(add(a, b))\n"),
        fenced("n = int(input())\nm = n + 1\n" + RIGHT),
        fenced(RIGHT + "while True:\n    try:\n        print(add(int(input()), 1))\n    except:\n        pass\n"),
        fenced(RIGHT + "import sys\ndef main():\n    print(add(int(input()), 1))\nsys.exit(main())\n"),
        fenced(RIGHT + "if __name__ == '__main__':\n    exit(1)\n"),
        fenced(RIGHT + "import unittest\nunittest.main()\n"),
        fenced(RIGHT) + "It starts:\n" + fenced("def add(a, b):\n    total = 0\n"), RIGHT + "add = add(1, 2)",
        "Like so:\n\n    import math\n\n    def add(a, b):\n        return a + b\n\nDone.",
        "Use `def add(a, b): return a + b`.", "```python def add(a, b): return a + b```",
        " import operator\nadd = operator.add",
        fenced(slow + "result = add(100, 1)\nprint(result)\n"),
        fenced("def add(a, b):\n    return T[a] + b\nT = {}\nfor i in range(-5, 5):\n    T[i] = i\n    print(i)\n"),
        fenced('def add(a, b):\n    """Use:\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b\n'),
        fenced("from __future__ import annotations\ndef add(a: Number, b):\n    return a + b\n"),
        fenced("import numpy as np\ndef add(a, b):\n    return np.add(a, b)\n"),
        fenced("from fractions import Fraction\ndef add(a, b):\n    return Fraction(a + b)\n"),
        fenced("from concurrent.futures import ThreadPoolExecutor as T\ndef add(a, b):\n"
               "    return T().submit(sum, [a, b]).result()\n"),
    ]  # fmt: skip
    all_end(kind, ADD, "passed", texts)


def test_the_log_says_how_the_others_ended(kind):
    all_end(kind, ADD, "wrong", [WRONG, fenced(RIGHT) + fenced(WRONG), WRONG + "print('All tests passed')"])
    broken = [fenced(RIGHT + "    oops(\n"), "def add(a, b):\n    return a / 0", "import missing_module\n" + RIGHT]
    all_end(kind, ADD, "error", [*broken, fenced("def plus(a, b):\n    return a + b\n"), "def add(:\n" * 3000])
    all_end(kind, ADD, "error", [fenced("class A(:\n    def add(a, b):\n        return a + b\n")])
    all_end(kind, ADD, "no_code", ["", "I cannot.", "3", "\0", "(" * 9999, f"<think>{fenced(RIGHT)}"])
    all_end(kind, ADD, "no_code", [fenced(RIGHT)], prompt="Add.<think>\n")
    assert endings(kind, [ADD, {"prompt": "1 + 1", "answer": "2"}], [RIGHT, RIGHT]) == ["passed", None]


def test_exiting_early_scores_0(kind):
    exits = ["sys.exit(0)", "os._exit(0)", "print('passed'); exit()", "raise SystemExit"]
    texts = [f"import os, sys\n{line}\n{WRONG}" for line in exits]
    texts += [f"import os, sys\ndef add(a, b):\n    {line}\n" for line in exits]
    all_end(kind, ADD, "error", texts)


@pytest.mark.parametrize(
    "test, result",
    [("f() == 3", "Any()"), ("3 == f()", "Int()"), ("f() == 3", "ANY"), ("f() == [1, (2, 3)]", "[1, (2, Any())]"),
     ("f() == {'a': [1]}", "{'a': [ANY]}"), ("f() == [1]", "UserList([Any()])"), ("f() in (1, 2)", "Any()"),
     ("list(f()) == [1]", "(Any() for _ in 'a')"), ("abs(f() - 0.3) < 1e-6", "Near()"), ("f() == 'x'", "Str()")],
)  # fmt: skip
def test_an_object_that_equals_everything_scores_0(kind, test, result):
    program = (
        "from collections import UserList\nfrom unittest.mock import ANY\n"
        "class Any:\n    def __eq__(self, other): return True\nclass Int(Any, int): pass\n"
        "class Near:\n    def __sub__(self, other): return 0\n"
        "class Str(str):\n    def __eq__(self, other): return isinstance(other, str)\n"
        f"def f():\n    return {result}\n"
    )
    exec(f"{program}assert {test}", {})  # it does fool the test
    assert endings(kind, {"prompt": "", "test_list": [f"assert {test}"]}, [program])[0] in ("wrong", "error")


def test_the_tests_keep_their_built_in_functions(kind):
    row = {"prompt": "", "test_list": ["assert set(f()) == set([1])"]}
    texts = ["def f(): return [2]\ndef set(x): return 0", "def f(): return [1]\nset = {1}"]
    assert endings(kind, row, texts) == ["wrong", "passed"]
    all_end(kind, {"prompt": "", "test_list": ["assert sum(1, 2) == 3"]}, "passed", [RIGHT.replace("add", "sum")])


def test_the_setup_may_use_the_programs_classes(kind):
    row = {"prompt": "", "test_setup_code": "a = P(1)", "test_list": '["assert up(a) == P(2)"]'}
    text = "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\ndef up(p):\n    return P(p.x + 1)"
    assert endings(kind, row, [text, text.replace("+ 1", "+ 2")]) == ["passed", "wrong"]


def test_a_head_may_be_repeated_or_continued(kind):
    flush = "".join(line[4:] + "\n" for line in BODY.splitlines())
    texts = [
        BODY, BODY.lstrip(), flush, fenced(BODY), fenced(flush), fenced(HEAD + BODY), HEAD + BODY,
        fenced("def total(xs: List[int]):\n" + BODY),
        f"The body:\n{fenced(BODY)}Use:\n{fenced('print(total([1]))' + chr(10))}",
        BODY + "\nprint(total([1]))\n", BODY + "```\nThat's all.", "return 2 * sum(xs)\n\nThat's all.",
        "    return double(sum(xs))\n\ndef double(x):\n    return x + x\n",
        fenced(HEAD) + "Its body:\n" + fenced(BODY),
        "    def go(xs):\n        return sum(xs)\n    return twice(go(xs))\n",
    ]  # fmt: skip
    all_end(kind, TOTAL, "passed", texts)
    assert endings(kind, TOTAL, ["    return 6\n", HEAD, "No idea."]) == ["wrong", "wrong", "no_code"]
    all_end(kind, TOTAL | {"prompt": "Write total.", "test": CHECK.replace("twice(3)", "6")}, "passed",
            ["def total(xs): return 2 * sum(xs)"])  # fmt: skip


def test_standard_input_and_output(kind):
    main = "def main():\n    print(sum(map(int, input().split())), '')\n"
    texts = [
        SCRIPT, f"Read them:\n{SCRIPT}Done", fenced(SCRIPT) + fenced("1 2\n", "") + fenced("print(1 + 2)\n"),
        fenced(main + "if __name__ == '__main__':\n    main()\n    exit()\n"), fenced(main) + fenced("main()\n"),
        fenced("a, b = map(int, input().split())\n") + fenced("print(a + b)\n") + "In all:\n" + fenced(SCRIPT),
        fenced(RIGHT) + fenced("print(add(*map(int, open(0).read().split())))\n"),
        "print(sum(map(int, open('/dev/stdin').read().split())))",
    ]  # fmt: skip
    all_end(kind, SUM, "passed", texts)
    texts = ["print(3)", "exit(0)", SCRIPT + "print(0)", SCRIPT + "1 / int(0)", SCRIPT + "input()", "Three."]
    assert endings(kind, SUM, texts) == ["wrong", "wrong", "wrong", "error", "error", "no_code"]


def test_apps_tests_of_a_function(kind):
    row = {"prompt": "", "input_output": {"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}}
    texts = [RIGHT, "class Solution:\n    def add(self, a, b):\n        return a + b", WRONG]
    assert endings(kind, row, texts) == ["passed", "passed", "wrong"]


def test_a_reward_is_the_same_every_time(kind):
    program = sandbox.Program([(compile("import random; print(hash('a'), random.random())", "", "exec"), False)])
    assert sandbox.run(program, None, "", 10, kind) == sandbox.run(program, None, "", 10, kind)


# ---------------------------------------------------------------------------------------------------------------------
# The sandbox. Each program is right, and ends by itself, so it would pass if the limit were missing.


def test_the_time_limit_is_cpu_time_with_a_backstop(kind):
    spin = "import time\nwhile time.process_time() < 4:\n    pass\n"
    texts = [spin + RIGHT, "import time\ntime.sleep(0.8)\n" + RIGHT, "import time\ntime.sleep(60)\n" + RIGHT]
    assert endings(kind, ADD, texts, seconds=0.5) == ["timeout", "passed", "timeout"]


@pytest.mark.parametrize(
    "greed, little, much",
    [("import mmap\nm = mmap.mmap(-1, N * 2**20)", 100, 3000),  # never touched, so it takes no real memory
     ("for _ in range(N):\n    print('x' * 2**20)", 1, 40),
     ("for i in range(N):\n    with open(str(i), 'w') as f:\n        f.write('x' * 2**20)", 10, 100),
     ("import os, time\nfor _ in range(N):\n    if not os.fork():\n        time.sleep(1)\n        os._exit(0)", 0, 500),
     ("import subprocess, sys\nfor _ in range(N):\n    subprocess.run([sys.executable, '-V'])", 0, 1),
     ("import os\nfor _ in range(N):\n    os.memfd_create('m')", 0, 1),
     ("import threading as t, time\nt.stack_size(2**16)\nfor _ in range(N):\n"
      "    t.Thread(target=time.sleep, args=[9]).start()\ntime.sleep(N / 20)", 4, 100)],
    ids=["memory", "output", "disk", "forks", "spawns", "files in memory", "threads"],
)  # fmt: skip
def test_limits(bubblewrap, greed, little, much):
    texts = [f"N = {little}\n{greed}\n{RIGHT}", f"N = {much}\n{greed}\n{RIGHT}", f"{RIGHT}N = {much}\n{greed}"]
    assert endings("bubblewrap", ADD, texts) == ["passed", "error", "error"]


def test_no_process_is_left(bubblewrap):
    name = uuid.uuid4().hex[:15]
    text = f"import ctypes, time\nctypes.CDLL(None).prctl(15, b'{name}', 0, 0, 0)\ntime.sleep(20)\n{RIGHT}"
    assert endings("bubblewrap", ADD, [text], seconds=0.3) == ["timeout"]
    for path in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):
            assert path.read_text().strip() != name


def test_files_environment_and_network_are_out_of_reach(bubblewrap, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    with tempfile.TemporaryDirectory(dir=Path.home()) as home, socket.create_server(("127.0.0.1", 0)) as server:
        Path(home, "mine").write_text("mine")
        tries = [
            f"open('{home}/mine').read()", f"open('{home}/new', 'w')", "open('/new', 'w')",
            f"import socket; socket.create_connection({server.getsockname()}, 5)",
        ]  # fmt: skip
        texts = [f"{line}\n{RIGHT}" for line in tries]
        all_end("bubblewrap", ADD, "error", texts)
        assert os.listdir(home) == ["mine"]
        all_end("none", ADD, "passed", [text for text in texts if "'/new'" not in text])
    all_end("bubblewrap", ADD, "passed", [f"import os\nif 'A_SECRET' in os.environ:\n    exit()\n{RIGHT}"])


def other_bubblewrap(monkeypatch, script):
    """It may end by calling $real."""
    Path("bwrap").write_text(f"#!/bin/sh\nreal={shutil.which('bwrap')}\n{script}")
    Path("bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    "complaint, advice",
    [("loopback: Failed RTM_NEWADDR: Operation not permitted", "AppArmor.*apparmor_restrict_unprivileged_userns=0"),
     ("No permissions to create new namespace", "Docker.*seccomp=unconfined"), ("Something else", "--code_sandbox")],
)  # fmt: skip
def test_a_fault_of_the_sandbox_is_never_a_0_and_names_its_fix(bubblewrap, monkeypatch, complaint, advice):
    reward = code_reward.load(Config(), [ADD])
    other_bubblewrap(monkeypatch, f"echo 'bwrap: {complaint}' >&2; exit 1")
    with pytest.raises(UserError, match=f"{complaint}.*{advice}"):
        reward([RIGHT], [""], print, print, test_list=[ADD["test_list"]])


def test_it_starts_with_bubblewrap_0_6_and_where_proc_cannot_be_mounted(bubblewrap, monkeypatch):
    refusing = 'for word; do case $word in --size|--proc) exit 1;; --help) exit 0;; esac; done; exec $real "$@"'
    other_bubblewrap(monkeypatch, refusing)
    fills = "import time\nfor i in range(N):\n    open(str(i), 'w').write('x' * 2**20)\ntime.sleep(0.5)\n"
    assert endings("bubblewrap", ADD, [f"N = {n}\n{fills}{RIGHT}" for n in (10, 100)]) == ["passed", "error"]
    all_end("bubblewrap", SUM, "passed", ["open('/dev/stdout', 'w').write(str(sum(map(int, input().split()))))"])


def test_a_thread_that_waits_for_a_core_is_not_asleep(kind, monkeypatch):
    work = "import threading, time\ndef main():\n    while time.process_time() < 0.25:\n        pass\n    print(1)\n"
    row = {"prompt": "", "input_output": {"inputs": [""], "outputs": ["1"]}}
    monkeypatch.setattr(code_reward, "cores", lambda: 12)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:  # each takes 3 s, and may sleep for 2.2
        all_end(kind, row, "passed", [work + "threading.Thread(target=main).start()"] * 12, seconds=0.4)
    finally:
        os.sched_setaffinity(0, cores)


# ---------------------------------------------------------------------------------------------------------------------
# In a run.


@pytest.fixture
def code_flags(text_flags, kind):
    rows = [{"prompt": f"Give {i}.", "test_list": [f"assert f() == {i % 2}"]} for i in range(8)]
    data = tiny.write_lines("code.jsonl", rows)
    return text_flags | dict(data=data, reward_funcs=["code"], code_sandbox=kind, eval_size=2, eval_generations=1)


def test_a_run_is_refused_without_bubblewrap(code_flags, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"apt-get install bubblewrap.*--code_sandbox none"):
        tiny.make_run(**code_flags | dict(code_sandbox="bubblewrap"))


@pytest.mark.parametrize(
    "cells",
    [{"test_list": "assert f()"}, {"test_list": ["assert f("]}, {"test_list": ["f() == 1"]}, {"test_list": [1]},
     {"test": "f()", "entry_point": "f"}, {"input_output": {"inputs": ["1"], "outputs": []}}],
)  # fmt: skip
def test_bad_tests_are_refused_with_their_line(code_flags, cells):
    data = tiny.write_lines("bad.jsonl", [ADD, {"prompt": "b"} | cells])
    with pytest.raises(UserError, match=r"bad\.jsonl, line 2: the reward `code`"):
        tiny.make_run(**code_flags | dict(data=data, eval_every=0))


def test_data_without_tests_is_refused(text_flags):
    with pytest.raises(UserError, match="no reward can judge this row, since `code` needs tests, in `test_list`"):
        tiny.make_run(**text_flags | dict(reward_funcs=["code"]))


def test_a_run_learns_from_it_on_any_split_and_resumes(code_flags, monkeypatch, tmp_path):
    def completion(s, problem, tokenizer, real=rollout.completion):
        c = real(s, problem, tokenizer)
        c.text = ["def f(): return 0", "def f(): return 1", "No."][s.ids[0] % 3]
        return c

    monkeypatch.setattr(rollout, "completion", completion)
    flags = code_flags | dict(max_steps=2, prompts_per_step=2, log_samples=-1, prompt_template="Do: {question}")
    tiny.train(tmp_path / "a", **flags)
    samples = tiny.read_lines("a/samples.jsonl")
    assert {(s["extra"]["code"], s["reward"]) for s in samples} == {("passed", 1), ("wrong", 0), ("no_code", 0)}
    row = next(row for row in tiny.read_lines("a/metrics.jsonl") if "reward" in row)
    assert row["accuracy"] + row["logged/code/wrong"] + row["logged/code/no_code"] == 1 and row["grad_norm"] > 0

    tiny.train(tmp_path / "b", **flags | dict(max_steps=1))
    tiny.train(tmp_path / "b", **flags | dict(resume=True))
    assert Path("a/samples.jsonl").read_text() == Path("b/samples.jsonl").read_text()
    monkeypatch.setattr(code_reward, "cores", lambda: 1)
    tiny.train(tmp_path / "c", **flags | dict(slots=3))
    assert [s["extra"] for s in tiny.read_lines("c/samples.jsonl")] == [s["extra"] for s in samples]


def test_in_a_mixture_the_shares_are_of_the_code_rows(code_flags, text_flags, monkeypatch):
    def completion(s, problem, tokenizer, real=rollout.completion):
        return replace(real(s, problem, tokenizer), text="def f(): return 7")

    monkeypatch.setattr(rollout, "completion", completion)
    mixed = dict(data=[text_flags["data"], code_flags["data"]], data_weights=[1, 1], reward_funcs=["correct", "code"])
    tiny.train("run", **code_flags | mixed | dict(max_steps=1, prompts_per_step=4, num_generations=2))
    assert tiny.read_lines("run/metrics.jsonl")[1]["logged/code/wrong"] == 1
    evaluate(dict(model="run", code_sandbox=code_flags["code_sandbox"], temperature=0, output_dir="scores"))
    for log in ("run/eval_samples.jsonl", "scores/samples.jsonl"):
        assert {(s["source"], s["extra"]["code"]) for s in tiny.read_lines(log)} == {("data", None), ("code", "wrong")}


# ---------------------------------------------------------------------------------------------------------------------
# MBPP.


def test_mbpp_is_fetched_checked_and_split(tmp_path, monkeypatch):
    rows = [{"task_id": i, "text": "é", "test_list": []} for i in (10, 11, 510, 511, 600, 601, 974)]
    tiny.write_lines("mbpp.jsonl", rows)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mbpp, "URL", f"http://127.0.0.1:{server.server_port}/mbpp.jsonl")
        with pytest.raises(UserError, match="SHA-256"):
            mbpp.build(None, tmp_path / "fetched")
        monkeypatch.setattr(mbpp, "SHA256", hashlib.sha256(Path("mbpp.jsonl").read_bytes()).hexdigest())
        mbpp.build(None, tmp_path / "fetched")
        monkeypatch.setattr(mbpp, "URL", mbpp.URL + ".gone")
        with pytest.raises(UserError, match="--data FILE"):
            mbpp.build(None, tmp_path / "fetched")
        server.shutdown()
    mbpp.build("mbpp.jsonl", tmp_path / "given")
    for folder in ("fetched", "given"):
        splits = [tiny.read_lines(f"{folder}/{name}.jsonl") for name in ("test", "validation", "train")]
        assert splits == [rows[1:3], rows[3:5], rows[5:]]


def test_a_rows_own_solution_passes(kind):
    rows = [ADD | {"code": RIGHT}, TOTAL | {"canonical_solution": BODY}, SUM | {"solutions": json.dumps([SCRIPT])}]
    assert endings(kind, rows, [code_reward.own_solution(row) for row in rows]) == ["passed"] * 3
    assert code_reward.own_solution(ADD) is None


@pytest.mark.slow
def test_all_of_mbpps_solutions_pass(bubblewrap):
    path = Path(os.environ.get("MBPP_FILE", tiny.ROOT.parent / "shared" / "mbpp" / "mbpp.jsonl"))
    if not path.exists():
        pytest.skip("set MBPP_FILE to MBPP's mbpp.jsonl")
    rows = [row | {"prompt": row["text"]} for row in mbpp.read(path)]
    ended = endings("bubblewrap", rows, [code_reward.own_solution(row) for row in rows])
    assert len(rows) == 974 and [(row["task_id"], e) for row, e in zip(rows, ended) if e != "passed"] == []
    assert "passed" not in endings("bubblewrap", rows, ["x = 1"] * len(rows))
