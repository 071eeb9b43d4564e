"""Reads the files of sentence-transformers, in its old layout or its new. What is unknown is refused."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, RootModel, ValidationError

from octavo.models.pooling.recipe import Dense, Mode, Normalize, Recipe
from octavo_protocol import ErrorCode, OctavoError

M = TypeVar("M", bound=BaseModel)

_OLD_MODES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_ACTIVATIONS: dict[str, Any] = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}

Nothing = Annotated[dict[str, Any], Field(max_length=0)] | None


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Entry(BaseModel):
    path: str
    type: str


class _Transformer(_Closed):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: dict[Literal["text"], Any] | None = None
    module_output_name: Literal["token_embeddings", "scores"] | None = None
    processing_kwargs: Nothing = None
    model_args: Nothing = None
    tokenizer_args: Nothing = None
    config_args: Nothing = None
    unpad_inputs: bool | None = None


class _Pooling(_Closed):
    model_config = ConfigDict(extra="allow")

    pooling_mode: Mode | Annotated[tuple[Mode, ...], Field(min_length=1)] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> tuple[Mode, ...]:
        if self.pooling_mode:
            return (self.pooling_mode,) if isinstance(self.pooling_mode, str) else self.pooling_mode
        pairs = zip(get_args(Mode), _OLD_MODES, strict=True)
        return tuple(mode for mode, old in pairs if getattr(self, f"pooling_mode_{old}", False)) or ("mean",)


class _Normalize(_Closed):
    module_input_name: Literal["sentence_embedding"] | None = None
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_Normalize):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False


class Model(BaseModel):
    """config_sentence_transformers.json."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


def read_model(folder: Path) -> Model:
    return _read(Model, folder / "config_sentence_transformers.json")


def follow_modules(folder: Path, recipe: Recipe) -> Recipe:
    """The recipe with what modules.json and its companions say. A classifier has only the first module."""
    listing = folder / "modules.json"
    entries = _read(RootModel[list[_Entry]], listing).root
    kinds = [_own_name(entry.type, "sentence_transformers.") for entry in entries]
    for place, (kind, entry) in enumerate(zip(kinds, entries, strict=True)):
        allowed = [("Transformer",), ("Pooling",), ("Dense", "Normalize", "Dropout")][min(place, 2)]
        if kind not in allowed or (place and recipe.labels):
            raise _refusal(listing, f"module {place} is {entry.type}")
        if Path(entry.path).name != entry.path or entry.path == ".." or (entry.path and not place):
            raise _refusal(listing, f"module {place} is in the folder {entry.path!r}")
    if not recipe.labels:
        if len(entries) < 2:
            raise _refusal(listing, "it has no Pooling")
        pooling = _read(_Pooling, folder / entries[1].path / "config.json", needed=True)
        rest = zip(kinds[2:], entries[2:], strict=True)
        steps = tuple(_step(kind, folder / entry.path) for kind, entry in rest if kind != "Dropout")
        # The last is left to the front end, which may first have to shorten the vector.
        normalize = steps[-1:] == (Normalize(),)
        steps = steps[:-1] if normalize else steps
        own: dict[str, Any] = {"modes": pooling.modes, "pools_prompt": pooling.include_prompt}
        recipe = replace(recipe, steps=steps, normalize=normalize, **own)
    model = read_model(folder)
    text = _read(_Transformer, min(folder.glob("sentence_*_config.json"), default=folder / "sentence.json"))
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    return replace(
        recipe,
        longest=text.max_seq_length or recipe.longest,
        lower_case=text.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
        dimensions=model.truncate_dim,
    )


def _step(kind: str, folder: Path) -> Dense | Normalize:
    path = folder / "config.json"
    if kind == "Normalize":
        _read(_Normalize, path)
        return Normalize()
    dense = _read(_Dense, path, needed=True)
    if (activation := _own_name(dense.activation_function, "torch.")) not in _ACTIVATIONS:
        raise _refusal(path, f"its activation is {dense.activation_function}")
    return Dense("linear", dense.out_features, _ACTIVATIONS[activation], dense.bias, folder)


def _own_name(full_name: str, package: str) -> str:
    """A class of another package keeps its full name, so that it is not taken for one that we know."""
    return full_name.rpartition(".")[2] if full_name.startswith(package) else f".{full_name}"


def _read(kind: type[M], path: Path, *, needed: bool = False) -> M:
    try:
        return kind.model_validate_json(path.read_bytes() if needed or path.exists() else b"{}")
    except OSError as error:
        raise OctavoError.invalid(f"cannot read {path} ({error.strerror}). Download it again.") from None
    except ValidationError as error:
        raise _refusal(path, OctavoError.from_validation(error).message.rstrip(".")) from None


def _refusal(path: Path, fault: str) -> OctavoError:
    return OctavoError(
        ErrorCode.NOT_IMPLEMENTED,
        f"{path} is not supported: {fault}. Use a model that has a Transformer for text and a Pooling, "
        "then only Dense and Normalize. A decoder can also be loaded with --task generate.",
    )
