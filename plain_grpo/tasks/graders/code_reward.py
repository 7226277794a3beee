"""The reward `code`: 1 if the completion's Python passes all of its row's tests."""

import __future__

import ast
import os
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from plain_grpo import console, parallel
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks.graders import code_text, sandbox
from plain_grpo.tasks.graders.code_tests import Tests, parsed_cell, prepare, tests_of, usual_imports
from plain_grpo.tasks.graders.sandbox_main import agree
from plain_grpo.tasks.rows import cell_at, place_of, rows_in
from rewards import Text, text_of
from rollout import Row

FAILURES = ("wrong", "error", "timeout", "no_code")
_DECIMAL = re.compile(r"[-+]?(?:\d*\.\d+(?:e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)


def load(cfg: Config, rows: list[Row]) -> Callable:
    """Check the rows' tests and the sandbox, and make the reward."""
    heads = {}  # a reward is given the prompt inside its template, so HumanEval's heads are kept from here
    for number, row in enumerate(console.bar("checking the tests", rows), 1):
        try:
            with warnings.catch_warnings(action="ignore"):  # compiling warns of such things as "\d"
                tests = tests_of(row)
                if tests and tests.entry_point and not tests.is_leetcode:
                    heads[tests.source] = _head_in(text_of(row["prompt"]), tests.entry_point)
                if tests and tests.source:
                    prepare(tests, heads.get(tests.source, ""))
        except (ValueError, SyntaxError) as error:
            place = place_of(row, number)
            raise UserError(f"{place}: the reward `code` cannot use this row's tests: {error}.") from None
    sandbox.check(cfg.code_sandbox)

    def code(
        completions: list[Text], rendered_prompts: list[str], log_metric: Callable, log_extra: Callable, **columns: Any
    ) -> list[float | None]:
        def ending_of(text: Text, prompt: str, row: Row) -> str | None:
            if not (tests := tests_of(row)):
                return None
            return try_reply(code_text.reply_in(text_of(text), prompt), tests, heads.get(tests.source, ""), cfg)

        pool = ThreadPoolExecutor(cores())
        try:
            with warnings.catch_warnings(action="ignore"):
                results = pool.map(ending_of, completions, rendered_prompts, rows_in(columns, len(completions)))
                endings = list(console.bar(f"testing {len(completions)} programs", results, len(completions)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        log_extra("code", endings)
        for failure in FAILURES:
            log_metric(f"code/{failure}", [None if ending is None else ending == failure for ending in endings])
        return [None if ending is None else float(ending == "passed") for ending in endings]

    return code


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // parallel.local_world())


def own_solution(row: Row) -> str | None:
    """The solution that the row was published with, as a completion."""
    if body := cell_at(row, "canonical_solution"):
        return body  # it continues the prompt
    solution = cell_at(row, "code") or next(iter(parsed_cell(row, "solutions", list)), None)
    return f"```python\n{solution}\n```" if solution else None


def _head_in(prompt: str, entry_point: str) -> str:
    """The start of the program: the whole prompt if that is Python, or else its block that opens the function."""
    opening = [block.text for block in code_text.blocks(prompt) if f"def {entry_point}(" in block.text]
    for text in (prompt, *opening):
        if any(isinstance(code_text.parse(text + end), list) for end in ("", "\n pass")):
            return text
    return ""


def try_reply(reply: str, tests: Tests, head: str, cfg: Config) -> str:
    """How it ends: `passed`, or one of FAILURES."""
    with code_text.PARSING:
        calls = prepare(tests, head) if tests.source else None
        program = program_in(reply, calls, head, tests)
    if isinstance(program, str):
        return program
    if calls:
        return sandbox.run(program, calls, "", cfg.code_timeout, cfg.code_sandbox)[0]
    for stdin, expected in tests.cases:
        ending, printed = sandbox.run(program, None, stdin, cfg.code_timeout, cfg.code_sandbox)
        if ending != "passed":
            return ending
        if not same_output(printed, expected):
            return "wrong"
    return "passed"


def program_in(reply: str, calls: dict | None, head: str, tests: Tests) -> sandbox.Program | str:
    """What to run or, if there is nothing, the ending."""
    if calls:
        body = code_text.without_examples(code_text.functions(reply, head, tests.entry_point), set(calls["tested"]))
    else:
        body = [(statement, False) for statement in code_text.script(reply)]
    if not body:
        return "error" if code_text.looks_like_code(reply) else "no_code"
    statements = [statement for statement, _ in body]
    defined = code_text.defined(statements)
    program = sandbox.Program([], classes=tuple(defined.intersection(calls["classes"] if calls else ())))
    if tests.is_leetcode or "Solution" in defined:
        used = code_text.mentioned(*statements)
        program.given = "\n".join(line for name, line in usual_imports().items() if name in used)
    lazy = __future__.annotations.compiler_flag if "from __future__ import annotations" in head + reply else 0
    try:
        for statement, in_an_example in body:
            compiled = compile(ast.Module([statement], []), "solution", "exec", lazy, optimize=0)
            program.statements.append((compiled, in_an_example))
    except RecursionError:
        return "error"
    return program


def same_output(printed: str, expected: str) -> bool:
    """The same words on the same lines. Where a decimal is expected, any number that agrees with it will do."""

    def same_word(word: str, right: str) -> bool:
        is_a_number = _DECIMAL.fullmatch(word) or word.removeprefix("-").isdecimal()
        return word == right or bool(is_a_number and _DECIMAL.fullmatch(right) and agree(float(word), float(right)))

    got, wanted = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    if list(map(len, got)) != list(map(len, wanted)):
        return False
    return got == wanted or all(all(map(same_word, words, right)) for words, right in zip(got, wanted))
