"""Swaps transformers' fused mixture-of-experts weights for 4-bit ones, and back."""

import functools
import logging
from collections.abc import Iterator, Mapping

import torch
from torch import nn

import kbit
from kbit._frameworks.pytorch import DTYPES
from kbit._types import FLOATS
from kbit.torch._expert_forward import forward as _forward
from kbit.torch._expert_forward import projections
from kbit.torch._expert_weight import ExpertWeight4
from kbit.transformers import _features

_log = logging.getLogger("kbit")
_MIB = 1 << 20


def _is_dense(weight: object) -> bool:
    return (
        isinstance(weight, nn.Parameter)
        and weight.dim() == 3
        and any(weight.dtype == DTYPES[name] for name in FLOATS)
    )


def _experts_in(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[object]]]:
    """transformers gives these attributes to every module that follows its experts interface."""
    for path, module in model.named_modules():
        if all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed")):
            yield path, module, [getattr(module, name, None) for name in projections(module)]


def dense_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module, held in _experts_in(model) if all(map(_is_dense, held))}


def quantized_experts(model: nn.Module) -> dict[str, nn.Module]:
    found = _experts_in(model)
    return {path: module for path, module, held in found if isinstance(held[0], ExpertWeight4)}


def swap_weights(experts: nn.Module, weights: Mapping[str, nn.Module | nn.Parameter]) -> None:
    """peft nests adapters in the order of a module's parameters, so that order is kept."""
    order = vars(experts).setdefault("_parameter_order", list(experts._parameters))
    for name, weight in weights.items():
        delattr(experts, name)
        setattr(experts, name, weight)
    for name in order:
        if name in experts._parameters:
            experts._parameters[name] = experts._parameters.pop(name)


def _forward_slot(experts: nn.Module) -> str:
    """accelerate's hooks call the forward that they found under another name."""
    return "_old_forward" if hasattr(experts, "_old_forward") else "forward"


def install(experts: nn.Module, weights: Mapping[str, ExpertWeight4]) -> None:
    swap_weights(experts, weights)
    setattr(experts, _forward_slot(experts), functools.partial(_forward, experts))


def dequantize_experts(experts: nn.Module, dtype: torch.dtype) -> None:
    weights = {}
    for name in projections(experts):
        dense = getattr(experts, name).dequantize(dtype)
        weights[name] = nn.Parameter(dense.mT.contiguous() if experts.is_transposed else dense)
    swap_weights(experts, weights)
    if _forward_slot(experts) == "forward":
        del experts.forward
    else:
        experts._old_forward = functools.partial(type(experts).forward, experts)


def unknown_experts(model: nn.Module) -> dict[str, float]:
    """The MiB of each parameter that looks like a stack of experts, outside the interface."""
    known = {id(param) for module in dense_experts(model).values() for param in module.parameters()}
    return {
        name: param.numel() * param.element_size() / _MIB
        for name, param in model.named_parameters()
        if param.dim() == 3 and "expert" in name and id(param) not in known
    }


def quantize_experts(
    model: nn.Module, type: str = "nf4", block_size: int = 64, nested: bool = True
) -> list[str]:
    """Replaces the model's fused 3-D expert weights in place, and gives their names.

    The experts are then frozen, and differentiable in their input. They can be saved, and take
    peft's LoRA. Expert weights in a layout that it does not know are left alone, with a warning
    that gives their size.
    """
    done: list[str] = []
    for path, module in dense_experts(model).items():
        names = {name: f"{path}.{name}".lstrip(".") for name in projections(module)}
        weights = {}
        for name, full_name in names.items():
            dense = getattr(module, name).detach()
            if dense.is_meta:
                raise kbit.ArgumentError(f"{full_name} is on the meta device; load it first")
            dense = dense.mT if module.is_transposed else dense
            weights[name] = ExpertWeight4(full_name, dense, type, block_size, nested)
        install(module, weights)
        done += names.values()
    if done:
        _features.switch_on("expert_checkpoints", "expert_lora")
    for name, size in unknown_experts(model).items():
        _log.warning(
            "kbit: left %s alone (%.1f MiB): it is not in a layout that quantize_experts knows",
            name,
            size,
        )
    return done
