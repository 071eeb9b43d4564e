"""From config.json to a family's spec."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from octavo.config import plugins
from octavo.models.folder import read_json
from octavo.models.quantized.formats import read_format
from octavo.models.spec import DecoderSpec
from octavo_protocol import ErrorCode, OctavoError


def read_config(folder: Path, trust_remote_code: bool = False) -> tuple[Any, DecoderSpec | None]:
    """transformers' config, and its family's reading of it if it has one: then it is the language model's."""
    written = read_json(folder / "config.json")
    model_type = str(written.get("model_type"))
    native = model_type in plugins.plugin_names(plugins.MODELS)
    if not native and model_type not in CONFIG_MAPPING and not (trust_remote_code and "auto_map" in written):
        cure = "Upgrade transformers, or install an octavo.models plugin for it."
        if "auto_map" in written:
            cure = "It brings its own code; if you trust that, pass --trust-remote-code."
        raise OctavoError(ErrorCode.NOT_IMPLEMENTED, f"the model type {model_type!r} is unknown. {cure}")
    if (stored := read_format(written)) and not native:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED,
            f"{model_type} has no native family, so it cannot run from {stored.name} weights. "
            "Use the model's unquantized checkpoint.",
        )
    family = plugins.load_plugin(plugins.MODELS, model_type, "model type") if native else None
    try:
        # A family reads transformers' own config, whatever code comes with the checkpoint.
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code and not native)
        if not family:
            return config, None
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
