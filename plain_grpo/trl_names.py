"""What to use here in place of a setting of TRL's. docs/trl_and_verl.md has the same, by topic."""

_BATCH = (
    "--prompts_per_step counts the prompts of a step over all ranks: in TRL's terms, per_device_train_batch_size x "
    "processes x gradient_accumulation_steps / num_generations. Micro-batches are chosen to fit, or by "
    "--microbatch_tokens"
)
_NOT_NEEDED = "it is not needed here, so leave it out"
_MISSING = "there is no such feature here"
_ADVICE = {  # names, where a * stands for any ending: the advice
    "per_device_train_batch_size gradient_accumulation_steps train_batch_size batch_size": _BATCH,
    "generation_batch_size": "divide it by num_generations, and use --prompts_per_step",
    "steps_per_generation": "divide it by gradient_accumulation_steps, and use --minibatches",
    "per_device_eval_batch_size": "--slots is the number of completions that are decoded at once",
    "num_generations_eval": "use --eval_generations, with --eval_temperature",
    "save_steps save_strategy": "use --save_every, which counts rollouts",
    "eval_steps eval_strategy evaluation_strategy do_eval eval_on_start": "use --eval_every, which counts rollouts",
    "load_best_model_at_end metric_for_best_model greater_is_better": "use --keep_best, with --accuracy_reward",
    "resume_from_checkpoint": "use --resume with --output_dir",
    "model_name_or_path": "use --model",
    "dataset_name dataset_config dataset_train_split dataset_test_split": "use --data NAME:CONFIG@SPLIT",
    "dataset_prompt_column": "use --prompt_column",
    "lr": "use --learning_rate",
    "epochs num_epochs": "use --num_train_epochs",
    "run_name": "the run is named by --output_dir",
    "data_seed": "--seed sets the data order too",
    "bf16 bf16_full_eval torch_dtype model_init_kwargs": "use --dtype and --export_dtype",
    "torch_compile*": "use --compile",
    "use_cpu": "use --device cpu",
    "use_peft peft_config lora_r": "use --lora_rank, which adapts every matrix of the blocks",
    "deepspeed fsdp_config": "--fsdp shards the weights, the gradients and the optimizer",
    "activation_checkpointing": "use --gradient_checkpointing",
    "sync_ref_model ref_model_sync_steps ref_model_mixup_alpha": "--reference_reset_every copies the whole policy",
    "use_bias_correction_kl": "use --kl_estimator k3_unbiased for true, and k3 for false",
    "vllm_structured_outputs_regex vllm_importance_sampling_clip_min": _MISSING,
    "vllm_importance_sampling_*": "--importance_correction is the mode, and --tis_cap the cap, which turns it on",
    "log_completions num_completions_to_print log_unique_prompts": "use --log_samples",
    "generation_kwargs": "use --temperature, --top_k, --top_p and --stop",
    "optim optim_args": "the optimizer is always AdamW",
    "use_vllm vllm_* use_transformers_* transformers_continuous_batching_config cache_implementation "
    "ds3_gather_for_generation pad_to_multiple_of disable_dropout remove_unused_columns attn_implementation "
    "logging_* log_level* log_multimodal disable_tqdm dataloader_* ddp_* use_liger_kernel tf32 do_train "
    "gradient_checkpointing_kwargs overwrite_output_dir full_determinism auto_find_batch_size": _NOT_NEEDED,
    "min_p repetition_penalty shuffle_dataset trust_remote_code router_aux_loss_coef cast_lm_head_to_fp32 fp16 "
    "use_adaptive_entropy entropy_coef_* entropy_target "
    "log_completions_hub_repo push_to_hub hub_* model_revision lr_scheduler_kwargs save_only_model "
    "lora_dropout lora_target_modules": _MISSING,
}


def advice(name: str) -> str | None:
    for names, text in _ADVICE.items():
        if any(name == known or (known.endswith("*") and name.startswith(known[:-1])) for known in names.split()):
            return text
    return None
