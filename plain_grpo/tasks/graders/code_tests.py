"""From a row to its tests, in any of the layouts in which code problems are published."""

import ast
import builtins
import importlib
import importlib.util
import json
import re
import sys
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from plain_grpo.tasks.data_files import MAX_DIGITS
from plain_grpo.tasks.graders import code_text
from plain_grpo.tasks.rows import cell_at
from rollout import Row

LAYOUTS = "`test_list` (as MBPP), `test` and `entry_point` (as HumanEval), or `input_output` (as APPS)"
_USUAL_MODULES = "string re operator math itertools functools bisect heapq copy typing collections".split()  # noqa: SIM905
_BUILT_IN = set(dir(builtins)) | {"__agree__", "exit", "quit"}
_RUNNER = re.compile(r"(?:unittest|pytest)\.main\(|TextTestRunner|loadTestsFrom|\.addTest")
# APPS's tests of a function. Many of its results stand in a list of one.
_CALLS = """
import json
for arguments, expected in json.loads({cases!r}):
    result = (Solution().{name} if "Solution" in globals() else {name})(*arguments)
    assert __agree__(result, expected) or ({wrapped} and __agree__([result], expected))
"""


@dataclass
class Tests:
    source: str = ""  # Python that calls the program
    cases: list[tuple[str, str]] = field(default_factory=list)  # or else standard input, and the output that is right
    entry_point: str = ""  # the function that they test, if the row names it
    is_leetcode: bool = False


def has_tests(row: Row) -> bool:
    try:
        return tests_of(row) is not None
    except (ValueError, SyntaxError):  # the reward `code` says what is wrong with them
        return True


def tests_of(row: Row) -> Tests | None:
    """None if it has none. Tests that cannot be used raise a ValueError or a SyntaxError."""
    if asserts := parsed_cell(row, "test_list", list):
        lines = [*parsed_cell(row, "test_imports", list), cell_at(row, "test_setup_code") or "", *asserts]
        if not all(isinstance(line, str) for line in lines):
            raise ValueError("`test_list` must be a list of texts, and `test_setup_code` a text")
        return Tests("\n".join(lines))
    if (test := cell_at(row, "test")) and (entry_point := cell_at(row, "entry_point")):
        has_check = "check" in code_text.defined(ast.parse(str(test)).body)  # or else it has test functions or cases
        return Tests(f"{test}\ncheck({entry_point})" if has_check else str(test), entry_point=entry_point)
    given = parsed_cell(row, "input_output", dict)
    inputs, outputs = given.get("inputs") or [], given.get("outputs") or []
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise ValueError("`input_output` must have the lists `inputs` and `outputs`, of one length")
    if not inputs:
        return None
    if not (name := given.get("fn_name")):
        if not any(_as_text(output).strip() for output in outputs):
            raise ValueError("they cannot fail, since every output is empty")
        return Tests(cases=[(_as_text(a), _as_text(b)) for a, b in zip(inputs, outputs)])
    wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    cases = json.dumps(list(map(_call_case, inputs, outputs)))
    return Tests(_CALLS.format(cases=cases, name=name, wrapped=wrapped), entry_point=name, is_leetcode=True)


def _call_case(arguments: Any, expected: Any) -> tuple[list, Any]:
    """LiveCodeBench has each argument as a line of JSON, and the result as JSON too."""
    if isinstance(arguments, list):
        return arguments, expected
    try:
        arguments = [json.loads(line) for line in arguments.strip().split("\n")]
        return arguments, json.loads(expected) if isinstance(expected, str) else expected
    except (AttributeError, ValueError):
        raise ValueError(f"the case {arguments!r:.60} is not a list of arguments, nor lines of JSON") from None


def parsed_cell(row: Row, column: str, kind: type) -> Any:
    """A list or a dict, which may be stored as JSON text."""
    sys.set_int_max_str_digits(MAX_DIGITS)
    value = cell_at(row, column) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"`{column}` is text, and not JSON ({error})") from None
    if not isinstance(value, kind):
        raise ValueError(f"`{column}` must be a {kind.__name__}, and is {value!r:.100}")
    return value


def _as_text(lines: Any) -> str:
    return "".join(f"{line}\n" for line in lines) if isinstance(lines, list) else str(lines)


# ---------------------------------------------------------------------------------------------------------------------
# From their text to what sandbox_main.run_tests runs.


@cache
def usual_imports() -> dict[str, str]:
    """For each name that a LeetCode solution has without importing it, that import."""
    imports = {name: f"import {name}" for name in (*_USUAL_MODULES, "sys", "random", "json")}
    for module in _USUAL_MODULES:
        names = {name for name in dir(importlib.import_module(module)) if not name.startswith("_")}
        imports |= {name: f"from {module} import {name}" for name in names - _BUILT_IN - sys.stdlib_module_names}
    return imports


def prepare(tests: Tests, head: str) -> dict[str, Any]:
    """`head` is the prompt, where that is the start of the program. The tests keep their own copy of its helpers."""
    tree, entry = ast.parse(tests.source), {tests.entry_point.partition("(")[0]} - {""}
    helpers = [s for s in code_text.statements(head) if not code_text.defined([s]) & entry and not code_text.is_stub(s)]
    outside = code_text.free(tree) - code_text.declared(tree)
    outside -= {name for s in helpers for name in code_text.defined([s]) or code_text.bound(s)}

    # Tests often use `math` without importing it. It is then theirs, whatever the program calls by that name.
    dotted = {n.value.id for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
    imports = {name: f"import {name}" for name in dotted & {*sys.stdlib_module_names, "pytest", "numpy"}}
    imports |= {"np": "import numpy as np"} if "np" in dotted else {}
    tested = _under_test(tree, outside - imports.keys(), entry | _taken_from_solution(tree))
    imports = usual_imports() | imports
    added = [ast.parse(imports[name]).body[0] for name in sorted(outside & imports.keys() - tested)]

    # What pytest or unittest would find, unless the tests call it themselves.
    tree.body = [s for s in tree.body if _holds_a_check(s) or not _RUNNER.search(ast.unparse(s))]
    called = code_text.mentioned(tree)
    collect = [s for s in tree.body if _is_test(s) and not code_text.defined([s]) & called]
    idle = code_text.defined(tree.body) - called - code_text.defined(collect)
    _refuse_unusable(added + [s for s in tree.body if not code_text.defined([s]) & idle], collect, tested)
    return dict(
        head=compile(ast.Module(helpers + added, []), "prompt", "exec"),
        code=compile(ast.fix_missing_locations(_CountChecks().visit(tree)), "tests", "exec", optimize=0),
        tested=sorted(tested), collect=[name for s in collect for name in code_text.defined([s])],
        classes=[s.name for s in helpers + tree.body if isinstance(s, ast.ClassDef)],
    )  # fmt: skip


def _under_test(tree: ast.AST, outside: set[str], named: set[str]) -> set[str]:
    """The names that come from the program. One such as `sum` or `gcd` does only where no other is there to test."""

    def unfamiliar(names: set[str]) -> set[str]:
        return names - _BUILT_IN - usual_imports().keys()

    def least_familiar(names: set[str]) -> set[str]:
        return unfamiliar(names) or names - _BUILT_IN or names

    tested = named | unfamiliar(outside) or least_familiar(outside)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and code_text.free(node.test) <= outside:
            tested |= least_familiar(code_text.free(node.test))
    return tested


def _taken_from_solution(tree: ast.AST) -> set[str]:
    """As in `from solution import add`, or in `import solution` and then `solution.add`."""
    nodes = list(ast.walk(tree))
    names = {a.name for n in nodes if isinstance(n, ast.ImportFrom) and n.module == "solution" for a in n.names}
    aliases = {a.asname or a.name for n in nodes if isinstance(n, ast.Import) for a in n.names if a.name == "solution"}
    names |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) in aliases}
    return names - {"*"}


def _is_test(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        return statement.name.startswith("Test") or any("Test" in ast.unparse(base) for base in statement.bases)
    return any(name.startswith("test") for name in code_text.defined([statement]))


def _called(node: ast.AST | None) -> str:
    """The last name of the function that a call, or a statement that is a call, calls."""
    call = node.value if isinstance(node, ast.Expr) else node
    return ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else ""


def _is_check(node: ast.AST) -> bool:
    """Whether a wrong result can fail this statement. `assert False` is none, but the `if` or `try` around it is."""
    if isinstance(node, ast.Assert):
        return bool(code_text.free(node.test))
    if isinstance(node, ast.With):
        return any(_called(item.context_expr).startswith(("raises", "assert")) for item in node.items)
    if isinstance(node, ast.If | ast.Try):
        branches = node.body + node.orelse + [s for handler in getattr(node, "handlers", []) for s in handler.body]
        return any(map(_always_fails, branches)) and "__name__" not in code_text.free(getattr(node, "test", node))
    return isinstance(node, ast.Expr) and _called(node).startswith("assert")


def _always_fails(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    return isinstance(node, ast.Raise) or _called(node) in ("fail", "exit")


def _holds_a_check(node: ast.AST) -> bool:
    return any(map(_is_check, ast.walk(node)))


class _CountChecks(ast.NodeTransformer):
    """Has each check tell `check` of sandbox_main.py that it runs, and an `assert` also whether it holds."""

    def visit(self, node: ast.AST) -> Any:
        counts = _is_check(node)
        self.generic_visit(node)
        if isinstance(node, ast.Assert):
            node.test = ast.Call(ast.Name("__check__", ast.Load()), [node.test, ast.Constant(counts)], [])
        elif counts:
            return [ast.parse("__check__(True, True)").body[0], node]
        return node


def _refuse_unusable(body: list[ast.stmt], collect: list[ast.stmt], tested: set[str]) -> None:
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple | ast.Lambda | ast.GeneratorExp):
            raise ValueError(f"{ast.unparse(node)!r:.100} cannot fail, since what stands in the brackets is true")
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        modules += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
        for module in {module.partition(".")[0] for module in modules} - {"solution", "__main__"}:
            if not module or not importlib.util.find_spec(module):
                raise ValueError(f"they import `{module}`, which is not installed. The program's name is `solution`")
    for statement in (s.value for s in body if isinstance(s, ast.Expr)):
        values = statement.args if isinstance(statement, ast.Call) and _called(statement) == "print" else [statement]
        if any(isinstance(value, ast.Compare) or _called(value) in ("isclose", "allclose") for value in values):
            raise ValueError(f"{ast.unparse(statement)!r:.100} cannot fail. Write it as an `assert`")
    for function in (s for s in collect if isinstance(s, ast.FunctionDef)):
        given = " ".join(map(ast.unparse, function.decorator_list))
        needed = function.args.args[: len(function.args.args) - len(function.args.defaults)]
        if missing := [arg.arg for arg in needed if arg.arg not in given]:
            raise ValueError(f"{function.name} takes `{missing[0]}`, and pytest's fixtures are not provided")
    if not tested or not any(map(_holds_a_check, body)):
        raise ValueError("they cannot fail, since nothing that runs checks the program. Write an `assert`")
