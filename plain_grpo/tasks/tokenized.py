"""A task made ready for one model: prompts as ids, rewards as functions. It is all checked before any weight loads."""

import copy
import hashlib
import importlib
import importlib.util
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from model import GPTConfig
from plain_grpo.checks import check_copy_task, check_episodes, suggest
from plain_grpo.config import Config, as_list
from plain_grpo.console import say
from plain_grpo.engine import run_models
from plain_grpo.engine.weights import Weights, random_weights
from plain_grpo.errors import UserError
from plain_grpo.parallel import rank, world
from plain_grpo.sampling.stop_texts import StopTexts
from plain_grpo.tasks import mixture, splits
from plain_grpo.tasks.episodes import tools
from plain_grpo.tasks.episodes.play import EPISODE_ARGUMENTS, Partner
from plain_grpo.tasks.graders import judges
from plain_grpo.tasks.graders.calls import guarded, load_rewards, name_the_verdict
from plain_grpo.tasks.prompts import make_problems, notice_bare_columns, template_of
from plain_grpo.tasks.rows import FileRow, by_source, checked_prompt, rows_of, source_of
from plain_grpo.tasks.tokenizer import load_tokenizer
from plain_grpo.user_code import forget_edited_files, import_file
from rollout import Problem, Reward, Row, Task, Tokenizer

TASKS = {  # those that --task takes by name: the module that defines each
    "copy": "toy_copy_task",
    "gsm8k": "plain_grpo.tasks.gsm8k",
    "file": "plain_grpo.tasks.splits",
}
NO_REWARD = (
    "there is no reward. Pass --reward_funcs, give the environment a method `get_reward`, or pass a --reference_model "
    "to distil from."
)


@dataclass
class Environment:
    """All that a run learns from. It is not the object that --environment_factory makes for an episode."""

    train: list[Problem]
    test: list[Problem]
    rewards: list[Reward]
    tokenizer: Tokenizer
    architecture: GPTConfig
    folder: Path | None  # where the tokenizer came from; None if it is the task's own
    fingerprint: dict[str, str]  # of the data, so that --resume can tell if it changed
    stop_texts: StopTexts | None = None
    partner: Partner | None = None  # in episodes, what answers the model between turns
    reference: GPTConfig | None = None  # the architecture of --reference_model, or of an adapter that trains on
    final_test: list[Problem] = field(default_factory=list)  # with --keep_best, a test split that only the end scores
    notes: dict[str, dict] = field(default_factory=dict)  # what --selection has noted of each prompt
    split: dict[str, list[str]] = field(default_factory=dict)  # which rows are trained on, and which held out
    sources: list[str] = field(default_factory=list)  # in a mixture, the names of those that are trained on

    @property
    def longest_prompt(self) -> int:
        return max(len(problem.ids) for problem in self.train + self.test + self.final_test)


def load_environment(cfg: Config, device: torch.device, task: Task | None = None, trains: bool = True) -> Environment:
    """Without `trains`, the training prompts are not tokenised, and the environment has none.

    What depends on the rows or the models is settled here, in `cfg` itself: the template, the stops and LoRA's alpha.
    """
    forget_edited_files()
    task = task or load_task(cfg)
    all_train, all_test = _rows(task.train, "train"), _rows(task.test, "test")
    train, for_best = splits.divide(task, all_train, all_test, cfg) if trains else (all_train, [])
    test = all_test[: cfg.test_size] if cfg.eval_every else []
    if not train and not test:
        raise UserError("there are no problems. Pass --data.")
    used = train * trains + for_best + test
    columns = set.intersection(*map(set, used)) if used else set(train[0])
    if cfg.sampler_ranks and rank() < world() - cfg.sampler_ranks:  # it never scores, so it holds no reward model
        device = torch.device("meta")
    rewards = load_rewards(cfg, task.rewards, used, columns | _episode_arguments(cfg), device)
    judges.show_odd_answers(used * bool(cfg.reward_funcs), cfg)
    judges.notice_stored_numbers(used, cfg)
    if "auto" in as_list(cfg.prompt_template):
        _choose_templates(cfg, all_train, all_test)
    for template in as_list(cfg.prompt_template):
        notice_bare_columns(template, columns)

    teacher = _plain_environment(cfg.reference_model, cfg, task) if cfg.reference_model and trains else None
    if teacher:
        more = teachers_stops(teacher.tokenizer, _plain_environment(cfg.model, cfg, task).tokenizer)
        cfg.stop = [*cfg.stop, *(text for text in more if text not in cfg.stop)]
    env = model_environment(cfg, task, columns)
    if env.partner:
        rewards += [guarded(Reward(name, function)) for name, function in env.partner.rewards.items()]
    if cfg.environment_factory and cfg.eval_every and not rewards:
        raise UserError(NO_REWARD)
    if cfg.accuracy_reward is not None and rewards:
        name_the_verdict(cfg.accuracy_reward, cfg.reward_funcs, rewards)
    env.rewards = rewards
    env.train = make_problems(train * trains, "training", cfg, env.tokenizer, env.architecture.context)
    env.test = make_problems(test, "evaluation", cfg, env.tokenizer, env.architecture.context)
    env.sources = mixture.sources_left(cfg, [source_of(problem.row) for problem in env.train])
    env.fingerprint = {
        "data": digest(p.row for p in env.train),
        "eval_data": digest(p.row for p in env.test),
        "split": digest(row["prompt"] for row in all_train),  # of the task as it loads, whatever the template
        "chat_template": digest(p.text for p in env.train),
    }
    if for_best:
        env.final_test = env.test
        env.test = make_problems(for_best, "evaluation", cfg, env.tokenizer, env.architecture.context)
    if cfg.lora_rank and cfg.model:  # a checkpoint then holds only the adapters, and relies on this base
        env.fingerprint["model"] = run_models.digest(cfg.model)
    if adapter := run_models.adapter_of(cfg.model, cfg.lora_rank):
        cfg.lora_alpha = cfg.lora_alpha or adapter.alpha
        env.reference = env.architecture if cfg.beta else None  # with its adapters off, the policy is only the base
    if cfg.reference_model and teacher:
        env.reference = _reference_architecture(cfg, teacher, env)
        env.fingerprint["reference_model"] = run_models.digest(cfg.reference_model)
    trained_on = train if trains and task.test is not task.train else []  # the toy is tested on all of its rows
    env.split = {"train": splits.identities(trained_on, cfg), "held_out": splits.identities(for_best + test, cfg)}
    return env


def _choose_templates(cfg: Config, train: list[Row], test: list[Row]) -> None:
    """One for each source. A source's held-out rows are asked as its training rows are."""
    apart = isinstance(cfg.data, list) and cfg.eval_data
    sources = [*by_source(train).values(), *by_source(test).values()] if apart else []
    sources = sources or list(by_source(train + test).values())
    templates = []
    for rows in sources:
        if (template := template_of(rows[0], cfg)) == "auto":
            template = judges.template_for(rows, cfg)
            if template != "none":
                of = f" of {name}" if (name := source_of(rows[0])) else ""
                say(f"the rewards read a marked answer, and the prompts{of} ask for none: --prompt_template {template}")
        for row in rows:
            if isinstance(row, FileRow) and row.source:  # any other row goes by `cfg`, and a program may use it again
                row.template = template
        templates.append(template)
    cfg.prompt_template = templates if len(set(templates)) > 1 else templates[0]


def _episode_arguments(cfg: Config) -> set[str]:
    if not cfg.plays_episodes:
        return set()
    return EPISODE_ARGUMENTS | ({"environments"} if cfg.environment_factory else set())


def _plain_environment(model: str | None, cfg: Config, task: Task) -> Environment:
    plain = replace(cfg, model=model, interaction=None, tools=[], environment_factory=None)
    return model_environment(replace(plain, chat_template="none", chat_template_kwargs=None), task)


def teachers_stops(teacher: Tokenizer, student: Tokenizer) -> list[str]:
    """A student learns to end where its teacher does. As part of --stop, these stay with its checkpoints."""
    return [teacher.decode([i]) for i in teacher.stop_ids if i not in student.stop_ids]


def _reference_architecture(cfg: Config, theirs: Environment, env: Environment) -> GPTConfig:
    every_id = list(range(env.tokenizer.size))
    if theirs.tokenizer.size != len(every_id) or theirs.tokenizer.decode(every_id) != env.tokenizer.decode(every_id):
        raise UserError(
            f"--reference_model {cfg.reference_model} has another tokenizer than --model, and needs the same."
        )
    if (longest := env.longest_prompt + cfg.max_completion_length) > theirs.architecture.context:
        raise UserError(
            f"--reference_model {cfg.reference_model} has a context of {theirs.architecture.context} tokens, and a "
            f"prompt with its completion has up to {longest}. Lower --max_prompt_length or --max_completion_length."
        )
    return theirs.architecture


def _rows(rows: Iterable[Row], name: str) -> list[Row]:
    """A program may give any sequence of rows, such as a datasets.Dataset."""
    checked = []
    for number, row in enumerate(rows_of(rows)):
        if not isinstance(row, dict) or "prompt" not in row:
            raise UserError(f'row {number} of the task\'s `{name}` is not a dict with a "prompt": {row!r:.200}')
        if not isinstance(row["prompt"], str):
            row = copy.copy(row)
            row["prompt"] = checked_prompt(row["prompt"], f"row {number} of the task's `{name}`")
        checked.append(row)
    return checked


def model_environment(cfg: Config, task: Task, columns: set[str] | None = None) -> Environment:
    """The tokenizer, the architecture and the partner, with no problems and no rewards yet."""
    files = run_models.small_files(cfg.model) if cfg.model else None
    stored = run_models.architecture_of(cfg.model, files, cfg.model_impl) if cfg.model and files else None
    if task.tokenizer and task.architecture:
        folder, tokenizer = None, task.tokenizer
        architecture = stored or task.architecture
        if architecture.vocab_size != task.architecture.vocab_size:
            raise UserError(
                f"--model {cfg.model} is not a model of the {cfg.task} task, which has its own "
                f"{task.architecture.vocab_size} tokens. Add --task gsm8k, or --data with your own file."
            )
    elif cfg.task == "copy":
        raise UserError('these settings have the toy task\'s defaults. For a pretrained model, resolve "task": "file".')
    elif files and stored:
        folder, architecture = files, stored
        tokenizer = load_tokenizer(
            folder, cfg.chat_template, cfg.chat_template_kwargs, cfg.chat_template_date, cfg.stop
        )
    else:
        raise UserError(f"the {cfg.task} task needs --model, and one that has a tokenizer.")
    if tokenizer.size > architecture.vocab_size:
        raise UserError(f"the tokenizer has {tokenizer.size} ids, but the model only {architecture.vocab_size} rows.")
    env = Environment([], [], [], tokenizer, replace(architecture, n_ids=tokenizer.size), folder, {})
    if cfg.plays_episodes:
        check_episodes(cfg)
        env.partner = (
            tools.load_interaction(cfg, columns) if cfg.interaction else tools.load_tools(cfg, tokenizer, folder)
        )
        env.partner.threads = cfg.tool_threads
        if env.partner.schemas and tokenizer.chat:
            env.tokenizer = replace(tokenizer, chat=partial(tokenizer.chat, tools=env.partner.schemas))
        env.partner.tokenizer, env.partner.context = env.tokenizer, env.architecture.context
    pauses_at = env.partner.pauses_at if env.partner else None
    stops = [text for text in cfg.stop if text not in (tokenizer.decode([i]) for i in tokenizer.stop_ids)]
    if stops or pauses_at:
        env.stop_texts = StopTexts(stops, tokenizer.decode, pauses_at)
    return env


def digest(values: Iterable) -> str:
    sha = hashlib.sha256()
    for value in values:
        sha.update(json.dumps(value, sort_keys=True, default=str).encode())
    return sha.hexdigest()


def initial_weights(cfg: Config, env: Environment) -> tuple[GPTConfig, Weights]:
    if not cfg.model:
        return env.architecture, random_weights(env.architecture, cfg.seed)
    return run_models.open_weights(cfg.model, env.architecture, cfg.dtype, cfg.lora_rank)


def task_module(name: str) -> ModuleType:
    """A task's file has two functions: `defaults(cfg)`, which gives its own settings, and `load(cfg)`, its Task."""
    forget_edited_files()
    if name in TASKS:
        return importlib.import_module(TASKS[name])
    if not name.endswith(".py"):
        raise UserError(f"--task {name} is not one of {', '.join(TASKS)}, nor a FILE.py.{suggest(name, TASKS)}")
    module = import_file(Path(name).expanduser().resolve(), "task")
    if missing := [function for function in ("defaults", "load") if not callable(getattr(module, function, None))]:
        raise UserError(f"the task file {name} has no function {missing[0]}(cfg). toy_copy_task.py is an example.")
    return module


def load_task(cfg: Config) -> Task:
    if cfg.task == "copy":
        check_copy_task(cfg)
    if cfg.is_mixture:
        return mixture.load(cfg, load_task)
    task = task_module(cfg.task).load(cfg)
    if not isinstance(task, Task):
        raise UserError(f"`load` in {cfg.task} returned {task!r:.100}, and not a rollout.Task.")
    return task
