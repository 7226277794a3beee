"""Redrawing curves.png while a run goes on. It takes seconds of pure Python, so a thread would stall the run too."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plain_grpo.base import parallel
from plain_grpo.run import curves


@dataclass
class Drawing:
    """A process that draws whenever it is sent a byte. It ends with its input, so it never outlives the run."""

    folder: Path
    _process: subprocess.Popen | None = None

    def redraw(self) -> None:
        if self._process is None:
            line = [sys.executable, "-P", "-m", __name__, str(self.folder)]
            path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
            env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
            pipes: dict = dict(stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
            self._process = subprocess.Popen(line, env=env, start_new_session=True, **pipes)  # Ctrl-C is not for it
        assert self._process.stdin
        try:
            self._process.stdin.write(b".")
        except OSError:
            parallel.warn(f"the process that draws {self.folder / 'curves.png'} has ended. Another takes over.")
            self.close()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError), self._process:
                self._process = None
            (self.folder / ".curves.png").unlink(missing_ok=True)


if __name__ == "__main__":
    while os.read(0, 4096):  # requests that came during a drawing count as one
        curves.draw_runs([Path(sys.argv[1])], Path(sys.argv[1], "curves.png"))
