"""Loads the packed modules of a checkpoint, before transformers loads the rest."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight
from transformers.pytorch_utils import Conv1D

import kbit
from kbit._frameworks.pytorch import place_of
from kbit.torch._expert_forward import projections
from kbit.torch._experts import dense_experts, install, unknown_experts
from kbit.torch._packed_layers import PackedWeight, pack_linear
from kbit.torch._packed_matrix import MIDDLE, Matrix, bytes_of
from kbit.transformers._moe.modules import missing, wrong_shape
from kbit.transformers._moe.sources import Checkpoint, matrix_shape
from kbit.transformers._packed.decoded import Decoded
from kbit.transformers._packed.layouts import Fp8Stack, Layout, Scheme, Stored
from kbit.transformers._packed.targets import dense_key, has_byte_codes, targets_of

_SCALED_ACTIVATION = ".act.scales"
_REMEDY = (
    "`kbit dequantize` may read it, and transformers' own loader takes over if from_pretrained "
    "gets a quantization_config"
)
_log = logging.getLogger("kbit")


class Origin(NamedTuple):
    layout: Layout
    modules: list[Stored]
    """Those that the weight was joined from, in order, on the host and without their codes. A
    tensor that the weight gives back exactly is on the meta device."""


def join(name: str, pieces: list[Matrix], count: int) -> Matrix:
    """A stack of `count` matrices, each of one piece or of several below each other."""
    first, each = pieces[0], len(pieces) // count
    n, k = first.shape

    def stacked(parts: list[Any], blank: Tensor | None = None) -> Any:
        if all(part is None for part in parts):
            return None
        whole = torch.stack([blank if part is None else part for part in parts])
        return whole.unflatten(0, (count, each))

    orders = stacked([p.order for p in pieces], torch.arange(k).to(first.codes.device, torch.int32))
    if orders is not None:
        if (orders != orders[:, :1]).any():
            raise kbit.UnsupportedError(f"gate and up of {name} differ in g_idx; {_REMEDY}")
        orders = orders[:, 0].contiguous()
    middle = torch.full_like(first.scales, MIDDLE, dtype=torch.uint8)
    parts = (
        stacked([p.codes for p in pieces]),
        stacked([p.scales for p in pieces]),
        stacked([p.zero_points for p in pieces], middle),
        stacked([None if p.factors is None else p.factors.expand(n) for p in pieces]),
    )
    rows: Any = (None if part is None else part.flatten(1, 2) for part in parts)
    return Matrix(first.type, first.block_size, *rows)._replace(order=orders)


def _leftovers(layout: Layout, matrix: Matrix, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What saving needs beside the matrix."""
    made = layout.stored_others(matrix)

    def is_made(end: str, tensor: Tensor) -> bool:
        if end not in made or made[end].numel() != tensor.numel():
            return False
        bits = (bytes_of(t.flatten()) for t in (made[end].to(tensor.dtype), tensor))
        return torch.equal(next(bits), next(bits))

    return {
        end: tensor.to("meta") if is_made(end, tensor) else tensor.to("cpu", copy=True)
        for end, tensor in tensors.items()
        if end != layout.codes
    }


class _Loader:
    def __init__(self, scheme: Scheme, checkpoint: Checkpoint, config: Any, index: Any) -> None:
        self.scheme, self.checkpoint, self.config, self.index = scheme, checkpoint, config, index
        self.read_modules: set[str] = set()
        self.loaded: set[str] = set()
        """Keys of the model's state dict."""
        self.decoded: dict[str, Decoded] = {}
        """By the key that a dense checkpoint would have."""

    def take(self, layout: Layout, name: str, device: Any) -> Stored:
        stored = self.checkpoint.tensors
        suffixes = [end for end in (layout.codes, *layout.others) if name + end in stored]
        self.read_modules.add(name)
        return Stored(name, {end: stored.pop(name + end)[...].to(device) for end in suffixes})

    def read(
        self, layout: Layout, name: str, shape: tuple[int, ...], device: Any
    ) -> tuple[Matrix, Stored]:
        if self.scheme.layout_of(name) != layout:
            raise kbit.UnsupportedError(
                f"{name} is in another format than its layer's first expert"
            )
        stored = self.take(layout, name, device)
        matrix = layout.read(stored)
        if matrix.shape != shape:
            raise wrong_shape(name, matrix.shape, shape)
        return matrix, Stored(name, _leftovers(layout, matrix, stored.tensors))

    def layout_for(self, experts: nn.Module, projection: str, name: str) -> Layout:
        layout = self.scheme.layout_of(name)
        if not (isinstance(layout, Fp8Stack) and name in self.checkpoint.tensors):
            return layout
        turns = self.checkpoint.turns(name, tuple(getattr(experts, projection).shape))
        if turns is None:
            raise kbit.UnsupportedError(f"{name} is rearranged as it loads; {_REMEDY}")
        return dataclasses.replace(layout, is_transposed=turns != experts.is_transposed)

    def weight(
        self, layout: Layout, target: str, names: list[str], shape: tuple[int, ...]
    ) -> PackedWeight:
        device = torch.device(get_device(self.config.device_map, target, valid_torch_device=True))
        place_of(torch.empty(0, device=device).device)
        is_joined = len(shape) == 3 and not layout.is_stack
        piece = (shape[0] * shape[1] // len(names), shape[2]) if is_joined else shape
        pieces, modules = zip(*(self.read(layout, it, piece, device) for it in names), strict=True)
        weight = PackedWeight(join(target, list(pieces), shape[0]) if is_joined else pieces[0])
        weight._origin, weight._is_hf_initialized = Origin(layout, list(modules)), True
        path = target if len(shape) == 3 else target.removesuffix("weight") + "packed"
        self.loaded.update(f"{path}.{part}" for part in weight.state_dict())
        if get_device(self.config.device_map, target) == "disk":
            folder = self.config.disk_offload_folder
            self.index = offload_weight(weight.codes.data, path + ".codes", folder, self.index)
        return weight

    def load_experts(self, model: Any, targets: dict[str, list[str]]) -> None:
        for path, experts in dense_experts(model).items():
            stacks = {name: f"{path}.{name}" for name in projections(experts)}
            if not any(stack in targets for stack in stacks.values()):
                continue
            weights = {}
            for name, stack in stacks.items():
                if stack not in targets:
                    raise missing(f"packed {stack}")
                shape = len(getattr(experts, name)), *matrix_shape(experts, name)
                layout = self.layout_for(experts, name, targets[stack][0])
                weights[name] = self.weight(layout, stack, targets.pop(stack), shape)
            install(experts, weights)
            experts._is_hf_initialized = True

    def load_linears(self, model: Any, targets: dict[str, list[str]]) -> None:
        for target, names in targets.items():
            linear = model.get_submodule(target.rpartition(".")[0])
            layout = self.scheme.layout_of(names[0])
            pack_linear(linear, self.weight(layout, target, names, tuple(linear.weight.shape)))
            linear._is_hf_initialized = True
            del self.checkpoint.expected[target]
            if model.all_tied_weights_keys.pop(target, None):
                model.config.get_text_config(decoder=True).tie_word_embeddings = False
            if linear.bias is None:
                self.drop_zero_bias(names[0] + ".bias")

    def decode(self, model: Any, names: list[str]) -> None:
        """Leaves dense tensors for transformers in the place of these modules."""
        checkpoint = self.checkpoint
        turned = {f"{path}.weight" for path, it in model.named_modules() if isinstance(it, Conv1D)}
        for name in names:
            layout, key = self.scheme.layout_of(name), dense_key(self.scheme, name)
            is_transposed = checkpoint.name_in_model(key) in turned
            decoded = Decoded(layout, self.take(layout, name, "cpu"), is_transposed)
            checkpoint.tensors[key] = self.decoded[key] = decoded
            if not checkpoint.is_wanted(name + ".bias"):
                self.drop_zero_bias(name + ".bias")
        # An offloaded weight would be read from the checkpoint's own file, as codes.
        for target, place in list((self.index or {}).items()):
            if place.get("weight_name") in self.decoded:
                del self.index[target]
        _log.warning(
            "kbit: the model cannot use %d of the packed modules as they are, such as %s; "
            "their %s weights are loaded dense",
            len(names),
            names[0],
            f"{sum(prod(it.get_shape()) for it in self.decoded.values()):,}",
        )

    def load(self, model: Any) -> None:
        packed, decoded = targets_of(model, self.checkpoint, self.scheme)
        self.load_experts(model, packed)
        self.load_linears(model, packed)
        if decoded:
            self.decode(model, decoded)

    def drop_zero_bias(self, key: str) -> None:
        """AutoGPTQ gave every layer a bias."""
        if key in self.checkpoint.tensors and not self.checkpoint.read(key).any():
            del self.checkpoint.tensors[key]

    def refuse_the_unread(self) -> None:
        """transformers would cast codes to floats, and pass over a tensor that changes a module."""
        checkpoint = self.checkpoint
        for key, tensor in checkpoint.tensors.items():
            is_beside = key.rpartition(".")[0] in self.read_modules
            if checkpoint.is_wanted(key):
                is_refused = has_byte_codes(tensor)
            else:
                is_refused = is_beside or key.endswith(_SCALED_ACTIVATION)
            if is_refused:
                raise kbit.UnsupportedError(f"kbit cannot use the tensor {key}; {_REMEDY}")


def wrap_load(original: Callable[..., Any]) -> Callable[..., Any]:
    def load(model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any = None) -> Any:
        scheme = getattr(load_config.hf_quantizer, "packed_layout", None)
        # The model has its quantizer when it is an adapter that is being loaded.
        if scheme is None or hasattr(model, "hf_quantizer"):
            return original(model, state_dict, load_config, disk_offload_index)
        checkpoint = Checkpoint(model, state_dict, load_config.weight_mapping or [])
        loader = _Loader(scheme, checkpoint, load_config, disk_offload_index)
        loader.load(model)
        loader.refuse_the_unread()
        # With a quantizer, transformers would leave some dense weights in their stored type.
        as_dense = dataclasses.replace(load_config, hf_quantizer=None)
        info, index = original(model, checkpoint.tensors, as_dense, loader.index)
        info.missing_keys -= loader.loaded
        load_config.hf_quantizer.decoded = loader.decoded
        layers, stacks = dense_experts(model), unknown_experts(model)
        for name in sorted(info.missing_keys - model.all_tied_weights_keys.keys()):
            # Nothing would initialize the bias of a packed module, and experts must not be random.
            path = name.rpartition(".")[0]
            is_packed = getattr(model.get_submodule(path), "_is_hf_initialized", False)
            if is_packed or path in layers or name in stacks:
                raise missing(name)
        return info, index

    return load
