"""The LLM.int8 linear layer with frozen weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kbit
from kbit.bnb import status
from kbit.torch._ops import differentiable8, needs_dispatcher
from kbit.torch._product8 import linear8


def _get_columns(state: Any) -> Tensor | None:
    stored = vars(state).get("idx")
    return stored.nonzero().view(-1) if getattr(stored, "dtype", None) == torch.uint8 else stored


def _set_columns(state: Any, value: Tensor | None) -> None:
    vars(state)["idx"] = value


# MatmulLtState.idx. It is kept as a mask, since turning that into indices waits for the device.
outlier_columns = property(_get_columns, _set_columns)


def wrap_matmul(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def matmul(
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        state: Any = None,
        threshold: float = 0.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        if (
            state is None
            or state.has_fp16_weights
            or state.CB is None
            or state.SCB is None
            or A.device.type not in status.devices
            or not A.is_floating_point()
        ):
            return original(A, B, out, state, threshold, bias)
        if threshold > 0.0:
            state.threshold = threshold
        if A.dtype is torch.float64 or (bias is not None and bias.shape != state.CB.shape[:1]):
            x = A.float() if A.dtype is torch.float64 else A
            y = matmul(x, B, None, state).to(A.dtype)
            y = y if bias is None else y + bias.to(A.dtype)
            return y if out is None else out.copy_(y)
        if bias is not None and bias.dtype != A.dtype:
            bias = bias.to(A.dtype)
        weights, absmax, limit = state.CB, state.SCB.float(), float(state.threshold)
        watched = needs_dispatcher(A)
        if limit > 0.0 and state.is_training and not watched:
            state.idx = kbit.int8_outliers(A, limit)
        learns = A.requires_grad or (bias is not None and bias.requires_grad)
        if watched or (learns and torch.is_grad_enabled()):
            result = differentiable8(A, bias, weights, absmax, limit)
        else:
            result = linear8(A, weights, absmax, bias, limit)
        return result if out is None else out.copy_(result)

    return matmul
