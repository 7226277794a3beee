"""Around model.generate: the sampler with its stop texts, CUDA graphs, shared prompts and an episode's replies."""
