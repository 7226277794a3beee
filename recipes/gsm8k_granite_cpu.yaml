# GSM8K on a CPU, in about eight core-hours. `python -m examples.gsm8k_split` writes the data. Then:
#   python train.py --config recipes/gsm8k_granite_cpu.yaml --output_dir runs/granite --resume
# Source: this project. It has been run, and docs/studies.md has the results.
model: ibm-granite/granite-4.0-350m
data: runs/gsm8k/easy.jsonl
eval_data: runs/gsm8k/held_out.jsonl
prompt_template: boxed
reward_funcs: [last_number]
dtype: bfloat16  # on a CPU without avx512_bf16 or AMX, --dtype float32 is faster
prompts_per_step: 20
num_generations: 8
max_completion_length: 384
lora_rank: 4
lora_alpha: 32
learning_rate: 3e-5
warmup_steps: 5
max_steps: 100
save_every: 10
save_total_limit: none  # the checkpoint is chosen afterwards, on the held-out questions
log_samples: -1
eval_every: 0  # on a CPU, grpo-evaluate afterwards is a job of its own
