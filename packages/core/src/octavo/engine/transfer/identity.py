"""Names for an engine's weights and numerics. Every block's hash begins with them."""

import hashlib
import json
import logging
import threading
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path

import torch

from octavo.config.settings import EngineSettings
from octavo.models.folder import read_json, weight_files
from octavo.models.model import Model
from octavo_backend import Backend
from octavo_protocol import ErrorCode, OctavoError

_SAYS_NOTHING_OF_KV = ("_name_or_path", "transformers_version")

log = logging.getLogger(__name__)


class WeightsDigest:
    """Hashes the weights' files while they load, if blocks can leave this engine."""

    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        self._wanted = settings.role != "both" or bool(settings.disk_cache) or settings.kv_store != "paged"
        if not self._wanted:
            return
        self._config = read_json(folder / "config.json")
        self._files = [] if settings.load_format == "random" else [folder / n for n in weight_files(folder)]
        self._files += sorted(folder.glob("*.py")) if settings.trust_remote_code else []
        self._stamps = self._read_stamps()
        self._digests: Future[list[str]] = Future()
        threading.Thread(target=self._hash_files, name="octavo-digest", daemon=True).start()

    def result(self, model: Model) -> str:
        if not self._wanted:
            return "private"
        files = self._digests.result()
        if self._read_stamps() != self._stamps:
            raise OctavoError(ErrorCode.UNAVAILABLE, "the weights changed while they loaded. Start again.")
        config = {key: value for key, value in self._config.items() if key not in _SAYS_NOTHING_OF_KV}
        # Some kinds of RoPE depend on max_context. Position 1 shows every frequency.
        rope = [table[1].tolist() for table in model.ropes]
        facts = [files or f"random {torch.__version__}", config, rope]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def _hash_files(self) -> None:
        try:
            self._digests.set_result([_sha256(path) for path in self._files])
        except OSError as error:
            self._digests.set_exception(OctavoError.invalid(f"cannot read the weights: {error}."))

    def _read_stamps(self) -> list[tuple[int, int, int]]:
        found = [path.stat() for path in self._files if path.exists()]
        return [(file.st_ino, file.st_size, file.st_mtime_ns) for file in found]


def numerics_id(backend: Backend, dtype: str, settings: EngineSettings) -> str:
    weights = f", {settings.quantize} weights" if settings.quantize else ""
    if settings.allow_inexact_kv:
        log.warning("With allow_inexact_kv, an answer's bits depend on which engine computed its prompt.")
        return f"any{weights}"
    kv = f", {settings.kv_cache_dtype} KV" if settings.kv_cache_dtype != "auto" else ""
    sizes = (settings.tensor_parallel, settings.expert_parallel)  # A pipeline changes no bit.
    ranks = ", tensor_parallel {}, expert_parallel {}".format(*sizes) if max(sizes) > 1 else ""
    return f"{backend.name} ({backend.kernels}), {dtype}{weights}{kv}{ranks}, octavo {version('octavo-core')}"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
