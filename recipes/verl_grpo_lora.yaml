# verl's GRPO-LoRA baseline on GSM8K:  python train.py --config recipes/verl_grpo_lora.yaml
# Source: https://verl.readthedocs.io/en/latest/algo/baseline.html, which reports 54.3% on the test set.
# verl's own run ended with 43% of its answers cut off at the length limit, so watch `truncated`.
# It has not been run here. The prompt asks for verl's marker in other words, and `correct` also takes \boxed{}.
task: gsm8k
model: Qwen/Qwen2.5-0.5B-Instruct
prompt_template: "{question} Work step by step, and write the final answer after ####."
reward_funcs: [correct]
lora_rank: 32
lora_alpha: 32
learning_rate: 3e-5
prompts_per_step: 64
num_generations: 5
max_prompt_length: 512
max_completion_length: 1024
beta: 0.001
entropy_coef: 0.001
max_steps: 116  # one pass over the training set
# verl's defaults, where ours differ
std_epsilon: 1e-6
delta: 3.0
weight_decay: 0.01
