"""Packed weights as the tensors that they were read from."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.integrations.accelerate import load_offloaded_parameter

import kbit
from kbit.torch._packed_layers import PackedWeight
from kbit.torch._packed_matrix import Matrix, fitted
from kbit.transformers._packed import llama4
from kbit.transformers._packed.layouts import Layout, Stored
from kbit.transformers._packed.loading import join


def packed_weights(model: Any) -> dict[str, PackedWeight]:
    return {path: part for path, part in model.named_modules() if isinstance(part, PackedWeight)}


def _pieces(stack: Matrix, count: int) -> Iterator[Matrix]:
    """The inverse of join."""
    each = count // len(stack.codes)
    for expert, piece in itertools.product(range(len(stack.codes)), range(each)):
        rows: Any = (
            None if part is None else part[expert].chunk(each)[piece] for part in stack[2:6]
        )
        order = None if stack.order is None else stack.order[expert]
        yield Matrix(stack.type, stack.block_size, *rows)._replace(order=order)


def _written(layout: Layout, matrix: Matrix, module: Stored) -> Stored:
    made, tensors = layout.stored_others(matrix), {layout.codes: layout.stored_codes(matrix)}
    for end, kept in module.tensors.items():
        tensors[end] = made[end].to(kept.dtype).reshape(kept.shape) if kept.is_meta else kept
    dense = torch.contiguous_format
    return Stored(module.name, {end: t.clone(memory_format=dense) for end, t in tensors.items()})


def _has_scales_of(ours: Matrix | None, theirs: Matrix) -> bool:
    if ours is None:
        return False
    pairs = zip(ours[3:], theirs[3:], strict=True)
    return all(a.equal(b) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))


def _modules(path: str, weight: PackedWeight, codes: Tensor) -> list[Stored]:
    layout, modules = weight._origin
    parts: Any = weight.matrix()._replace(codes=codes)
    held = Matrix(*(part.cpu() if isinstance(part, Tensor) else part for part in parts))
    is_joined = len(weight.shape) == 3 and not layout.is_stack
    pieces = _pieces(held, len(modules)) if is_joined else [held]
    written = [_written(layout, *pair) for pair in zip(pieces, modules, strict=True)]
    # load_state_dict can give the weight scales that its format cannot store.
    read = [layout.read(module) for module in written]
    back = join(path, read, weight.shape[0]) if is_joined else read[0]
    if not _has_scales_of(fitted(held, back), back):
        raise kbit.UnsupportedError(f"the scales of {path} have changed since it was loaded")
    return written


def stored_state(model: Any) -> dict[str, Tensor]:
    state: dict[str, Tensor] = model.state_dict()
    for path, weight in packed_weights(model).items():
        codes = weight.codes.detach()
        if codes.is_meta:
            codes = load_offloaded_parameter(model, path + ".codes")
        for part in weight.state_dict():
            del state[f"{path}.{part}"]
        for module in _modules(path, weight, codes):
            state.update({module.name + end: tensor for end, tensor in module.tensors.items()})
    if model.hf_quantizer.decoded:
        # This refuses a weight that has changed, while no file is written yet.
        modeling_utils.revert_weight_conversion(model, state)
    return state


def wrap_revert(original: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    def revert(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of packed modules have their stored names already."""
        if (quantizer := getattr(model, "hf_quantizer", None)) is None:
            return original(model, llama4.with_stacked_experts(model, state_dict))
        keys = {
            module.name + end
            for weight in packed_weights(model).values()
            for module in weight._origin.modules
            for end in (*module.tensors, weight._origin.layout.codes)
        }
        rest = {key: tensor for key, tensor in state_dict.items() if key not in keys}
        stored = original(model, rest)
        for key, module in getattr(quantizer, "decoded", {}).items():
            if key in stored and not stored[key].is_meta:
                stored |= module.tensors_for(stored.pop(key))
        return stored | {key: t for key, t in state_dict.items() if key in keys}

    return revert
