# GSM8K on a T4, or on any card of 16 GB:  python train.py --config recipes/gsm8k_t4.yaml
# Source: this project, with the rate and the adapters of verl's GRPO-LoRA baseline. It has not been run on a GPU.
task: gsm8k
model: Qwen/Qwen2.5-0.5B-Instruct
reward_funcs: [correct]
dtype: float16  # a T4 has no bfloat16, and its peak in float32 is an eighth of that in float16
lora_rank: 32
learning_rate: 3e-5
prompts_per_step: 32
num_generations: 8
max_completion_length: 512
slots: 256  # all of a step's completions at once
microbatch_tokens: 2048  # the memory plan then comes to 10 GB
max_steps: 100
eval_every: 25
eval_size: 256  # for all 1,319 test questions, run grpo-evaluate --task gsm8k afterwards
save_every: 10  # a free machine may be taken away at any time
