"""Merging settings: a keyword or flag beats a variable, which beats the file."""

import difflib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from octavo.config.server import ServerSettings
from octavo_protocol import OctavoError

FILE_VERSION = 1
MAX_FILE_BYTES = 1 << 20
_PREFIX = "OCTAVO_"
_BACKEND_VARIABLES = ("OCTAVO_CPU_",)

Settings = TypeVar("Settings", bound=BaseModel)
log = logging.getLogger(__name__)


def load_settings(
    kind: type[Settings], given: Mapping[str, Any], file: str | os.PathLike[str] | None = None
) -> Settings:
    """A value of None in `given` means that it was not given."""
    from_file = read_file(Path(file)) if file else {}
    _check_names(kind, from_file, f" in {file}")
    _check_names(kind, given, "")
    chosen = {name: value for name, value in given.items() if value is not None}
    try:
        return kind.model_validate(from_file | _read_variables(kind) | chosen)
    except ValidationError as error:
        raise OctavoError.from_validation(error) from None


def _check_names(kind: type[BaseModel], values: Mapping[str, Any], where: str) -> None:
    for name in values:
        if name in kind.model_fields:
            continue
        if name in ServerSettings.model_fields:
            raise OctavoError.invalid(f"the setting {name!r}{where} is only for `octavo serve`.", name)
        near = difflib.get_close_matches(name, kind.model_fields, n=1)
        cure = f"Did you mean {near[0]!r}?" if near else f"The settings are {', '.join(kind.model_fields)}."
        raise OctavoError.invalid(f"unknown setting {name!r}{where}. {cure}", name)


def _read_variables(kind: type[BaseModel]) -> dict[str, str]:
    values = {}
    for variable, value in os.environ.items():
        if not variable.startswith(_PREFIX) or variable.startswith(_BACKEND_VARIABLES) or not value:
            continue
        name = variable.removeprefix(_PREFIX).lower()
        if name in kind.model_fields:
            values[name] = value
        elif name not in ServerSettings.model_fields:
            # Not an error: Kubernetes makes up such variables for a service named octavo.
            log.warning("%s is not a setting, and has no effect.", variable)
        elif name == "data_parallel":
            log.warning("%s is only for `octavo serve`, and has no effect here.", variable)
    return values


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise OctavoError.invalid(f"{path} is over 1 MiB, too large for a file of settings.")
        # Given bytes, PyYAML finds the encoding by itself.
        document, tree = yaml.safe_load(data), yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise OctavoError.invalid(f"cannot read the settings in {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise OctavoError.invalid(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None or tree is None:
        return {}
    if not isinstance(document, dict):
        raise OctavoError.invalid(f"{path} must hold lines of the form `name: value`.")
    written = [str(key.value).replace("-", "_") for key, _ in tree.value]
    if twice := next((name for name in written if written.count(name) > 1), None):
        raise OctavoError.invalid(f"{path} sets {twice!r} twice. Keep one.", twice)
    values = {str(name).replace("-", "_"): value for name, value in document.items()}
    if (version := values.pop("version", FILE_VERSION)) not in (FILE_VERSION, str(FILE_VERSION)):
        raise OctavoError.invalid(
            f"{path} has version {version!r}; this Octavo reads {FILE_VERSION}. Upgrade Octavo.", "version"
        )
    return {name: value for name, value in values.items() if value is not None}
