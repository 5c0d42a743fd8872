"""What each call of a layer needs of PyTorch, by the quickest way that its version has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from kbit import _native


def _placement_by_attributes(held: list[Any]) -> object:
    facts: list[Any] = []
    try:
        for part in tuple(held):
            if part is None:
                facts.append(None)
                continue
            held.append(storage := part.untyped_storage())
            # fmt: off
            facts += (storage.data_ptr(), storage.nbytes(), part.storage_offset(), part.nbytes,
                      part.dtype, part.is_contiguous())
            # fmt: on
    except RuntimeError:
        return object()
    return tuple(facts)


placement: Callable[[list[Any]], object] = (
    _native.placement_by(getattr(Tensor, "__dlpack_c_exchange_api__", None))
    or _placement_by_attributes
)
"""A value that changes when a tensor of the list moves, or is resized, freed or retyped.

It equals no other if a tensor has no memory to describe. The list gets each tensor's storage, so
that no other thread can free the memory while it is kept.
"""

# Its allocators take half the time of the dispatcher's, and use the current device.
_INDUCTOR = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def allocator(like: Tensor, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """What gives x.new_empty(shape), for any x of the type and the device of `like`."""
    dtype, index = like.dtype, like.device.index
    strides: tuple[int, ...] = (1,)
    for length in shape[:0:-1]:
        strides = length * strides[0], *strides
    direct = getattr(_INDUCTOR, f"_empty_strided_{like.device.type}", None)
    if direct and like.is_cpu:
        return lambda _: direct(shape, strides, dtype)
    # PyTorch parses lengths faster than a tuple of them.
    if not (direct and like.is_cuda):
        return lambda x: x.new_empty(*shape)
    current = torch._C._cuda_getDevice
    return lambda x: direct(shape, strides, dtype) if current() == index else x.new_empty(*shape)


def is_bare(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module only runs the forward of `kind`."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )
