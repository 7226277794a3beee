"""What runs inside the sandbox: it sets the limits, runs the program and then the tests, and reports.

sandbox.py passes this file's text to a fresh Python, so it imports nothing of ours, and little else.
"""

import gc
import marshal
import os
import random
import resource
import site
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, ModuleType

SCALARS = {int, float, complex, bool, str, bytes, type(None)}
CONTAINERS = {list, tuple, dict, set, frozenset}
NOT_DATA = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType, GeneratorType)
UNLIKE = [
    (object(), object()), (True, False), (7, 8), (0.5, 1.5), ("a", "b"), ([7], [8]), ((7,), (8,)), ({7}, {8}),
    ({7: 7}, {8: 8}),
]  # fmt: skip


def equals_everything(value: object) -> bool:
    """Whether it claims to equal, or to be next to, both of two values that differ."""
    for same in (lambda other: value == other, lambda other: abs(value - other) < 1e-3):
        for a, b in UNLIKE:
            try:
                if same(a) and same(b):
                    return True
            except Exception:  # an honest object need not be comparable with these
                pass
    return False


def honest(result: object) -> object:
    """The tests' values pass through here. One that holds an object that equals everything, at any depth, is wrong."""
    seen, waiting = {}, [result]
    while waiting:
        value = waiting.pop()
        if type(value) in SCALARS or id(value) in seen or issubclass(type(value), NOT_DATA):
            continue
        seen[id(value)] = value
        if type(value) not in CONTAINERS and equals_everything(value):
            raise AssertionError("an object that equals everything")
        waiting += gc.get_referents(value)
        if type(value).__name__ == "ndarray" and value.dtype == object:  # type: ignore[attr-defined]
            waiting.append(value.tolist())  # type: ignore[attr-defined]
    return result


def set_limits(job: dict) -> None:
    limits = {resource.RLIMIT_FSIZE: job["output"], resource.RLIMIT_NOFILE: 256, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":  # macOS refuses it
        limits[resource.RLIMIT_AS] = job["memory"]
    for name, limit in limits.items():
        resource.setrlimit(name, (limit, limit))
    seconds = int(job["seconds"]) + 1
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))  # in case sandbox.py cannot watch


def run_statements(job: dict, names: dict) -> None:
    for statement, in_an_example in job["statements"]:
        try:
            exec(statement, names)
        except (NameError, EOFError, FileNotFoundError) as error:  # it misses an example's input, or what that gave
            if not in_an_example and (job["tests"] is None or isinstance(error, FileNotFoundError)):
                raise
        except (MemoryError, OSError):  # it has met a limit
            raise
        except Exception:
            if not in_an_example:
                raise


def main() -> None:
    job_file, report = map(int, sys.argv[1:])
    with open(job_file, "rb") as file:
        job = marshal.loads(file.read())
    set_limits(job)
    del sys.argv[1:]
    sys.path += job["packages"]
    site.setquit()
    random.seed(0)
    module = ModuleType("solution" if job["tests"] else "__main__")
    sys.modules[module.__name__], names = module, vars(module)
    write, leave = os.write, os._exit
    write(report, b"started")

    run_statements(job, names)
    if job["tests"] is None:
        return
    if names.keys() & set(job["protected"]):
        names = {name: value for name, value in names.items() if name not in job["protected"]}
    names["__honest__"] = honest
    try:
        exec(job["tests"], names)
        result = "passed"
    except AssertionError:
        result = "wrong"
    write(report, f"{job['token']} {result}".encode())
    leave(0)  # without waiting for the program's threads


if __name__ == "__main__":
    main()
