"""The rewards that need more than rewards.py: code, JSON and reward models, and the calls of a user's own."""
