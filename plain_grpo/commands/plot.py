"""Show one run or several: as a picture of their curves, or as a page that also has their samples and settings.

grpo-plot runs/a runs/b --by tokens --output compare.png
grpo-plot runs/a runs/b --output compare.html

In a picture, runs that differ only in --seed become one line, their mean, in a band from the lowest to the highest.
Runs whose code or data differ are never averaged. Each line is named by the settings that set it apart.
"""

import argparse
import math
from pathlib import Path

from plain_grpo.console import printable
from plain_grpo.errors import UserError
from plain_grpo.logs.curves import AXES, draw_runs
from plain_grpo.logs.page import write_page
from plain_grpo.run import migrations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--by", choices=AXES, default="step", help="the x axis (default: step)")
    parser.add_argument(
        "--output", type=Path, default=Path("compare.png"), help="a picture, or FILE.html (default: compare.png)"
    )
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="a panel for each of these, in place of the usual ones"
    )
    parser.add_argument("--steps", nargs=2, type=int, metavar=("FIRST", "LAST"), help="a page gets only their samples")
    parser.add_argument("--problems", nargs="+", default=[], metavar="ID", help="a page gets only their samples")
    args = parser.parse_args()
    try:
        if args.steps and args.steps[0] > args.steps[1]:
            raise UserError("--steps takes the first step and then the last.")
        if args.output.suffix.lower() in (".html", ".htm"):
            steps = args.steps or (0, math.inf)
            write_page(args.runs, args.output, args.by, args.metrics, steps, args.problems, migrations.read_samples)
        elif args.steps or args.problems:
            raise UserError("--steps and --problems choose a page's samples. Pass --output FILE.html.")
        else:
            draw_runs(args.runs, args.output, args.by, args.metrics)
    except (UserError, OSError, ValueError) as error:
        raise SystemExit(printable(f"error: {error}")) from None
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
