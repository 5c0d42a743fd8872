"""A model with LoRA on low-bit layers trains with PyTorch's RMS norm, one kernel each way.

transformers' own takes seven, on f32 copies, and twice as many for its gradient.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import _kbit_startup
import torch
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from kbit.bnb.guards import require, uses_only
from kbit.torch._packed_layers import PackedLinear

# A plain attribute, so that a copy of the model keeps it and a pickle loads without kbit.
_MARK = "_kbit_fused"
_KNOWN_IN_FORWARD = "dtype float32 mean pow rsqrt to torch variance_epsilon weight"


def _wrap_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not (self.training and _MARK in vars(self)):
            return original(self, hidden_states)
        weight, shape, eps = self.weight, hidden_states.shape[-1:], self.variance_epsilon
        if weight.dtype is hidden_states.dtype and weight.shape == shape:
            return torch.rms_norm(hidden_states, shape, weight, eps)
        return weight * torch.rms_norm(hidden_states, shape, None, eps)

    return forward


def _body(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _mark(model: torch.nn.Module, llama: Callable[..., Tensor]) -> None:
    """transformers has a copy of Llama's norm for each model, so they are known by their code."""
    adapted = getattr(sys.modules.get(_kbit_startup.PEFT_LAYERS), "Linear4bit", PackedLinear)
    if not any(isinstance(module, adapted | PackedLinear) for module in model.modules()):
        return
    ours = _body(_wrap_forward(llama))
    for module in model.modules():
        kind = type(module)
        if _body(kind.forward) == _body(llama):
            kind.forward = _wrap_forward(kind.forward)
        if _body(kind.forward) == ours:
            setattr(module, _MARK, True)


def apply() -> None:
    require(torch, "rms_norm")
    original, llama = BaseTuner.inject_adapter, inspect.unwrap(LlamaRMSNorm.forward)
    uses_only(llama, _KNOWN_IN_FORWARD)

    @functools.wraps(original)
    def inject_adapter(self: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(self, model, *args, **kwargs)
        _mark(model, llama)
        return result

    BaseTuner.inject_adapter = inject_adapter
