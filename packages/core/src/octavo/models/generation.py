"""What a model's authors recommend in generation_config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from octavo.models.folder import read_json
from octavo_protocol import OctavoError, SamplingParams

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    eos_tokens: frozenset[int]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "generation_config.json"
        values = read_json(path) if path.exists() else {}
        sampling = {
            ours: values[name] for name, ours in _SAMPLING_NAMES.items() if values.get(name) is not None
        }
        if values.get("do_sample") is False:
            sampling["temperature"] = 0.0
        eos = values.get("eos_token_id")
        if eos is None:
            eos = read_json(folder / "config.json").get("eos_token_id")
        try:
            checked = SamplingParams(**sampling, stop_token_ids=(eos,) if isinstance(eos, int) else eos or ())
        except ValidationError as error:
            raise OctavoError.invalid(f"{path}: {OctavoError.from_validation(error)}. Correct it.") from None
        return cls({name: getattr(checked, name) for name in sampling}, frozenset(checked.stop_token_ids))
