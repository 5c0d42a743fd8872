"""Loads the packed modules of a checkpoint, before transformers loads the rest."""

import dataclasses
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight

import kbit
from kbit._frameworks.pytorch import place_of
from kbit.torch._expert_forward import projections
from kbit.torch._experts import dense_experts, install
from kbit.torch._packed_layers import PackedWeight, pack_linear
from kbit.torch._packed_matrix import MIDDLE, Matrix, bytes_of
from kbit.transformers._moe.modules import missing, wrong_shape
from kbit.transformers._moe.sources import ROLES, Checkpoint, matrix_shape, roles_of
from kbit.transformers._packed.layouts import Layout, Scheme, Stored

_EXPERT = re.compile(r"(?P<prefix>.+)\.(?P<expert>[0-9]{1,9})\.(?P<name>\w+)")
_SCALED_ACTIVATION = ".act.scales"
_CODE_TYPES = "F8", "I8", "torch.float8", "torch.int8"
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


def packed_modules(scheme: Scheme, keys: Any) -> list[str]:
    """Those that have a tensor which a dense one would not have."""
    telling = scheme.suffixes() - {".weight"}
    return sorted({key.removesuffix(end) for key in keys for end in telling if key.endswith(end)})


def targets_of(model: Any, checkpoint: Checkpoint, names: Any) -> dict[str, list[str]]:
    """For each of the model's weights, the stored modules that it is made of, in order.

    Those that it has no use for, such as a layer that predicts further tokens, are left out.
    """
    layers, targets = dense_experts(model), {}
    linears = {path for path, module in model.named_modules() if type(module) is nn.Linear}
    by_layer: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for name in names:
        match = _EXPERT.fullmatch(name)
        if (weight := checkpoint.name_in_model(name + ".weight"))[: -len(".weight")] in linears:
            targets[weight] = [name]
        elif (stack := checkpoint.name_in_model(name)).rpartition(".")[0] in layers:
            targets[stack] = [name]
        elif match and (path := _layer_of(checkpoint, match["prefix"])) in layers:
            by_layer[path][int(match["expert"]), ROLES.get(match["name"], match["name"])] = name
        elif checkpoint.is_wanted(name + ".weight") or checkpoint.is_wanted(name):
            raise kbit.UnsupportedError(
                f"{name} is packed, but is neither a linear layer nor an expert of this model; "
                + _REMEDY
            )
    for path, found in by_layer.items():
        targets.update(_in_order(path, layers[path], found))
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


def _leftovers(layout: Layout, matrix: Matrix, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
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

    def read(
        self, layout: Layout, name: str, shape: tuple[int, ...], device: Any
    ) -> tuple[Matrix, Stored]:
        if self.scheme.layout_of(name) != layout:
            raise kbit.UnsupportedError(
                f"{name} is in another format than its layer's first expert"
            )
        stored = self.checkpoint.tensors
        suffixes = [end for end in (layout.codes, *layout.others) if name + end in stored]
        tensors = {end: stored.pop(name + end)[...].to(device) for end in suffixes}
        matrix = layout.read(Stored(name, tensors))
        if matrix.shape != shape:
            raise wrong_shape(name, matrix.shape, shape)
        self.read_modules.add(name)
        return matrix, Stored(name, _leftovers(layout, matrix, tensors))

    def weight(self, target: str, names: list[str], shape: tuple[int, ...]) -> PackedWeight:
        device = torch.device(get_device(self.config.device_map, target, valid_torch_device=True))
        place_of(torch.empty(0, device=device).device)
        is_joined = len(shape) == 3 and _EXPERT.fullmatch(names[0])
        piece = (shape[0] * shape[1] // len(names), shape[2]) if is_joined else shape
        layout = self.scheme.layout_of(names[0])
        pieces, modules = zip(*(self.read(layout, it, piece, device) for it in names), strict=True)
        weight = PackedWeight(join(target, list(pieces), shape[0]) if is_joined else pieces[0])
        weight._origin, weight._is_hf_initialized = Origin(layout, list(modules)), True
        path = target if len(shape) == 3 else target.removesuffix("weight") + "packed"
        self.loaded.update(f"{path}.{part}" for part in weight.state_dict())
        if get_device(self.config.device_map, target) == "disk":
            folder = self.config.disk_offload_folder
            self.index = offload_weight(weight.codes.data, path + ".codes", folder, self.index)
        return weight

    def load(self, model: Any) -> None:
        names = packed_modules(self.scheme, self.checkpoint.tensors)
        targets = targets_of(model, self.checkpoint, names)
        for path, experts in dense_experts(model).items():
            stacks = {name: f"{path}.{name}" for name in projections(experts)}
            if not any(stack in targets for stack in stacks.values()):
                continue
            weights = {}
            for name, stack in stacks.items():
                if stack not in targets:
                    raise missing(f"packed {stack}")
                shape = len(getattr(experts, name)), *matrix_shape(experts, name)
                weights[name] = self.weight(stack, targets.pop(stack), shape)
            install(experts, weights)
            experts._is_hf_initialized = True
        for target, names in targets.items():
            linear = model.get_submodule(target.rpartition(".")[0])
            pack_linear(linear, self.weight(target, names, tuple(linear.weight.shape)))
            linear._is_hf_initialized = True
            del self.checkpoint.expected[target]
            if model.all_tied_weights_keys.pop(target, None):
                model.config.get_text_config(decoder=True).tie_word_embeddings = False
            if linear.bias is None:
                self.drop_zero_bias(names[0] + ".bias")

    def drop_zero_bias(self, key: str) -> None:
        """AutoGPTQ gave every layer a bias."""
        if key in self.checkpoint.tensors and not self.checkpoint.read(key).any():
            del self.checkpoint.tensors[key]

    def refuse_the_unread(self) -> None:
        """transformers would cast codes to floats, and pass over a tensor that changes a module."""
        checkpoint = self.checkpoint
        for key, tensor in checkpoint.tensors.items():
            dtype = str(tensor.dtype) if isinstance(tensor, Tensor) else tensor.get_dtype()
            is_beside = key.rpartition(".")[0] in self.read_modules
            if checkpoint.is_wanted(key):
                is_refused = dtype.startswith(_CODE_TYPES)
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
        layers = dense_experts(model)
        for name in sorted(info.missing_keys):
            # Nothing would initialize the bias of a packed module, and experts must not be random.
            path = name.rpartition(".")[0]
            if path in layers or getattr(model.get_submodule(path), "_is_hf_initialized", False):
                raise missing(name)
        return info, index

    return load
