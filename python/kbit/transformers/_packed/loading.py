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
from kbit.torch._packed_layers import Matrix, PackedWeight, pack_linear
from kbit.torch._packed_ops import holds_nibbles
from kbit.transformers._moe.modules import missing, wrong_shape
from kbit.transformers._moe.sources import ROLES, Checkpoint, matrix_shape, roles_of
from kbit.transformers._packed.layouts import Layout, Stored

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
    """Those that the weight was joined from, in order, on the host and without their codes."""


def packed_modules(layout: Layout, keys: Any) -> dict[str, list[str]]:
    """The suffixes of each module that has a tensor which a dense one would not have."""
    telling = {layout.codes, *layout.others} - {".weight"}
    names = {key.removesuffix(end) for key in keys for end in telling if key.endswith(end)}
    suffixes = layout.codes, *layout.others
    return {name: [end for end in suffixes if name + end in keys] for name in sorted(names)}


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

    def stacked(parts: list[Any], blank: Callable[[], Tensor]) -> Any:
        if all(part is None for part in parts):
            return None
        return torch.stack([blank() if part is None else part for part in parts])

    def rows(field: str) -> Any:
        parts = [getattr(piece, field) for piece in pieces]
        joined = stacked(parts, lambda: torch.zeros_like(first.scales, dtype=torch.int8))
        return None if joined is None else joined.unflatten(0, (count, each)).flatten(1, 2)

    inputs = 2 * first.codes.shape[1]
    orders = stacked([p.order for p in pieces], lambda: torch.arange(inputs).to(first.codes.device))
    if orders is not None:
        orders = orders.unflatten(0, (count, each))
        if (orders != orders[:, :1]).any():
            raise kbit.UnsupportedError(f"gate and up of {name} differ in g_idx; {_REMEDY}")
        orders = orders[:, 0].contiguous()
    return Matrix(first.type, rows("codes"), rows("scales"), rows("zeros"), orders, rows("factors"))


class _Loader:
    def __init__(self, layout: Layout, checkpoint: Checkpoint, config: Any, index: Any) -> None:
        self.layout, self.checkpoint, self.config, self.index = layout, checkpoint, config, index
        self.suffixes = packed_modules(layout, checkpoint.tensors)
        self.read_modules: set[str] = set()
        self.loaded: set[str] = set()
        """Keys of the model's state dict."""

    def read(self, name: str, shape: tuple[int, ...], device: Any) -> tuple[Matrix, Stored]:
        tensors = {end: self.checkpoint.tensors.pop(name + end)[...] for end in self.suffixes[name]}
        matrix = self.layout.read(Stored(name, {end: t.to(device) for end, t in tensors.items()}))
        *rows, row_bytes = matrix.codes.shape
        if (found := (*rows, row_bytes * (2 if holds_nibbles(matrix.type) else 1))) != shape:
            raise wrong_shape(name, found, shape)
        del tensors[self.layout.codes]
        self.read_modules.add(name)
        return matrix, Stored(name, {end: tensor.cpu() for end, tensor in tensors.items()})

    def weight(self, target: str, names: list[str], shape: tuple[int, ...]) -> PackedWeight:
        device = torch.device(get_device(self.config.device_map, target, valid_torch_device=True))
        place_of(torch.empty(0, device=device).device)
        is_joined = len(shape) == 3 and _EXPERT.fullmatch(names[0])
        piece = (shape[0] * shape[1] // len(names), shape[2]) if is_joined else shape
        pieces, modules = zip(*(self.read(name, piece, device) for name in names), strict=True)
        weight = PackedWeight(join(target, list(pieces), shape[0]) if is_joined else pieces[0])
        weight._origin, weight._is_hf_initialized = Origin(self.layout, list(modules)), True
        path = target if len(shape) == 3 else target.removesuffix("weight") + "packed"
        self.loaded.update(f"{path}.{part}" for part in weight.state_dict())
        if get_device(self.config.device_map, target) == "disk":
            folder = self.config.disk_offload_folder
            self.index = offload_weight(weight.codes.data, path + ".codes", folder, self.index)
        return weight

    def load(self, model: Any) -> None:
        targets = targets_of(model, self.checkpoint, self.suffixes)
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
        layout = getattr(load_config.hf_quantizer, "packed_layout", None)
        # The model has its quantizer when it is an adapter that is being loaded.
        if layout is None or hasattr(model, "hf_quantizer"):
            return original(model, state_dict, load_config, disk_offload_index)
        checkpoint = Checkpoint(model, state_dict, load_config.weight_mapping or [])
        loader = _Loader(layout, checkpoint, load_config, disk_offload_index)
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
