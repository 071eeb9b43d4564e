from octavo import LLM, SamplingParams

TOY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}


def start(folder, **settings):
    return LLM(folder, **{"device": "cuda", "kv_cache_size": "32MiB", "max_running": 16} | settings)


def params(tokens, **more):
    return SamplingParams(
        **{"max_tokens": tokens, "seed": 1, "ignore_eos": True, "prompt_logprobs": 0, "logprobs": 2} | more
    )
