"""Run by kbit.pth in every process, so it imports nothing until bitsandbytes is imported.

bitsandbytes logs that its library did not load before it runs any entry point. This gets in first.
It also tells kbit when a module that it patches has been imported, and honours KBIT_TRANSFORMERS.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LOADER = "bitsandbytes.cextension"
PEFT_LAYERS = "peft.tuners.lora.bnb"

# By module. peft's is here from the start, since its own import may be what imports bitsandbytes.
_waiting: "dict[str, list[Callable[[], object]]]" = {PEFT_LAYERS: []}
_importing: set[str] = set()


def after_import(name: str, callback: "Callable[[], object]") -> None:
    """Calls it as soon as the module has been imported, which may be now."""
    if name in sys.modules and name not in _importing:
        callback()
    else:
        _waiting.setdefault(name, []).append(callback)


def extends_transformers() -> bool:
    value = os.environ.get("KBIT_TRANSFORMERS", "").strip().lower()
    return value not in ("", "0", "off", "false", "no")


def _extend_transformers() -> None:
    from kbit.transformers import enable

    enable()


def is_worth_showing(record: object) -> bool:
    if "library load error" not in str(getattr(record, "msg", "")):
        return True
    try:
        from kbit.bnb import replaces_native_library

        return not replaces_native_library()
    except Exception:
        return True


class _Announcer:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        _importing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _importing.discard(name)
        for callback in _waiting.pop(name, ()):
            callback()


class Watcher:
    """A finder that finds nothing of its own, and so hears of each import."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == "transformers" and extends_transformers():
            _waiting.setdefault(name, []).append(_extend_transformers)
        if name == LOADER:
            import logging

            logging.getLogger(LOADER).addFilter(is_worth_showing)
        elif name in _waiting:
            for finder in sys.meta_path[sys.meta_path.index(Watcher) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    spec.loader = spec.loader and _Announcer(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


sys.meta_path.insert(0, Watcher)
