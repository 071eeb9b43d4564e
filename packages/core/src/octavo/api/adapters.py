"""The adapters by name. The engine keeps one until the last request that uses it has ended."""

import re
from collections.abc import Iterable, Iterator

from octavo.engine.messages import AdapterId, DropAdapter
from octavo_protocol import ErrorCode, OctavoError

MOST_ADAPTERS = 256
_NAME = re.compile(r"[!-~]{1,128}")


class Adapters:
    """Its owner holds a lock around every call."""

    def __init__(self) -> None:
        self._named: dict[str, AdapterId | None] = {}  # None while it loads.
        self._unloaded: set[AdapterId] = set()

    @property
    def names(self) -> list[str]:
        return [name for name, adapter in self._named.items() if adapter]

    def find(self, name: str) -> AdapterId:
        if adapter := self._named.get(name):
            return adapter
        cure = f"Choose one of {', '.join(self.names)}." if self.names else "Load it first."
        raise OctavoError.invalid(f"no adapter is named {name[:128]!r}. {cure}", "lora")

    def reserve(self, name: str) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise OctavoError.invalid(
                "an adapter's name is 1 to 128 ASCII characters, with no space.", "lora"
            )
        if name in self._named:
            raise OctavoError.invalid(f"an adapter is named {name!r} already. Unload it first.", "lora")
        if len(self._named) == MOST_ADAPTERS:
            raise OctavoError(
                ErrorCode.RESOURCE_EXHAUSTED, f"{MOST_ADAPTERS} adapters are loaded. Unload one first."
            )
        self._named[name] = None

    def settle(self, name: str, adapter: AdapterId | None) -> None:
        """Ends a reservation. None means that the load failed."""
        if adapter:
            self._named[name] = adapter
        else:
            del self._named[name]

    def unload(self, name: str) -> None:
        self._unloaded.add(self.find(name))
        del self._named[name]

    def sweep(self, in_use: Iterable[AdapterId | None]) -> Iterator[DropAdapter]:
        for adapter in self._unloaded.difference(in_use) if self._unloaded else ():
            self._unloaded.remove(adapter)
            yield DropAdapter(adapter.key)
