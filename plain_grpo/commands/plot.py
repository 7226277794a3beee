"""Draw the curves of a run, or of several on top of each other.

grpo-plot runs/a runs/b --by tokens --output compare.png

Runs that differ only in --seed become one line, their mean, with a band from the lowest to the highest.
"""

import argparse
from pathlib import Path

from plain_grpo.errors import UserError
from plain_grpo.run.curves import AXES, draw_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--by", choices=AXES, default="step", help="the x axis (default: step)")
    parser.add_argument("--output", type=Path, default=Path("compare.png"), help="the picture (default: compare.png)")
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="a panel for each of these, in place of the usual ones"
    )
    args = parser.parse_args()
    try:
        if missing := [run for run in args.runs if not (run / "metrics.jsonl").is_file()]:
            raise UserError(f"{missing[0]} is not a run folder: it has no metrics.jsonl.")
        draw_runs(args.runs, args.output, args.by, args.metrics)
    except (UserError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
