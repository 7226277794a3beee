# MBPP on a CPU, in about an hour. `python -m examples.mbpp` writes the data. Then:
#   python train.py --config recipes/mbpp_cpu.yaml --output_dir runs/mbpp_granite --resume
# Source: this project. It has been run as it stands, and docs/code.md has the result.
model: ibm-granite/granite-4.0-350m
data: runs/mbpp/train.jsonl
prompt_column: text
prompt_template: |-
  {question}
  Your code should pass this test:
  {row.test_list.0}
  Answer with one Python code block, and no explanation.
reward_funcs: [code]
dtype: float32
prompts_per_step: 12
num_generations: 5
max_completion_length: 160
overlong_buffer: 0.3  # a cut-off text can still hold a right function, so nothing else checks the length
learning_rate: 2e-6  # low, since with a batch this small a higher rate lets the answers' length run away
max_steps: 45  # about one and a half passes over the 374 problems
save_every: 5
log_samples: -1
eval_every: 0  # on a CPU, grpo-evaluate afterwards is a job of its own
