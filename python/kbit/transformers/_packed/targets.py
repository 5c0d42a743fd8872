"""Finds a checkpoint's packed modules, and where each goes in the model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

import kbit
from kbit.torch._expert_forward import projections
from kbit.torch._experts import dense_experts
from kbit.transformers._moe.modules import missing
from kbit.transformers._moe.sources import ROLES, Checkpoint, roles_of, type_of
from kbit.transformers._packed.layouts import SHORT_SCALE, Scheme

_EXPERT = re.compile(r"(?P<prefix>.+)\.(?P<expert>[0-9]{1,9})\.(?P<name>\w+)")
# Subclasses of nn.Linear that compute the same, and whose weight no other module reads.
_PLAIN_SUBCLASSES = {"FalconLinear"}
_CODE_TYPES = "F8", "I8", "torch.float8", "torch.int8"


class Targets(NamedTuple):
    packed: dict[str, list[str]]
    """For each weight that stays packed, the stored modules that it is made of, in order."""
    decoded: list[str]
    """The stored modules that the model can use only as dense tensors."""


def has_byte_codes(stored: Any) -> bool:
    return stored is not None and type_of(stored).startswith(_CODE_TYPES)


def dense_key(scheme: Scheme, name: str) -> str:
    return name if scheme.layout_of(name).is_stack else name + ".weight"


def _packed_modules(scheme: Scheme, tensors: Mapping[str, Any]) -> list[str]:
    """Those that have a tensor which a dense one would not have."""
    telling = sorted(scheme.suffixes() - {".weight", ""}, key=len, reverse=True)
    names = set()
    for key in tensors:
        if end := next(filter(key.endswith, telling), None):
            name = key.removesuffix(end)
            if end != SHORT_SCALE or has_byte_codes(tensors.get(name + ".weight")):
                names.add(name)
    return sorted(names)


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ in _PLAIN_SUBCLASSES


def targets_of(model: Any, checkpoint: Checkpoint, scheme: Scheme) -> Targets:
    """It leaves out what the model has no use for, such as a layer for further tokens."""
    shared = set(model.all_tied_weights_keys.values())
    layers = {
        path: experts
        for path, experts in dense_experts(model).items()
        if f"{path}.down_proj" not in shared
    }
    linears = {f"{path}.weight" for path, it in model.named_modules() if _is_plain_linear(it)}
    linears -= shared
    targets = Targets({}, [])
    by_layer: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for name in _packed_modules(scheme, checkpoint.tensors):
        match = _EXPERT.fullmatch(name)
        if (weight := checkpoint.name_in_model(name + ".weight")) in linears:
            targets.packed[weight] = [name]
        elif (stack := checkpoint.name_in_model(name)).rpartition(".")[0] in layers:
            targets.packed[stack] = [name]
        elif match and (path := _layer_of(checkpoint, match["prefix"])) in layers:
            by_layer[path][int(match["expert"]), ROLES.get(match["name"], match["name"])] = name
        elif checkpoint.is_wanted(name + ".weight") or checkpoint.is_wanted(name):
            targets.decoded.append(name)
    for path, found in by_layer.items():
        targets.packed.update(_in_order(path, layers[path], found))
    return targets


def _layer_of(checkpoint: Checkpoint, prefix: str) -> str:
    return checkpoint.name_in_model(prefix + ".down_proj").removesuffix(".down_proj")


def _in_order(
    path: str, experts: nn.Module, found: dict[tuple[int, str], str]
) -> Iterator[tuple[str, list[str]]]:
    for projection in projections(experts):
        whole = any(role == projection for _, role in found)
        roles = (projection,) if whole else roles_of(experts, projection)
        places = [(e, role) for e in range(len(getattr(experts, projection))) for role in roles]
        for expert, role in places:
            if (expert, role) not in found:
                raise missing(f"packed {role} for expert {expert} of {path}")
        yield f"{path}.{projection}", [found.pop(place) for place in places]
    if found:
        raise kbit.ArgumentError(f"the model has no place for {min(found.values())}")
