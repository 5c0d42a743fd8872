"""Finds each layer's experts among a checkpoint's tensors, and checks that they are all there."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import core_model_loading

import kbit
from kbit.torch._expert_forward import projections
from kbit.transformers._moe import modules

ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
EXPERT_KEY = re.compile(
    r"(?P<prefix>.+)\.(?P<expert>[0-9]{1,9})\.(?P<name>(?:gate|up|gate_up|down)_proj|w[123])"
    rf"\.weight(?P<suffix>{'|'.join(map(re.escape, modules.SUFFIXES))}|)"
)


def shape_of(stored: Any) -> tuple[int, ...]:
    """Of a tensor, or of one that safetensors has yet to read."""
    return tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())


def type_of(stored: Any) -> str:
    """As PyTorch or safetensors spells it."""
    return str(stored.dtype) if isinstance(stored, Tensor) else stored.get_dtype()


def matrix_shape(experts: nn.Module, projection: str, pieces: int = 1) -> tuple[int, int]:
    """[out, in] of one expert, or of one of the pieces that it is stored in."""
    weight = getattr(experts, projection)
    _, n, k = weight.shape
    if experts.is_transposed and isinstance(weight, Tensor):
        n, k = k, n
    return n // pieces, k


def roles_of(experts: nn.Module, projection: str) -> tuple[str, ...]:
    """The modules that hold one expert of it. Interleaved gate and up rows stay together."""
    apart = projection == "gate_up_proj" and getattr(experts, "is_concatenated", True)
    return ("gate_proj", "up_proj") if apart else (projection,)


class Checkpoint:
    """The tensors that transformers is about to load, and its rules for their names."""

    def __init__(self, model: Any, tensors: Mapping[str, Any], rules: list[Any]) -> None:
        self.tensors = dict(tensors)
        self.expected = model.state_dict()
        self._prefix = model.base_model_prefix
        self._renamings = [r for r in rules if isinstance(r, core_model_loading.WeightRenaming)]
        self._converters = [r for r in rules if isinstance(r, core_model_loading.WeightConverter)]

    def name_in_model(self, key: str) -> str:
        rename = core_model_loading.rename_source_key
        name = rename(key, self._renamings, [], self._prefix, self.expected)[0]
        return key if name not in self.expected and key in self.expected else name

    def is_wanted(self, key: str) -> bool:
        """Whether transformers would put it into the model, alone or with others."""
        rules = self._renamings, self._converters, self._prefix, self.expected
        name = core_model_loading.rename_source_key(key, *rules)[0]
        return name in self.expected or key in self.expected

    def converter_of(self, key: str) -> Any:
        key = core_model_loading.rename_source_key(key, self._renamings, [])[0]
        return next((rule for rule in self._converters if rule.rename_source_key(key)[1]), None)

    def turns(self, key: str, shape: tuple[int, ...]) -> bool | None:
        """Whether transformers transposes a stack to give it that shape. None if it does more."""
        steps = getattr(self.converter_of(key), "operations", [])
        # The quantizer's own step matches any name with "weight" in it.
        steps = [step for step in steps if not hasattr(step, "hf_quantizer")]
        if len(steps) == 1 and isinstance(steps[0], core_model_loading.Transpose):
            return not steps[0].check_dims or shape_of(self.tensors[key]) != shape
        return None if steps else False

    def read(self, key: str) -> Tensor:
        return self.tensors[key][...]

    def read_module(self, key: str, shape: tuple[int, ...]) -> Tensor | kbit.Weight4:
        if not self.is_4bit(key):
            return self.read(key)
        suffixes = (suffix for suffix in ("", *modules.SUFFIXES) if key + suffix in self.tensors)
        return modules.read(key, {suffix: self.read(key + suffix) for suffix in suffixes}, shape)

    def is_4bit(self, key: str) -> bool:
        return any(key + suffix in self.tensors for suffix in modules.SUFFIXES)

    def drop(self, key: str) -> None:
        for suffix in ("", *modules.SUFFIXES):
            self.tensors.pop(key + suffix, None)


class Source:
    """Where one projection of one layer's experts is stored."""

    def __init__(self, checkpoint: Checkpoint, experts: nn.Module, projection: str) -> None:
        self.checkpoint, self.experts, self.projection = checkpoint, experts, projection
        self.count: int = getattr(experts, projection).shape[0]
        self.keys: list[str] = []
        """A module for each piece of each expert, or one fused tensor. None if transformers has to
        assemble the stack by rules of its own."""
        self.pieces = len(roles_of(experts, projection))
        self._is_fused = self._is_transposed = False

    def _check_dense(self, key: str, shape: tuple[int, ...]) -> None:
        stored = self.checkpoint.tensors[key]
        if shape_of(stored) != shape:
            raise modules.wrong_shape(key, shape_of(stored), shape)

    def take_modules(self, prefix: str, found: Mapping[tuple[int, str], str]) -> None:
        """`found` has the key of each (expert, role)."""
        whole = any(role == self.projection for _, role in found)
        roles = (self.projection,) if whole else roles_of(self.experts, self.projection)
        numbered = any(not key.endswith("_proj.weight") for key in found.values())
        spelling = {role: name for name, role in ROLES.items()} if numbered else {}
        self.pieces = len(roles)
        for expert in range(self.count):
            for role in roles:
                key = found.get(
                    (expert, role), f"{prefix}.{expert}.{spelling.get(role, role)}.weight"
                )
                if key not in self.checkpoint.tensors:
                    raise modules.missing(key)
                if not self.checkpoint.is_4bit(key):
                    self._check_dense(key, matrix_shape(self.experts, self.projection, self.pieces))
                self.keys.append(key)

    def take_fused(self, key: str) -> None:
        shape = tuple(getattr(self.experts, self.projection).shape)
        if (turns := self.checkpoint.turns(key, shape)) is None:
            return
        self._check_dense(key, (shape[0], shape[2], shape[1]) if turns else shape)
        self.keys, self._is_fused = [key], True
        self._is_transposed = turns != self.experts.is_transposed

    def matrices(self) -> Iterator[tuple[str, Tensor | kbit.Weight4]]:
        """Each piece of each expert in turn, as [out, in], with a name for errors."""
        shape = matrix_shape(self.experts, self.projection, self.pieces)
        if not self._is_fused:
            for key in self.keys:
                yield key, self.checkpoint.read_module(key, shape)
            return
        for expert, matrix in enumerate(self.checkpoint.read(self.keys[0])):
            for piece in (matrix.T if self._is_transposed else matrix).chunk(self.pieces):
                yield f"expert {expert} of {self.keys[0]}", piece


def find_sources(
    checkpoint: Checkpoint, layers: Mapping[str, nn.Module]
) -> dict[str, list[Source]]:
    """Raises for an expert that is missing, extra, or dense and of the wrong shape."""

    @functools.cache
    def layer_of(prefix: str) -> str:
        return checkpoint.name_in_model(prefix + ".down_proj").removesuffix(".down_proj")

    found: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    prefixes, fused = {}, {}
    for key, stored in checkpoint.tensors.items():
        if (match := EXPERT_KEY.fullmatch(key)) and (path := layer_of(match["prefix"])) in layers:
            expert, count = int(match["expert"]), layers[path].down_proj.shape[0]
            if expert >= count:
                raise kbit.ArgumentError(f"the checkpoint has {key}; the model has {count} experts")
            place = expert, ROLES.get(match["name"], match["name"])
            found[path][place] = key.removesuffix(match["suffix"])
            prefixes[path] = match["prefix"]
        elif not match and len(shape_of(stored)) == 3:
            fused[checkpoint.name_in_model(key)] = key

    sources = {}
    for path, experts in layers.items():
        sources[path] = [Source(checkpoint, experts, name) for name in projections(experts)]
        for source in sources[path]:
            if (name := f"{path}.{source.projection}") in fused:
                source.take_fused(fused[name])
            elif path in found:
                source.take_modules(prefixes[path], found[path])
    return sources
