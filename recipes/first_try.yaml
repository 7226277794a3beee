# A real model learns to answer sums briefly, in two minutes on a CPU:  python train.py --config recipes/first_try.yaml
# Source: this project. It has been run as it stands, and docs/recipes.md has the result.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/sums.jsonl
eval_data: examples/sums_held_out.jsonl  # 64 other sums; none is in the training file, in either order
reward_funcs: [last_number]
prompts_per_step: 4
max_completion_length: 32  # most of the untrained model's answers are longer, and earn nothing
learning_rate: 1e-5
max_steps: 10  # one pass over the 40 sums
eval_every: 5
