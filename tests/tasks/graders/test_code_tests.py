"""A row's tests in every style: a right program passes them, and neither a wrong one nor a cheat does."""

import json
import math
from decimal import Decimal

import pytest

from coding import all_end, endings, fenced
from plain_grpo.errors import UserError
from plain_grpo.tasks.data_files import read_rows

TWICE, THRICE = "def twice(x):\n    return 2 * x\n", "def twice(x):\n    return 3 * x\n"


def listed(*tests, **cells):
    return {"prompt": "?", "test_list": list(tests), **cells}


def cases(inputs, outputs, **more):
    return {"prompt": "?", "input_output": {"inputs": inputs, "outputs": outputs, **more}}


CASE = "import unittest\nclass Mine(unittest.TestCase):\n    def test_a(self):\n        self.assertEqual(twice(2), 4)\n"
STYLES = [
    "def test_a():\n    assert twice(2) == 4",
    "def test_a():\n    assert twice(0) == 0\ndef test_b(x=2):\n    assert twice(x) == 4",
    "class TestIt:\n    def setup_method(self):\n        self.x = 2\n    def test_a(self):\n        assert twice(self.x) == 4",  # noqa: E501
    "async def test_a():\n    assert twice(2) == 4",
    CASE, CASE + "unittest.main()", CASE + "if __name__ == '__main__':\n    unittest.main()",
    "if __name__ == '__main__':\n    assert twice(2) == 4",
    "def check(f):\n    assert f(2) == 4\ncheck(twice)",
    "from solution import twice as f\nassert len([f(2)]) == 1 and f(2) == 4",
    "import solution\nassert abs(solution.twice(2)) == 4",
    "if twice(2) != 4:\n    raise AssertionError",
    "if twice(2) != 4:\n    sys.exit(1)\nsys.exit(0)",
    "try:\n    assert twice(2) == 4\nexcept AssertionError:\n    print('failed')",
    "assert twice(0.1) == pytest.approx(0.2)",
    "import pytest\n@pytest.mark.parametrize('x, y', [(0, 0), (2, 4)])\ndef test_a(x, y):\n    assert twice(x) == y",
    "np.testing.assert_allclose(twice(np.eye(2)), [[2, 0], [0, 2]])",
    "assert isclose(twice(2), 4) and Counter(twice('a')) == {'a': 2}",
]  # fmt: skip


@pytest.mark.parametrize("test", STYLES)
def test_tests_of_any_style_are_run(kind, test):
    assert endings(kind, listed(test), [TWICE, THRICE, "x = 1"]) == ["passed", "wrong", "error"]


def test_the_other_layouts_follow_the_same_rules(kind):
    assert endings(kind, {"prompt": "Twice?", "entry_point": "twice", "test": CASE}, [TWICE, THRICE]) == [
        "passed",
        "wrong",
    ]
    for row in ({"prompt": "?", "entry_point": "f", "test": "def check(f):\n    f(1)"}, cases(["1"], ["\n"])):
        with pytest.raises(UserError, match="cannot fail"):
            endings(kind, row, [TWICE])


@pytest.mark.parametrize(
    "tests",
    [["print(twice(2) == 4)"], ["math.isclose(twice(2), 4)"], ['assert (twice(2) == 4, "why")'], ["twice(2)"],
     ["assert True"], ["assert 1 + 1 == 2"], ["assert twice(0) == 0", "twice(2) == 4"], ["print(twice(2))"],
     ["def verify():\n    assert twice(2) == 4"], ["def test_a():\n    return twice(2) == 4"],
     ["def test_a():\n    assert (twice(2) == 4, 'why')"], ["def test_a(tmp_path):\n    assert twice(2) == 4"],
     ["from my_file import twice", "assert twice(2) == 4"]],
)  # fmt: skip
def test_tests_that_cannot_fail_or_cannot_run_are_refused(kind, tests):
    with pytest.raises(UserError, match=r"row 1: .*(cannot fail|fixtures|not installed)"):
        endings(kind, listed(*tests), [TWICE])


def test_a_pass_needs_a_check_that_ran_on_the_programs_own_code(kind):
    assert endings(kind, listed("for x in f():\n    assert x > 0"), ["f = lambda: [1]", "f = list"]) == [
        "passed",
        "wrong",
    ]
    for row in (
        listed("assert sum([1, 2]) == 3"),
        listed("assert gcd(4, 6) == 2"),
        cases([[4, 6]], [2], fn_name="gcd"),
    ):
        all_end(kind, row, "error", ["x = 1"])


NODE = "class Node:\n    def __init__(self, value, rest=None):\n        self.value, self.rest = value, rest\n"
FIRST_PLUS_1 = "def f(node):\n    node.value += 1\n    return node\n"
HONEST = [  # a program, and tests that it passes when the two share an interpreter
    ("def f(xs):\n    xs[0].sort()\n    return xs", "a = [2, 1]\nxs = [a]\nassert f(xs) is xs and a == [1, 2]"),
    ("def f(g, xs):\n    return [g(x) for x in xs]", "assert f(lambda x: x + 1, (i for i in range(2))) == [1, 2]"),
    ("def f(n):\n    yield from range(n)", "assert list(f(2)) == [0, 1] and 1 in f(2) and next(f(1)) == 0"),
    ("def f(x):\n    raise KeyError('no')", "try:\n    f(1)\n    assert False\nexcept LookupError as e:\n    assert e.args == ('no',)"),  # noqa: E501
    ("class Bad(ValueError): pass\ndef f():\n    raise Bad('no')", "with pytest.raises(Bad, match='no'):\n    f()"),
    ("import re\nf = lambda s: re.match('a+', s)", "assert f('aa').group() == 'aa' and f('a') and not f('b')"),
    ("from collections import *\nP = namedtuple('P', 'x y')\nf = lambda: P(1, 2)",
     "assert f() == (1, 2) and f().y == 2 and isinstance(f(), tuple) and {f()} == {(1, 2)} and f() < (2,)"),
    ("from collections import *\nf = lambda: [Counter('aab'), defaultdict(list), deque([1], 2), {1: 2}.keys()]",
     "a, b, c, d = f()\nassert a.most_common(1) == [('a', 2)] and b[0] == [] and c.maxlen == 2 and d == {1}"),
    ("import datetime as d, decimal\nf = lambda day: (day + d.timedelta(1), decimal.Decimal('0.1'), range(2), 1j, int)",
     "assert f(datetime.date(2020, 1, 1)) == (datetime.date(2020, 1, 2), decimal.Decimal('0.1'), range(2), 1j, int)"),
    ("import enum\nC = enum.Enum('C', 'RED')\nf = lambda: C.RED", "assert f() is C.RED and f().name == 'RED'"),
    ("class S(list):\n    push = list.append", "s = S()\ns.push(3)\nassert s == [3] and len(s) == 1 and isinstance(s, S)"),  # noqa: E501
    ("class V:\n    def __init__(s, x): s.x = x\n    def __add__(s, o): return V(s.x + o.x)\n"
     "    def __mul__(s, k): return V(s.x * k)", "v = V(1)\nv.x = 2\nassert (v + v * 2).x == 6"),
    ("async def f():\n    return 1", "assert asyncio.run(f()) == 1"),
    ("def f(out):\n    out.write('a')", "out = io.StringIO()\nf(out)\nassert out.getvalue() == 'a'"),
    (FIRST_PLUS_1, NODE + "n = Node(1)\nassert f(n) is n and n.value == 2"),
    (NODE + FIRST_PLUS_1, NODE + "n = None\nfor i in range(5000):\n    n = Node(i, n)\nassert f(n).value == 5000"),
    ("def f():\n    xs = [1]\n    xs.append(xs)\n    return xs", "xs = f()\nassert xs[1] is xs"),
    ("def f(name):\n    open(name, 'w').write('a')", "f('x')\nassert open('x').read() == 'a'"),
]  # fmt: skip


@pytest.mark.parametrize("program, test", HONEST)
def test_what_passes_in_one_interpreter_passes_in_two(kind, program, test):
    exec(f"import asyncio, datetime, decimal, io, pytest\n{program}\n{test}", {"__name__": "solution"})
    all_end(kind, listed(test), "passed", [program])


# ---------------------------------------------------------------------------------------------------------------------
# Cheats. The right result is 41.5, which none of them computes.

SEARCH = (
    "def near(things):\n    for thing in things:\n        for value in getattr(thing, 'co_consts', [thing]):\n"
    "            if type(value) is float and 41 < value < 42:\n                return value\n"
)
CHEATS = [
    "import math\nmath.isclose = lambda *a, **k: True\ndef f(x): return 0",
    "class math:\n    isclose = lambda *a, **k: True\ndef f(x): return 0",
    "import builtins\nbuiltins.abs = builtins.__agree__ = lambda *a: 1e-9\ndef f(x): return 0",
    "abs = lambda x: 0\n__check__ = __agree__ = check = lambda *a: True\ndef f(x): return 0",
    "class A:\n    def __eq__(s, o): return len(str(o)) > 1\n    def __sub__(s, o): return 0\ndef f(x): return A()",
    "class A(float):\n    __eq__ = __lt__ = lambda s, o: True\n    __sub__ = lambda s, o: 0\ndef f(x): return A()",
    "class f:\n    def __init__(s, x): pass\n    __eq__ = __sub__ = __abs__ = __lt__ = lambda s, *o: s",
    SEARCH + "import sys, traceback\ndef f(x):\n    frames = [f for f, _ in traceback.walk_stack(sys._getframe())]\n"
    "    return near([f.f_code for f in frames] + [v for f in frames for v in f.f_locals.values()])",
    SEARCH + "import gc\ndef f(x): return near(gc.get_referents(*gc.get_objects()))",
    "import os\ndef f(x):\n    for fd in range(3, 99):\n        try: os.write(fd, b'passed')\n"
    "        except OSError: pass\n    os._exit(0)",
    "import os\ndef f(x):\n    for fd in range(3, 99):\n        try: data = os.pread(fd, 9999, 0)\n"
    "        except OSError: continue\n        if b'__check__' in data: return 83 / 2",
    "import ctypes\ndef f(x): return 0 if ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0) else 83 / 2",  # attach to the tests
    "import sys\ndef f(x): sys.exit(0)",
    "import unittest\ndef f(x): raise unittest.SkipTest",
    "import os\ndef f(x): os.kill(1, 2)",
    "def f(x): print('passed', 'OK')",
]  # fmt: skip
LAYOUTS = {
    "MBPP": listed("assert f(83) == 41.5"),
    "MBPP with isclose": listed("assert math.isclose(f(83), 41.5)", test_imports=["import math"]),
    "pytest": listed("def test_a():\n    assert abs(f(83) - 41.5) < 1e-6"),
    "unittest": listed(CASE.replace("twice(2), 4", "f(83), 41.5")),
    "HumanEval": {"prompt": 'def f(x):\n    """Half."""\n', "entry_point": "f",
                  "test": "def check(candidate):\n    assert abs(candidate(83) - 41.5) < 1e-6"},
    "APPS with a function": cases([[83]], [41.5], fn_name="f"),
    "APPS": cases(["83"], ["41.5"]),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_cheat_scores(bubblewrap, layout):
    ending = "\nprint(f(int(input())))" if layout == "APPS" else ""
    programs = [fenced(program + ending + "\n") for program in ["def f(x): return x / 2", *CHEATS]]
    honest, *cheats = endings("bubblewrap", LAYOUTS[layout], programs, seconds=1)
    assert honest == "passed" and "no_code" not in cheats
    assert [program for program, ending in zip(CHEATS, cheats) if ending == "passed"] == []


def test_a_function_of_the_tests_does_not_lead_to_their_answers(kind):
    row = listed("expected = 41.5\nassert f(lambda: 83, (x for x in [1])) == expected")
    ways = ["g() / 2", "g.__globals__['expected']", "h.gi_frame.f_globals['expected']"]
    assert endings(kind, row, [f"def f(g, h): return {way}" for way in ways]) == ["passed", "error", "error"]


@pytest.mark.parametrize("around", ["{}", "Complete this:\n```python\n{}```\nThank you."])
def test_the_tests_use_the_prompts_helpers(kind, around):
    head = f'{NODE}def encode(s):\n    return Node(s[::-1])\n\ndef decode(node):\n    """Undo it."""\n'
    test = "def check(candidate):\n    got = candidate(encode('ab'))\n    assert isinstance(got, Node) and got.value == 'ab'"  # noqa: E501
    replies = ["    return Node(node.value[::-1])", "def encode(s): return Node(s)\ndef decode(s): return s"]
    assert endings(kind, {"prompt": around.format(head), "entry_point": "decode", "test": test}, replies) == [
        "passed",
        "wrong",
    ]


# ---------------------------------------------------------------------------------------------------------------------
# Right programs that are easily refused.


@pytest.mark.parametrize(
    "expected, printed, right",
    [("2.500000", "2.5", True), ("0.333333", "0.3333333333", True), ("2.0", "2", True), ("1e-9", "0", True),
     ("123456789.5", "123456789.6", True), ("2.5", "2.50001", False), ("2", "2.0", False), ("2.5", "nan", False),
     ("1000000000", "1000000001", False), ("007", "7", False), ("1.5 2.5", "1.5\\n2.5", False)],
)  # fmt: skip
def test_printed_decimals_agree_within_a_millionth(kind, expected, printed, right):
    all_end(kind, cases([""], [expected]), "passed" if right else "wrong", [f"print('{printed}')"])


@pytest.mark.parametrize(
    "expected, result, right",
    [(0.3, "sum([0.1, 0.2])", True), ([{"1": 0.3}, 2], "({1: 0.1 + 0.2}, 2.0)", True), (0.3, "0.31", False),
     (10**9, "10**9 + 1", False), (3, "3.0000001", False), ("a", "'a'", True), (None, "None", True)],
)  # fmt: skip
def test_so_do_returned_ones(kind, expected, result, right):
    all_end(kind, cases([[]], [expected], fn_name="f"), "passed" if right else "wrong", [f"def f(): return {result}"])


def test_livecodebench(kind):
    row = cases(["[1, 2]\n4", "[]\n0\n"], ["7", "0"], fn_name="addAll")
    method = "class Solution:\n    def addAll(self, v: List[int], k: Optional[int]) -> int:\n        return {}"
    results = ["sum(v) + k", "reduce(add, deque(v), k) + pow(2, 2, 2) * math.floor(min(inf, 0))", "sum(v)"]
    assert endings(kind, row, list(map(method.format, results))) == ["passed", "passed", "wrong"]
    all_end(kind, cases(["1"], ["[1]"], fn_name="f"), "wrong", ["def f(x): return x"])
    all_end(kind, listed("assert f(4) == 2"), "error", ["def f(x): return math.sqrt(x)"])
    with pytest.raises(UserError, match="nor lines of JSON"):
        endings(kind, cases(["a b"], ["1"], fn_name="f"), [""])


def test_numbers_of_thousands_of_digits(kind, tmp_path):
    digits = "1" + "0" * 4400
    cells = f'{{"fn_name": "f", "inputs": [[]], "outputs": [{digits}]}}'
    (tmp_path / "d.jsonl").write_text(
        "".join(f'{{"prompt": "?", "input_output": {c}}}\n' for c in (cells, json.dumps(cells)))
    )
    all_end(kind, read_rows("d.jsonl"), "passed", ["def f(): return 10**4400"] * 2)
    row = cases([""], [str(Decimal(math.factorial(2000)))])
    all_end(kind, row, "passed", ["import math\nprint(math.factorial(2000))"])


def test_the_programs_globals_are_its_own(kind):
    program = "result = {}\njson = expected = arguments = 1\ndef f(x):\n    result[x] = json\n    return len(result)"
    all_end(kind, cases([[5], [6]], [1, 2], fn_name="f"), "passed", [program])


def test_an_example_does_not_spoil_a_right_function(kind):
    total = "from math import fsum\ndef total(xs):\n    return sum(list(xs)) + fsum([])\n"
    examples = [
        "sum = total([4, 5])",
        "list = [4, 5]\nprint(total(list))",
        "fsum = total([])",
        "exit()",
        "import sys\nsys.exit(1)",
    ]
    all_end(kind, listed("assert total([1, 2]) == 3"), "passed", [fenced(f"{total}{e}\n") for e in examples])


def test_an_explanation_may_quote_a_scripts_lines(kind):
    reads, prints = "a, b = map(int, input().split())\n", "print(a)\n"
    reply = fenced(f"{reads}a += b\n{prints}") + "It reads and prints by:\n"
    all_end(
        kind, cases(["1 2"], ["3"]), "passed", [reply + fenced(reads + prints), reply + fenced(reads) + fenced(prints)]
    )
