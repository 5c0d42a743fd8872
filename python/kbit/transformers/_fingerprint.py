"""All of a model that a captured graph has built in: addresses, structure and plain attributes.

The values of weights are no part of it, as a replay reads them anew.
"""

import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry
from transformers.configuration_utils import PreTrainedConfig

from kbit._graph.trace import Uncapturable

# Those whose layers are quantized.
LIBRARIES = ("bitsandbytes.", "kbit.")
# kbit copies a codebook when it first sees it, so the values of small tensors are built in too.
CODEBOOK_SIZE = 256
_SCALARS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
# What generate keeps on a model, and the forward never reads.
_IGNORED = {"generation_config", "_previous_max_cache_length"}
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"}
_SKIPPED = _IGNORED | _OF_EVERY_MODULE
_DEPTH = 8


def _has_hooks(*tables: dict[int, Any]) -> bool:
    """Those with which transformers collects hidden states stay installed, and idle."""
    modules = (getattr(hook, "__module__", "") for table in tables for hook in table.values())
    return any(module != "transformers.utils.output_capturing" for module in modules)


class Fingerprint:
    """It holds no tensor and no module."""

    def __init__(self, model: nn.Module) -> None:
        self.items: list[Any] = []
        self.addresses: set[int] = set()
        self._seen: set[int] = set()
        if _has_hooks(registry._global_forward_hooks, registry._global_forward_pre_hooks):
            raise Uncapturable("a replay would skip the global forward hooks")
        with torch._C.DisableTorchFunctionSubclass():
            self._add_module(model)

    def _add_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        hooks = attributes["_forward_hooks"], attributes["_forward_pre_hooks"]
        if any(hooks) and _has_hooks(*hooks):
            raise Uncapturable(f"a replay would skip the forward hook of a {type(module).__name__}")
        self.items += type(module), type(module).forward
        for name, value in attributes.items():
            if name not in _SKIPPED:
                self.items.append(name)
                self._add(value, _DEPTH)
        for name, child in attributes["_modules"].items():
            self.items.append(name)
            if child is not None:
                self._add_module(child)

    def _add(self, value: Any, depth: int) -> None:
        kind, items = type(value), self.items
        if kind in _SCALARS:
            items.append(value)
        elif isinstance(value, Tensor):
            if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or value.is_sparse:
                raise Uncapturable(f"it holds a {kind.__name__} without plain storage")
            self.addresses.add(address := value.data_ptr())
            items += address, value.shape, value.stride(), value.dtype
            if kind is Tensor and value.numel() <= CODEBOOK_SIZE and not value.is_inference():
                items.append(value._version)
            self._add(getattr(value, "quant_state", None), depth - 1)
        elif depth <= 0:
            items.append(id(value))
        elif isinstance(value, dict):
            items.append(len(value))
            for key, part in value.items():
                items.append(key if type(key) in _SCALARS else id(key))
                self._add(part, depth - 1)
        elif isinstance(value, list | tuple | set):
            items.append(len(value))
            for part in value:
                self._add(part, depth - 1)
        elif isinstance(value, types.MethodType | types.FunctionType):
            # Unlike an id, a weak reference never passes for that of a later function.
            items.append(weakref.ref(getattr(value, "__func__", value)))
        elif kind.__module__.startswith(LIBRARIES) and hasattr(value, "__dict__"):
            self._add(vars(value), depth - 1)
        else:
            items.append(id(value))
            if isinstance(value, PreTrainedConfig) and id(value) not in self._seen:
                self._seen.add(id(value))
                self._add(vars(value), depth - 1)
