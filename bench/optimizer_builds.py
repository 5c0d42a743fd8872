"""The time of 8-bit optimizer steps under this Python's kbit, over that under another Python's.

Each build runs in a process of its own, and the two take turns at going first.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

LORA_SIZES = 32 * [16 * side for side in [4096] * 9 + [1024] * 2 + [14336] * 3]
# Device, rule or class of bitsandbytes, type, sizes of the tensors, threads.
CASES = {
    "cuda adam bf16": ("cuda", "adam", "bfloat16", [28672 * 8192], 1),
    "cuda adam f32": ("cuda", "adam", "float32", [1 << 27], 1),
    "cuda adam bf16, 448 tensors": ("cuda", "adam", "bfloat16", LORA_SIZES, 1),
    "cuda ademamix bf16": ("cuda", "ademamix", "bfloat16", [1 << 26], 1),
    "cuda step(), 448 tensors": ("cuda", "AdamW8bit", "bfloat16", LORA_SIZES, 1),
    "cpu adam f32, 1 thread": ("cpu", "adam", "float32", [1 << 23], 1),
    "cpu adam bf16, 1 thread": ("cpu", "adam", "bfloat16", [1 << 23], 1),
    "cpu adam f32, 8 threads": ("cpu", "adam", "float32", [1 << 25], 8),
    "cpu ademamix f32, 1 thread": ("cpu", "ademamix", "float32", [1 << 22], 1),
}
REPEATS = 4


def class_timer(name: str, params: list[Any], grads: list[Any]) -> Callable[[], float]:
    """From the call until the GPU has finished, so the host's work counts."""
    import bitsandbytes as bnb
    import torch

    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = getattr(bnb.optim, name)(params)

    def once() -> float:
        start = time.perf_counter()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return lambda: min(once() for _ in range(REPEATS))


@functools.lru_cache(maxsize=1)
def timer(case: str) -> Callable[[], float]:
    """Gives what times one step, in seconds."""
    import kbit
    import torch

    device, rule, dtype, sizes, threads = CASES[case]
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    grads = [torch.randn(size, device=device).to(getattr(torch, dtype)) for size in sizes]
    params = [grad.flip(0) for grad in grads]
    if not rule.islower():
        return class_timer(rule, params, grads)
    states = [kbit.optimizer_state(param, rule) for param in params]
    options = kbit.StepOptions(rule=rule, weight_decay=0.01)
    step = functools.partial(kbit.optimizer_step, params, grads, states, 10, options)
    step()

    def on_cpu() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    if device == "cpu":
        return on_cpu
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(REPEATS):
            step()

    def on_gpu(keep: object = step) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / REPEATS

    return on_gpu


def compare(workers: list["subprocess.Popen[str]"], case: str, rounds: int) -> None:
    times: list[list[float]] = [[], []]
    for turn in range(rounds):
        for index in (turn % 2, 1 - turn % 2):
            worker = workers[index]
            assert worker.stdin and worker.stdout
            print(case, file=worker.stdin, flush=True)
            times[index].append(float(worker.stdout.readline()))
    ours, theirs = (1e6 * statistics.median(each) for each in times)
    print(f"{case:30} {ours:9.1f} µs {theirs:9.1f} µs {ours / theirs:6.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the other Python")
    parser.add_argument("--devices", nargs="+", choices=["cuda", "cpu"], default=["cuda", "cpu"])
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    workers = [
        subprocess.Popen(
            [python, __file__, "--serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        for python in (sys.executable, arguments.other)
    ]
    for case, (device, *_) in CASES.items():
        if device in arguments.devices:
            compare(workers, case, arguments.rounds)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        for line in sys.stdin:
            print(timer(line.strip())(), flush=True)
    else:
        main()
