"""Timing on a GPU, and the kernel that only reads, which is the limit of a small product."""

import math
import statistics
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

Call = Callable[[], object]

# Twenty times an H100's L2. Four times is too little: under an eviction hint, some of it stays.
ROTATION_BYTES = 1000 << 20
GRAPH_MICROSECONDS = 1500
REPLAYS = 6
READ_WORDS = 4096


def copies(size: int) -> int:
    """How many operands of that size a run cycles through, so that none stays in the cache."""
    return math.ceil(ROTATION_BYTES / size)


def elapsed(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1000 * float(start.elapsed_time(end))


def capture(calls: Sequence[Call], rounds: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(rounds):
        for call in calls:
            call()
    graph.capture_end()
    graph.replay()
    return graph


def race(*contenders: Sequence[Call]) -> list[float]:
    """Median microseconds per call of each contender, in graphs that are replayed in turn."""
    graphs = []
    for calls in contenders:
        for call in calls[:2]:
            call()
        rounds = max(1, min(8, int(GRAPH_MICROSECONDS / (elapsed(calls[-1]) * len(calls)))))
        graphs.append((capture(calls, rounds), rounds * len(calls)))
    times: list[list[float]] = [[] for _ in graphs]
    turns = list(zip(graphs, times, strict=True))
    for _ in range(REPLAYS):
        for (graph, count), own in turns:
            own.append(elapsed(graph.replay) / count)
        # A GPU slows down under load, which would favour whichever went first.
        turns.reverse()
    return [statistics.median(own) for own in times]


def race_in_model(*contenders: Sequence[Call]) -> list[float]:
    """The same when each call follows a small kernel of PyTorch's, whose own time is taken off."""
    small = torch.zeros(4096, device="cuda")
    other: Call = small.neg_
    mixed = ([call for own in calls for call in (other, own)] for calls in contenders)
    *times, alone = race(*mixed, [other] * 100)
    return [2 * time - alone for time in times]


def eager(call: Call) -> float:
    """The same for a call that cannot be captured."""
    call()
    return statistics.median(elapsed(call) for _ in range(REPLAYS))


@triton.jit  # type: ignore[untyped-decorator]
def _read(words: tl.tensor, sink: tl.tensor, count: int, size: tl.constexpr) -> None:
    index = tl.program_id(0) * size + tl.arange(0, size)
    values = tl.load(words + index, mask=index < count, other=0)
    tl.store(sink + index * 0, values, mask=values == 0x12345679)


def reader(data: torch.Tensor) -> Call:
    words = data.reshape(-1).view(torch.int32)
    sink = torch.empty(1, dtype=torch.int32, device="cuda")
    grid = (math.ceil(words.numel() / READ_WORDS),)
    return lambda: _read[grid](words, sink, words.numel(), READ_WORDS)


def copy_rate() -> float:
    """Bytes read plus bytes written per microsecond, by the faster of two ways to copy."""
    source = torch.randint(1 << 30, (1 << 27,), dtype=torch.int32, device="cuda")
    target = torch.empty_like(source)
    times = race([lambda: target.copy_(source)], [lambda: torch.neg(source, out=target)])
    return 2 * source.nbytes / min(times)
