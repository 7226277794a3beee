"""A run around its steps: putting it together, planning its memory, evaluating, saving, resuming and exporting."""
