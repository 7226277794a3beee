"""The control for brevity: what would a model score if the answers that were cut off could go on?

python -m studies.long_budget --evaluation runs/test --tokens 768

It takes the first model of a folder that grpo-evaluate wrote, and continues each of its greedy answers that ran out of
tokens. Greedy decoding would write the others again as they are, so this equals a whole evaluation with the long
budget, in a fraction of the time. The result goes into that folder, as long_budget.json.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from plain_grpo import cli
from plain_grpo.commands.evaluate import EvalConfig, paired
from plain_grpo.engine.generation import make_sampler
from plain_grpo.errors import UserError
from plain_grpo.files import read_json
from plain_grpo.run.folder import read_log
from plain_grpo.run.held_out import Scores, by_problem, interval
from plain_grpo.run.state import load_model, start
from plain_grpo.tasks.tokenized import load_environment
from rewards import is_correct
from rollout import sampling_at


@dataclass
class Flags:
    evaluation: str = "runs/test"  # the --output_dir of grpo-evaluate
    tokens: int = 768  # the long budget


def measures(rows: list[dict]) -> Scores:
    """As grpo-evaluate's, from the lines of samples.jsonl."""
    return dict(
        strict=[is_correct(row["completion"], row["answer"]) for row in rows],
        lenient=[is_correct(row["completion"], row["answer"], strict=not row["finished"]) for row in rows],
        truncated=[not row["finished"] for row in rows],
        length=[len(row["completion_ids"]) for row in rows],
    )


def continue_answers(flags: Flags) -> None:
    folder = Path(flags.evaluation)
    if not (folder / "evaluation.json").is_file():
        raise UserError(f"{folder} has no evaluation.json. Run grpo-evaluate with --output_dir {folder} first.")
    settings = read_json(folder / "evaluation.json")["settings"]
    names, short = settings["model"], settings["max_completion_length"]
    if flags.tokens <= short:
        raise UserError(f"--tokens must be above the evaluation's own budget of {short}.")
    cfg, device, backend = start(cli.resolve_as(EvalConfig, settings | {"model": names[0], "eval_every": 1}))
    env = load_environment(cfg, device, trains=False)
    if env.partner or env.stop_texts:
        raise UserError("this study cannot continue episodes, or answers that end at a --stop text.")

    # The greedy answers of every model, one model after another.
    rows = [row for row in read_log(folder / "samples.jsonl") if row["kind"] == "greedy"]
    by_model = [rows[i : i + len(env.test)] for i in range(0, len(rows), len(env.test))]
    cut_off = [row for row in by_model[0] if not row["finished"]]
    print(f"continuing {len(cut_off)} of {len(env.test)} answers")

    longer = replace(cfg, max_completion_length=flags.tokens)
    fitted, model = load_model(longer, env, device, backend, "sampler", ("sample",))
    greedy = replace(sampling_at(0, env.tokenizer, fitted), max_new_tokens=flags.tokens - short)
    prompts = [row["prompt_ids"] + row["completion_ids"] for row in cut_off]
    rests = make_sampler(model, fitted, env.longest_prompt, None).generate(prompts, [[0]] * len(prompts), greedy)
    for row, (rest,) in zip(cut_off, rests):
        ids = row["completion_ids"] + rest.ids
        text = env.tokenizer.decode([i for i in ids if i not in env.tokenizer.stop_ids])
        row.update(completion_ids=ids, completion=text, finished=rest.finished)

    first, *others = (by_problem(measures(rows), env, cfg, "strict") for rows in by_model)
    results = {names[0]: {f"greedy {name}": interval(name, values) for name, values in first.items()}}
    for model_name, other in zip(names[1:], others):  # each with its short budget, minus the first with the long one
        differences = paired(first, other)
        results[f"paired difference: {model_name}"] = {f"greedy {n}": differences[n] for n in ("strict", "lenient")}
    summary = dict(max_completion_length=flags.tokens, problems=len(env.test), results=results)
    (folder / "long_budget.json").write_text(json.dumps(summary, indent=2) + "\n")
    for label, column in results.items():
        print(label, *("  {}: {:.3f} [{:.3f}, {:.3f}]".format(name, *x) for name, x in column.items()), sep="\n")


if __name__ == "__main__":
    cli.run_command(lambda: continue_answers(Flags(**cli.parse(None, __doc__, Flags))))
