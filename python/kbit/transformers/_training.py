"""Small QLoRA steps of a repeating shape replay graphs, as the host cannot keep up with the GPU.

This takes the place of torch.utils.checkpoint round each block that has LoRA on 4-bit layers.
"""

import dataclasses
import functools
import logging
import sys
import weakref
from collections.abc import Callable
from typing import Any

import _kbit_startup
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from kbit._graph import capture, trace
from kbit.bnb.guards import find, require, uses_only, wrap
from kbit.torch._expert_weight import ExpertWeight4
from kbit.torch._ops import needs_dispatcher
from kbit.transformers._block import Block, Buffers, Call, drawing_from, generator_of
from kbit.transformers._fingerprint import Fingerprint

_log = logging.getLogger("kbit")
_KNOWN_IN_CALL = """
    __call__ __class__ __name__ _can_checkpoint_with_cache _gradient_checkpointing_func
    gradient_checkpointing logger partial rstrip super training warning_once
"""
# The graphs hold one block's activations for good, and larger steps keep the GPU busy anyway.
MOST_TOKENS = 1024
# A capture takes many steps' time, so each one makes the next wait this much longer.
_PATIENCE = 16


@dataclasses.dataclass
class _History:
    last: object = None
    repeats: int = 0
    needed: int = 1
    captured: Any = None
    block: Block | None = None
    watch: object = None


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
# By the kind of call, for as long as a block uses them.
_buffers: weakref.WeakValueDictionary[str, Buffers] = weakref.WeakValueDictionary()


def _autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.module, ctx.items, ctx.block, call = rest
        ctx.call, ctx.autocast = call._replace(tensors=[]), _autocast_type(x.device)
        ctx.state = generator_of(x.device).get_state()
        ctx.save_for_backward(*call.tensors)
        return ctx.block.forward(call.tensors)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors, device, is_nested = list(ctx.saved_tensors), dy.device, torch.is_grad_enabled()
        with drawing_from(generator_of(device), ctx.state):
            # Sharding may have moved the weights since the forward.
            if not (is_nested or needs_dispatcher(dy)) and _items(ctx.module) == ctx.items:
                return None, *ctx.block.backward(tensors, dy)
            with torch.autocast(device.type, ctx.autocast, ctx.autocast is not None):
                return None, *ctx.call._replace(tensors=tensors).gradients(dy, is_nested)


def _items(module: nn.Module) -> list[Any] | None:
    try:
        return Fingerprint(module, trains=True).items
    except trace.Uncapturable:
        return None


def _capture(module: nn.Module, call: Call, kind: str) -> Block | None:
    generator, before = generator_of(call.tensors[0].device), Fingerprint(module, trains=True)
    try:
        with drawing_from(generator, generator.get_state()), torch.no_grad():
            key = f"{kind} {[(each.shape, each.dtype) for each in call.parameters]}"
            buffers = _buffers.get(key) or _buffers.setdefault(key, Buffers(call))
            with buffers.lock:
                block = Block(call, buffers, before)
        if _items(module) != before.items:
            raise trace.Uncapturable("its forward changes its attributes")
    except Exception as reason:
        _log.info("kbit: a %s trains without a graph, as %s", type(module).__name__, reason)
        return None
    return block


def _is_wanted(module: Any, x: Any) -> bool:
    checkpoints = module._gradient_checkpointing_func
    return (
        not needs_dispatcher(x)
        and x.device.type in capture.DEVICE_TYPES
        and x.dim() == 3
        and 0 < x.shape[0] * x.shape[1] <= MOST_TOKENS
        and getattr(checkpoints, "func", None) is checkpoint
        and checkpoints.keywords.keys() <= {"use_reentrant"}
        # An outer checkpoint must find the same saved tensors when it recomputes.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
        and "peft" in sys.modules
    )


def _call_of(module: nn.Module, leaves: list[Any], spec: Any) -> Call | None:
    """None unless the block has 4-bit experts or LoRA on a 4-bit layer, and trains one type."""
    adapted = getattr(sys.modules.get(_kbit_startup.PEFT_LAYERS), "Linear4bit", None)
    parts = list(module.modules())
    held = (each for part in parts for each in part._parameters.values() if each is not None)
    with torch._C.DisableTorchFunctionSubclass():
        parameters = list(dict.fromkeys(each for each in held if each.requires_grad))
    if not (
        any(type(part) is adapted or isinstance(part, ExpertWeight4) for part in parts)
        and len({each.dtype for each in parameters}) == 1
        and all(type(each) is nn.Parameter and not each._backward_hooks for each in parameters)
    ):
        return None
    places = {place for place, leaf in enumerate(leaves) if type(leaf) is Tensor}
    plain = [None if place in places else leaf for place, leaf in enumerate(leaves)]

    def run(tensors: list[Tensor]) -> Any:
        given = iter(tensors)
        filled = [next(given) if place in places else leaf for place, leaf in enumerate(plain)]
        args, kwargs = tree_unflatten(filled, spec)
        return nn.Module.__call__(module, *args, **kwargs)

    return Call(run, [leaves[place] for place in sorted(places)], parameters)


def _replayed(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    leaves, spec = tree_flatten((args, kwargs))
    x, *others = leaves
    if not all(
        not leaf.requires_grad and leaf.device == x.device
        if type(leaf) is Tensor
        else leaf is None or isinstance(leaf, int | float | str)
        for leaf in others
    ):
        return None
    described = [trace.value_of(leaf) if type(leaf) is Tensor else leaf for leaf in leaves]
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
    kind = repr((described, list(kwargs), stream, _autocast_type(x.device)))
    history = _histories.setdefault(module, _History())
    history.repeats = history.repeats + 1 if kind == history.last else 0
    history.last = kind
    is_due = history.repeats >= history.needed
    if not (is_due or (history.block and history.captured[0] == kind)):
        return None
    items, call = _items(module), _call_of(module, leaves, spec)
    if not (items and call):
        history.repeats, history.needed = 0, max(history.needed, _PATIENCE)
        return None
    if history.captured != (kind, items):
        history.block = None
        if not is_due:
            return None
        history.captured, history.block = (kind, items), _capture(module, call, kind)
        history.repeats, history.needed = 0, history.needed * _PATIENCE
        # Moving the model frees its storage, and then the graphs too.
        forget = functools.partial(_forget, weakref.ref(module))
        history.watch = weakref.ref(call.parameters[0].untyped_storage(), forget)
    if history.block is None:
        history.repeats = 0
        return None
    return Replay.apply((module, items, history.block, call), x, *call.parameters)


def _forget(module: weakref.ref[nn.Module], _: object) -> None:
    if (alive := module()) is not None:
        _histories.pop(alive, None)


def _wrap_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        trains = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if trains and args and not kwargs.get("use_cache") and _is_wanted(self, args[0]):
            result = _replayed(self, args, kwargs)
            if result is not None:
                return result
        return original(self, *args, **kwargs)

    return __call__


def apply() -> None:
    require(torch._C._autograd, "_top_saved_tensors_default_hooks")
    uses_only(find(GradientCheckpointingLayer, "__call__", "self args kwargs"), _KNOWN_IN_CALL)
    wrap(_wrap_call, "__call__", "self args kwargs", GradientCheckpointingLayer)
