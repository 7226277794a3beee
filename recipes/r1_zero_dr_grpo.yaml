# R1-Zero with Dr. GRPO, on a base model. It needs `pip install math-verify datasets`.
#   torchrun --standalone --nproc_per_node=8 train.py --config recipes/r1_zero_dr_grpo.yaml
# Source: Liu et al. 2025, "Understanding R1-Zero-Like Training", and github.com/sail-sg/understand-r1-zero.
# It has not been run, nor its data fetched. The prompt has the form of R1's, and is worded differently.
model: Qwen/Qwen2.5-Math-1.5B
data: nlile/hendrycks-MATH-benchmark  # 12,000 problems to train on; its test split is MATH-500
algo: dr_grpo
chat_template: none  # this base model ships a chat template, and the prompt must reach it unwrapped
prompt_template: |-
  In this conversation, a User poses a problem and an Assistant solves it. The Assistant reasons between <think> and </think>, and then gives its result between <answer> and </answer>.
  User: {question}
  Assistant: <think>
stop: ["</answer>"]
reward_funcs: [math]
prompts_per_step: 128
num_generations: 8
minibatches: 8  # 128 completions in each optimizer step
max_prompt_length: 1024
max_completion_length: 3000
learning_rate: 1e-6
adam_beta2: 0.95
num_train_epochs: 20
gradient_checkpointing: true
eval_every: 16
keep_best: true  # by a slice of the training set; the test set is scored at the end
