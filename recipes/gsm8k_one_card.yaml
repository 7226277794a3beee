# GSM8K on one 24 GB card:  python train.py --config recipes/gsm8k_one_card.yaml
# Source: github.com/radixark/miles, tests/e2e/long/test_qwen2.5_0.5B_gsm8k.py, which requires 55% on the test set.
# It has not been run here, on a GPU or at its full size. The prompt and the reader of answers are our own.
task: gsm8k
model: Qwen/Qwen2.5-0.5B-Instruct
reward_funcs: [correct]  # miles has no reward for format
prompts_per_step: 32  # 256 completions in one optimizer step
num_generations: 8
max_completion_length: 1024
dynamic_sampling: true
epsilon_high: 0.28
aggregation: sequence_mean  # miles' default
learning_rate: 1e-6
adam_beta2: 0.98
weight_decay: 0.1
max_steps: 250
eval_every: 20
keep_best: true  # ours: by a slice of the training set; the test set is scored at the end
