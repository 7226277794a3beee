"""Writing curves.png and report.html during a run. Each takes seconds of pure Python, so a thread would stall it."""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plain_grpo import console
from plain_grpo.logs import curves, page

CURVES, PAGE = b"c", b"p"


def draw(folder: Path, read_samples: Callable, wanted: bytes = CURVES + PAGE) -> None:
    if PAGE in wanted:
        page.write_page([folder], folder / "report.html", read_samples=read_samples)
    if CURVES in wanted:
        curves.draw_runs([folder], folder / "curves.png")


@dataclass
class Drawing:
    """A process that draws whatever it is asked for. It ends with its input, so it never outlives the run.

    It is no worker of a pool, which would run the user's program again as it starts.
    """

    folder: Path
    read_samples: Callable
    _process: subprocess.Popen | None = None

    def ask_for(self, wanted: bytes) -> None:
        if self._process is None:
            reader = f"{self.read_samples.__module__}:{self.read_samples.__name__}"
            line = [sys.executable, "-P", "-m", __name__, str(self.folder), reader]
            path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
            env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
            pipes: dict = dict(stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
            self._process = subprocess.Popen(line, env=env, start_new_session=True, **pipes)  # Ctrl-C is not for it
        assert self._process.stdin
        try:
            self._process.stdin.write(wanted)
        except OSError:
            console.warn(f"the process that draws {self.folder / 'curves.png'} has ended. Another takes over.")
            self.close()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError), self._process:
                self._process = None
            for half_written in (".curves.png", ".report.html"):
                (self.folder / half_written).unlink(missing_ok=True)


if __name__ == "__main__":
    while requests := os.read(0, 4096):  # those that came during a drawing count as one
        draw(Path(sys.argv[1]), pkgutil.resolve_name(sys.argv[2]), requests)
