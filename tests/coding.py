"""Scoring replies with the reward `code`."""

from plain_grpo.config import Config
from plain_grpo.tasks.graders import code_reward


def fenced(code, language="python"):
    return f"```{language}\n{code}```\n"


def endings(kind, rows, texts, seconds=10.0, prompt=""):
    rows, extra, metrics = [rows] * len(texts) if isinstance(rows, dict) else rows, {}, {}
    reward = code_reward.load(Config(code_sandbox=kind, code_timeout=seconds), rows)
    columns = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
    values = reward(texts, [prompt] * len(texts), metrics.__setitem__, extra.__setitem__, **columns)
    assert values == [None if e is None else float(e == "passed") for e in extra["code"]]
    assert metrics == {f"code/{name}": [e and e == name for e in extra["code"]] for name in code_reward.FAILURES}
    return extra["code"]


def all_end(kind, row, ending, texts, **more):
    wrongly = [(t, e) for t, e in zip(texts, endings(kind, row, texts, **more)) if e != ending]
    assert not wrongly, wrongly
