"""What runs inside the sandbox: it sets the limits, and runs the program and, in a process of their own, the tests.

sandbox.py passes this file and sandbox_channel.py to a fresh Python, so they import nothing else of ours.
"""

import builtins
import ctypes
import marshal
import os
import random
import resource
import site
import sys
from collections.abc import Callable, Iterator
from itertools import product
from types import ModuleType
from typing import Any, NoReturn

from plain_grpo.tasks.graders.sandbox_channel import Channel, plain

PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 4, 22, 38


def prctl(option: int, value: int, address: int = 0) -> None:
    if ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, address, 0, 0))):
        raise OSError(f"prctl({option}) failed")


def set_limits(job: dict) -> None:
    limits = {resource.RLIMIT_FSIZE: job["output"], resource.RLIMIT_NOFILE: 256, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":  # macOS refuses it
        limits[resource.RLIMIT_AS] = job["memory"]
    for name, limit in limits.items():
        resource.setrlimit(name, (limit, limit))
    seconds = int(job["seconds"]) + 1
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))  # in case sandbox.py cannot watch
    if job["filter"]:
        rules = ctypes.create_string_buffer(job["filter"])
        header = (ctypes.c_ulong * 2)(len(job["filter"]) // 8, ctypes.addressof(rules))
        prctl(PR_SET_NO_NEW_PRIVS, 1)
        prctl(PR_SET_SECCOMP, 2, ctypes.addressof(header))


def new_module(name: str) -> dict:
    sys.modules[name] = module = ModuleType(name)
    return vars(module)


def run_program(job: dict, names: dict) -> None:
    exec(job["given"], vars(builtins))  # not among its own names, so that `gcd` is not taken for its solution
    for statement, in_an_example in job["statements"]:
        try:
            exec(statement, names)
        except (NameError, EOFError, FileNotFoundError) as error:  # it misses an example's input, or what that gave
            if not in_an_example and (not job["has_tests"] or isinstance(error, FileNotFoundError)):
                raise
        except (MemoryError, OSError):  # it has met a limit
            raise
        except (Exception, SystemExit):
            if not in_an_example:
                raise


def serve(job: dict, fds: tuple[int, int]) -> NoReturn:
    """The program's side: run it, hand over its names, and answer the tests' calls until they end."""
    channel = Channel(fds, new_module("solution"), job["classes"], guarded=False)
    try:
        run_program(job, channel.names)
        channel.send("returned", sys.modules["solution"], [])
        while True:
            channel.answer(channel.receive())
    finally:
        os._exit(1)  # without waiting for its threads


def run_tests(tests: dict, channel: Channel, report: int) -> NoReturn:
    """The tests' side. They pass if they took a name from the program, a check ran, and none failed."""
    names, checks = channel.names, 0

    def end(word: str) -> NoReturn:
        os.write(report, word.encode())
        os._exit(0)

    def check(holds: Any, counts: bool) -> bool:
        nonlocal checks
        checks += counts
        return bool(holds) or end("wrong")  # at once, so that no `except` can hide it

    try:
        program = channel.unpack(channel.receive(), [])
        exec(tests["head"], names)
        theirs = {name: getattr(program, name) for name in tests["tested"] if hasattr(program, name)}
        new_module("solution").update(theirs)
        names.update(theirs, __check__=check, __agree__=agree)
        try:
            exec(tests["code"], names)
        except SystemExit as leaving:
            assert not leaving.code
        for test in collected([names[name] for name in tests["collect"]]):
            if hasattr(result := test(), "__await__"):
                __import__("asyncio").run(result)
    except BaseException as error:  # pytest's Failed is no Exception
        end("wrong" if isinstance(error, AssertionError) or type(error).__name__ == "Failed" else "error")
    end("error" if not theirs else "passed" if checks else "wrong")


def collected(found: list) -> Iterator[Callable]:
    """A call for each case of these test functions and classes, as pytest and unittest would make it."""
    for test in found:
        if isinstance(test, type) and hasattr(test, "assertEqual"):
            unittest = sys.modules["unittest"]
            outcome = unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult())
            assert not outcome.failures
            if outcome.errors:
                raise RuntimeError
        elif isinstance(test, type):
            for name in (name for name in dir(test) if name.startswith("test")):
                instance = test()
                yield from collected([getattr(instance, n) for n in ("setup_method", name) if hasattr(instance, n)])
        else:
            tables = [cases(*mark.args) for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
            for parts in product(*tables):
                yield lambda test=test, parts=parts: test(**{k: v for part in parts for k, v in part.items()})


def cases(names: str | list[str], rows: list) -> list[dict]:
    """Of pytest.mark.parametrize."""
    keys = names.replace(",", " ").split() if isinstance(names, str) else names
    alone = isinstance(names, str) and len(keys) == 1
    return [dict(zip(keys, row.values if hasattr(row, "marks") else [row] if alone else row)) for row in rows]


def agree(got: Any, expected: Any) -> bool:
    """With a value from JSON, where a tuple is a list and a key is text. A decimal may be off by 1e-6."""
    got = got.tolist() if type(got).__name__ == "ndarray" else got
    got = got if type(got) is bool or plain(got) is None else plain(got)
    if isinstance(expected, list):
        return isinstance(got, list | tuple) and len(got) == len(expected) and all(map(agree, got, expected))
    if isinstance(expected, dict) and isinstance(got, dict):
        got = {str(key): value for key, value in got.items()}
        return got.keys() == expected.keys() and all(agree(got[key], expected[key]) for key in got)
    if isinstance(expected, float) and isinstance(got, int | float) and abs(expected) < float("inf"):
        return abs(got - expected) <= 1e-6 * max(1, abs(expected))
    return got == expected


def main(job: dict, tests_file: int, report: int) -> None:
    del sys.argv[1:]
    sys.path += job["packages"]
    sys.set_int_max_str_digits(0)  # a right program may print 2000!
    site.setquit()
    if not job["has_tests"]:
        random.seed(0)
        set_limits(job)
        os.write(report, b"started ")
        return run_program(job, new_module("__main__"))

    if sys.platform == "linux":  # so that the program cannot read this process's memory or open its files
        prctl(PR_SET_DUMPABLE, 0)
    (from_tests, to_program), (from_program, to_tests) = os.pipe(), os.pipe()
    is_the_program = os.fork() == 0
    random.seed(is_the_program)  # two streams, or the program would know what the tests draw
    set_limits(job)
    for fd in (tests_file, report, from_program, to_program) if is_the_program else (from_tests, to_tests):
        os.close(fd)
    if is_the_program:
        serve(job, (from_tests, to_tests))
    os.write(report, b"started ")
    with open(tests_file, "rb") as file:  # only now, so that the program's memory has never held them
        tests = marshal.load(file)
    run_tests(tests, Channel((from_program, to_program), new_module("__main__"), job["classes"], True), report)
