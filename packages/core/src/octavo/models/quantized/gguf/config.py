"""From a GGUF file's metadata to what config.json would hold."""

import math
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

from octavo.models.quantized.gguf.header import Header, damaged

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}

Config = dict[str, Any]


class _Keys:
    """Those under the architecture's name."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.header, self._prefix = header, f"{architecture}."

    def count(self, key: str, *default: Any) -> Any:
        value = self.header.get(self._prefix + key, int, *default)
        if self._prefix + key in self.header.metadata and not (0 if default else 1) <= value < 1 << 31:
            raise damaged(self.header.path, f"its {key} is {value}")
        return value

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.header.get(self._prefix + key, kind, *default)


def make_config(header: Header) -> Config:
    architecture = header.get("general.architecture", str)
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.unsupported(f"the general.type {kind!r}")
    if architecture not in _ARCHITECTURES:
        raise header.unsupported(f"the architecture {architecture!r}", _ARCHITECTURES)
    if "token_embd.weight" not in header.tensors:
        raise damaged(header.path, "it has no token_embd.weight")
    keys = _Keys(header, architecture)
    if not keys.get("attention.causal", bool, True):
        raise header.unsupported("attention that is not causal")
    if keys.count("block_count") > len(header.tensors):
        raise damaged(header.path, "it has more layers than tensors")
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    config = {
        "model_type": architecture,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", 0) or heads,
        "head_dim": keys.count("attention.key_length", 0) or max(hidden // heads, 1),
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
        **_precision(header),
    }
    config["rope_parameters"] = _rope(keys, config)
    return config | _ARCHITECTURES[architecture](keys, config)


def _precision(header: Header) -> Config:
    types = Counter(tensor.type.name for tensor in header.tensors.values() if len(tensor.shape) > 1)
    if types.keys() <= _DTYPES.keys():
        return {"dtype": _DTYPES[max(types, key=types.__getitem__, default="F32")]}
    # Codes of 5 and 6 bits take a byte each.
    unpacked = sum(
        math.prod(tensor.shape) * 9 // 8 if tensor.type.name.startswith(("Q5", "Q6")) else tensor.size
        for tensor in header.tensors.values()
    )
    return {"dtype": "bfloat16", "quantization_config": {"quant_method": "gguf", "unpacked_bytes": unpacked}}


def _rope(keys: _Keys, config: Config) -> Config:
    header, context = keys.header, config["max_position_embeddings"]
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, 1e4)}
    if (turned := keys.count("rope.dimension_count", config["head_dim"])) != config["head_dim"]:
        if config["model_type"] != "phi3":
            raise header.unsupported("RoPE on a part of each head")
        rope["partial_rotary_factor"] = turned / config["head_dim"]
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, 0) or keys.get("rope.scale_linear", float, 0) or 1.0
    original = keys.count("rope.scaling.original_context_length", 0) or context
    fixed, short, long = (_divisors(header, name, turned // 2) for name in ROPE_TENSORS)
    if kind not in ("none", "linear", "yarn", "longrope") or ((fixed or long) and factor != 1):
        raise header.unsupported(f"the RoPE scaling {kind!r} by {factor}")
    if fixed or long:
        # Llama 3's scaling is stored as a divisor for each frequency, which is how longrope is given.
        return rope | {
            "rope_type": "longrope",
            "short_factor": fixed or short,
            "long_factor": fixed or long,
            "original_max_position_embeddings": original,
            "factor": context / original,
            "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0),
        }
    if kind == "yarn":
        given = {ours: keys.get(f"rope.scaling.yarn_{key}", float, None) for key, ours in _YARN.items()}
        rope |= {name: value for name, value in given.items() if value is not None}
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, True)
        return rope | {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    return rope | {"rope_type": kind, "factor": factor} if kind == "linear" and factor != 1 else rope


def _divisors(header: Header, name: str, count: int) -> list[float] | None:
    if not (tensor := header.tensors.get(name)):
        return None
    if (tensor.type.name, tensor.shape) != ("F32", (count,)):
        raise damaged(header.path, f"{name} is not {count} floats")
    values = array("f", bytes(tensor.size))
    tensor.read_into(values)
    return values.tolist()


def _llama(keys: _Keys, config: Config) -> Config:
    if experts := keys.count("expert_count", 0):
        chosen = keys.count("expert_used_count")
        return {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": chosen}
    return {"mlp_bias": "blk.0.ffn_up.bias" in keys.header.tensors}


def _qwen_experts(keys: _Keys, config: Config) -> Config:
    chosen, size = keys.count("expert_used_count"), config["intermediate_size"]
    experts = {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": keys.count("expert_feed_forward_length", 0) or size // chosen,
    }
    if config["model_type"] == "qwen3moe":
        return experts | {"model_type": "qwen3_moe", "norm_topk_prob": True}
    shared = keys.count("expert_shared_feed_forward_length", 0) or size
    return experts | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": shared}


def _gemma_layers(keys: _Keys, config: Config, window: int, period: int, layers_of_27b: int) -> Config:
    layers = config["num_hidden_layers"]
    window, period = (
        keys.count("attention.sliding_window", window),
        keys.count("attention.sliding_window_pattern", period),
    )
    slides = [window and (not period or (layer + 1) % period) for layer in range(layers)]
    # Files do not hold this. As llama.cpp does, we know the one size that differs by its layers.
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == layers_of_27b else None
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if one else "full_attention" for one in slides],
        "query_pre_attn_scalar": scalar or config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
    }


def _gemma2(keys: _Keys, config: Config) -> Config:
    cap = keys.get("attn_logit_softcapping", float, 50.0)
    return _gemma_layers(keys, config, 4096, 2, 46) | {"attn_logit_softcapping": cap}


def _gemma3(keys: _Keys, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return _gemma_layers(keys, config, 0, 6, 62) | {"model_type": "gemma3_text", "rope_parameters": ropes}


def _phi3(keys: _Keys, config: Config) -> Config:
    original = keys.count("rope.scaling.original_context_length", 0) or config["max_position_embeddings"]
    window = keys.count("attention.sliding_window", 0)
    return {"original_max_position_embeddings": original, "sliding_window": window or None}


def _as_it_is(keys: _Keys, config: Config) -> Config:
    return {}


_ARCHITECTURES: dict[str, Callable[[_Keys, Config], Config]] = {
    "gemma": _as_it_is,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _as_it_is,
    "qwen2moe": _qwen_experts,
    "qwen3": _as_it_is,
    "qwen3moe": _qwen_experts,
}
