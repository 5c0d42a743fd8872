"""Which layouts a quantization_config describes. A variant that none covers is named."""

import re
from collections.abc import Callable
from typing import Any

from kbit.transformers._packed import layouts

Config = dict[str, Any]
_MOST_GROUP = 1 << 24
_STACKS = r"re:.*\.experts\.(gate_up|up|down)_proj$"
# Those of compressed-tensors, with the types of weights that each may hold.
_FORMATS = {
    "pack-quantized": ("int",),
    "int-quantized": ("int",),
    "float-quantized": ("float",),
    "naive-quantized": ("int", "float"),
    "mxfp4-pack-quantized": ("float",),
    "nvfp4-pack-quantized": ("float",),
}


class NotCovered(Exception):
    pass


def _one_of(config: Config, key: str, *values: object, default: object = None) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in values:
        raise NotCovered(f"its {key} is {value!r}")
    return value


def _without(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise NotCovered(f"it has {key}")


def _size(key: str, value: object, multiple: int = 1) -> int:
    if type(value) is not int or not 0 < value <= _MOST_GROUP or value % multiple:
        raise NotCovered(f"its {key} is {value!r}")
    return value


def _block(config: Config, key: str) -> tuple[int, int]:
    block = config.get(key)
    if not isinstance(block, list | tuple) or len(block) != 2:
        raise NotCovered(f"its {key} is {block!r}")
    return _size(key, block[0]), _size(key, block[1])


def _groups(config: Config) -> list[Config]:
    groups = config.get("config_groups")
    found = list(groups.values()) if isinstance(groups, dict) else []
    return [group for group in found if isinstance(group, dict)]


def _targets(group: Config) -> list[str]:
    targets = group.get("targets")
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise NotCovered(f"its targets are {targets!r}")
    for pattern in (target[3:] for target in targets if target.startswith("re:")):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError):
            raise NotCovered(f"its target {pattern!r} is no regular expression") from None
    return targets


def _compressed_tensors(config: Config) -> layouts.Layout | layouts.Scheme:
    _without(config, "transform_config", "kv_cache_scheme")
    if isinstance(sparsity := config.get("sparsity_config"), dict):
        _one_of(sparsity, "format", "dense", None)
    _one_of(config, "quantization_status", "compressed", "frozen", None)
    groups = _groups(config)
    if not groups or not all(isinstance(group.get("weights"), dict) for group in groups):
        raise NotCovered("it does not have weights in each of its config_groups")
    found = [_group_layout(group, config.get("format")) for group in groups]
    if len(found) == 1:
        return found[0]
    pairs = zip(groups, found, strict=True)
    return layouts.Scheme({target: it for group, it in pairs for target in _targets(group)})


def _packed_integers(weights: Config) -> layouts.Layout:
    bits = _one_of(weights, "num_bits", 4, 8)
    strategy = _one_of(weights, "strategy", "group", "channel", "tensor")
    needs_symmetry = bits == 8 or strategy == "tensor"
    is_symmetric = _one_of(weights, "symmetric", True, needs_symmetry, default=True)
    group = _size("group_size", weights.get("group_size")) if strategy == "group" else None
    return layouts.PackedIntegers(int(bits), group, is_symmetric, strategy == "tensor")


def _group_layout(group: Config, usual_format: object) -> layouts.Layout:
    weights = group["weights"]
    format = _one_of(group, "format", *_FORMATS, default=usual_format)
    is_integer = _one_of(weights, "type", *_FORMATS[format]) == "int"
    with_g_idx = (True, "group", "dynamic") if format == "pack-quantized" else ()
    _one_of(weights, "actorder", None, False, "weight", "static", *with_g_idx)
    if format == "pack-quantized":
        return _packed_integers(weights)
    _one_of(weights, "symmetric", True, None)
    _one_of(weights, "num_bits", 4 if "fp4" in format else 8)
    if format == "mxfp4-pack-quantized":
        _one_of(weights, "group_size", 32)
        return layouts.Mxfp4()
    if format == "nvfp4-pack-quantized":
        _one_of(weights, "group_size", 16)
        return layouts.Nvfp4(".weight_packed", ".weight_global_scale", divides=True)
    strategy = _one_of(weights, "strategy", "tensor", "channel", "group", "block")
    block = _block(weights, "block_structure") if strategy == "block" else None
    if strategy == "group":
        block = 1, _size("group_size", weights.get("group_size"))
    return layouts.Bytes("int8" if is_integer else "fp8", block)


def _fp8(config: Config) -> layouts.Scheme:
    _without(config, "kv_cache_scheme")
    _one_of(config, "fmt", "e4m3", None)
    _one_of(config, "scale_fmt", "float", "ue8m0", None)
    _one_of(config, "expert_dtype", "fp8", None)
    by_block = config.get("weight_block_size") is not None
    block = _block(config, "weight_block_size") if by_block else None
    return layouts.Scheme(
        {layouts.ANY_LINEAR: layouts.Bytes("fp8", block), _STACKS: layouts.Fp8Stack(block)}
    )


def _modelopt(config: Config) -> layouts.Layout:
    _without(config, "kv_cache_scheme", "kv_cache_quant_algo", "pre_quant_scale")
    _one_of(config, "quant_algo", "nvfp4")
    _one_of(config, "group_size", 16, None)
    return layouts.Nvfp4(".weight", ".weight_scale_2", divides=False)


def _group_or_row(config: Config, multiple: int = 1) -> int | None:
    size = config.get("group_size")
    return None if size == -1 else _size("group_size", size, multiple)


def _gptq(config: Config) -> layouts.Layout:
    _without(config, "dynamic", "is_marlin_format", "rotation", "adapter")
    _one_of(config, "bits", 4)
    keys = "checkpoint_format", "format"
    versions = {_one_of(config, key, "gptq", "gptq_v2", None) for key in keys} - {None}
    if len(versions) > 1:
        raise NotCovered("its checkpoint_format is not its format")
    offset = 0 if "gptq_v2" in versions else layouts.ONE_IN_EACH_NIBBLE
    return layouts.Gptq(_group_or_row(config), offset)


def _awq(config: Config) -> layouts.Layout:
    _without(config, "dynamic", "rotation")
    _one_of(config, "bits", 4)
    _one_of(config, "zero_point", True, None)
    for key in ("version", "checkpoint_format", "format"):
        _one_of(config, key, "gemm", None)
    return layouts.Awq(_group_or_row(config, multiple=2))


METHODS: dict[str, Callable[[Config], layouts.Layout | layouts.Scheme]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": lambda _: layouts.Mxfp4Stack(),
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}


def scheme_of(config: Config) -> layouts.Scheme:
    """Raises NotCovered."""
    _without(config, "dequantize")
    found = METHODS[config["quant_method"]](config)
    return (
        found if isinstance(found, layouts.Scheme) else layouts.Scheme({layouts.ANY_LINEAR: found})
    )


def quantizes_activations(config: Config) -> bool:
    in_groups = any(group.get("input_activations") for group in _groups(config))
    return in_groups or bool(config.get("activation_scheme"))
