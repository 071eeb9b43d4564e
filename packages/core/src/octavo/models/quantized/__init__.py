"""Quantized weights: the `quantize` setting, and a reader for each published format."""
