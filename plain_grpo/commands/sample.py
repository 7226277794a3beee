"""Talk to a model, a run or a checkpoint. A run's model is asked as the run asked it, with the same templates.

grpo-sample --model runs/mine/best --prompt "What is 12 * 4?"
grpo-sample --model runs/mine --temperature 0.7                    # a prompt on each line of standard input

Where the template shows columns, a prompt is a row in JSON. Only the answers go to standard output.
"""

import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from plain_grpo import cli, console
from plain_grpo.config import Config, tagged
from plain_grpo.config_files import overridden, with_config
from plain_grpo.engine.weights import load
from plain_grpo.errors import UserError
from plain_grpo.run import migrations, selfcheck
from plain_grpo.run.folder import how_it_was_asked
from plain_grpo.run.state import empty_model, start
from plain_grpo.sampling.sampler import Sampler
from plain_grpo.tasks.episodes.play import play
from plain_grpo.tasks.prompts import cells_shown, make_problems
from plain_grpo.tasks.splits import as_rows
from plain_grpo.tasks.tokenized import initial_weights, load_task, model_environment
from rollout import Row, Task, completion, sampling_at, stream_seed


@dataclass
class SampleConfig(Config):
    # --- sample
    prompt: str | None = None  # unset, each line of standard input is one


_FROM_THE_RUN = (
    "task", "prompt_template", "system_prompt", "chat_template", "chat_template_kwargs", "chat_template_date", "stop",
    "max_completion_length", "max_ones", "prompt_column", "top_k", "top_p", *tagged("episodes"),
)  # fmt: skip
FLAGS = (
    *_FROM_THE_RUN, "config", "model", "prompt", "num_generations", "temperature", "dtype", "device", "model_impl",
    "seed",
)  # fmt: skip
DEFAULTS = dict(task="file", temperature=0.0, num_generations=1)


def as_a_row(prompt: str, cfg: Config) -> tuple[Row, Config]:
    """A template that shows columns needs a row in JSON. Other text is the whole prompt, and takes no template."""
    cells, _ = cells_shown(str(cfg.prompt_template))
    if not cells:
        return {"prompt": prompt}, cfg
    record = None
    with suppress(ValueError, RecursionError):
        record = json.loads(prompt)
    if not isinstance(record, dict):
        console.warn(f"the template shows {', '.join(cells)}. This prompt is no row in JSON, so it is asked as it is")
        return {"prompt": prompt}, replace(cfg, prompt_template="none")
    return as_rows([("the prompt", record)], "the prompt", replace(cfg, reward_funcs=[]))[0], cfg


def load_answerer(flags: dict[str, Any]) -> Callable[[str], list[str]]:
    """`flags` as on the command line. Returns a function from a prompt to its --num_generations answers."""
    flags = with_config(flags, SampleConfig, FLAGS)
    if not flags.get("model"):
        raise UserError("grpo-sample needs --model: a hub id, a model folder, a run folder or a checkpoint.")
    _, run = how_it_was_asked(flags["model"]) or ("", {})
    if "task" in run:
        migrations.follow(run)
    inherited = {name: run[name] for name in _FROM_THE_RUN if name in run}
    cfg, device, backend = start(cli.resolve_as(SampleConfig, DEFAULTS | overridden(inherited, flags)))
    if isinstance(cfg.prompt_template, list):
        console.say("notice: of a mixture's templates, the first is used. --prompt_template names another")
        cfg = replace(cfg, prompt_template=cfg.prompt_template[0])

    # A run's data is not needed, and may be gone. Only a task of another kind can bring a tokenizer of its own.
    task = Task([], []) if cfg.task in ("file", "gsm8k") else load_task(cfg)
    env = model_environment(cfg, task, columns={"prompt"})
    architecture, weights = initial_weights(cfg, env)
    model = load(empty_model(architecture, cfg, device, backend, "sampler"), weights)
    selfcheck.check_sampler(model)
    sampler, turns = Sampler(model, cfg.num_generations, stop=env.stop_texts), count()

    def answer(prompt: str) -> list[str]:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"the prompt has a byte that is not text, at character {error.start + 1}. Use UTF-8."
            ) from error
        if cfg.task == "copy" and prompt not in (row["prompt"] for row in task.train):
            raise UserError(f"the copy task's prompts are the numbers from 1 to {cfg.max_ones}.")
        row, asked = as_a_row(prompt, cfg)
        (problem,) = make_problems([row], "given", asked, env.tokenizer, architecture.context)
        turn = next(turns)
        seeds = [stream_seed(cfg.seed, turn, g) for g in range(cfg.num_generations)]
        sampling = sampling_at(cfg.temperature, env.tokenizer, cfg)
        if env.partner:
            (group,), _ = play(sampler, env.partner, [problem], [seeds], sampling)
        else:
            (samples,) = sampler.generate([problem.ids], [seeds], sampling)
            group = [completion(s, problem, env.tokenizer) for s in samples]
        if not all(c.finished for c in group):
            console.warn(f"an answer was cut off at --max_completion_length {cfg.max_completion_length}")
        return [c.text for c in group]

    return answer


def main() -> None:
    def command() -> None:
        flags = with_config(
            cli.parse(None, __doc__, SampleConfig, FLAGS, DEFAULTS | {"model": None}), SampleConfig, FLAGS
        )
        with redirect_stdout(sys.stderr):
            answer = load_answerer(flags)

        def show(prompt: str) -> None:
            text = "\n---\n".join(answer(prompt))
            console.say(text, escaped=sys.stdout.isatty())

        if flags.get("prompt") is not None:
            return show(flags["prompt"])
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")  # so that a bad byte spoils only its own line
        for number, line in enumerate(sys.stdin, 1):
            try:
                if line.strip():
                    show(line.rstrip("\r\n"))
            except UserError as error:
                console.warn(f"line {number} is not answered: {error}")

    cli.run_command(command)


if __name__ == "__main__":
    main()
