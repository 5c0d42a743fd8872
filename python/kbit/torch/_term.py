"""The low-rank term of a product, which its kernel adds where it can."""

from typing import NamedTuple

from torch import Tensor

# No choice of kernel depends on more of an address.
FULL_ALIGNMENT = 64


class Term(NamedTuple):
    low: Tensor
    """[rows, rank], with LoRA's scaling."""
    factor: Tensor
    """LoRA's B in a forward product, and its A in a backward one."""


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def add_term(y: Tensor, term: Term, backward: bool) -> Tensor:
    """In place, by PyTorch's product."""
    y.view(-1, y.shape[-1]).addmm_(term.low, term.factor if backward else term.factor.t())
    return y


def _is_plain_matrix(part: Tensor, shape: tuple[int, int], like: Tensor) -> bool:
    return (
        part.shape == shape
        and part.dtype is like.dtype
        and part.device == like.device
        and part.stride(1) == 1
        and part.stride(0) >= shape[1] > 0
        and not part.is_neg()
        and part.untyped_storage().nbytes()
        >= (part.storage_offset() + (shape[0] - 1) * part.stride(0) + shape[1]) * part.itemsize
        and not part.data_ptr() % part.itemsize
    )


def term_fields(
    term: Term, x: Tensor, columns: int, backward: bool
) -> tuple[dict[str, int], tuple[int, ...]]:
    """The members of the op's struct, and what of them its plan depends on.

    Both are empty for a term that only PyTorch can take, or explain.
    """
    low, factor = term
    rank, rows = low.shape[-1], x.shape[:-1].numel()
    shape = (rank, columns) if backward else (columns, rank)
    if not (_is_plain_matrix(low, (rows, rank), x) and _is_plain_matrix(factor, shape, x)):
        return {}, ()
    first, second, steps = low.data_ptr(), factor.data_ptr(), (low.stride(0), factor.stride(0))
    fields = {"rank": rank, "low": first, "ld_low": steps[0]}
    if backward:
        fields.update(down=second, ld_down=steps[1])
    else:
        fields.update(up=second, ld_up=steps[1])
    return fields, (rank, *steps, first % FULL_ALIGNMENT, second % FULL_ALIGNMENT)
