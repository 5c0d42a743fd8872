"""The low-rank term of a product, which its kernel adds where it can."""

from typing import Any, NamedTuple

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


def term_facts(term: Term) -> list[Any]:
    """All that term_fields and a call's plan depend on."""
    facts: list[Any] = []
    for part in term:
        # fmt: off
        facts += (part.shape, part.stride(), part.dtype, part.device, part.is_neg(),
                  part.untyped_storage().nbytes(), part.storage_offset(),
                  part.data_ptr() % FULL_ALIGNMENT)
        # fmt: on
    return facts


def term_fields(term: Term, x: Tensor, columns: int, backward: bool) -> dict[str, int]:
    """The members of the op's struct; none for a term that only PyTorch can take, or explain."""
    low, factor = term
    rank, rows = low.shape[-1], x.shape[:-1].numel()
    shape = (rank, columns) if backward else (columns, rank)
    if not (_is_plain_matrix(low, (rows, rank), x) and _is_plain_matrix(factor, shape, x)):
        return {}
    fields = {"rank": rank, "low": low.data_ptr(), "ld_low": low.stride(0)}
    if backward:
        return fields | {"down": factor.data_ptr(), "ld_down": factor.stride(0)}
    return fields | {"up": factor.data_ptr(), "ld_up": factor.stride(0)}
