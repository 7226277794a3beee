"""Every setting. A field is a flag, its value the default and its comment the help.

Config inherits the settings that the core reads: those of grpo.Objective, and of rollout.RolloutSettings.
"""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TypeVar, get_type_hints

import grpo
from grpo import Positive, Share, Signed
from plain_grpo.errors import UserError
from rollout import RolloutSettings

# A setting's type says what it is like, so a new setting is one line below. `tagged` finds those of each kind.
T = TypeVar("T")
Decay = Annotated[T, "below 1"]
File = Annotated[T, "file"]  # it may name a file, from the folder in which the run was started
Free = Annotated[T, "free"]  # it may change when a run is resumed. Of data, the content is compared
Editable = Annotated[T, "editable"]  # it may change when a run is resumed with --accept_edits, and that is on record
OfMachine = Annotated[T, "free", "machine"]  # a run that is resumed on another machine chooses it anew
OfCommand = Annotated[T, "free", "command"]  # it is never taken from a stored run, which may be somebody else's
OfTask = Annotated[T, "task"]  # a command that is given a run's model takes it from that run
OfPrompt = Annotated[T, "task", "prompt"]  # and does so on other data too, and for each model from its own run
OfEpisodes = Annotated[T, "task", "episodes"]


class FunctionName(str):
    """A function that a program put in a setting. To config.json and the logs, it is the text module:name."""

    function: Callable

    def __deepcopy__(self, memo: dict) -> "FunctionName":
        return self


def _named(function: Any) -> str:
    if not callable(function):
        return function
    inner = getattr(function, "func", function)  # of a functools.partial
    name = FunctionName(f"{getattr(inner, '__module__', None)}:{getattr(inner, '__name__', type(inner).__name__)}")
    name.function = function
    return name


class AppliedPreset(str):
    """An --algo or a --loss_type whose settings cli.resolve has filled in. A plain text there would be only a label."""


# Rows that a program gives as `data` are read from a file, as any others are. Each folder lasts as long as the process.
ROW_FILES: dict[str, TemporaryDirectory] = {}


def plain(value: Any, name: str = "") -> Any:
    """A program's value for the setting `name`, as a command line would give it: without numpy's types and paths."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if name in ("data", "eval_data") and isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        folder = TemporaryDirectory()
        ROW_FILES[str(path := Path(folder.name, f"{name}.jsonl"))] = folder
        path.write_text("".join(json.dumps(row, default=_for_json) + "\n" for row in value))
        return str(path)
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _for_json(cell: Any) -> Any:
    if (converted := plain(cell)) is cell:
        raise UserError(
            f"a row of the data holds {cell!r:.100}, which JSON cannot. For such rows, pass a rollout.Task."
        )
    return converted


@dataclass
class Config(RolloutSettings):
    # fmt: off
    # --- objective
    algo: str | None = None  # a preset for the whole objective; other flags override it
    loss_type: str | None = None  # TRL's name for a surrogate with an aggregation
    # --- model and task
    config: Free[str | None] = None  # a YAML file with flags as keys, or a run's config.json; flags override it
    task: OfTask[File[str]] = "copy"  # copy, gsm8k, file or FILE.py; unset, --data decides, or else gsm8k under torchrun
    model: File[str | None] = None  # a hub id, a Hugging Face folder, a run folder or one of its checkpoints
    model_impl: str = "auto"  # own is model.py's GPT and transformers the library's model; auto takes ours where it can
    max_ones: OfTask[Positive[int]] = 4  # the largest t of the copy task
    # --- data
    data: OfTask[Free[File[str | list[str] | None]]] = None  # a file, a folder, or a data set as NAME[:CONFIG][@SPLIT]; several are mixed
    data_weights: Positive[list[float] | None] = None  # how often each source is drawn; unset, by its size
    eval_data: OfTask[Free[File[str | list[str] | None]]] = None  # held-out data; unset, the test split of --data, or a slice of it
    hold_out: OfTask[Free[bool | None]] = None  # keep that slice out of training; unset, it is so if the run starts by evaluating
    prompt_column: OfTask[str | None] = None  # unset, the first of prompt, question, problem and messages
    answer_column: OfTask[str | None] = None  # if it is not `answer`; a.b is the cell b inside the column a
    max_prompt_length: OfTask[Positive[int | None]] = None  # in tokens, with the templates; longer prompts are dropped
    # --- prompts
    prompt_template: OfPrompt[File[str | list[str]]] = "auto"  # boxed, r1, none, or a text or file with {question} or {row.NAME} in it; auto is boxed if a reward needs that
    system_prompt: OfPrompt[str | None] = None  # put before every prompt
    chat_template: OfPrompt[File[str | None]] = None  # none, or a Jinja file; unset, the model's own
    chat_template_kwargs: OfPrompt[dict | None] = None  # variables for it, such as {"enable_thinking": false}
    chat_template_date: OfPrompt[Free[str | None]] = None  # what it prints as today, YYYY-MM-DD; unset, the day that the run started
    stop: OfPrompt[list[str]] = field(default_factory=list)  # texts that end a completion, and stay in it
    # --- rewards
    reward_funcs: OfTask[File[list[str]]] = field(default_factory=list)  # built-in names, file.py:f, module:f, a reward model, or none
    reward_weights: OfTask[Signed[list[float] | None]] = None  # unset, 1 each, but 0.2 for format, think_format and language
    accuracy_reward: OfTask[str | None] = None  # decides what is right, by being above 0.5; unset, the reward that judges the row
    reward_inputs: OfTask[str] = "plain"  # trl passes the answer in its stored type, and messages wherever there is a chat
    code_timeout: OfTask[Positive[float]] = 10.0  # seconds of CPU time that the reward `code` gives a program
    code_sandbox: OfTask[OfCommand[str]] = "bubblewrap"  # none runs the model's code unconfined, for those who are in a container already
    check_rewards: Free[bool] = False  # load no weights: try the rewards on right, wrong and cheating completions, and exit
    # --- episodes
    response_template: OfEpisodes[File[str | None]] = None  # a JSON file that says how to read the model's tool calls; unset, found out
    interaction: OfEpisodes[File[str | None]] = None  # file.py:function, which answers the model after each turn; or calculator
    max_turns: OfEpisodes[Positive[int]] = 8  # of the model's, with an --interaction function
    tools: OfEpisodes[File[list[str]]] = field(default_factory=list)  # file.py:function ..., which the model may call, as in TRL
    environment_factory: OfEpisodes[File[str | None]] = None  # file.py:Class; an object for each episode, whose methods are tools
    max_tool_calling_iterations: OfEpisodes[int | None] = None  # turns whose calls are answered; unset, no limit
    tool_timeout: OfEpisodes[Free[Positive[float]]] = 60.0  # seconds that a call may take
    max_tool_output: OfEpisodes[Positive[int]] = 10000  # characters of a tool's result that the model gets
    tool_threads: OfEpisodes[Free[bool]] = True  # run the calls of different episodes side by side; off, in the main thread, untimed
    # --- what to train on, and against
    selection: File[str | None] = None  # frontier, or file.py:function: it picks completions to train on, or skips prompts
    reference_model: File[str | None] = None  # the KL penalty's reference, with the same tokenizer; unset, --model
    routing_replay: str | None = None  # in a mixture of experts, whose routes the update takes; unset, the sampler's
    # --- batch
    num_train_epochs: Free[Positive[float | None]] = None  # passes over the prompts, in place of max_steps
    max_tokens: Free[Positive[int | None]] = None  # end with the step that has sampled so many tokens in all, in place of max_steps
    sampler_refresh_every: Positive[int] = 1  # give the sampler new weights only every so many steps, as if it ran apart
    sampler_lag: Share[int] = 0  # 1: each rollout is drawn a step early, by the weights from before the last update
    sampler_ranks: OfMachine[int] = 0  # the last so many ranks only sample, while the others train; it implies --sampler_lag 1
    # --- optimizer
    optimizer: str = "adamw"  # muon takes the blocks' matrices, and leaves the other weights to AdamW
    learning_rate: Editable[float] = 1e-6  # at the end of the warm-up
    lr_scheduler_type: Editable[str] = "constant"  # after the warm-up; the other two fall to 0 by the end of the run
    warmup_steps: Editable[float] = 0  # optimizer steps of linear warm-up; below 1, it is --warmup_ratio
    warmup_ratio: Editable[Share[float]] = 0.0  # or the same as a share of all the run's optimizer steps
    adam_beta1: Decay[float] = 0.9  # the decay of the mean gradient
    adam_beta2: Decay[float] = 0.999  # and of its mean square
    adam_epsilon: Positive[float] = 1e-8  # added to the root of that
    momentum: Decay[float | None] = None  # unset, 0 for sgd, which then keeps no state, and 0.95 for muon
    weight_decay: float = 0.0  # of matrices, not of norms and biases
    max_grad_norm: Editable[float] = 1.0  # 0: no clipping
    # --- weights
    lora_rank: int = 0  # train adapters of this rank on a frozen base; 0: train everything
    lora_alpha: Positive[float | None] = None  # adapters are scaled by alpha / rank; unset, it equals the rank
    dtype: Editable[str] = "auto"  # to compute in; auto is bfloat16 on a GPU that has it, and else float32. Trained weights are always float32
    # --- speed and memory (in one --dtype, these change the result only by rounding; bnpo is the exception)
    slots: OfMachine[Positive[int | None]] = None  # completions that a rank decodes at once; unset, chosen to fit
    microbatch_tokens: OfMachine[Positive[int | None]] = None  # packed tokens in one backward pass; unset, chosen to fit
    microbatch_completions: OfMachine[Positive[int | None]] = None  # and the most completions; unset, limited only where rows are padded
    fsdp: Free[bool] = False  # shard weights, gradients, Adam and the reference over the ranks
    gradient_checkpointing: Free[bool] = False  # compute each block again in backward, in place of keeping its activations
    cuda_graphs: Free[bool] = True  # on a GPU, replay the decode step as a CUDA graph
    compile: Free[bool] = False  # fuse the blocks and the work over the vocabulary with torch.compile
    merge_lora: OfMachine[bool | None] = None  # sample from a copy with the adapters merged in; unset, if there is room
    share_prompts: OfMachine[bool | None] = None  # keep one copy of a group's prompt in the KV cache; unset, where that is faster
    device: OfMachine[str] = "auto"  # auto is cuda where there is one, else cpu
    # --- run
    output_dir: OfCommand[str | None] = None  # unset, a fresh folder under runs/
    eval_every: Free[int] = 50  # also at step 0 and at the end; 0: never
    eval_size: OfTask[Positive[int | None]] = None  # held-out problems; unset, the whole test set, or a tenth of --data up to 256
    eval_temperature: float = 0.0  # 0 is greedy
    eval_top_p: Share[Positive[float | None]] = None  # unset, it is --top_p
    eval_generations: Positive[int] = 1  # samples of each held-out problem; above 1, the log has pass@k and maj@k too
    save_every: Free[int] = 50  # also at the end and on any stop; 0: only then
    save_total_limit: Free[Positive[int | None]] = 1  # checkpoints kept; none: all
    keep_best: Free[bool] = False  # keep the model with the best held-out accuracy in best/
    export_dtype: Free[str] = "float32"  # of model/ and best/; a 16-bit type keeps small updates only on average
    resume: OfCommand[bool] = False  # continue the run in --output_dir, with its settings, or start if there is none
    accept_edits: OfCommand[bool] = False  # resume although your code, the learning rate, its schedule, --max_grad_norm or --dtype has changed
    log_samples: Free[Signed[int]] = 1  # groups a step that go into samples.jsonl; -1: all
    report_to: Free[list[str]] = field(default_factory=list)  # also log to these
    # fmt: on

    def __post_init__(self) -> None:
        vars(self).update({name: plain(value, name) for name, value in vars(self).items()})
        self.reward_funcs = [_named(function) for function in as_list(self.reward_funcs)]
        if self.reward_funcs == ["none"]:
            self.reward_funcs = []
        self.tools = [_named(function) for function in as_list(self.tools)]
        self.interaction, self.environment_factory = _named(self.interaction), _named(self.environment_factory)
        if self.tools == ["none"]:  # a flag's way to do without those of a run or a recipe
            self.tools = []
        if self.interaction == "none":
            self.interaction = None
        self.selection = _named(self.selection)
        self.stop, self.report_to = as_list(self.stop), as_list(self.report_to)
        self.sampler_lag = self.sampler_lag or int(self.sampler_ranks > 0)
        self.data, self.eval_data = one_or_several(self.data), one_or_several(self.eval_data)
        self.prompt_template = "auto" if self.prompt_template == [] else one_or_several(self.prompt_template)

    @property
    def is_mixture(self) -> bool:
        return isinstance(self.data, list) or isinstance(self.prompt_template, list) or bool(self.data_weights)

    @property
    def test_size(self) -> int | None:
        """Where to cut the task's held-out rows. Of several sources, each has been cut to --eval_size already."""
        return None if self.is_mixture or isinstance(self.eval_data, list) else self.eval_size

    @property
    def samples_stale(self) -> bool:
        return self.sampler_lag > 0 or self.sampler_refresh_every > 1

    @property
    def ends_by_tokens(self) -> bool:
        """Whether --max_steps sets no limit. A step has at least one token."""
        return self.max_tokens is not None and self.max_steps >= self.max_tokens

    def is_sharded(self, ranks: int) -> bool:
        return self.fsdp and ranks > 1

    @property
    def only_distils(self) -> bool:
        """Whether the reference is all that there is to learn from."""
        return bool(self.reference_model and not self.reward_funcs and not self.environment_factory)

    @property
    def plays_episodes(self) -> bool:
        return bool(self.interaction or self.tools or self.environment_factory)


@cache
def tagged(tag: str) -> tuple[str, ...]:
    """The names of the settings whose type has this tag."""
    types = get_type_hints(Config, include_extras=True)
    return tuple(name for name, kind in types.items() if tag in getattr(kind, "__metadata__", ()))


def as_list(setting: Any) -> list:
    """Of a setting that takes nothing, one value or several."""
    if setting is None:
        return []
    return list(setting) if isinstance(setting, list | tuple) else [setting]


def one_or_several(setting: Any) -> Any:
    """One value stands by itself, and not in a list."""
    values = as_list(setting)
    return values if len(values) > 1 else next(iter(values), None)


C = TypeVar("C", bound=Config)  # a command may add settings of its own
CHOICES: dict[str, Collection[str]] = {
    "model_impl": ("auto", "own", "transformers"),
    "code_sandbox": ("bubblewrap", "none"),
    "algo": grpo.PRESETS,
    "loss_type": grpo.LOSS_TYPES,
    "baseline": grpo.BASELINES,
    "scale_rewards": grpo.SCALES,
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "importance_sampling_level": grpo.RATIOS,
    "surrogate": grpo.SURROGATES,
    "aggregation": grpo.AGGREGATIONS,
    "kl_estimator": (*grpo.KL_ESTIMATORS, "exact"),
    "optimizer": ("adamw", "sgd", "muon"),
    "old_policy": ("trainer", "sampler"),
    "kl_in": ("loss", "reward"),
    "importance_correction": grpo.CORRECTIONS,
    "routing_replay": ("sampler", "old", "none"),
    "reward_inputs": ("plain", "trl"),
    "lr_scheduler_type": ("constant", "linear", "cosine"),
    "export_dtype": ("float32", "bfloat16", "float16"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "device": ("auto", "cpu", "cuda", "mps"),
    "report_to": ("tensorboard", "wandb", "none"),
}
