"""The benchmark's other sides: TRL's GRPOTrainer, and transformers' `generate`. Each returns a record for each step."""

import tempfile
from typing import Any

import torch

from plain_grpo.commands.bench.ours import Steps, fixed_reward
from plain_grpo.commands.bench.workloads import Job
from plain_grpo.parallel import now

_ADAPTED = r".*\.(self_attn|mlp|shared_mlp)\.\w+_(proj|linear)"  # as on our side, all matrices but the experts'


def run_trl(job: Job) -> Steps:
    """At its fastest setting on a CPU: micro-batches of 2, no gradient checkpointing, no continuous batching."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    w, steps = job.workload, []

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = now()
            batch = super()._generate_and_score_completions(inputs)
            steps.append({"tokens": int(batch["completion_mask"].sum()), "sample": now() - start, "sampled_at": now()})
            return batch

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps[-1]["update"] = now() - steps[-1].pop("sampled_at")

    lengths = {"max_new_tokens": 1} if w.replies else None if w.stop else {"min_new_tokens": w.new_tokens}
    micro = 2 if job.device == "cpu" else w.group
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder, max_steps=len(w.mixed), num_generations=w.group, max_completion_length=w.new_tokens,
            per_device_train_batch_size=micro, gradient_accumulation_steps=w.prompts * w.group // micro,
            gradient_checkpointing=False, bf16=job.dtype == "bfloat16", fp16=job.dtype == "float16",
            model_init_kwargs={"dtype": job.dtype if w.lora_rank else "float32"},  # as ours keeps a frozen base
            use_cpu=job.device == "cpu", shuffle_dataset=False, learning_rate=1e-6, lr_scheduler_type="constant",
            generation_kwargs=lengths,
            save_strategy="no", report_to="none", disable_tqdm=True, router_aux_loss_coef=0.0,
        )  # fmt: skip
        more: dict[str, Any] = {}
        if w.lora_rank:
            from peft import LoraConfig

            more["peft_config"] = LoraConfig(r=w.lora_rank, target_modules=_ADAPTED)
        reward: Any = fixed_reward
        trainer = Timed(job.model, reward, settings, Dataset.from_list(job.rows()), callbacks=[Stopwatch()], **more)
        # Given a strided input, torch copies a frozen head for every row, and then gives up its fast products for good.
        model: Any = trainer.model
        model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        if w.replies:
            return [_episode_in_trl(trainer, job)]
        trainer.train()
    return steps


def _episode_in_trl(trainer: Any, job: Job) -> dict[str, float]:
    """The calls that its tool loop makes, a turn of one token each. The loop itself would need a model that calls."""
    prompts = [row["prompt"] for row in job.rows() for _ in range(job.workload.group)]
    histories, reply = trainer._tokenize_prompts(prompts)[0], trainer.processing_class.encode(job.reply)
    start = now()
    for _ in range(job.workload.replies + 1):
        turns = trainer._generate_single_turn(histories, None, {}, 1)[0]
        histories = [history + turn + reply for history, turn in zip(histories, turns)]
    return {"sample": now() - start}


def run_generate(job: Job) -> Steps:
    """Sampling alone, with every completion run to its budget."""
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    w, steps = job.workload, []
    model: Any = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.dtype))
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(job.model, padding_side="left")
    chats = [row["prompt"] for row in job.rows() for _ in range(w.group)]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model, inputs = model.to(job.device), inputs.to(job.device)
    for _ in w.mixed:
        start = now()
        model.generate(
            **inputs, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0,
            min_new_tokens=w.new_tokens, max_new_tokens=w.new_tokens,
        )  # fmt: skip
        steps.append({"tokens": len(chats) * w.new_tokens, "sample": now() - start})
    return steps
