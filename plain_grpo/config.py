"""Every setting. A field is a flag, its value the default and its comment the help. The objective's are in grpo.py."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TypeVar

from plain_grpo.base.own_modules import refuse_hidden

import grpo

refuse_hidden("grpo")


@dataclass
class Config(grpo.Objective):
    # --- what
    task: str = "copy"  # copy under python, gsm8k under torchrun; --data decides under either
    model: str | None = None  # a hub id, a Hugging Face folder or a run folder
    data: str | None = None  # your own file, or a folder with GSM8K's train.jsonl and test.jsonl
    eval_data: str | None = None  # a held-out file; unset, a slice of --data is held out
    answer_column: str | None = None  # the column that holds the answer, if it is not `answer`
    prompt_template: str = "none"  # boxed, r1, none, your own text with {question} in it, or a file of such text
    system_prompt: str | None = None  # put before every prompt
    reward_funcs: list[str] = field(default_factory=list)  # built-in names, file.py:function, or a reward model
    reward_weights: list[float] | None = None  # unset, 1 each, but 0.2 for format, think_format and language
    max_ones: int = 4  # the largest t of the copy task
    # --- shorthand
    algo: str | None = None  # a preset for the whole objective; other flags override it
    loss_type: str | None = None  # TRL's name for a surrogate with an aggregation
    # --- batch
    prompts_per_step: int = 16  # over all ranks
    num_generations: int = 8  # completions of each prompt, G
    minibatches: int = 1  # optimizer steps in one pass over a rollout
    num_iterations: int = 1  # passes over a rollout
    max_steps: int = 200  # steps; in GRPO, a step is a rollout with its updates
    sampler_refresh_every: int = 1  # give the sampler new weights only every so many steps, as if it ran apart
    # --- sampling
    max_completion_length: int = 256  # in tokens, the stop token included
    temperature: float = 1.0  # of the sampler, the policy and the reference alike
    top_k: int = 0  # draw among the k likeliest tokens; 0: all
    top_p: float = 1.0  # and among the fewest that hold this much probability; training needs --top_k with it
    # --- optimizer
    learning_rate: float = 1e-6  # of AdamW; constant after the warm-up
    warmup_steps: int = 0  # optimizer steps of linear warm-up
    weight_decay: float = 0.0  # of matrices, not of norms and biases
    max_grad_norm: float = 1.0  # 0: no clipping
    # --- weights
    lora_rank: int = 0  # train adapters of this rank on a frozen base; 0: train everything
    lora_alpha: float | None = None  # adapters are scaled by alpha / rank; unset, it equals the rank
    dtype: str = "auto"  # to compute in; auto is bfloat16 on a GPU that has it. Trained weights are always float32
    # --- speed and memory (in one --dtype, these change the result only by rounding; bnpo is the exception)
    slots: int | None = None  # completions that a rank decodes at once; unset, chosen to fit
    microbatch_tokens: int | None = None  # packed tokens in one backward pass; unset, chosen to fit
    fsdp: bool = False  # shard weights, gradients, Adam and the reference over the ranks
    gradient_checkpointing: bool = False  # compute each block again in backward, in place of keeping its activations
    cuda_graphs: bool = True  # on a GPU, replay the decode step as a CUDA graph
    device: str = "auto"  # auto is cuda where there is one, else cpu
    # --- run
    output_dir: str | None = None  # unset, a fresh folder under runs/
    seed: int = 0  # of the data order, the samples and any new weights
    eval_every: int = 50  # also at step 0 and at the end; 0: never
    eval_size: int | None = None  # held-out problems; unset, the whole test set, or a tenth of --data up to 256
    eval_temperature: float = 0.0  # 0 is greedy
    eval_generations: int = 1  # samples of each held-out problem
    save_every: int = 50  # also at the end and on SIGTERM or Ctrl-C; 0: only then
    save_total_limit: int = 1  # checkpoints kept
    resume: bool = False  # continue from the last checkpoint in --output_dir, or start if there is none
    log_samples: int = 1  # groups a step that go into samples.jsonl; -1: all
    report_to: list[str] = field(default_factory=list)  # also log to these


C = TypeVar("C", bound=Config)  # a command may add settings of its own
CHOICES: dict[str, Collection[str]] = {
    "algo": grpo.PRESETS,
    "loss_type": grpo.LOSS_TYPES,
    "baseline": grpo.BASELINES,
    "scale_rewards": grpo.SCALES,
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "importance_sampling_level": grpo.RATIOS,
    "surrogate": grpo.SURROGATES,
    "aggregation": grpo.AGGREGATIONS,
    "kl_estimator": grpo.KL_ESTIMATORS,
    "kl_in": ("loss", "reward"),
    "dtype": ("auto", "float32", "bfloat16"),
    "device": ("auto", "cpu", "cuda", "mps"),
    "report_to": ("tensorboard", "wandb", "none"),
}
