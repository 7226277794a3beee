"""report.html, as a reader uses it in a browser, and the lines of the logs that it is made from."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest

import tiny
from plain_grpo.commands import plot
from plain_grpo.logs import drawing, page
from plain_grpo.logs.metrics import token_texts
from plain_grpo.run import report
from plain_grpo.selection import SELECTIONS

HOSTILE = [
    "</script><script>document.title = 'broken'</script>", '<img src="//example.invalid/x"><b>bold</b> &amp; <!--',
    "שלום עולם \u202eمرحبا", "{{DATA}} \u2028 two  spaces\n\ttab",
]  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def view(browser, monkeypatch):
    """Runs grpo-plot and opens its page. The test fails on any console error, and on any request but for the file."""
    tab, problems = browser.new_page(), []
    tab.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("request", lambda request: request.url.endswith("/page.html") or problems.append(request.url))

    def opened(*words):
        monkeypatch.setattr(sys, "argv", ["grpo-plot", *map(str, words), "--output", "page.html"])
        plot.main()
        tab.goto(Path("page.html").absolute().as_uri())
        return tab

    yield opened
    tab.close()
    assert problems == []


def line(step, group, text, right, **more):
    pieces = [text[:3], text[3:]]
    return dict(
        step=step, group=group, problem=f"p{group}", prompt=f"<user>Question {group}?</user>", completion=text,
        completion_ids=[1, 2], finished=True, ended="stop text", reward=float(right), rewards={"judge": float(right)},
        right=right, answer=f"gold {group}", logp=[-0.01, -3.0], entropy=[2.0, 0.0], tokens=pieces,
    ) | more  # fmt: skip


def write_run(name, samples=(), held_out=(), warnings=(), **settings):
    folder = Path(name)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(dict(task="file", seed=0, beta=0.0) | settings))
    rows = [{"step": step, "reward": step / 10, "total_tokens": step, "time/total": step} for step in (1, 2, 3)]
    tiny.write_lines(folder / "metrics.jsonl", rows)
    tiny.write_lines(folder / "samples.jsonl", samples)
    tiny.write_lines(folder / "eval_samples.jsonl", held_out)
    tiny.write_lines(folder / "warnings.jsonl", [{"text": text} for text in warnings])
    return folder


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def listed(tab, **filters):
    tab.evaluate("document.querySelector('#filters').reset()")
    for name, value in filters.items():
        field = tab.locator(f"#filters [name={name}]")
        (field.fill if name in ("from", "to", "text") else field.select_option)(value)
    return texts(tab, "#completions .row > :last-child")


def test_filtering_sorting_and_opening_a_group(view):
    samples = [
        line(1, 0, "short", False, source="sums", advantage=-0.7, reward=-2.0),
        line(1, 0, "a longer one", True, source="sums", advantage=0.7, completion_ids=[1] * 9),
        line(2, 1, "a HACK", True, source="code", advantage=1.0, reward=5.0),
        line(3, 2, "cut off", False, source="code", advantage=0.0, finished=False, ended="length limit"),
    ]
    tab = view(write_run("run", samples, warnings=["the entropy fell"]))
    assert texts(tab, "#warnings .note") == ["Warning: the entropy fell"] and tab.locator("#charts polyline").count()
    assert listed(tab, right="true") == ["a HACK", "a longer one"]
    assert listed(tab, finished="false") == ["cut off"]
    assert listed(tab, source="sums") == listed(tab, to="1") == listed(tab, text="p0") == ["short", "a longer one"]
    assert listed(tab, **{"from": "2", "to": "2"}) == listed(tab, text="hack") == ["a HACK"]
    assert listed(tab, within="prompts", text="question 2") == ["cut off"]
    assert listed(tab, order="highest reward") == ["a HACK", "a longer one", "cut off", "short"]
    assert listed(tab, order="longest")[0] == "a longer one"

    tab.click("#completions .row")
    assert texts(tab, "#opened .prompt") == ["<user>Question 0?</user>", "gold 0"]
    assert texts(tab, "#opened .card .text") == ["a longer one", "short"]
    about = texts(tab, "#opened .card")[1]
    assert all(fact in about for fact in ("wrong", "reward -2", "advantage -0.7", "ended by stop text", "judge: 0"))

    def shades():
        styles = tab.locator("#opened .card .text span").evaluate_all("all => all.map(s => s.getAttribute('style'))")
        return [float(style.split("/")[1].strip(" )")) for style in styles[:2]]

    assert shades()[0] < 0.01 < 0.5 < shades()[1]
    tab.select_option("#shade", "entropy")
    assert shades()[0] > 0.4 and shades()[1] == 0


def test_following_a_problem_and_those_gained_and_lost(view):
    verdicts = {0: [False, True, True], 5: [False, False, True], 10: [True, False, True]}
    held_out = [line(s, g, f"answer at {s}", right) for s, each in verdicts.items() for g, right in enumerate(each)]
    tab = view(write_run("run", held_out=held_out))
    found = [texts(tab, f"#{name} .row") for name in ("gained", "lost", "unchanged")]
    assert found == [["Question 0?"], ["Question 1?"], ["Question 2?"]]
    tab.click("#gained .row")
    assert texts(tab, "#opened .card .text") == ["answer at 0", "answer at 5", "answer at 10"]
    assert texts(tab, "#opened .card :is(.right, .wrong)") == ["wrong", "wrong", "right"]
    tab.click("#close")
    tab.select_option("#between [name=to]", label="step 5")
    assert texts(tab, "#gained .row") == [] and texts(tab, "#lost .row") == ["Question 1?"]

    tab.click("#completions .row")
    tab.click("#follow")
    assert tab.locator("#opened .card").count() == 3


def test_text_stays_text(view):
    text = " ".join(HOSTILE)
    samples = [line(1, 0, each, True, prompt=text, answer=text, source=text, extra={text: text}) for each in HOSTILE]
    tab = view(write_run("<i>run", samples, warnings=[text], system_prompt=text))
    assert texts(tab, "#completions .row > :last-child") == HOSTILE
    tab.click("#completions .row")
    assert texts(tab, "#opened .card .text") == HOSTILE and texts(tab, "#opened .prompt") == [text, text]
    assert text in texts(tab, "#tables td") and texts(tab, "#warnings .note") == [f"Warning: {text}"]
    assert tab.title() == "<i>run" and tab.locator("img, b, i").count() == 0


def test_an_episodes_turns_and_replies_stand_apart(view):
    episode = dict(
        tokens=["<<2*", "3=", "6>>", " so 6"], completion_mask=[1, 1, 0, 1], logp=[0, 0, -9], entropy=[0] * 3
    )
    tab = view(write_run("run", [line(1, 0, "<<2*3=6>> so 6", True, **episode)]))
    tab.click("#completions .row")
    assert texts(tab, "#opened .part") == ["<<2*3=", "6>>", " so 6"] and texts(tab, "#opened .reply") == ["6>>"]
    assert tab.locator("#opened .part span").last.get_attribute("title") == "log-prob -9, entropy 0"


def test_a_comparison_shows_the_settings_that_differ_and_compares_the_last_evaluations(view):
    first = write_run("a", held_out=[line(0, 0, "start", True), line(3, 0, "of a", False)], beta=0.04)
    second = write_run("b", held_out=[line(0, 0, "start", True), line(3, 0, "of b", True)])
    tab = view(first, second)
    assert texts(tab, "#tables > table tr") == ["ab", "beta0.040.0"]
    assert tab.locator("#gained .row").count() == 1 and listed(tab, run="b") == ["of b", "start"]


def test_a_folder_of_the_first_release(view):
    folder = tiny.ROOT / "tests" / "released" / "5017691" / "finished"
    lines, tab = tiny.read_lines(folder / "samples.jsonl"), view(folder)
    assert tab.text_content("#matches").startswith(f"{len(lines)} completions")
    tab.click("#completions .row")
    assert set(texts(tab, "#opened .card .text")) <= {line["completion"] for line in lines}
    assert tab.locator("#opened .card").count() and not tab.is_visible("#shade")


def test_a_real_runs_page_has_all_that_it_logged(view, text_flags, with_curves):
    tiny.train("run", **text_flags | dict(log_samples=-1, eval_size=4, eval_generations=1))
    lines = tiny.read_lines("run/samples.jsonl") + tiny.read_lines("run/eval_samples.jsonl")
    tab = view("run")
    assert Path("run/report.html").read_text() == Path("page.html").read_text()
    assert tab.text_content("#matches").startswith(f"{len(lines)} completions") and not texts(tab, "#left-out .note")
    assert sum(len(texts(tab, f"#{name} .row")) for name in ("gained", "lost", "unchanged")) == 4


def test_a_page_that_is_full_keeps_every_step_and_whole_problems_and_says_so(view, monkeypatch):
    monkeypatch.setattr(page, "SAMPLE_BYTES", 30_000)
    samples = [line(s, g, f"{s} {g} {n}", True) for s in range(1, 11) for g in range(20) for n in range(2)]
    held_out = [line(s, g, "held", g == 77 and s == 10) for s in (0, 5, 10) for g in range(100)]
    tab = view(write_run("run", samples, held_out))
    (run,) = json.loads(tab.text_content("#data"))["runs"]
    assert len(json.dumps(run["groups"], separators=(",", ":"))) < 30_000
    assert {g["step"] for g in run["groups"] if g["split"] == "training"} == set(range(1, 11))
    assert [g["step"] for g in run["groups"] if g["problem"] == "p77"] == [0, 5, 10]
    held = sum(len(g["completions"]) for g in run["groups"])
    assert f"holds {held} of the 700 logged" in tab.text_content("#left-out") and held < 200
    assert "grpo-plot run --output part.html --steps FIRST LAST" in tab.text_content("#left-out")
    assert view("run", "--steps", 7, 7).text_content("#matches").startswith("40 completions")
    assert view("run", "--problems", "p98", "p99").text_content("#matches").startswith("6 completions")


def test_the_page_is_written_after_an_evaluation_while_the_run_goes_on(monkeypatch, with_curves):
    monkeypatch.setitem(report.EVERY, "curves", 0.0)
    seen, draw = [], drawing.draw

    def waits_for_the_page(group, notes):
        deadline = time.monotonic() + 120
        while not Path("run/report.html").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        seen.append(Path("run/report.html").read_text())
        return group

    monkeypatch.setitem(SELECTIONS, "waits", waits_for_the_page)
    monkeypatch.setattr(drawing, "draw", lambda *args: (seen.append("the end"), draw(*args)))
    tiny.train("run", selection="waits", max_steps=1)
    assert '"split":"held-out"' in seen[0] and seen.index("the end") == len(seen) - 1


def test_a_problems_id_is_the_same_for_any_template_seed_and_order(text_flags):
    def ids(**flags):
        return {p.row["question"]: p.id for p in tiny.make_run(**text_flags | dict(eval_every=0) | flags).env.train}

    first = ids()
    backwards = tiny.write_lines("other.jsonl", tiny.read_lines(text_flags["data"])[::-1])
    assert len(set(first.values())) == 30 and first == ids(prompt_template="boxed", seed=1, data=backwards)


def test_tokens_add_up_to_the_text_even_where_one_ends_inside_a_character(text_flags):
    tokenizer = tiny.make_run(**text_flags).env.tokenizer
    (ids,) = tokenizer.encode(["a é 語"])
    assert token_texts([*ids, tokenizer.stop_ids[0]], tokenizer) == ["a", " ", "", "é", " ", "", "", "語", ""]
    assert token_texts(ids[:-1], tokenizer)[-2:] == ["", "\ufffd"]
