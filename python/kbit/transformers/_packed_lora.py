"""peft's LoRA layer on a packed base as one autograd node. It needs no bitsandbytes."""

from collections.abc import Callable
from typing import Any

from peft.tuners.lora.layer import Linear
from torch import Tensor

from kbit.bnb import lora
from kbit.bnb.guards import find, uses_only, wrap
from kbit.torch._packed_layers import PackedLinear, PackedWeight
from kbit.torch._shortcuts import is_bare
from kbit.transformers import _lora_node

_PARAMETERS = "self x args kwargs"


def _fused(layer: Any, name: str, x: Tensor) -> Tensor | None:
    weight = layer._modules["base_layer"]._modules["packed"]
    fits = x.numel() and x.shape[-1:] == weight.shape[1:] and is_bare(weight, PackedWeight)
    if not (fits and (adapter := _lora_node.plain_adapter(layer, name))):
        return None
    dtype = _lora_node.product_type(x, x.dtype, adapter.down.dtype)
    if dtype is None or not getattr(layer, "cast_input_dtype_enabled", True):
        return None
    return _lora_node.run(x.to(dtype), weight.held(), adapter, adapter.down.dtype)


def _wrap_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if type(self._modules.get("base_layer")) is PackedLinear and not (args or kwargs):
            name = lora.sole_adapter(self, x)
            if name is not None and (result := _fused(self, name, x)) is not None:
                return result
        return original(self, x, *args, **kwargs)

    return forward


def apply() -> None:
    lora.check_hooks()
    uses_only(find(Linear, "forward", _PARAMETERS), lora.KNOWN_IN_FORWARD)
    wrap(_wrap_forward, "forward", _PARAMETERS, Linear)
