"""report.html, as a reader uses it in a browser, and the lines of the logs that it is made from."""

import json
import re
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
    tab, problems = browser.new_page(has_touch=True), []
    tab.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on(
        "request", lambda request: request.url.endswith(("/page.html", "/other.html")) or problems.append(request.url)
    )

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


def write_run(name, samples=(), held_out=(), warnings=(), rows=None, **settings):
    folder = Path(name)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(dict(task="file", seed=0, beta=0.0) | settings))
    rows = rows or [{"step": step, "reward": step / 10, "total_tokens": step, "time/total": step} for step in (1, 2, 3)]
    tiny.write_lines(folder / "metrics.jsonl", rows)
    tiny.write_lines(folder / "samples.jsonl", samples)
    tiny.write_lines(folder / "eval_samples.jsonl", held_out)
    tiny.write_lines(folder / "warnings.jsonl", [{"text": text} for text in warnings])
    return folder


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def choose(tab, **filters):
    for name, value in filters.items():
        field = tab.locator(f"#filters [name={name}]")
        (field.fill if name in ("from", "to", "text") else field.select_option)(value)


def found(tab):
    return texts(tab, "#completions .row > :last-child")


def listed(tab, **filters):
    tab.goto(tab.url.partition("#")[0])
    choose(tab, **filters)
    return found(tab)


def focused(tab):
    return tab.evaluate("document.activeElement.textContent")


def chart(tab, title):
    return tab.locator(".chart").filter(has=tab.get_by_role("heading", name=title, exact=True))


def readings(chart):
    return dict(zip(texts(chart, ".key .name"), texts(chart, ".key .value")))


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
    questions = [texts(tab, f"#{name} .excerpt") for name in ("gained", "lost", "unchanged")]
    assert texts(tab, ".change") == ["wrong → right", "right → wrong", "right → right"]
    assert questions == [["Question 0?"], ["Question 1?"], ["Question 2?"]]
    tab.click("#gained .row")
    assert texts(tab, "#opened .card .text") == ["answer at 0", "answer at 5", "answer at 10"]
    assert texts(tab, "#opened .card :is(.right, .wrong)") == ["wrong", "wrong", "right"]
    tab.click("#close")
    tab.select_option("#between [name=after]", label="step 5")
    assert texts(tab, "#gained .row") == [] and texts(tab, "#lost .excerpt") == ["Question 1?"]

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
    tab.locator("#opened .token").last.hover()
    assert tab.text_content("#token") == 'Token 3 of 3, " so 6": log-prob -9, entropy 0'


def test_a_comparison_shows_the_settings_that_differ_and_compares_the_last_evaluations(view):
    first = write_run("a", held_out=[line(0, 0, "start", True), line(3, 0, "of a", False)], beta=0.04)
    second = write_run("b", held_out=[line(0, 0, "start", True), line(3, 0, "of b", True)])
    tab = view(first, second)
    assert texts(tab, "#tables > table tr") == ["ab", "beta0.040.0"]
    assert tab.locator("#gained .row").count() == 1 and listed(tab, run="b") == ["of b", "start"]


def test_a_comparison_names_each_curve_hides_one_and_gives_the_numbers_behind_a_gain(view):
    def answers(wrong):
        return [line(3, 0, "an answer", n >= wrong) for n in range(1000)]

    other_rows = [{"step": 1, "reward": 40}]
    tab = view(write_run("a", held_out=answers(5)), write_run("b", held_out=answers(4), rows=other_rows, beta=0.1))
    assert texts(tab, "#about strong") == ["beta=0.0", "beta=0.1"]
    assert texts(tab, "#gained .change") == ["995 of 1,000 right → 996 of 1,000 right"]
    assert readings(chart(tab, "reward")) == {"a": "0.3 at step 3", "b": "40 at step 1"}
    tab.get_by_role("checkbox", name="b 40").press("Space")
    assert tab.evaluate("document.activeElement.parentElement.textContent") == "b"
    tab.reload()
    assert tab.locator("#charts polyline").count() == 1 and texts(tab, "#charts .y text")[-1] == "0.3"
    tab.get_by_role("checkbox", name="a 0.3").click()
    assert tab.locator("#charts polyline").count() == 0
    tab.go_back()
    tab.go_back()
    assert tab.locator("#charts polyline").count() == 2


def test_a_comparison_lists_the_code_and_the_data_that_differ(view):
    runs = [write_run(name, fingerprint={"data": name, "eval_data": "e", "root/0/grpo.py": name}) for name in "ab"]
    for run, source in zip(runs, ["loss = -x", "loss = x"]):
        (run / "code" / "1").mkdir(parents=True)
        (run / "code" / "1" / "grpo.py").write_text(source)
        (run / "code" / "1" / "model.py").write_text("the same")
    tab = view(*runs)
    assert texts(tab, "#warnings .note") == [
        "These runs differ in their code or their data: code/grpo.py, fingerprint/data."
    ]
    assert texts(tab, "#tables > table th:first-child") == ["", "code/grpo.py", "fingerprint/data"]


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
    assert view("run", "--steps", 11, 12).text_content("#matches") == "0 completions."
    with pytest.raises(SystemExit, match="no run has logged the problem p100"):
        view("run", "--problems", "p99", "p100")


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


# ---------------------------------------------------------------------------------------------------------------------
# Every figure is one that was logged


def test_a_long_runs_headline_last_values_and_spike_are_the_logs(view):
    rows = [{"step": 0, "eval/accuracy": 0.1}]
    for step in range(1, 2001):
        rows.append({"step": step, "reward": step % 7 / 8, "grad_norm": 50 if step == 777 else 1})
        rows.append({"step": step, "eval/accuracy": 0.2 if step == 2000 else 0.7})
    tab = view(write_run("run", rows=rows, max_steps=2000))
    assert texts(tab, "#about .facts > span")[:2] == [
        "2,000 steps",
        "held-out accuracy 0.1 at step 0 → 0.2 at step 2,000",
    ]
    assert texts(tab, ".key .value") == [f"{value} at step 2,000" for value in (2000 % 7 / 8, 0.2, 1)]
    norm = chart(tab, "gradient norm")
    assert "moving average of 40 values" in norm.text_content() and texts(norm, ".y text") == ["0", "20", "40"]
    tops = norm.locator(".plot > :is(line, polyline)").evaluate_all("all => all.map(line => line.getBBox().y)")
    at_0, _, at_40, logged, average = tops
    heights = [40 * (at_0 - top) / (at_0 - at_40) for top in (logged, average)]
    assert heights == pytest.approx([50, 1 + 49 / 40], abs=0.01)  # the page places points to 0.01 of a pixel


@pytest.mark.parametrize(
    "limits, said",
    [
        (dict(max_steps=100), "step 60 of 100"),
        (dict(max_steps=60), "60 steps"),
        (dict(max_steps=100, max_tokens=None), "step 60 of 100"),
        (dict(max_steps=100, max_tokens=9000), "step 60 of 100, 6,000 of 9,000 tokens"),
        (dict(max_steps=9000, max_tokens=9000), "step 60, 6,000 of 9,000 tokens"),
        (dict(max_steps=100, max_tokens=5990), "60 steps"),
    ],
)
def test_an_unfinished_run_says_how_far_it_came(view, limits, said):
    rows = [{"step": step, "reward": 0, "total_tokens": 100 * step} for step in range(1, 61)]
    tab = view(write_run("run", rows=[*rows, {"step": 60, "eval/accuracy": None}], **limits))
    assert texts(tab, "#about .facts > span")[0] == said


@pytest.mark.parametrize("by", ["step", "tokens"])
def test_each_value_is_read_with_its_own_step_by_keyboard_mouse_and_touch(view, by):
    rows = [{"step": 0, "eval/reward": 0.25}]
    for step in range(1, 101):
        rows.append({"step": step, "reward": None if step in (50, 51) else step, "total_tokens": 1000 * step})
        rows += [{"step": step, "eval/reward": step / 100}] * (step % 50 == 0)
    tab = view(write_run("run", rows=rows), "--by", by)
    reward = chart(tab, "reward")
    plot = reward.locator(".plot")
    for key in ["Home", *["ArrowRight"] * 26]:
        plot.press(key)
    at_26 = {"reward": "26 at step 26", "eval/reward": "0.5 at step 50"}
    assert readings(reward) == at_26
    dot = plot.locator("g circle").first.bounding_box()
    for _ in range(24):
        plot.press("ArrowRight")
    assert readings(reward) == {"reward": "49 at step 49", "eval/reward": "0.5 at step 50"}

    place = dot["x"] + dot["width"] / 2, dot["y"]
    tab.mouse.move(*place)
    assert readings(reward) == at_26
    tab.mouse.move(0, 0)
    assert readings(reward) == {"reward": "100 at step 100", "eval/reward": "1 at step 100"}
    tab.touchscreen.tap(*place)
    assert readings(reward) == at_26


def test_a_shorter_run_is_not_read_past_its_end(view):
    longer = [{"step": step, "reward": step} for step in range(1, 11)]
    reward = chart(view(write_run("a"), write_run("b", rows=longer)), "reward")
    reward.locator(".plot").press("ArrowLeft")
    assert readings(reward) == {"a": "0.3 at step 3", "b": "9 at step 9"}


def test_numbers_are_neither_too_long_nor_too_short(view):
    rows = [{"step": 1, "reward": 1.0, "mine": "text"}, {"step": 2, "reward": 1.0004, "mine": 7}]
    almost = -0.9999999999999998
    run = write_run("run", [line(1, 0, "text", False, overlong_penalty=almost, extra={"sum": almost})], rows=rows)
    tab = view(run)
    assert texts(tab, ".y text") == ["1", "1.0001", "1.0002", "1.0003", "1.0004"]
    tab.click("#completions .row")
    assert {"overlong_penalty: -1", "sum: -1.0"} <= set(texts(tab, ".card span"))
    assert readings(chart(view(run, "--metrics", "mine"), "mine")) == {"mine": "7 at step 2"}


# ---------------------------------------------------------------------------------------------------------------------
# The reader's place


@pytest.fixture
def many():
    """A run whose odd groups are wrong. Each has a second completion, which no test searches for."""
    pairs = [(line(g, g, f"answer {g}", g % 2 == 0), line(g, g, "other", True)) for g in range(1, 41)]
    held_out = [line(s, g, "held", s == 40) for s in (0, 20, 40) for g in range(1, 11)]
    return write_run("run", [each for pair in pairs for each in pair], held_out)


def seen(tab):
    """The controls, and all that the lists and the dialog show."""
    controls = tab.locator("input[name], select[name]").evaluate_all("all => all.map(control => control.value)")
    return controls, texts(tab, ".row"), texts(tab, "dialog[open] :is(#title, .card)"), tab.is_visible("details table")


def test_back_forward_reload_and_a_link_keep_the_filters_and_the_open_group(view, many):
    tab = view(many)
    actions = [
        lambda: choose(tab, right="false"),
        lambda: tab.locator("[name=text]").press_sequentially("answer 1"),
        lambda: choose(tab, order="earliest step"),
        lambda: tab.select_option("[name=after]", label="step 20"),
        lambda: tab.click("#completions .row >> nth=1"),
        lambda: tab.select_option("#shade", "entropy"),
        lambda: tab.click("#follow"),
        lambda: tab.keyboard.press("Escape"),
    ]
    views, links = [seen(tab)], [tab.url]
    for act in actions:
        act()
        assert seen(tab) != views[-1]
        views.append(seen(tab))
        links.append(tab.url)
    assert found(tab) == [f"answer {g}" for g in (1, 11, 13, 15, 17, 19)] and not tab.is_visible("dialog")
    assert views[5][2][0] == "step 11 · training · problem p11"

    for expected in views[-2::-1]:
        tab.go_back()
        assert seen(tab) == expected
    for expected in views[1:]:
        tab.go_forward()
        assert seen(tab) == expected
        tab.reload()
        assert seen(tab) == expected

    Path("other.html").write_text("another page")
    tab.goto(Path("other.html").absolute().as_uri())
    tab.go_back()
    assert seen(tab) == views[-1]
    tab.goto(Path("other.html").absolute().as_uri())
    tab.goto(links[6])
    assert seen(tab) == views[6]


def test_a_live_runs_reload_keeps_the_lists_the_scrolling_and_the_group(view, many):
    tab = view(many)
    tab.click("nav >> text=Samples")
    tab.click("#completions .more")
    tab.click("#gained .more")
    tab.click("summary")
    before = seen(tab)
    tab.locator("#completions .row").nth(30).scroll_into_view_if_needed()
    scrolled = tab.evaluate("scrollY")
    tab.reload()
    tab.wait_for_function("y => scrollY === y", arg=scrolled)
    assert seen(tab) == before and before[3] and len(found(tab)) == 110

    tab.click("#completions .row >> text=answer 7")
    opened = seen(tab)[2]
    tiny.write_lines(many / "samples.jsonl", [*tiny.read_lines(many / "samples.jsonl")[2:], line(41, 0, "new", True)])
    page.write_page([many], Path("page.html"))
    tab.reload()
    assert seen(tab)[2] == opened and found(tab)[0] == "new"
    tab.keyboard.press("Escape")
    assert "group" not in tab.url and "answer 7" in focused(tab) and "answer 8" not in focused(tab)


def test_a_link_that_no_longer_fits_gives_the_defaults(view, many):
    tab = view(many)
    usual = seen(tab)
    tab.goto(f"{tab.url}#order=constructor&source=gone&after=0_99&shade=text&completions=-3&group=0_training_99_0")
    assert seen(tab)[:2] == usual[:2] and "left these completions out" in tab.text_content("#opened")


def test_the_focus_is_where_the_reader_is(view, many):
    tab = view(many)
    tab.set_viewport_size({"width": 390, "height": 400})
    tab.press("#completions .more", "Enter")
    thirteenth = texts(tab, "#completions .row")[12]
    assert focused(tab) == thirteenth
    tab.keyboard.press("Enter")
    tab.keyboard.press("PageDown")
    tab.wait_for_function("() => document.querySelector('#opened').scrollTop > 0")
    assert tab.input_value("#shade") == "logp"
    tab.press("#follow", "Enter")
    assert tab.evaluate("document.activeElement.id") == "opened"
    tab.keyboard.press("Escape")
    assert focused(tab) == thirteenth


def test_reading_a_tokens_values_by_keyboard_and_by_touch(view):
    tokens = dict(tokens=["So", "\n", "4", ""], logp=[-0.0, -4.0, -0.25, -1.5], entropy=[0.1, 2.0, 0.3, 0.4])
    tab = view(write_run("run", [line(1, 0, "So\n4", True, ended="stop token", **tokens)]))
    tab.press("#completions .row", "Enter")
    read = []
    for key in ("Tab", "ArrowRight", "End", "ArrowRight", "ArrowLeft"):
        tab.keyboard.press(key)
        read.append(tab.text_content("#token"))
    assert read == [
        'Token 1 of 4, "So": log-prob 0, entropy 0.1',
        'Token 2 of 4, "\\n": log-prob -4, entropy 2',
        *["Token 4 of 4, stop: log-prob -1.5, entropy 0.4"] * 2,
        'Token 3 of 4, "4": log-prob -0.25, entropy 0.3',
    ]
    newline = tab.locator(".token").nth(1)
    tab.tap(".newline")
    assert tab.text_content("#token") == read[1] and newline.bounding_box()["width"] > 5
    assert newline.get_attribute("style") == tab.get_attribute("#scale >> text=-4", "style")


def test_a_followed_problem_has_every_evaluation_in_view(view):
    samples = [line(s, 0, f"try {n}", False) for s in range(1, 101) for n in range(4)]
    held_out = [line(s, 0, f"answer {n}", n < s) for s in (0, 50, 100) for n in range(100)]
    tab = view(write_run("run", samples, held_out))
    tab.click("#gained .row")
    assert texts(tab, ".result") == [f"step {s}: {s} of 100 right" for s in (0, 50, 100)]
    assert texts(tab, ".moment h3")[:4] == [*(f"step {s}, held-out" for s in (0, 50, 100)), "step 1, training"]
    last = tab.locator(".moment").nth(2)
    assert last.locator(".card").first.bounding_box()["y"] < tab.viewport_size["height"] / 2
    last.locator(".more").press("Enter")
    assert last.locator(".card").count() == 100 and focused(tab).endswith("answer 2")


def test_questions_show_what_differs_after_a_long_instruction(view):
    instructions = ["Think with care, and then answer. " * 8, "Write a program that passes the tests. " * 7]
    held_out = [line(0, g, "text", True, prompt=f"{instructions[g % 2]}What is {g} + 1?") for g in range(6)]
    shown = texts(view(write_run("run", held_out=held_out)), "#unchanged .excerpt")
    assert [question[-14:] for question in shown] == [f"What is {g} + 1?" for g in range(6)]
    assert max(map(len, shown)) < 60


def test_a_match_is_shown_and_marked(view):
    text = "a " * 200 + "Exit(0)" + " z" * 200
    tab = view(write_run("run", [line(1, 0, text, True, tokens=[text[:402], "it(0)", text[407:]], logp=[0] * 3)]))
    choose(tab, text="exit(0")
    assert texts(tab, "#completions mark") == ["Exit(0"]
    tab.click("#completions .row")
    assert texts(tab, ".token.match") == [text[:402], "it(0)"]


def test_on_a_phone_names_stay_whole_and_the_page_fits(view):
    runs = [write_run(name, mask_truncated_completions=name, data=name * 70) for name in "ab"]
    tab = view(*runs)
    tab.set_viewport_size({"width": 390, "height": 800})
    heights = [tab.locator("#tables > table th", has_text=name).bounding_box()["height"] for name in ("mask_", "data")]
    assert max(heights) < 30 and tab.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_coloured_text_has_the_contrast_that_wcag_asks_for(view, many, scheme):
    def luminance(selector, part="color"):
        colour = tab.locator(selector).first.evaluate("(node, part) => getComputedStyle(node)[part]", part)
        channels = [int(value) / 255 for value in re.fullmatch(r"rgb\((\d+), (\d+), (\d+)\)", colour).groups()]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    tab = view(many)
    choose(tab, split="training")
    tab.emulate_media(color_scheme=scheme)
    for selector in (".right", ".wrong", ".dim", "nav button"):
        darker, lighter = sorted([luminance(selector), luminance("nav", "backgroundColor")])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, selector


# ---------------------------------------------------------------------------------------------------------------------
# The lines of the logs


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
