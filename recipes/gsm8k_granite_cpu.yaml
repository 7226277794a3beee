# GSM8K on 2 CPU cores, in about an hour:
#   python train.py --config recipes/gsm8k_granite_cpu.yaml --output_dir runs/granite --resume
# Source: this project. It has been run as it stands. Stop it whenever you like: the same command goes on from there.
task: gsm8k
model: ibm-granite/granite-3.1-1b-a400m-instruct
chat_template_date: "2026-12-26"  # Granite's system prompt has the date in it
dtype: float32  # on a CPU with avx512_bf16 or AMX, --dtype bfloat16 is faster, and needs less memory
lora_rank: 32
prompts_per_step: 16
num_generations: 4
max_completion_length: 288
temperature: 0.7
learning_rate: 1e-4
max_steps: 10
save_every: 1
log_samples: -1
eval_every: 0  # on a CPU, grpo-evaluate afterwards is a job of its own
