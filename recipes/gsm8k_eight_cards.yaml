# GSM8K on eight cards:  torchrun --standalone --nproc_per_node=8 train.py --config recipes/gsm8k_eight_cards.yaml
# Source: this project, with eight times its default prompts. It has not been run on a GPU, so the settings are untuned.
task: gsm8k
model: Qwen/Qwen2.5-0.5B-Instruct
prompts_per_step: 256  # each card decodes 256 completions; the default of 32 prompts would give it only 32
num_generations: 8
minibatches: 4  # so the larger rollout makes more optimizer steps, of 512 completions each
max_completion_length: 512
learning_rate: 2e-6
warmup_steps: 10
num_train_epochs: 4  # 116 steps
eval_every: 10
save_every: 10
keep_best: true  # by a slice of the training set; the test set is scored at the end
