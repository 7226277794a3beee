"""Several turns: playing an episode, its tools and interactions, and the formats of tool calls."""
