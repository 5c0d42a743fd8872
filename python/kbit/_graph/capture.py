"""Records a traced graph as a CUDA or HIP graph."""

import functools
import threading
import warnings
from collections.abc import Callable

import torch
from torch import fx

from kbit._frameworks.pytorch import gpu_backend
from kbit._graph.streams import run_on, schedule
from kbit._graph.trace import Uncapturable

DEVICE_TYPES = ("cuda",)
# Each takes a workspace of cuBLAS's if a dense product runs on it.
STREAMS = 4
# All captures share the streams.
_lock = threading.Lock()


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    # Nobody has timed a HIP graph with branches.
    return [torch.cuda.Stream(device) for _ in range(STREAMS if gpu_backend() == "cuda" else 1)]


class Pool:
    """Memory for graphs that never run at once, and leave nothing in it. They get no branches."""

    def __init__(self) -> None:
        self.owner: torch.cuda.CUDAGraph | None = None


def _rehearse(launch: Callable[[], None]) -> None:
    """Lets libraries set up on each stream. A capture that fails can break PyTorch's generator."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            launch()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise Uncapturable("an operator waits for the device")


def capture(graph: fx.Graph, device: torch.device, pool: Pool | None = None) -> Callable[[], None]:
    """Runs the graph once. The result replays it on the current stream, and holds no tensor."""
    streams = _streams(device)[: 1 if pool else None]
    launch = functools.partial(run_on, graph, schedule(graph, len(streams)), streams)
    recording = torch.cuda.CUDAGraph()
    caller = torch.cuda.current_stream(device)
    # torch.cuda.graph would also empty the allocator's cache. A graph that is made in inference
    # mode leaves the generator in a state that no later one outside it can use.
    with _lock, torch.inference_mode(False), torch.cuda.device(device):
        streams[0].wait_stream(caller)
        try:
            with torch.cuda.stream(streams[0]):
                _rehearse(launch)
                recording.capture_begin(
                    pool and pool.owner and pool.owner.pool(), capture_error_mode="thread_local"
                )
                try:
                    launch()
                finally:
                    recording.capture_end()
        finally:
            caller.wait_stream(streams[0])
    if pool and not pool.owner:
        pool.owner = recording
    return recording.replay
