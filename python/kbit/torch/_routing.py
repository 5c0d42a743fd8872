"""Lays (token, expert) pairs out as rows, by expert, and back. No step waits for the device."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kbit.torch._ops import needs_dispatcher

_SHORT_SORT = 4096


@functools.lru_cache(maxsize=256)
def _kept_range(start: int, end: int, step: int, dtype: torch.dtype, where: torch.device) -> Tensor:
    """The copy from the host is complete before any stream reads it."""
    with torch.inference_mode(False):
        return torch.arange(start, end, step, dtype=dtype, device="cpu").to(where)


def counting(start: int, end: int, step: int, like: Tensor) -> Tensor:
    """torch.arange, without a launch where the result can be kept."""
    if not needs_dispatcher(like) and like.is_cuda and not torch.cuda.is_current_stream_capturing():
        return _kept_range(start, end, step, like.dtype, like.device)
    return torch.arange(start, end, step, dtype=like.dtype, device=like.device)


class Routing(NamedTuple):
    offsets: Tensor
    """Rows offsets[e] to offsets[e + 1] are expert e's. Later rows are nobody's."""
    tokens: Tensor
    """The token of each row. A row of padding repeats token 0, and nothing reads its result."""
    slots: Tensor
    """[tokens, choices]: the row of each pair."""

    def experts(self, step: int = 1) -> Tensor:
        """The expert of every `step`th row; the number of experts where it is nobody's."""
        rows = counting(0, self.tokens.shape[0], step, self.tokens)
        # Not a search of offsets[1:]: Inductor's search ignores where a slice starts.
        return torch.searchsorted(self.offsets, rows, right=True) - 1


def sort_pairs(choices: Tensor, count: int, first: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each row's expert and pair, and the offsets from those of expert `first` on."""
    chosen, order = choices.flatten().sort(stable=True)
    return chosen, order, torch.searchsorted(chosen, counting(first, count + 1, 1, chosen))


def route(choices: Tensor, count: int, tile: int) -> Routing:
    """Pads each expert's rows to whole tiles.

    Expert parallelism marks the choices of other ranks with an index past the last expert.
    """
    pairs = choices.numel()
    # A long sort takes a pass for each byte of its keys.
    keys = choices.int() if pairs > _SHORT_SORT else choices
    chosen, order, offsets = sort_pairs(keys, count, -1 if tile > 1 else 0)
    rows, tokens = counting(0, pairs, 1, order), order // choices.shape[1]
    if tile > 1:
        padding = (offsets[:-1] - offsets[1:]).remainder(tile).cumsum(0)
        offsets = offsets[1:] + padding
        rows = rows + padding.index_select(0, chosen.clamp(max=count))
        tiles = (pairs + (count + 1) * (tile - 1)) // tile
        tokens = tokens.new_zeros(tiles * tile).scatter_(0, rows, tokens)
    slots = torch.empty_like(rows).scatter_(0, order, rows)
    return Routing(offsets, tokens, slots.view(choices.shape))


def _summed(rows: Tensor, slots: Tensor) -> Tensor:
    """One kernel gathers and sums, in f32 and in a fixed order."""
    return embedding_bag(slots, rows, mode="sum")


class _Gather(torch.autograd.Function):
    """Autograd's own gradient of an index would sort again, or add in any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Routing) -> Tensor:
        ctx.slots = routing.slots
        return x.index_select(0, routing.tokens)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _summed(dy, ctx.slots), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, routing: Routing) -> Tensor:
        ctx.tokens = routing.tokens
        return _summed(rows.detach(), routing.slots)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy.index_select(0, ctx.tokens), None


def gather(x: Tensor, routing: Routing) -> Tensor:
    if x.requires_grad and not needs_dispatcher(x):
        return _Gather.apply(x, routing)
    return x.index_select(0, routing.tokens)


def weights_by_row(weights: Tensor, routing: Routing) -> Tensor:
    """[rows, 1], with 0 for padding."""
    zeros = weights.new_zeros(routing.tokens.shape)
    return zeros.scatter(0, routing.slots.flatten(), weights.flatten())[:, None]


def sum_rows(rows: Tensor, routing: Routing) -> Tensor:
    """Each token's sum of its weighted rows. Padding gets a gradient, which its weight cancels."""
    if needs_dispatcher(rows):
        return rows[routing.slots].sum(1)
    return _Sum.apply(rows, routing) if rows.requires_grad else _summed(rows, routing.slots)
