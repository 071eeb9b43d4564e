"""Loads a model with transformers, and refuses it unless it is right on the paged cache."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from octavo.config.settings import EngineSettings
from octavo.models.checkpoint import Checkpoint
from octavo.models.fallback.model import FallbackModel
from octavo_backend import Backend, Spans
from octavo_protocol import ErrorCode, OctavoError

_CHECKED_TOKENS = 8

log = logging.getLogger(__name__)


def load_fallback(
    folder: Path, config: Any, settings: EngineSettings, backend: Backend, dtype: str
) -> FallbackModel:
    try:
        longest = _longest_context(config.get_text_config())
        theirs = _load(folder, config, settings, dtype)
        ids = (
            torch.arange(3, 3 + _CHECKED_TOKENS, dtype=torch.int32) * 7 % config.get_text_config().vocab_size
        )
        with torch.no_grad():
            expected = theirs(input_ids=ids[None].long(), use_cache=False).logits[0].float()
        model = FallbackModel(theirs, backend, longest)
        _compare(_paged_logits(model, ids, dtype), expected, 1e-3 if dtype == "float32" else 0.1)
    except OctavoError:
        raise
    except Exception as error:  # It is anyone's code.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"the model type {config.model_type!r} has no native family, and cannot run through "
            f"transformers: {reason}. Choose another model, or install an octavo.models plugin for it.",
        ) from error
    log.warning(
        "%s has no native family. It runs through transformers: slowly, and not exactly.", config.model_type
    )
    return model


def _longest_context(config: Any) -> int:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        raise NotImplementedError(f"it has layers of the type {kinds.pop()!r}")
    if config.is_encoder_decoder:
        raise NotImplementedError("it has an encoder")
    longest: int = getattr(config, "max_position_embeddings", None) or 2048
    ropes = getattr(config, "rope_parameters", None) or {}
    # Beyond its original length, one request's position would change the frequencies of its batch mates.
    for rope in (ropes, *ropes.values()):
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            longest = min(longest, rope["original_max_position_embeddings"])
    return longest


def _load(folder: Path, config: Any, settings: EngineSettings, dtype: str) -> Any:
    options = {
        "dtype": dtype,
        "attn_implementation": "eager",
        "trust_remote_code": settings.trust_remote_code,
    }
    if settings.load_format == "random":
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return AutoModelForCausalLM.from_config(config, **options).eval()
    Checkpoint(folder)  # Names a missing or damaged file.
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        weights_only=True,
        **options,
    )
    if faulty := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
        raise OctavoError.invalid(
            f"the weight {min(faulty)} is missing from {folder}, or misshapen. "
            "Check that config.json belongs to these files."
        )
    return model


def _paged_logits(model: FallbackModel, ids: Tensor, dtype: str) -> Tensor:
    """Two tokens a step, behind two of another sequence: state outside the cache is lost or mixed."""
    backend = model.backend
    layout = model.spec.kv_layout(backend.block_size, dtype)
    cache = backend.allocate(layout, 2, heads=model.spec.heads, rows=2, context=backend.block_size)
    cache.assign(1, 0, [1])
    hidden = []
    for start in range(0, len(ids), 2):
        cache.plan(Spans(*np.array([[0, 1], [start, start], [2, 2]], np.int32)))
        both = torch.cat([ids.flip(0)[start : start + 2], ids[start : start + 2]])
        hidden.append(model.forward(both, torch.tensor([start, start + 1] * 2), cache)[2:])
    return model.logits(torch.cat(hidden))


def _compare(got: Tensor, expected: Tensor, tolerance: float) -> None:
    errors = (got - expected).std(1) / expected.std(1)
    # Not the worst token: a rounding may send one to another expert.
    if not errors.quantile(0.7) <= tolerance:
        raise NotImplementedError("on the paged cache it gives other logits than its own")
