"""A family turns a transformers config into a DecoderSpec."""
