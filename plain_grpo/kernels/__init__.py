"""The tensor work under the model: attention, and log-probs over a large vocabulary."""
