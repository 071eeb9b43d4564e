"""From a hub name or a path to a local folder that holds the model."""

import json
import logging
from pathlib import Path
from typing import Any

from octavo_protocol import ErrorCode, OctavoError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]

log = logging.getLogger(__name__)


def find_model(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise OctavoError.invalid(f"{name} is a folder, which has no revisions. Leave revision out.")
    elif folder.exists() or name.startswith(("/", ".", "~")):
        raise OctavoError.invalid(f"{name} is not a folder. Give a model's folder, or its name on the hub.")
    else:
        folder = _download(name, revision, weights)
    if not (folder / "config.json").is_file():
        raise OctavoError.invalid(f"{name} has no config.json. Give a model in transformers' format.")
    return folder


def weight_files(folder: Path) -> list[str]:
    """If there is an index, only the files in it count."""
    if not (folder / WEIGHTS_INDEX).exists():
        return [WEIGHTS]
    files = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise OctavoError.invalid(f"{folder / WEIGHTS_INDEX} has no valid weight_map. Download it again.")
    return sorted(set(files.values()))


def _download(name: str, revision: str | None, weights: bool) -> Path:
    """A model that is whole in the local cache is used without asking the hub."""
    from huggingface_hub import errors, snapshot_download

    if (folder := _cached(name, revision)) and (not weights or _has_weights(folder)):
        return folder
    try:
        log.info("Downloading %s", name)
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"])
        )
        if weights:
            snapshot_download(name, revision=folder.name, allow_patterns=weight_files(folder))
    except errors.GatedRepoError:
        raise OctavoError.invalid(
            f"{name} is gated. Accept its terms at huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise OctavoError.invalid(f"{name} has no revision {revision!r}. Check its spelling.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise OctavoError.invalid(
            f"{name} is neither a folder nor a model on the hub. "
            "Check its spelling; if it is private, run `hf auth login`."
        ) from None
    except (OSError, errors.HTTPError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OctavoError(
            ErrorCode.UNAVAILABLE,
            f"{name} is not in the local cache and could not be downloaded ({reason}). "
            "Check the name, the network and HF_HUB_OFFLINE.",
        ) from None
    return folder


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=_SMALL_FILES,
            ignore_patterns=["*/*"],
            local_files_only=True,
        )
    except (OSError, errors.HFValidationError):
        return None
    return Path(folder) if Path(folder, "tokenizer_config.json").exists() else None


def _has_weights(folder: Path) -> bool:
    return all((folder / file).exists() for file in weight_files(folder))


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OctavoError.invalid(f"cannot read {path}: {error}. Download or write it again.") from None
    if not isinstance(values, dict):
        raise OctavoError.invalid(f"{path} must hold a JSON object.")
    return values
