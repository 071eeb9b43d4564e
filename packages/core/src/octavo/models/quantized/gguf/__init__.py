"""llama.cpp's files. To the rest of the core, one looks like a folder in transformers' format."""
