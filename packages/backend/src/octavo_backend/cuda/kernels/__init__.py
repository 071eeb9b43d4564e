"""Triton source. Names in capitals are fixed when a kernel is compiled."""
