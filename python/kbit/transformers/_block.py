"""A checkpointed block as two graphs: its forward, and its recomputation with its backward.

Such a block keeps only its inputs, so all of a model's graphs can share their buffers and memory.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit._graph import capture, trace
from kbit.transformers._fingerprint import Fingerprint

# Attention's backward sums with atomics, so two runs differ by bf16's rounding.
_REPLAY_ERROR = 2e-2


class Call(NamedTuple):
    """A call of a block. Its first tensor is the hidden states, and no other has a gradient."""

    run: Callable[[list[Tensor]], Any]
    tensors: list[Tensor]
    parameters: list[nn.Parameter]
    """Those that train."""

    def gradients(self, dy: Tensor, create_graph: bool = False) -> tuple[Tensor, ...]:
        x, *others = self.tensors
        x = x if create_graph and x.requires_grad else x.detach().requires_grad_()
        with torch.enable_grad():
            y = self.run([x, *others])
        with torch._C._DisableAutocast():
            return torch.autograd.grad(y, [x, *self.parameters], dy, create_graph=create_graph)


def generator_of(device: torch.device) -> torch.Generator:
    is_host = device.type == "cpu"
    return torch.default_generator if is_host else torch.cuda.default_generators[device.index]


@contextlib.contextmanager
def drawing_from(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    """Dropout inside repeats the draws that followed `state`, and uses up none."""
    later = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(later)


class Buffers:
    """What the graphs of one kind of call read and write."""

    def __init__(self, call: Call) -> None:
        self.inputs = [torch.empty_like(each) for each in call.tensors]
        self.result, self.dy = (torch.empty_like(self.inputs[0]) for _ in range(2))
        first, count = call.parameters[0], sum(each.numel() for each in call.parameters)
        self.gradients = first.new_empty(count)
        self.pool = capture.Pool()
        self.lock = threading.Lock()
        """Models in several threads may share them."""

    def fill(self, tensors: list[Tensor]) -> None:
        for buffer, tensor in zip(self.inputs, tensors, strict=True):
            buffer.copy_(tensor)


class Block:
    """It does not hold the module."""

    def __init__(self, call: Call, buffers: Buffers, fingerprint: Fingerprint) -> None:
        self.buffers, self.kept = buffers, []
        self.shapes = [each.shape for each in call.parameters]
        fixed = call._replace(tensors=buffers.inputs)

        def forward() -> None:
            y = fixed.run(buffers.inputs)
            if not isinstance(y, Tensor) or trace.value_of(y) != trace.value_of(buffers.result):
                raise trace.Uncapturable("its result is not like its input")
            buffers.result.copy_(y)

        def backward() -> None:
            dx, *gradients = fixed.gradients(buffers.dy)
            buffers.result.copy_(dx)
            torch.cat([each.flatten() for each in gradients], out=buffers.gradients)

        trained = {id(each) for each in call.parameters}
        replays = []
        for work in (forward, backward):
            graph = self._traced(work, call)
            tensors = trace.fixed_tensors(graph)
            if any(each.requires_grad and id(each) not in trained for each in tensors):
                raise trace.Uncapturable("it trains a tensor that is not one of its parameters")
            self.kept += fingerprint.not_held(tensors)
            replays.append(capture.capture(graph, buffers.dy.device, buffers.pool))
            trace.release(graph)
        self.replay_forward, self.replay_backward = replays

    def _traced(self, work: Callable[[], None], call: Call) -> torch.fx.Graph:
        """Traced on one input and tried on another."""
        buffers, x = self.buffers, call.tensors[0]
        generator = generator_of(x.device)
        buffers.fill([x.flip(-1), *call.tensors[1:]])
        buffers.dy.copy_(x)
        buffers.gradients.zero_()
        graph = trace.trace(work, x.device, trains=True)
        buffers.fill(call.tensors)
        buffers.dy.copy_(x.flip(-1))
        with drawing_from(generator, generator.get_state()):
            trace.run(graph, trace.call_poisoning)
        replayed = buffers.result.clone(), buffers.gradients.clone()
        trace.run_as_traced(work, trains=True)
        for ours, theirs in zip(replayed, (buffers.result, buffers.gradients), strict=True):
            if not (ours.float() - theirs).norm() <= _REPLAY_ERROR * theirs.float().norm():
                raise trace.Uncapturable("its PyTorch operators alone do not give its results")
        return graph

    def forward(self, tensors: list[Tensor]) -> Tensor:
        with self.buffers.lock:
            self.buffers.fill(tensors)
            self.replay_forward()
            return self.buffers.result.clone()

    def backward(self, tensors: list[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
        buffers = self.buffers
        with buffers.lock:
            buffers.fill(tensors)
            buffers.dy.copy_(dy)
            self.replay_backward()
            # Each gradient gets a storage of its own, and so the alignment that optimizers like.
            parts = buffers.gradients.split([shape.numel() for shape in self.shapes])
            gradients = torch._foreach_mul(list(map(Tensor.view, parts, self.shapes)), 1)
            return buffers.result.clone(), *gradients
