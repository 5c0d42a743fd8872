"""8-bit codebooks in any order.

The kernels encode only with rising values, but bitsandbytes' own create_linear_map can put a
rounding error of -1e-8 after its zeros. Codes are translated to and from a sorted copy.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from kbit._blockwise import CODEBOOK8_SIZE
from kbit._frameworks.pytorch import TorchCall
from kbit._optimizer import OptimizerState, StepOptions


class Sorted(NamedTuple):
    values: Tensor
    order: Tensor
    """The original code of each sorted one."""
    rank: Tensor
    """The sorted code of each original one."""

    def to_original(self, codes: Tensor) -> Tensor:
        return self.order[codes.int()]

    def to_sorted(self, codes: Tensor) -> Tensor:
        return self.rank[codes.int()]


def _sort(unsorted: tuple[float, ...], where: torch.device) -> Sorted:
    values, order = torch.tensor(unsorted, dtype=torch.float32, device=where).sort(stable=True)
    return Sorted(values, order.to(torch.uint8), order.argsort().to(torch.uint8))


def sorted_copy(name: str, codebook: Tensor | None) -> Sorted | None:
    """None for a codebook that rises already."""
    if codebook is None:
        return None
    call = TorchCall(name, codebook)
    call.codebook(name, codebook, CODEBOOK8_SIZE)
    (handle,) = call.codebooks
    if not (handle.is_sorted or handle.derived):
        handle.derived = _sort(handle.values, codebook.device)
    return cast(Sorted | None, handle.derived)


class Translated(NamedTuple):
    """An optimizer's 8-bit state, and the copy that a step works on."""

    stored: Tensor
    copy: Tensor
    codebook: Sorted

    def write_back(self) -> None:
        self.stored.copy_(self.codebook.to_original(self.copy))


def translate_state(state: OptimizerState, options: StepOptions) -> list[Translated]:
    """Puts sorted copies in the place of unsorted codebooks, and of the codes that use them."""
    parts = []
    for part, name in (("state1", "codebook1"), ("state2", "codebook2")):
        stored = getattr(state, part)
        if stored is not None and (rising := sorted_copy(name, getattr(options, name))):
            copy = rising.to_sorted(stored.to(rising.values.device))
            setattr(state, part, copy)
            setattr(options, name, rising.values)
            parts.append(Translated(stored, copy, rising))
    return parts
