"""LoRA on routed rows: two thin grouped products, which read no weight of the experts.

Each way is made for one call from its routing, and adds to y in place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kbit.torch._ops import needs_dispatcher
from kbit.torch._routing import Routing, counting, route

_TILES = (128, 64, 32, 16, 8, 4, 2)
# Rows times experts times rank, up to which a mask costs a GPU less than it saves the host.
_MOST_MASKED = 1 << 23
# PyTorch's grouped kernel needs rows of whole 16 bytes.
_GROUPED_MULTIPLE = 8


class Adapter(NamedTuple):
    """LoRA on one projection, with the factors as peft holds them."""

    projection: str
    a: Tensor
    """[experts * rank, in]"""
    b: Tensor
    """[out, rank * experts]"""
    scale: float


class Thin:
    """Without adapters."""

    def __init__(self, choices: Tensor, count: int, tile: int = 1) -> None:
        self.count, self.tile = count, tile
        self.routing: Routing = route(choices, count, tile)

    def shaped(self, rows: Tensor) -> Tensor:
        return rows

    def add(self, y: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
        raise NotImplementedError

    def _owners(self) -> Tensor:
        """[tiles, experts], true at each tile's expert."""
        experts = self.routing.experts(self.tile)
        return experts[:, None] == counting(0, self.count, 1, experts)


class Tiled(Thin):
    """Pads each expert's rows to whole tiles, so that a grouped product is a batched one.

    It serves every device and type. A product picks each tile's factors, because its gradient sums
    in f32 and in a fixed order.
    """

    def __init__(self, choices: Tensor, count: int, dtype: torch.dtype) -> None:
        # Padding adds at most half to the rows.
        tile = next((tile for tile in _TILES if 2 * tile * count <= choices.numel()), 1)
        super().__init__(choices, count, tile)
        self.owners = self._owners().to(dtype)

    def shaped(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, self.tile))

    def add(self, y: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
        tiles, rank = x.shape[0], adapter.a.shape[0] // self.count
        a = self.owners @ adapter.a.to(x).reshape(self.count, -1)
        b = self.owners @ adapter.b.to(x).reshape(-1, self.count).T
        low = torch.bmm(x, a.view(tiles, rank, x.shape[2]).mT)
        return y.baddbmm_(low, b.view(tiles, y.shape[2], rank).mT, alpha=adapter.scale)


class Masked(Thin):
    """Multiplies each row by every expert's factors and keeps its own: the fewest launches."""

    def __init__(self, choices: Tensor, count: int, dtype: torch.dtype) -> None:
        super().__init__(choices, count)
        self.mask = self._owners()[:, None]

    def add(self, y: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
        a = adapter.a.unflatten(0, (self.count, -1)).transpose(0, 1)
        a = a.to(x, memory_format=torch.contiguous_format).flatten(end_dim=1)
        low = torch.mm(x, a.T).unflatten(1, (-1, self.count)) * self.mask
        return y.addmm_(low.flatten(1), adapter.b.to(x).T, alpha=adapter.scale)


class Grouped(Thin):
    """PyTorch's grouped product, which leaves the rows of no group unwritten."""

    def __init__(self, choices: Tensor, count: int, dtype: torch.dtype) -> None:
        super().__init__(choices, count)
        self.ends = self.routing.offsets[1:].int()
        self.ends[-1:].fill_(choices.numel())
        self.is_owned = (self.routing.experts() < count)[:, None]

    def add(self, y: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
        a = adapter.a.to(x).reshape(self.count, -1, x.shape[1])
        b = adapter.b.unflatten(1, (-1, self.count)).permute(2, 0, 1)
        b = b.to(x, memory_format=torch.contiguous_format).contiguous()
        low = torch._grouped_mm(x, a.mT, self.ends) * self.is_owned
        return y.add_(torch._grouped_mm(low, b.mT, self.ends), alpha=adapter.scale)


def _has_grouped_kernel(x: Tensor, count: int, adapters: list[Adapter]) -> bool:
    """Elsewhere PyTorch loops over the groups, and waits for the device."""
    sizes = [n for _, a, b, _ in adapters for n in (a.shape[0] // count, a.shape[1], b.shape[0])]
    return (
        x.dtype is torch.bfloat16
        and hasattr(torch, "_grouped_mm")
        and not (torch.version.hip or needs_dispatcher(x))
        and torch.cuda.get_device_capability(x.device)[0] == 9
        and count < 1024
        and all(size % _GROUPED_MULTIPLE == 0 for size in sizes)
    )


def way_for(x: Tensor, pairs: int, count: int, adapters: list[Adapter]) -> type:
    if not x.is_cuda or x.dtype.itemsize > 2:
        return Tiled
    if pairs * max([adapter.a.shape[0] for adapter in adapters]) <= _MOST_MASKED:
        return Masked
    return Grouped if _has_grouped_kernel(x, count, adapters) else Tiled
