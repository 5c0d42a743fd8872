"""The forward of a module that follows transformers' experts interface, on 4-bit weights.

With adapters, each expert's rows are padded to whole tiles. A thin grouped product is then a
batched one, of each tile by its expert's factor, which PyTorch has for every device and type. The
4-bit kernels work in tiles anyway, so the padding costs them little.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kbit.torch._routing import Routing, combine, counting, gather, route, sort_pairs

_TILES = (128, 64, 32, 16, 8, 4, 2)


class Adapter(NamedTuple):
    """LoRA on one projection, with the factors as peft holds them."""

    projection: str
    a: Tensor
    """[experts * rank, in]"""
    b: Tensor
    """[out, rank * experts]"""
    scale: float


def projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _tile_for(pairs: int, count: int) -> int:
    """Padding adds at most half to the rows."""
    for tile in _TILES:
        if 2 * tile * count <= pairs:
            return tile
    return 1


def _owners(routing: Routing, tile: int, dtype: torch.dtype) -> Tensor:
    """[tiles, experts], with a 1 at each tile's expert."""
    experts = counting(0, routing.offsets.shape[0] - 1, 1, routing.offsets)
    return (routing.experts(tile)[:, None] == experts).to(dtype)


def _adapt(y: Tensor, x: Tensor, owners: Any, adapter: Adapter) -> Tensor:
    """Adds to y, which is [tiles, rows, out].

    A product picks the factors, because its gradient sums in f32 and in a fixed order.
    """
    tiles, count = owners.shape
    rank = adapter.a.shape[0] // count
    a = (owners @ adapter.a.to(x).reshape(count, -1)).view(tiles, rank, x.shape[2])
    b = (owners @ adapter.b.to(x).reshape(-1, count).T).view(tiles, y.shape[2], rank)
    return y.baddbmm_(torch.bmm(x, a.mT), b.mT, alpha=adapter.scale)


def _activate(experts: nn.Module, rows: Tensor) -> Tensor:
    gated = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return gated.to(rows.dtype)


def _compute_dtype(x: Tensor, preferred: torch.dtype | None) -> torch.dtype:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return preferred if preferred and x.dtype is torch.float32 else x.dtype


def forward(
    experts: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Sequence[Adapter] = (),
) -> Tensor:
    names = projections(experts)
    up, down = experts._modules[names[0]], experts._modules[names[1]]
    count, (tokens, choices) = up.shape[0], top_k_index.shape
    x = hidden_states.to(_compute_dtype(hidden_states, up.compute_dtype))
    has_norm = vars(experts).get("has_post_expert_norm", False)

    if tokens == 1 and not (adapters or experts.has_bias or has_norm):
        # Decoding is bound by the host. One token needs no map from rows to tokens, and only the
        # last product has to zero the rows of no expert.
        _, order, offsets = sort_pairs(top_k_index, count)
        rows = down(_activate(experts, up(x.expand(choices, -1), offsets, False)), offsets)
        return (top_k_weights.index_select(1, order).to(x.dtype) @ rows).to(hidden_states.dtype)

    tile = _tile_for(tokens * choices, count) if adapters else 1
    routing = route(top_k_index, count, tile)
    owners = _owners(routing, tile, x.dtype) if adapters else None
    rows = gather(x, routing)
    for name, weight in zip(names, (up, down), strict=True):
        tiles = (_activate(experts, rows) if weight is down else rows).unflatten(0, (-1, tile))
        rows = weight(tiles, routing.offsets)
        for adapter in adapters:
            if adapter.projection == name:
                rows = _adapt(rows, tiles, owners, adapter)
        rows = rows.flatten(end_dim=1)
        if experts.has_bias:
            bias = pad(getattr(experts, name + "_bias"), (0, 0, 0, 1))
            rows = rows + bias[routing.experts()].to(x.dtype)
    if has_norm:
        rows = experts._apply_post_expert_norm(rows, routing.experts().clamp(max=count - 1))
    return combine(rows, top_k_weights, routing).to(hidden_states.dtype)
