"""Parameters that are DTensors, as under FSDP2.

Each rank keeps ordinary state for its own shard. A state dict holds DTensors instead, whose global
shapes do not depend on the number of ranks, so that a checkpoint can be loaded by another number.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kbit._optimizer import STATE_BLOCK
from kbit._types import Shape

State = dict[str, Any]

_LIKE_PARAM = ("state1", "state2", "max2")
_SCALES = ("absmax1", "absmax2")


def is_sharded(tensor: Any) -> bool:
    """By its attributes, since importing DTensor takes long and its module has moved."""
    return hasattr(type(tensor), "to_local") and hasattr(tensor, "placements")


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def local_grad(param: Any) -> Any:
    grad = param.grad
    if is_sharded(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad)


def add_across(param: Any, values: Tensor) -> None:
    """Adds up what each shard of the parameter has found."""
    mesh = param.device_mesh
    total = values.to(mesh.device_type)
    for axis, placement in enumerate(param.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(total, group=mesh.get_group(axis))
    values.copy_(total)


def _placements(param: Any, lead: Shape) -> list[Any]:
    """Those of a tensor that is split as the parameter is, after the dimensions in `lead`."""

    def shifted(placement: Any) -> Any:
        if not lead or placement.is_replicate():
            return placement
        extra = {name: getattr(placement, name) for name in {"split_factor"} & {*dir(placement)}}
        return type(placement)(placement.dim + len(lead), **extra)

    return [shifted(placement) for placement in param.placements]


def _splittable(param: Any, state: State, own: Shape) -> Iterator[tuple[str, Tensor, Shape, Shape]]:
    """From the state of values of shape `own`: each key, tensor, leading and whole shape.

    Scales are repeated for runs of values so short that no sharding can start a block inside one.
    """
    shape = tuple(param.shape)
    split = 1 + max((getattr(placement, "dim", -1) for placement in param.placements), default=-1)
    inner = math.prod(shape[split:])
    run = math.gcd(inner, STATE_BLOCK)
    for key in state.keys() & _LIKE_PARAM:
        yield key, state[key], tuple(state[key].shape[: state[key].dim() - len(shape)]), shape
    for key in state.keys() & _SCALES:
        lead = tuple(state[key].shape[:-1])
        scales = state[key].repeat_interleave(STATE_BLOCK // run, -1)[..., : math.prod(own) // run]
        scales = scales.reshape(*lead, *own[:split], inner // run).contiguous()
        yield key, scales, lead, (*shape[:split], inner // run)


def spread_state(param: Any, state: State) -> State:
    """The state of this rank's shard, as DTensors."""
    result = dict(state)
    for key, values, lead, shape in _splittable(param, state, tuple(local(param).shape)):
        whole, placements = torch.empty(lead + shape, device="meta"), _placements(param, lead)
        spread = type(param).from_local(
            values, param.device_mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        result[key] = spread.to(param.device)
    return result


def split_state(param: Any, state: State) -> State:
    """The state of the whole parameter, as DTensors. Every rank has it, so none sends any."""
    result = dict(state)
    for key, values, lead, _ in _splittable(param, state, tuple(param.shape)):
        copies = type(param).from_local(values, param.device_mesh)
        result[key] = copies.redistribute(placements=_placements(param, lead))
    return result
