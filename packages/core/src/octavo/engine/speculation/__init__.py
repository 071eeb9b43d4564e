"""Guessing an answer's next tokens, so that one step can compute several."""
