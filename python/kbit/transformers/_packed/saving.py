"""Packed weights as the tensors that they were read from."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import load_offloaded_parameter

import kbit
from kbit.torch._packed_layers import PackedWeight
from kbit.transformers._packed.layouts import Stored
from kbit.transformers._packed.loading import join


def packed_weights(model: Any) -> dict[str, PackedWeight]:
    return {path: part for path, part in model.named_modules() if isinstance(part, PackedWeight)}


def _modules(path: str, weight: PackedWeight, codes: Tensor) -> Iterator[Stored]:
    layout, modules = weight._origin
    is_joined = len(weight.shape) == 3 and layout.codes != "_blocks"
    pieces = codes.flatten(end_dim=1).chunk(len(modules)) if is_joined else [codes]
    orders = weight.order if is_joined else [weight.order]
    read = []
    for index, (module, piece) in enumerate(zip(modules, pieces, strict=True)):
        order = None if weight.order is None else orders[index * len(orders) // len(modules)].cpu()
        stored = layout.stored_codes(piece.cpu(), order).clone(
            memory_format=torch.contiguous_format
        )
        yield (whole := Stored(module.name, {**module.tensors, layout.codes: stored}))
        read.append(layout.read(whole))
    # The scales are saved from the copies that loading kept, which load_state_dict does not reach.
    expected = join(path, read, weight.shape[0]) if is_joined else read[0]
    for kept, held in zip(expected[2:], weight.matrix()[2:], strict=True):
        if isinstance(kept, Tensor) and isinstance(held, Tensor) and not kept.equal(held.cpu()):
            raise kbit.UnsupportedError(f"the scales of {path} have changed since it was loaded")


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
    return state


def wrap_revert(original: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    def revert(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of packed modules have their stored names already."""
        keys = {
            module.name + end
            for weight in packed_weights(model).values()
            for module in weight._origin.modules
            for end in (*module.tensors, weight._origin.layout.codes)
        }
        rest = {key: tensor for key, tensor in state_dict.items() if key not in keys}
        return original(model, rest) | {key: t for key, t in state_dict.items() if key in keys}

    return revert
