"""From a hub name or a path to a local folder that holds the model."""

import glob
import json
from pathlib import Path
from typing import Any

from octavo.models import hub
from octavo.models.quantized.gguf import files as gguf
from octavo_protocol import OctavoError

_INDEX = ".index.json"
_WEIGHTS = (  # The first that is there counts.
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "model.pt",
)
_SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]_*/config.json"),
]


def find_model(name: str, revision: str | None = None, *, weights: bool = True, code: bool = False) -> Path:
    """`weights` and `code` say whether those files are downloaded too.

    A GGUF file is given by its path, or as `FOLDER:TAG` or `REPOSITORY:TAG`.
    """
    source, tag = (name, "") if Path(name).expanduser().exists() or ":" not in name else name.rsplit(":", 1)
    folder = Path(source).expanduser()
    if folder.exists():
        if revision:
            raise OctavoError.invalid(f"{source} is a path, which has no revisions. Leave revision out.")
        if file := _local_gguf(folder, tag):
            return gguf.as_folder(file)
    elif source.endswith(".gguf") and not tag:
        raise OctavoError.invalid(
            f"there is no file {source}. Check the path; a file on the hub is given as REPOSITORY:FILE."
        )
    elif source.startswith(("/", ".", "~")):
        raise OctavoError.invalid(f"{name} is not a folder. Give a model's folder, or its name on the hub.")
    elif tag:
        return gguf.as_folder(hub.download_gguf(source, tag, revision))
    else:
        folder = _download(name, revision, [*_SMALL_FILES, "*.py"] if code else _SMALL_FILES, weights)
    if not (folder / "config.json").is_file():
        raise OctavoError.invalid(f"{name} has no config.json. Give a model in transformers' format.")
    return folder


def find_adapter(name: str) -> Path:
    """A folder with a LoRA adapter in PEFT's format."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise OctavoError.invalid(
                f"{name} is not a folder. Give an adapter's folder, or its name on the hub."
            )
        try:
            folder = hub.download_adapter(name)
        except OctavoError as error:  # A 503 would say that the server is down.
            raise OctavoError.invalid(error.message) from None
    if not hub.has_adapter(folder):
        raise OctavoError.invalid(
            f"{name} lacks {hub.ADAPTER_CONFIG} or {hub.ADAPTER_WEIGHTS[0]}. "
            "Give an adapter in PEFT's format."
        )
    return folder


def weight_files(folder: Path) -> list[str]:
    """Empty if there are none. If there is an index, only the files in it count."""
    first = next((name for name in (*_WEIGHTS, gguf.INDEX) if (folder / name).exists()), None)
    if first is None:
        others = [path.name for path in folder.glob("*.pt")]
        return others if len(others) == 1 else []
    if not first.endswith(_INDEX):
        return [first]
    files = read_json(folder / first).get("weight_map")
    if not isinstance(files, dict) or not files or not all(map(_is_inside, files.values())):
        raise OctavoError.invalid(
            f"{folder / first} has no weight_map that names files in its folder. Download it again."
        )
    return sorted(set(files.values()))


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _local_gguf(path: Path, tag: str) -> Path | None:
    """None for a folder in transformers' format."""
    if not path.is_dir():
        if tag:
            raise OctavoError.invalid(f"{path} is a file, so there is nothing to choose. Leave :{tag} out.")
        return path
    if tag:
        return path / gguf.choose(str(path), gguf.files_in(path), tag)
    if not (models := gguf.models_among(file.name for file in path.glob("*.gguf"))) or weight_files(path):
        return None
    if len(models) > 1:
        raise gguf.ask_for_one(str(path), models, "holds several GGUF files")
    return path / models[0]


def _download(name: str, revision: str | None, small_files: list[str], weights: bool) -> Path:
    """A model that is whole in the local cache is used without asking the hub."""
    from huggingface_hub import list_repo_files

    folder = hub.cached(name, revision, small_files)
    if folder and _may_lack_modules(folder):
        folder = None
    if folder and (folder / "tokenizer_config.json").exists() and (not weights or _has_weights(folder)):
        return folder
    with hub.downloading(name, revision):
        folder = hub.download(name, revision, small_files)
        if weights and (folder / "config.json").exists():
            _download_weights(name, folder)
        lacking = not (weight_files(folder) if weights else (folder / "config.json").exists())
        if lacking and (models := gguf.models_among(list_repo_files(name, revision=revision))):
            raise gguf.ask_for_one(name, models, "has its weights as GGUF")
    return folder


def _download_weights(name: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    def fetch(*files: str) -> None:
        # The folder is named for its commit. With config.json, no request matches nothing and warns.
        snapshot_download(
            name, revision=folder.name, allow_patterns=["config.json", *map(glob.escape, files)]
        )

    for part in _weighted_folders(folder):
        for first in _WEIGHTS:
            fetch((part / first).relative_to(folder).as_posix())
            if (part / first).exists():
                fetch(*((part / file).relative_to(folder).as_posix() for file in weight_files(part)))
                break


def _has_weights(folder: Path) -> bool:
    parts = {part: weight_files(part) for part in _weighted_folders(folder)}
    return all(files and all((part / file).exists() for file in files) for part, files in parts.items())


def _weighted_folders(folder: Path) -> list[Path]:
    """The model's own, and those of sentence-transformers' Dense modules."""
    return [folder, *sorted(folder.glob("[0-9]_Dense"))]


def _may_lack_modules(folder: Path) -> bool:
    """transformers caches a bare model without the files that say how to pool it, and without a listing."""
    listing = folder.parent.parent / "trees" / f"{folder.name}.json"
    if listing.exists() or (folder / "modules.json").exists() or not (folder / "config.json").exists():
        return False
    names = read_json(folder / "config.json").get("architectures") or ()
    return any(name.endswith("Model") and not name.endswith("LMHeadModel") for name in names)


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OctavoError.invalid(f"cannot read {path}: {error}. Download or write it again.") from None
    if not isinstance(values, dict):
        raise OctavoError.invalid(f"{path} must hold a JSON object.")
    return values
