"""All that a first reading can skip. It builds on the files in the root, and each line imports only from those below.

commands/                      every command but training
run/                           a run around its steps: memory, evaluation, checkpoints, exports
logs/                          metrics, curves and the page
cli, config_files, selection   from flags and recipes to a Config; --selection
tasks/                         data, prompts and rewards; tasks/graders/ and tasks/episodes/
sampling/                      the sampler, around model.generate
engine/                        what is done to a model: loading, LoRA, experts, sharding, compiling
the other files                the settings and their checks, ranks, signals, printing, and a user's own code
"""
