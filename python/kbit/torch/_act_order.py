"""Weights whose columns were sorted by group on loading, as GPTQ's act-order needs."""

from collections.abc import Callable

import torch
from torch import Tensor

import kbit
from kbit.torch._term import Term


def inverse(order: Tensor) -> Tensor:
    """Of each permutation. Keeping it would cost more memory than a checkpoint has for g_idx."""
    places = torch.arange(order.shape[-1], dtype=order.dtype, device=order.device)
    return torch.zeros_like(order).scatter_(-1, order.long(), places.expand_as(order))


def _gathered(x: Tensor, order: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Products of f64 run in f32."""
    y: Tensor = kbit.gather_columns(x.float() if x.itemsize > 4 else x, order, offsets)
    return y.to(x.dtype)


def in_order(
    multiply: Callable[[Tensor, Term | None], Tensor],
    x: Tensor,
    order: Tensor,
    offsets: Tensor | None,
    backward: bool,
    term: Term | None,
) -> Tensor:
    """`multiply` is the product with the sorted weight."""
    if not backward:
        return multiply(_gathered(x, order, offsets), term)
    if term is not None:
        term = Term(term.low, _gathered(term.factor, order))
    return _gathered(multiply(x, term), inverse(order), offsets)
