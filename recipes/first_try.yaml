# Two small steps of a real model, in under a minute on a CPU:  python train.py --config recipes/first_try.yaml
# Source: this project. It has been run as it stands, and the manual's examples start from it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/sums.jsonl
reward_funcs: [last_number]
prompts_per_step: 2
max_completion_length: 32
learning_rate: 1e-5
max_steps: 2
