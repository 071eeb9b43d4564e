"""Model folders with a small trained vocabulary and no weights."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = [
    'The weather in Paris is mild. {"name": "get_weather", "arguments": {"city": "Paris", "days": 3}}',
    'Hello there, how are you? {"name": "get_time", "parameters": {"unit": "celsius"}}\n\nGrüße, café',
]
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
}
CONTROLS = ["<unk>", "<s>", "</s>"]


def byte_level():
    """As in GPT-2, Qwen and Llama 3."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*CORPUS, "😀😁"], trainer)
    return tokenizer


def byte_fallback():
    """As in Llama 2, Mistral and InternLM2: a space starts the text, and bytes spell what has no piece."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        special_tokens=CONTROLS + [f"<0x{byte:02X}>" for byte in range(256)], show_progress=False
    )
    trained.train_from_iterator(CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def write_model(folder, vocabulary=byte_level, template=None, special=(), added=()):
    tokenizer = vocabulary()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    config = CONFIG | {"vocab_size": tokenizer.get_vocab_size() + 5, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
