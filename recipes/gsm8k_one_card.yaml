# GSM8K on one 24 GB card:  python train.py --config recipes/gsm8k_one_card.yaml
# Source: this project's GSM8K defaults. It has not been run on a GPU, so the settings are untuned.
task: gsm8k
model: Qwen/Qwen2.5-0.5B-Instruct
prompts_per_step: 32  # 256 completions, which the card decodes at once
num_generations: 8
max_completion_length: 512
learning_rate: 2e-6
warmup_steps: 10
max_steps: 300
eval_every: 25
keep_best: true  # by a slice of the training set; the test set is scored at the end
