"""Files to rows, text to ids, and text to an answer."""
