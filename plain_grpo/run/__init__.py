"""What a run keeps and shows: its state, its folder, checkpoints, logs and curves."""
