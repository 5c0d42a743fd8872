"""A product with a low-rank term as an operator, for autograd functions that a compiler traces.

A compiled step calls it hundreds of times, and the host must keep ahead of the GPU. So a weight is
checked and planned once for as long as its parts lie where they did.
"""

from typing import Any

import torch
from torch import Tensor

from kbit._frameworks.pytorch import codebook_content
from kbit.torch._ops import WEIGHT_SCHEMA
from kbit.torch._product4 import Product, product4, reusable_product
from kbit.torch._stored import weight_and_order
from kbit.torch._term import Term

_NAME = "kbit::_matmul4_with_term"
# The places of the two codebooks in WEIGHT_SCHEMA. Their values count, and not their addresses.
_CODEBOOKS = 6, 8
MOST_CHECKED = 4096
_checked: dict[tuple[Any, ...], Product] = {}


def _facts(device: torch.device, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    facts: list[Any] = [device]
    for place, part in enumerate(parts):
        if not isinstance(part, Tensor):
            facts.append(tuple(part) if isinstance(part, list) else part)
        elif place in _CODEBOOKS:
            facts.append((codebook_content(part),))
        else:
            held = part.untyped_storage().nbytes() - part.storage_offset() * part.itemsize
            facts.append((part.data_ptr(), held, part.nbytes, part.dtype, part.is_contiguous()))
    return tuple(facts)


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


def _multiply(x: Tensor, low: Tensor, factor: Tensor, backward: bool, *parts: Any) -> Tensor:
    facts, term = _facts(x.device, parts), Term(low, factor)
    product = _checked.get(facts) or _check(x, parts, facts)
    if product and (y := product.multiply(x, None, backward, term)) is not None:
        return y
    weight, order = weight_and_order(*parts)
    return product4(x, weight, None, None, backward, term, order)


def _result(x: Tensor, low: Tensor, factor: Tensor, backward: bool, *parts: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], parts[1][1 if backward else 0]))


# custom_op would add a layer of Python for a derivative that this does not have.
torch.library.define(
    _NAME, f"(Tensor x, Tensor low, Tensor factor, bool backward, {WEIGHT_SCHEMA}) -> Tensor"
)
torch.library.impl(_NAME, "default", _multiply)
torch.library.register_fake(_NAME, _result)
matmul4_with_term = torch.ops.kbit._matmul4_with_term.default
