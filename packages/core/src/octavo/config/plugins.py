"""Plugins are entry points. The built-in ones register in the same way as any other."""

from importlib.metadata import entry_points
from typing import Any

from octavo_protocol import ErrorCode, OctavoError

BACKENDS = "octavo.backends"
KV_STORES = "octavo.kv_stores"
MODELS = "octavo.models"
SCHEDULERS = "octavo.schedulers"
TRANSPORTS = "octavo.transports"
GROUPS = (BACKENDS, KV_STORES, MODELS, SCHEDULERS, TRANSPORTS)


def plugin_names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load_plugin(group: str, name: str, what: str) -> Any:
    """`what` is the user's word for a member of the group, such as "device"."""
    found = entry_points(group=group)
    if name not in found.names:
        raise OctavoError.invalid(
            f"unknown {what} {name!r}. Choose one of {', '.join(plugin_names(group))}, "
            f"or install a plugin for {group}."
        )
    try:
        return found[name].load()
    except Exception as error:
        raise OctavoError(
            ErrorCode.UNAVAILABLE, f"the {what} {name!r} failed to import: {error!r}. Reinstall its package."
        ) from error
