"""From the `speculate` setting to a proposer that fits the model."""

import filecmp
import logging
from collections.abc import Callable
from pathlib import Path

import torch

from octavo.config.settings import EngineSettings
from octavo.engine.loading import load_native
from octavo.engine.messages import EngineInfo
from octavo.engine.speculation.draft_model import DraftModel, Network
from octavo.engine.speculation.eagle import Eagle
from octavo.engine.speculation.eagle_checkpoint import is_head, load_head, stored_tensors
from octavo.engine.speculation.ngram import Ngrams
from octavo.engine.speculation.proposer import Proposer
from octavo.models.checkpoint import Checkpoint
from octavo.models.config import read_config
from octavo.models.decoder import Decoder
from octavo.models.folder import find_model, read_json
from octavo.models.model import Model
from octavo.models.quantized.quantizer import Quantizer
from octavo.models.weights import Modules
from octavo_protocol import ErrorCode, OctavoError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")

log = logging.getLogger(__name__)


def load_proposer(
    folder: Path, model: Model, info: EngineInfo, settings: EngineSettings, on_layer: Callable[[], None]
) -> tuple[Model, Proposer | None]:
    """The model comes back as the proposer needs it. `info` is from before the KV cache is sized."""
    if not (name := settings.speculate):
        return model, None
    if name == "ngram":
        return model, Ngrams()
    try:
        if not isinstance(model, Decoder):
            raise OctavoError(ErrorCode.NOT_IMPLEMENTED, "only a native family takes a draft. Use ngram.")
        is_random = settings.load_format == "random"
        source = find_model(name, weights=not is_random)
        written, stored = read_json(source / "config.json"), {} if is_random else stored_tensors(source)
        if not is_head(written, stored):
            _check_vocabulary(folder, source, info.vocab_size)
            return model, _draft_model(source, model, info, settings, on_layer)
        if settings.ranks > 1:
            raise OctavoError(ErrorCode.NOT_IMPLEMENTED, "a head needs one rank. Use ngram or a draft model.")
        if is_random:
            raise OctavoError.invalid("a head cannot have random weights. Leave load_format out.")
        modules = Modules(
            Checkpoint(source), model.backend, model.dtype, quantizer=Quantizer(settings.quantize)
        )
        head = load_head(written, stored, modules, model, info.max_context)
        log.info("Drafts come from an %s head.", "EAGLE-3" if head.model.taps else "EAGLE")
        return head.model, Eagle(head, info)
    except OctavoError as error:
        raise OctavoError(error.code, f"cannot speculate with {name}: {error.message}", "speculate") from None


def _draft_model(
    source: Path, model: Decoder, info: EngineInfo, settings: EngineSettings, on_layer: Callable[[], None]
) -> DraftModel:
    config, spec = read_config(source)
    if not spec:
        raise OctavoError(
            ErrorCode.NOT_IMPLEMENTED, f"{config.model_type} has no native family. Use a draft that has one."
        )
    backend, context = model.backend, min(info.max_context, spec.max_positions)
    draft = load_native(source, config, spec, settings, backend, model.dtype, context, on_layer)
    # Models of one family may pad one vocabulary to different sizes.
    shared = torch.arange(min(spec.vocab_size, info.vocab_size), device=backend.device)
    ids = None if spec.vocab_size == info.vocab_size else shared
    log.info("Drafts come from a model of %.0f million parameters.", spec.parameters / 1e6)
    return DraftModel(backend, Network(spec, context, draft.forward, draft.logits, ids), info)


def _check_vocabulary(folder: Path, source: Path, vocab_size: int) -> None:
    """Added tokens are not compared: a family's sizes and tunings name theirs differently."""
    cure = "Use a draft with the model's tokenizer, or ngram."
    if not all(any((one / file).exists() for file in _TOKENIZER_FILES) for one in (folder, source)):
        spec = read_config(source)[1]
        if spec and spec.vocab_size != vocab_size:
            raise OctavoError.invalid(f"it has {spec.vocab_size} tokens and the model {vocab_size}. {cure}")
    elif not filecmp.cmpfiles(folder, source, ["tokenizer.json"], shallow=False)[0]:
        (ours, our_added), (theirs, their_added) = _vocabulary(folder), _vocabulary(source)
        for token in sorted((ours.keys() | theirs.keys()) - our_added - their_added):
            if ours.get(token) != theirs.get(token):
                raise OctavoError.invalid(
                    f"it has another vocabulary: token {token} is {theirs.get(token)!r}, "
                    f"and the model's is {ours.get(token)!r}. {cure}"
                )


def _vocabulary(folder: Path) -> tuple[dict[int, str], set[int]]:
    """The tokens by id, and the ids that were added to the tokenizer."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise OctavoError.invalid(f"cannot load the tokenizer in {folder}: {reason}") from error
    return {id_: token for token, id_ in tokenizer.get_vocab().items()}, set(tokenizer.added_tokens_decoder)
