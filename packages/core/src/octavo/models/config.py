"""From config.json to a family's spec."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from octavo.config import plugins
from octavo.models.folder import read_json
from octavo.models.spec import DecoderSpec
from octavo_protocol import ErrorCode, OctavoError


def read_config(folder: Path) -> tuple[Any, DecoderSpec]:
    """transformers' config of the language model, and its family's reading of it."""
    written = read_json(folder / "config.json")
    model_type, families = written.get("model_type"), plugins.plugin_names(plugins.MODELS)
    if model_type not in families:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"the model type {model_type!r} is not supported. These are: {', '.join(families)}.",
        )
    if written.get("quantization_config"):
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            "quantized checkpoints are not supported. Use the model's unquantized one.",
        )
    family = plugins.load_plugin(plugins.MODELS, model_type, "model type")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        spec: DecoderSpec = family(config)
    except OctavoError:
        raise
    except Exception as error:
        raise OctavoError.invalid(
            f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}"
        ) from error
    if spec.heads % spec.kv_heads:
        raise OctavoError.invalid(
            f"config.json has {spec.heads} heads, not a multiple of its {spec.kv_heads} KV heads."
        )
    text = config.get_text_config()
    text.dtype = config.dtype or text.dtype
    return text, spec
