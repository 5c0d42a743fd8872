"""The grouped products of gpu.py, on the experts of Qwen3-30B-A3B."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import bitsandbytes as bnb
import torch
from binding import Device
from gpu_timing import copies, race, reader
from gpu_weights import Weight4, normal, require_close, rotation

CHOSEN = 8
# Experts, N and K: gate and up together, down, gate alone, and more experts than one launch takes.
EXPERT_SHAPES = [(128, 1536, 2048), (128, 2048, 768), (128, 768, 2048), (1024, 256, 2048)]
TOKENS = [1, 32, 2048]


class Routing(NamedTuple):
    weight: Weight4
    offsets: torch.Tensor
    active: torch.Tensor  # the codes of as many experts as have rows


def routings(weights: list[Weight4], tokens: int) -> Iterator[Routing]:
    """Other routes and other weights each time, so that the active ones are not cached."""
    groups, n, k = weights[0].shape
    for turn in range(copies(min(tokens * CHOSEN, groups) * n * k // 2)):
        routes = torch.rand(tokens, groups, device="cuda").topk(CHOSEN).indices
        counts = routes.flatten().bincount(minlength=groups)
        weight, active = weights[turn % len(weights)], int(counts.count_nonzero())
        first = turn // len(weights) * CHOSEN % (groups - active + 1)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        yield Routing(weight, offsets, weight.codes.view(groups, -1)[first : first + active])


def loop(x: torch.Tensor, routing: Routing) -> torch.Tensor:
    """bitsandbytes, called once for each active expert."""
    ends, shape = routing.offsets.tolist(), routing.weight.shape[1:]
    spans = [(g, x[ends[g] : ends[g + 1]]) for g in range(len(ends) - 1)]
    part = partial(routing.weight.bnb_part, shape)
    return torch.cat([bnb.matmul_4bit(rows, *part(g)) for g, rows in spans if len(rows)])


def experts(device: Device, options: argparse.Namespace) -> None:
    print("tokens, active experts: kbit, with joined weights, bare read (µs); joined over read")
    for groups, n, k in EXPERT_SHAPES:
        weights = rotation(device, groups, n, k, dtype=options.dtype)
        print(f"{groups} x {n} x {k}")
        for tokens in TOKENS:
            m = tokens * CHOSEN
            x, y = normal(m, k, dtype=options.dtype), normal(m, n, dtype=options.dtype)
            args = {"dtype": x.dtype, "m": m, "n": n, "k": k, "groups": groups, "x": x, "y": y}
            op = partial(device.op, "matmul4_grouped", 0, 0, **args)
            turns = list(routings(weights, tokens))
            whole = [op(weight=turn.weight.kbit, offsets=turn.offsets) for turn in turns]
            joined = [op(weight=turn.weight.joined(), offsets=turn.offsets) for turn in turns]
            joined[0]()
            require_close(f"matmul4_grouped with {tokens} tokens", y, loop(x, turns[0]))
            times = race(whole, joined, [reader(turn.active) for turn in turns])
            figures = " ".join(f"{time:8.1f}" for time in times)
            ratio, active = times[1] / times[2], len(turns[0].active)
            print(f"{tokens:6} {active:4} {figures} {ratio:5.2f}  {joined[0].kernel}")
