# One-step sums, in a few minutes on a CPU. `python -m examples.arithmetic` writes the data. Then:
#   python train.py --config recipes/sums_cpu.yaml
# Source: this project. It has been run as it stands, and docs/studies.md has the result.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/arithmetic/train.jsonl
eval_data: runs/arithmetic/test.jsonl
reward_funcs: [examples/arithmetic.py:ends_with_answer]
prompts_per_step: 4
max_completion_length: 32
learning_rate: 1e-5
max_steps: 24
eval_every: 8
