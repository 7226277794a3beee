"""Running one Python program that nobody has read: in bubblewrap, and within limits that hold for root too."""

import errno
import json
import marshal
import os
import platform
import secrets
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import IO

from plain_grpo.errors import UserError

MAX_MEMORY = 2 * 2**30  # bytes of address space
MAX_OUTPUT = 16 * 2**20  # bytes that it may print, and that one file may hold
MAX_DISK = 64 * 2**20  # bytes in all of its files
MAX_THREADS = 64
_TICK = 0.05  # seconds between two looks at a running program
_MAIN = Path(__file__).with_name("sandbox_main.py").read_text()
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_PREFIX = os.path.realpath(sys.base_prefix)
_WAY_OUT = (
    "It needs Linux and bubblewrap 0.7 or later: `apt-get install bubblewrap`, or `conda install -c conda-forge "
    "bubblewrap`. A container must allow it to create namespaces. --code_sandbox none runs the model's code without "
    "it, with your files and your network in reach, so use that only in a container that you can throw away."
)


@dataclass
class Program:
    statements: list[tuple[CodeType, bool]]  # each with whether it is part of an example, and so may fail
    tests: CodeType | None = None  # without them it runs as a script
    protected: tuple[str, ...] = ()  # built-in names that the tests use, and that the program cannot redefine for them


def check(kind: str) -> None:
    """Refuse a sandbox in which a right program cannot pass."""
    ending, _ = run(Program([], compile("assert True", "tests", "exec")), "", 10.0, kind)
    if ending != "passed":
        raise UserError(f"an empty program ends with `{ending}` in the sandbox. {_WAY_OUT}")


def run(program: Program, stdin: str, seconds: float, kind: str) -> tuple[str, str]:
    """How it ended (passed, wrong, error or timeout), and what it printed. A script passes by ending normally."""
    token = secrets.token_hex(16)  # it vouches for the tests' result, which an exit status or a message cannot
    packages = [os.path.realpath(path) for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    job = vars(program) | dict(token=token, packages=packages, seconds=seconds, memory=MAX_MEMORY, output=MAX_OUTPUT)
    with ExitStack() as stack:

        def file(content: bytes = b"") -> IO[bytes]:
            made = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            made.write(content)
            made.seek(0)
            return made

        # The report comes through a pipe, so that a program cannot take back the word that it has started.
        report, to_report = (stack.enter_context(open(fd, mode, 0)) for fd, mode in zip(os.pipe(), ("rb", "wb")))
        os.set_blocking(report.fileno(), False)
        output, errors, info = file(), file(), file()
        fds = [file(marshal.dumps(job)).fileno(), to_report.fileno()]
        command = [_PYTHON, "-S", "-B", "-P", "-c", _MAIN, *map(str, fds)]
        if kind == "none":
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        else:
            folder, rules = "/tmp", file(_system_call_filter())
            wrapper = [*_bubblewrap(packages), "--seccomp", str(rules.fileno()), "--info-fd", str(info.fileno())]
            command = wrapper + command
            fds += [rules.fileno(), info.fileno()]
        environment = dict(
            HOME=folder, TMPDIR=folder, LD_LIBRARY_PATH=f"{_PREFIX}/lib", PYTHONHASHSEED="0", PYTHONUTF8="1",
            OMP_NUM_THREADS="1",
        )  # fmt: skip
        process = subprocess.Popen(
            command, stdin=file(stdin.encode(errors="replace")), stdout=output, stderr=errors, pass_fds=fds, cwd=folder,
            env=environment, start_new_session=True,
        )  # fmt: skip
        stopped = _supervise(process, None if kind == "none" else info, seconds)
        reported, printed, complaint = report.read(1000) or b"", _text(output), _text(errors)

    if not reported.startswith(b"started"):
        raise UserError(f"the sandbox for the reward `code` did not start ({complaint.strip()[-500:]}). {_WAY_OUT}")
    if stopped or process.returncode == -signal.SIGXCPU:
        return stopped or "timeout", printed
    if program.tests is None:
        return "error" if process.returncode else "passed", printed
    return next((word for word in ("passed", "wrong") if f"{token} {word}".encode() in reported), "error"), printed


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
            if threads > MAX_THREADS:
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
    """Whether it has work to do, its CPU time and its threads. Without /proc, sandbox_main.py's limits remain."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False, 0.0, 1
    return fields[0] in b"RD", (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[17])


def _bubblewrap(packages: list[str]) -> list[str]:
    """The program sees Python and its libraries, read-only, and an empty /tmp."""
    if not (bwrap := shutil.which("bwrap")):
        raise UserError(f"the reward `code` runs the model's programs in bubblewrap, which is missing. {_WAY_OUT}")
    command = [os.path.abspath(bwrap), "--unshare-all", "--die-with-parent", "--new-session", "--as-pid-1"]
    command += ["--cap-drop", "ALL", "--size", str(MAX_DISK), "--tmpfs", "/tmp", "--chdir", "/tmp", "--proc", "/proc"]
    libraries = [f"{prefix}/{lib}" for prefix in ("", "/usr", "/usr/local", _PREFIX) for lib in ("lib", "lib64")]
    for path in dict.fromkeys([*libraries, "/etc/ld.so.cache", "/etc/alternatives", _PYTHON, *packages]):
        command += ["--ro-bind-try", path, path]
    # No real device: root owns them, and could change their permissions for the whole machine.
    links = dict(stdin="/proc/self/fd/0", stdout="/proc/self/fd/1", stderr="/proc/self/fd/2", null="/tmp/.null")
    for name, target in links.items():
        command += ["--symlink", target, f"/dev/{name}"]
    return [*command, "--remount-ro", "/proc", "--remount-ro", "/"]


# The system calls that a program may not make, with their numbers on (x86-64, ARM64).
_CLONE = (56, 220)  # allowed for a thread, and refused for a process
_REFUSED = dict(
    fork=(57, None), vfork=(58, None), clone3=(435, 435),  # libc then falls back on clone, whose flags a filter can see
    unshare=(272, 97), memfd_create=(319, 279), memfd_secret=(447, 447), shmget=(29, 194), semget=(64, 190),
    msgget=(68, 186), io_uring_setup=(425, 425),  # each of these gives memory that no limit counts
    add_key=(248, 217), request_key=(249, 218), keyctl=(250, 219),  # the user's keys are in no namespace
)  # fmt: skip


def _system_call_filter() -> bytes:
    """A seccomp filter that keeps the program to one process. RLIMIT_NPROC would not bind root.

    With one process, the limits on memory and CPU time are those of the whole program.
    """
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise UserError(f"the sandbox for the reward `code` runs on x86-64 and ARM64. {_WAY_OUT}")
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
