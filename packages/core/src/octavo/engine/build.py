"""From a folder and settings to a running engine: every default and limit is decided here."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from octavo.config import plugins
from octavo.config.settings import EngineSettings
from octavo.engine.blocks import BlockTables
from octavo.engine.engine import Engine
from octavo.engine.messages import EngineInfo
from octavo.engine.runner import Runner
from octavo.engine.scheduler import Scheduler
from octavo.engine.speculation.engine import SpeculativeEngine
from octavo.engine.speculation.load import load_proposer
from octavo.engine.speculation.pacer import Pacer
from octavo.engine.transfer.identity import WeightsDigest, numerics_id
from octavo.engine.trial import trial_step
from octavo.engine.windows import WindowedTables, context_that_fits, most_blocks
from octavo.models.checkpoint import Checkpoint, RandomTensors
from octavo.models.config import read_config
from octavo.models.decoder import Decoder
from octavo.models.groups import LayerGroups
from octavo.models.loader import load_decoder
from octavo.models.model import Model
from octavo.models.quantized.formats import check_checkpoint
from octavo.models.quantized.quantizer import Quantizer, check_scheme
from octavo.models.rope import longest_context
from octavo.models.spec import DecoderSpec, Shape
from octavo.models.weights import Modules
from octavo_backend import Backend
from octavo_protocol import ErrorCode, KVLayout, OctavoError

log = logging.getLogger(__name__)


def build_engine(
    folder: Path, settings: EngineSettings, backend: Backend, on_layer: Callable[[], None] = lambda: None
) -> Engine:
    """`on_layer` is called as the weights load, and may raise to give up."""
    policy = plugins.load_plugin(plugins.SCHEDULERS, settings.scheduler, "scheduler")()
    new_pool = plugins.load_plugin(plugins.KV_STORES, settings.kv_store, "KV store")
    config, spec = read_config(folder, settings.trust_remote_code)
    check_scheme(settings.quantize, backend, config.model_type, native=bool(spec))
    quantization = check_checkpoint(folder, settings) or settings.quantize
    dtype, digest = choose_dtype(config, settings.dtype), WeightsDigest(folder, settings)
    model: Model
    if spec:
        context = _wanted_context(spec, longest_context(config, spec.max_positions), settings.max_context)
        model = load_native(folder, config, spec, settings, backend, getattr(torch, dtype), context, on_layer)
    else:
        model = _fallback(folder, config, settings, backend, dtype)
        context = _wanted_context(model.spec, model.spec.max_positions, settings.max_context)

    backend = model.backend
    groups, chunk = (
        _groups(model, context, settings),
        settings.max_batch_tokens or backend.default_batch_tokens,
    )
    layout = replace(model.spec.kv_layout(backend.block_size, dtype), layers=groups.size)
    info = EngineInfo(
        device=backend.name,
        kernels=backend.kernels,
        exact=backend.exact,
        dtype=layout.dtype,
        vocab_size=model.spec.vocab_size,
        max_context=context,
        max_running=settings.max_running or backend.default_running,
        max_batch_tokens=chunk,
        kv_layout=layout,
        kv_blocks=1,
        kv_groups=len(groups.windows),
        honours_priority=policy.honours_priority,
        implementation=model.implementation,
        takes_images=bool(spec and spec.takes_images),
        weights_id=digest.result(model),
        numerics_id=numerics_id(backend, layout.dtype, settings),
    )
    model, proposer = load_proposer(folder, model, info, settings, on_layer)
    with trial_step(model, info, groups):
        one_context = most_blocks(groups.windows, context, layout.block_size, chunk)
        blocks = _cache_blocks(settings.kv_cache_size, layout, one_context, info.kv_groups, backend)
    fitting = context_that_fits(groups.windows, blocks, layout.block_size, chunk, context)
    info = replace(info, kv_blocks=blocks, max_context=fitting)
    _report(info, context, backend.threads, quantization)
    pool, size = new_pool(blocks), layout.block_size
    scheduler = Scheduler(
        WindowedTables(pool, size, groups.windows, chunk) if any(groups.windows) else BlockTables(pool, size),
        policy,
        identity=f"{info.weights_id} {info.numerics_id}" + (f" {groups}" if info.kv_groups > 1 else ""),
        max_running=info.max_running,
        max_batch_tokens=info.max_batch_tokens,
    )
    runner = Runner(model, info, groups)
    if backend.warms_up:
        runner.warm_up()
    if proposer:
        return SpeculativeEngine(info, scheduler, runner, backend.steps_in_flight, Pacer(proposer))
    return Engine(info, scheduler, runner, backend.steps_in_flight)


def load_native(
    folder: Path,
    config: Any,
    spec: DecoderSpec,
    settings: EngineSettings,
    backend: Backend,
    dtype: torch.dtype,
    context: int,
    on_layer: Callable[[], None],
) -> Decoder:
    backend.enter_thread()
    tensors = RandomTensors(backend.device) if settings.load_format == "random" else Checkpoint(folder)
    quantizer = Quantizer(settings.quantize, spec)
    _check_fit(quantizer.weight_bytes(backend, spec, dtype, tensors.quantized_bytes), backend)
    with _progress_bar() as bar:
        task = bar.add_task("Loading", total=len(spec.layers))

        def advance() -> None:
            bar.advance(task)
            on_layer()

        return load_decoder(
            config, spec, Modules(tensors, backend, dtype, quantizer=quantizer), context, advance
        )


def _fallback(folder: Path, config: Any, settings: EngineSettings, chosen: Backend, dtype: str) -> Model:
    # Here, because transformers' modelling code takes seconds to import.
    from octavo.models.fallback.loader import load_fallback

    if chosen.device != Backend.device and settings.device != "auto":
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"{config.model_type} has no native family, so it runs only on the host. Use --device reference.",
            "device",
        )
    # transformers' ops cannot be captured, and their threads would compete with a backend's own.
    backend = Backend(settings.threads)
    backend.enter_thread()
    return load_fallback(folder, config, settings, backend, dtype)


def _groups(model: Model, context: int, settings: EngineSettings) -> LayerGroups:
    # Inexact KV travels token by token, with all layers, and transformers' layers know nothing of groups.
    keeps_all = settings.allow_inexact_kv or model.implementation != "native"
    windows = (layer.attention.window or context for layer in model.spec.layers)
    return LayerGroups.of([None if keeps_all or window >= context else window for window in windows])


def _progress_bar() -> Progress:
    return Progress(
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
        redirect_stderr=False,
    )


def choose_dtype(config: Any, setting: str) -> Any:
    if setting != "auto":
        return setting
    return {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(config.dtype, "float32")


def _wanted_context(spec: Shape, longest: int, setting: int | None) -> int:
    if setting and setting > longest:
        raise OctavoError.invalid(
            f"max_context is {setting}, but this model has {longest} positions. Lower it.", "max_context"
        )
    return setting or spec.max_positions


def _check_fit(weight_bytes: int, backend: Backend) -> None:
    if weight_bytes > (free := backend.free_memory()):
        raise OctavoError(
            ErrorCode.RESOURCE_EXHAUSTED,
            f"the weights need {weight_bytes:,} bytes and {free:,} are free. "
            "Free some memory, use --quantize or a 16-bit --dtype, or choose a smaller model.",
        )


def _cache_blocks(
    setting: int | None, layout: KVLayout, context_blocks: int, groups: int, backend: Backend
) -> int:
    if setting and setting > (free := backend.free_memory()):
        raise OctavoError(
            ErrorCode.RESOURCE_EXHAUSTED,
            f"kv_cache_size is {setting:,} bytes and {free:,} are free beside the weights. Lower it.",
            "kv_cache_size",
        )
    one_context, least = context_blocks * layout.block_bytes, groups * layout.block_bytes
    # A tiny model's blocks are so small that the default size would hold millions of them.
    size = setting or min(backend.default_cache_bytes(one_context), max(one_context, least << 17))
    if size < least:
        raise OctavoError.invalid(
            f"a KV cache of {size:,} bytes is less than one block of {least:,}. Raise --kv-cache-size.",
            "kv_cache_size",
        )
    return size // layout.block_bytes


def _report(info: EngineInfo, wanted_context: int, threads: int, quantization: str | None) -> None:
    log.info(
        "Device %s (%s), %d threads, %s; context %d; the KV cache holds %d tokens.",
        *(
            info.device,
            info.kernels,
            threads,
            info.dtype + (f", {quantization} weights" if quantization else ""),
        ),
        *(info.max_context, info.kv_blocks // info.kv_groups * info.kv_layout.block_size),
    )
    if info.max_context < wanted_context:
        log.warning(
            "The KV cache holds %d tokens, so that is the context, not %d. Raise --kv-cache-size for more.",
            info.max_context,
            wanted_context,
        )
