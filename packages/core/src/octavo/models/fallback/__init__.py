"""Causal models without a native family: transformers' own code, on the paged cache. Slow, and not exact."""
