"""Running one Python program that nobody has read: in bubblewrap, and within limits that hold for root too."""

import errno
import json
import marshal
import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import IO

from plain_grpo.errors import UserError

MAX_MEMORY = 2 * 2**30  # bytes of address space
MAX_OUTPUT = 16 * 2**20  # bytes that it may print, and that one file may hold
MAX_DISK = 64 * 2**20  # bytes in all of its files
MAX_THREADS = 64
_TICK = 0.05  # seconds between two looks at a running program
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_PREFIX = os.path.realpath(sys.base_prefix)
_INSIDE = {  # compiled here, once, and not for every program
    f"{__package__}.{name}": compile(Path(__file__).with_name(f"{name}.py").read_text(), name, "exec", optimize=0)
    for name in ("sandbox_channel", "sandbox_main")
}
_START = """
import marshal, sys
job, tests, report = map(int, sys.argv[1:])
with open(job, "rb") as file:
    modules, job = marshal.loads(file.read())
for name, code in modules.items():
    sys.modules[name] = module = type(sys)(name)
    exec(code, vars(module))
module.main(job, tests, report)
"""
_WAY_OUT = (
    "--code_sandbox none runs the model's code without it, with your files and your network in reach, so use that "
    "only in a container that you can throw away."
)
_CAUSES = {  # by what bubblewrap says
    ("RTM_NEWADDR", "uid map"): "AppArmor forbids it user namespaces, as on Ubuntu 24.04. Allow them with "
    "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`.",
    ("namespace", "Failed to make / slave"): "It may not create namespaces. In Docker, start the container with "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`. Elsewhere, enable user namespaces.",
}


@dataclass
class Program:
    statements: list[tuple[CodeType, bool]]  # each with whether it is part of an example, and so may fail
    given: str = ""  # imports that it has without asking
    classes: tuple[str, ...] = ()  # those that the tests define too


def check(kind: str) -> None:
    """Refuse a sandbox in which a right program cannot pass."""
    tests = dict(head="", code="__check__(right, True)", tested=["right"], collect=[])
    ending, _ = run(Program([(compile("right = True", "solution", "exec"), False)]), tests, "", 10.0, kind)
    if ending != "passed":
        raise UserError(f"a right program ends with `{ending}` in the sandbox. {_WAY_OUT}")


def run(program: Program, tests: dict | None, stdin: str, seconds: float, kind: str) -> tuple[str, str]:
    """How it ended (passed, wrong, error or timeout), and what it printed. Without tests, it passes by ending well."""
    packages = [os.path.realpath(path) for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    job = vars(program) | dict(packages=packages, seconds=seconds, memory=MAX_MEMORY, output=MAX_OUTPUT)
    job |= dict(has_tests=bool(tests), filter=None if kind == "none" else _system_call_filter())
    with ExitStack() as stack:

        def file(content: bytes = b"", make: Callable = tempfile.TemporaryFile) -> IO[bytes]:
            made = stack.enter_context(make(buffering=0))
            made.write(content)
            made.seek(0)
            return made

        # The report comes through a pipe, so that a program cannot take back the word that it has started.
        report, to_report = (stack.enter_context(open(fd, mode, 0)) for fd, mode in zip(os.pipe(), ("rb", "wb")))
        os.set_blocking(report.fileno(), False)
        contents = dict(stdin=stdin.encode(errors="replace"), stdout=b"", stderr=b"")
        streams = {name: file(content, tempfile.NamedTemporaryFile) for name, content in contents.items()}
        fds = [file(marshal.dumps((_INSIDE, job))).fileno(), file(marshal.dumps(tests)).fileno(), to_report.fileno()]
        command, info = [_PYTHON, "-S", "-B", "-P", "-c", _START, *map(str, fds)], None
        if kind == "none":
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        else:
            folder, info = "/tmp", file()
            command = [*_bubblewrap(packages, streams), "--info-fd", str(info.fileno()), *command]
            fds.append(info.fileno())
        environment = dict(
            HOME=folder, TMPDIR=folder, LD_LIBRARY_PATH=f"{_PREFIX}/lib", PYTHONHASHSEED="0", PYTHONUTF8="1",
            OMP_NUM_THREADS="1",
        )  # fmt: skip
        process = subprocess.Popen(
            command, stdin=streams["stdin"], stdout=streams["stdout"], stderr=streams["stderr"], pass_fds=fds,
            cwd=folder, env=environment, start_new_session=True,
        )  # fmt: skip
        stopped = _supervise(process, info, seconds)
        reported, printed, complaint = report.read(1000) or b"", _text(streams["stdout"]), _text(streams["stderr"])

    if not reported.startswith(b"started"):
        cause = next((f"{text} " for signs, text in _CAUSES.items() if any(s in complaint for s in signs)), "")
        raise UserError(
            f"the sandbox for the reward `code` did not start ({complaint.strip()[-500:]}). {cause}{_WAY_OUT}"
        )
    if stopped or process.returncode == -signal.SIGXCPU:
        return stopped or "timeout", printed
    if tests is None:
        return "error" if process.returncode else "passed", printed
    return reported.removeprefix(b"started ").decode() or "error", printed


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _supervise(process: subprocess.Popen, info: IO[bytes] | None, seconds: float) -> str | None:
    """Wait until nothing of the program is left. If a limit had to stop it, that is its ending."""
    waiter = threading.Thread(target=process.wait, daemon=True)  # `wait` with a time limit would add delays of its own
    waiter.start()
    pid, asleep = None if info else process.pid, 0.0
    try:
        while True:
            waiter.join(_TICK)
            if not waiter.is_alive():
                return None
            if info and not pid:
                with suppress(ValueError):  # bubblewrap has not written it yet
                    pid = json.loads(os.pread(info.fileno(), 4096, 0))["child-pid"]
            busy, cpu_seconds, threads = _usage(pid)
            asleep += 0 if busy else _TICK  # waiting for a core does not count, so a busy machine changes no reward
            if threads > MAX_THREADS or (info and _disk_used(pid) > MAX_DISK):
                return "error"
            if cpu_seconds > seconds or asleep > 3 * seconds + 1:
                return "timeout"
    finally:
        with suppress(ProcessLookupError, PermissionError):
            if not info:
                os.killpg(process.pid, signal.SIGKILL)
            elif waiter.is_alive():
                os.kill(pid or process.pid, signal.SIGKILL)
        waiter.join()


def _usage(pid: int | None) -> tuple[bool, float, int]:
    """Of the process and its child: whether any thread has work to do, their CPU time, and the most threads in one.

    Without /proc, sandbox_main.py's limits remain.
    """

    def status(folder: Path) -> list[bytes]:
        return (folder / "stat").read_bytes().rpartition(b")")[2].split()

    busy, ticks, threads = False, 0, 0
    with suppress(OSError):  # a thread or a process may end while it is read
        for member in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]:
            fields = status(Path(f"/proc/{member}"))
            ticks, threads = ticks + int(fields[11]) + int(fields[12]), max(threads, int(fields[17]))
            busy = busy or any(status(thread)[0] in b"RD" for thread in Path(f"/proc/{member}/task").iterdir())
    return busy, ticks / os.sysconf("SC_CLK_TCK"), threads


def _disk_used(pid: int | None) -> int:
    """Before 0.7, bubblewrap cannot limit the size of /tmp itself."""
    with suppress(OSError):
        if os.path.islink(f"/proc/{pid}/root/dev/null"):  # until then, it still has the machine's own /tmp
            return shutil.disk_usage(f"/proc/{pid}/root/tmp").used
    return 0


@cache
def _limits_the_size(bwrap: str) -> bool:
    return "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout


def _bubblewrap(packages: list[str], streams: dict[str, IO[bytes]]) -> list[str]:
    """The program sees Python and its libraries, read-only, and an empty /tmp.

    It has no /proc, which cannot be mounted in a GPU's container. It has no real device either: root owns those, and
    could change their permissions for the whole machine.
    """
    if not (bwrap := shutil.which("bwrap")):
        raise UserError(
            "the reward `code` runs the model's programs in bubblewrap, which is missing. It needs Linux, and "
            f"`apt-get install bubblewrap` or `conda install -c conda-forge bubblewrap`. {_WAY_OUT}"
        )
    command = [os.path.abspath(bwrap), "--unshare-all", "--die-with-parent", "--new-session", "--as-pid-1"]
    command += ["--size", str(MAX_DISK)] * _limits_the_size(bwrap)
    command += ["--tmpfs", "/tmp", "--chdir", "/tmp", "--cap-drop", "ALL"]
    libraries = [f"{prefix}/{lib}" for prefix in ("", "/usr", "/usr/local", _PREFIX) for lib in ("lib", "lib64")]
    for path in dict.fromkeys([*libraries, "/etc/ld.so.cache", "/etc/alternatives", _PYTHON, *packages]):
        command += ["--ro-bind-try", path, path]
    for name, file in streams.items():
        command += ["--bind", file.name, f"/dev/{name}"]
    return [*command, "--symlink", "/tmp/.null", "/dev/null", "--remount-ro", "/"]


# The system calls that a program may not make, with their numbers on (x86-64, ARM64).
_CLONE = (56, 220)  # allowed for a thread, and refused for a process
_REFUSED = dict(
    fork=(57, None), vfork=(58, None), clone3=(435, 435),  # libc then falls back on clone, whose flags a filter can see
    unshare=(272, 97), memfd_create=(319, 279), memfd_secret=(447, 447), shmget=(29, 194), semget=(64, 190),
    msgget=(68, 186), io_uring_setup=(425, 425),  # each of these gives memory that no limit counts
    add_key=(248, 217), request_key=(249, 218), keyctl=(250, 219),  # the user's keys are in no namespace
)  # fmt: skip


@cache
def _system_call_filter() -> bytes:
    """A seccomp filter that keeps the program to one process. RLIMIT_NPROC would not bind root.

    With one process, the limits on memory and CPU time are those of the whole program.
    """
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise UserError(f"the sandbox for the reward `code` runs on Linux, on x86-64 and ARM64. {_WAY_OUT}")
    column = ("x86_64", "aarch64").index(platform.machine())
    load, if_equal, if_at_least, if_bit, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.ENOSYS)
    # An instruction is (operation, how many to skip if true, how many if false, value).
    rules = [(load, 0, 0, 4), (if_equal, 1, 0, (0xC000003E, 0xC00000B7)[column]), refuse]  # another architecture
    rules += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # the x32 numbers of the same calls
    for numbers in _REFUSED.values():
        if number := numbers[column]:
            rules += [(if_equal, 0, 1, number), refuse]
    rules += [(if_equal, 0, 3, _CLONE[column]), (load, 0, 0, 16), (if_bit, 1, 0, 0x10000), refuse]  # CLONE_THREAD
    return b"".join(struct.pack("HBBI", *rule) for rule in [*rules, allow])
