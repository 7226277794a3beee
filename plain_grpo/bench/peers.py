"""The benchmark's other sides: TRL's GRPOTrainer, and transformers' `generate`. Each returns a record for each step."""

import tempfile
from typing import Any

import torch

from plain_grpo.base.parallel import now
from plain_grpo.bench.workloads import Job


def run_trl(job: Job) -> list[dict[str, float]]:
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

    def reward(**arguments: Any) -> Any:
        return job.reward(**arguments)

    micro = 2 if job.device == "cpu" else w.group
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder, max_steps=len(w.mixed), num_generations=w.group, max_completion_length=w.new_tokens,
            per_device_train_batch_size=micro, gradient_accumulation_steps=w.prompts * w.group // micro,
            gradient_checkpointing=False, bf16=job.dtype == "bfloat16", model_init_kwargs={"dtype": "float32"},
            use_cpu=job.device == "cpu", shuffle_dataset=False, learning_rate=1e-6, lr_scheduler_type="constant",
            generation_kwargs=None if w.stop else {"min_new_tokens": w.new_tokens},
            save_strategy="no", report_to="none", disable_tqdm=True, router_aux_loss_coef=0.0,
        )  # fmt: skip
        more: dict[str, Any] = {}
        if w.lora_rank:
            from peft import LoraConfig

            more["peft_config"] = LoraConfig(r=w.lora_rank, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        Timed(job.model, reward, settings, Dataset.from_list(job.rows()), callbacks=[Stopwatch()], **more).train()
    return steps


def run_generate(job: Job) -> list[dict[str, float]]:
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
