# DAPO's settings, on a 1.5B base model in place of the paper's Qwen2.5-32B. It needs `pip install datasets`.
#   torchrun --standalone --nproc_per_node=8 train.py --config recipes/dapo.yaml
# Source: Yu et al. 2025, "DAPO: An Open-Source LLM Reinforcement Learning System at Scale".
# It has not been run, nor its data fetched. The paper has its own prompt, and rewards a wrong answer with -1.
model: Qwen/Qwen2.5-1.5B
data: open-r1/DAPO-Math-17k-Processed:all  # the paper's problems, each once
eval_data: HuggingFaceH4/aime_2024  # the result is reported on it, so there is no keep_best to choose a model by it
algo: dapo  # clip-higher, dynamic sampling, a loss by token, overlong filtering and the soft length penalty
prompt_template: boxed
reward_funcs: [correct]
reward_weights: [2]  # right is then 2 above wrong, as in the paper, beside a length penalty of up to 1
prompts_per_step: 512
num_generations: 16
minibatches: 16
max_sampling_rounds: 10
max_prompt_length: 2048
max_completion_length: 20480  # the penalty rises over the last 4,096
learning_rate: 1e-6
warmup_steps: 320  # 20 rollouts of 16 optimizer steps
weight_decay: 0.1
max_steps: 340
gradient_checkpointing: true
eval_every: 5
eval_temperature: 1.0
eval_generations: 32
save_every: 5
