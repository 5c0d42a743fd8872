"""peft's LoRA layer round a Linear4bit, in fewer kernels and with the same results.

peft copies the output of a 4-bit layer in case it is a view, which kbit's never is. That copy is
dropped, and the scaling joins the sum where that rounds the same. A submodule that anything hooks
or wraps is still called, and sees what it did before.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules import module as registry

from kbit.bnb.guards import require
from kbit.torch._ops import needs_dispatcher
from kbit.torch._shortcuts import is_bare

# What peft's forward may use, if the shortcut is to give its results.
KNOWN_IN_FORWARD = """
    VARIANT_KWARG_KEYS _cast_input_dtype _check_forward_args _mixed_batch_forward active_adapters
    base_layer clone disable_adapters dtype forward is_autocast_enabled keys lora_A lora_B
    lora_dropout lora_variant merged pop scaling to torch unmerge weight
"""

# kbit.transformers puts its fused layer here. That gives None for a call that it does not take.
fused: Callable[[Any, str, Tensor], Tensor | None] | None = None


def check_hooks() -> None:
    """Raises unless PyTorch keeps hooks where the shortcut looks for them."""
    for hooks in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        require(nn.Identity(), hooks)
        require(registry, "_global" + hooks)


def _commutes_with_rounding(factor: object, *dtypes: torch.dtype) -> bool:
    """Powers of two do, but f16 has too little range for them."""
    if not isinstance(factor, int | float):
        return False
    return factor == 1 or (math.frexp(factor)[0] == 0.5 and torch.float16 not in dtypes)


def _through(x: Tensor, down: nn.Module, up: nn.Module) -> Tensor:
    """Folds the rows once for both products, which spares autograd two views."""
    if not (
        is_bare(down, nn.Linear) and is_bare(up, nn.Linear) and x.dim() > 2 and x.is_contiguous()
    ):
        return up(down(x))
    rows = linear(linear(x.flatten(end_dim=-2), down.weight, down.bias), up.weight, up.bias)
    return rows.view(*x.shape[:-1], rows.shape[1])


def sole_adapter(layer: Any, x: Tensor) -> str | None:
    """Its name, if the layer has one active adapter of the plain kind and nothing watches x."""
    if needs_dispatcher(x) or layer.disable_adapters or layer.merged:
        return None
    names = layer.active_adapters
    if len(names) != 1 or names[0] in layer.lora_variant:
        return None
    return names[0] if names[0] in layer._modules["lora_A"] else None


def wrap_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the calls with one plain adapter."""
        if args or kwargs or (name := sole_adapter(self, x)) is None:
            return original(self, x, *args, **kwargs)
        # Attribute lookup on a module is slow.
        modules = self._modules
        if fused and (result := fused(self, name, x)) is not None:
            return result
        down, up, factor = modules["lora_A"][name], modules["lora_B"][name], self.scaling[name]
        result = modules["base_layer"](x)
        casts = not torch.is_autocast_enabled()
        if casts:
            x = self._cast_input_dtype(x, down.weight.dtype)
        dropout = modules["lora_dropout"][name]
        change = _through(x if is_bare(dropout, nn.Identity) else dropout(x), down, up)
        if not _commutes_with_rounding(factor, change.dtype, result.dtype):
            change, factor = change * factor, 1
        return torch.add(result, change.to(result.dtype) if casts else change, alpha=factor)

    return forward
