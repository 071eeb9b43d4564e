"""From a folder and settings to a pooling engine."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from octavo.config import plugins
from octavo.config.settings import EngineSettings
from octavo.engine.loading import choose_dtype, load_native, wanted_context
from octavo.engine.messages import EngineInfo
from octavo.engine.pooling.attention import BothWays, Causal, in_one_layer
from octavo.engine.pooling.engine import PoolingEngine
from octavo.engine.pooling.runner import PoolingRunner
from octavo.models.checkpoint import Checkpoint, RandomTensors, Tensors
from octavo.models.config import read_config
from octavo.models.decoder import Decoder
from octavo.models.pooling.bodies import DecoderBody, EncoderBody
from octavo.models.pooling.families import ENCODERS, EncoderSpec
from octavo.models.pooling.head import Head
from octavo.models.pooling.task import is_encoder, pools, read_recipe
from octavo.models.quantized.formats import check_checkpoint
from octavo.models.quantized.quantizer import check_scheme
from octavo.models.rope import longest_context
from octavo.models.spec import DecoderSpec
from octavo_backend import Backend, Weight
from octavo_protocol import ErrorCode, OctavoError

LEAST_DEFAULT_BATCH_TOKENS = 512
"""No stream waits for a step here, so it may be longer than a device's default."""

_HONOURED = {
    *("device", "dtype", "quantize", "revision", "trust_remote_code", "chat_template", "load_format"),
    *("threads", "max_context", "max_batch_tokens", "max_running", "max_queued", "scheduler"),
    *("task", "pooling", "kv_token"),
}
_IDLE = ("kv_", "host_cache", "disk_cache", "transport", "allow_inexact_kv")

log = logging.getLogger(__name__)


def build_pooling_engine(
    folder: Path, settings: EngineSettings, backend: Backend, on_layer: Callable[[], None]
) -> PoolingEngine | None:
    """None if the model is to generate."""
    config, spec = read_config(folder, settings.trust_remote_code)
    if not pools(folder, config, settings):
        return None
    _check_settings(settings)
    policy = plugins.load_plugin(plugins.SCHEDULERS, settings.scheduler, "scheduler")()
    encoder = ENCODERS[config.model_type](config) if is_encoder(config) else None
    spec = _without_head(config, encoder.parts if encoder else spec)
    recipe = read_recipe(folder, config, encoder, settings)
    usual = encoder.longest if encoder else spec.max_positions
    longest = usual if encoder else longest_context(config, usual)
    context = wanted_context(min(recipe.longest or usual, usual), longest, settings.max_context)
    dtype = choose_dtype(config, settings.dtype)
    check_scheme(settings.quantize, backend, config.model_type, native=True)
    quantization = check_checkpoint(folder, settings) or settings.quantize
    parts = load_native(folder, config, spec, settings, backend, getattr(torch, dtype), context, on_layer)
    tensors = RandomTensors() if settings.load_format == "random" else Checkpoint(folder)
    body = (
        EncoderBody(parts, encoder, _token_types(encoder, parts, tensors))
        if encoder
        else DecoderBody(in_one_layer(parts))
    )
    head = Head(recipe.steps, len(recipe.modes) * spec.hidden_size, tensors, backend)
    info = EngineInfo(
        device=backend.name,
        kernels=backend.kernels,
        exact=backend.exact,
        dtype=dtype,
        vocab_size=spec.vocab_size,
        max_context=context,
        max_running=settings.max_running or backend.default_running,
        max_batch_tokens=settings.max_batch_tokens
        or max(backend.default_batch_tokens, LEAST_DEFAULT_BATCH_TOKENS),
        kv_layout=replace(spec.kv_layout(backend.block_size, dtype), layers=1),
        kv_blocks=0,
        honours_priority=policy.honours_priority,
        recipe=recipe,
        vector_size=head.size,
    )
    log.info(
        "Device %s (%s), %d threads, %s%s; context %d; %s pooling, to %d %s.",
        *(info.device, info.kernels, backend.threads, dtype),
        f", {quantization} weights" if quantization else "",
        *(context, " and ".join(recipe.modes), head.size, "labels" if recipe.labels else "dimensions"),
    )
    attention = BothWays(backend, info) if encoder else Causal(backend, info, spec.heads)
    runner = PoolingRunner(body, head, attention, recipe, info)
    if backend.warms_up:
        runner.warm_up()
    return PoolingEngine(info, runner, policy)


def _check_settings(settings: EngineSettings) -> None:
    for name, field in EngineSettings.model_fields.items():
        if name in _HONOURED or getattr(settings, name) == field.get_default(call_default_factory=True):
            continue
        if not name.startswith(_IDLE):
            raise OctavoError.invalid(f"{name} is only for models that generate. Leave it out.", name)
        log.warning("%s has no effect: this model generates nothing, and keeps no KV cache.", name)


def _without_head(config: Any, spec: DecoderSpec | None) -> DecoderSpec:
    if spec is None or getattr(config, "is_causal", True) is False:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"this {config.model_type} model cannot embed or classify here. "
            f"Use a causal model of a native family, or one of {', '.join(ENCODERS)}.",
        )
    # A tied head that is not stored is the embedding itself, so it is neither read nor kept.
    return replace(spec, tied_embeddings=True, head_bias=False, names=replace(spec.names, head="unused"))


def _token_types(encoder: EncoderSpec, parts: Decoder, tensors: Tensors) -> Weight | None:
    if not encoder.token_types:
        return None
    table = tensors.read(f"{encoder.token_types}.weight", encoder.token_type_count, encoder.parts.hidden_size)
    return parts.backend.prepare_weight([table], None, parts.dtype)
