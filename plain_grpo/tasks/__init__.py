"""From files to prompts and rewards: reading data, tokenizers, comparing answers, users' code and episodes."""
