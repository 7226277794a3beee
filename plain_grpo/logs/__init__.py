"""What a person sees of a run: its metrics, its narration, its curves and its page."""
