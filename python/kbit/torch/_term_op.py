"""A product with a low-rank term as an operator, for autograd functions that a compiler traces.

A compiled step calls it hundreds of times, and the host must keep ahead of the GPU. So a weight is
checked and planned once for as long as its parts lie where they did.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kbit._frameworks.pytorch import codebook_content
from kbit.torch._ops import WEIGHT_SCHEMA
from kbit.torch._product4 import Product, product4, reusable_product
from kbit.torch._shortcuts import placement
from kbit.torch._stored import weight_and_order
from kbit.torch._term import Term

MOST_CHECKED = 4096
_checked: dict[tuple[Any, ...], Product] = {}


def _facts(device: torch.device, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values of a codebook count, and not its address."""
    codes, shape, absmax, block_size, type, scale_codes, nested_codebook, offset, *rest = parts
    codebook, *others = rest or [None]
    values = [it if it is None else (codebook_content(it),) for it in (nested_codebook, codebook)]
    where = placement([codes, absmax, scale_codes, offset, *others])
    return device, where, block_size, type, *shape, *values


def _check(x: Tensor, parts: tuple[Any, ...], facts: tuple[Any, ...]) -> Product | None:
    """None for a weight that has to be converted, copied or reordered for each call."""
    weight, order = weight_and_order(*parts)
    used = {id(part) for part in vars(weight).values() if isinstance(part, Tensor)}
    if order is not None or not used <= set(map(id, parts)) or 0 in weight.shape:
        return None
    if (product := reusable_product(x, weight)) is None:
        return None
    if len(_checked) >= MOST_CHECKED:
        _checked.clear()
    _checked[facts] = product
    return product


def multiply(x: Tensor, low: Tensor, factor: Tensor, backward: bool, *parts: Any) -> Tensor:
    facts, term = _facts(x.device, parts), Term(low, factor)
    product = _checked.get(facts) or _check(x, parts, facts)
    if product and (y := product.multiply(x, None, backward, term)) is not None:
        return y
    weight, order = weight_and_order(*parts)
    return product4(x, weight, None, None, backward, term, order)


def empty_result(x: Tensor, low: Tensor, factor: Tensor, backward: bool, *parts: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], parts[1][1 if backward else 0]))


def define(name: str, function: Callable[..., Tensor]) -> Any:
    """An operator with the arguments of `multiply`.

    custom_op would add a layer of Python for a derivative that this does not have.
    """
    schema = f"(Tensor x, Tensor low, Tensor factor, bool backward, {WEIGHT_SCHEMA}) -> Tensor"
    torch.library.define(f"kbit::{name}", schema)
    torch.library.impl(f"kbit::{name}", "default", function)
    torch.library.register_fake(f"kbit::{name}", empty_result)
    return getattr(torch.ops.kbit, name).default


matmul4_with_term = define("_matmul4_with_term", multiply)
