"""peft's LoRA layer on bitsandbytes' Linear4bit as one autograd node."""

import inspect
import sys
from typing import Any, NamedTuple

import _kbit_startup
import torch
from bitsandbytes.nn import Linear4bit, LinearFP4, LinearNF4
from torch import Tensor

from kbit.bnb import linear4, lora, status
from kbit.bnb.guards import find, uses_only
from kbit.torch._term import Term
from kbit.transformers import _lora_node

_BASES = (Linear4bit, LinearNF4, LinearFP4)


class _Base(NamedTuple):
    codes: Tensor
    state: Any

    def multiply(self, x: Tensor, bias: Tensor | None, term: Term | None) -> Tensor:
        return linear4.multiply(x, self.codes, self.state, bias, term=term)

    def input_gradient(self, dy: Tensor, term: Term | None) -> Tensor:
        return linear4.input_gradient(dy, self.codes, self.state, term)


def _fused(layer: Any, name: str, x: Tensor) -> Tensor | None:
    base = layer._modules["base_layer"]
    if type(base) not in _BASES or not (adapter := _lora_node.plain_adapter(layer, name)):
        return None
    codes, given = base._parameters.get("weight"), x.dtype
    state = getattr(codes, "quant_state", None)
    if not (state and base.compute_type_is_set and x.numel() and linear4._is_served(x, state)):
        return None
    dtype = _lora_node.product_type(x, base.compute_dtype or given, adapter.down.dtype)
    if dtype is None:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        held = _Base(codes.detach(), state)
    drawn_type = given if torch.is_autocast_enabled() else adapter.down.dtype
    if dtype is given:
        return _lora_node.run(x, held, adapter, drawn_type)
    return _lora_node.run(x.to(dtype), held, adapter, drawn_type).to(given)


def apply() -> None:
    if "linear_4bit" not in status.patches:
        raise TypeError("kbit does not serve bitsandbytes' Linear4bit")
    layer = sys.modules[_kbit_startup.PEFT_LAYERS].Linear4bit
    lora.check_hooks()
    uses_only(inspect.unwrap(find(layer, "forward", "self x args kwargs")), lora.KNOWN_IN_FORWARD)
    lora.fused = _fused
