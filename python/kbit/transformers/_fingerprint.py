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
# kbit's weights remember their last eager call and their files, which a graph does not depend on.
_SKIPPED = _IGNORED | _OF_EVERY_MODULE | {"_kernel", "_origin"}
_DEPTH = 8
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# Those with which transformers collects hidden states stay installed, and idle in a decode step.
_IDLE_HOOKS = "transformers.utils.output_capturing"


class Fingerprint:
    """It holds no tensor and no module."""

    def __init__(self, model: nn.Module, trains: bool = False) -> None:
        self.trains = trains
        self.items: list[Any] = []
        self.addresses: set[int] = set()
        self._seen: set[int] = set()
        self._refuse_hooks(vars(registry), "_global")
        with torch._C.DisableTorchFunctionSubclass():
            self._add_module(model)

    def not_held(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those that a graph must keep alive itself. kbit's copy of a codebook ends with it."""
        held = self.addresses
        return [it for it in tensors if it.data_ptr() not in held or it.numel() <= CODEBOOK_SIZE]

    def _refuse_hooks(self, attributes: dict[str, Any], prefix: str = "") -> None:
        for name in _HOOKS if self.trains else _HOOKS[:2]:
            for hook in attributes[prefix + name].values():
                if self.trains or getattr(hook, "__module__", "") != _IDLE_HOOKS:
                    raise Uncapturable(f"a replay would skip the hook {hook!r}")

    def _add_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._refuse_hooks(attributes)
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
            items += address, value.shape, value.stride(), value.dtype, value.requires_grad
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
