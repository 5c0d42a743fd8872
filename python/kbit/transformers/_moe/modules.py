"""One 4-bit matrix as the tensors of a bitsandbytes module, by what follows `weight` in a name."""

import functools
import json
from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

import kbit
from kbit._blockwise import BLOCK_SIZES4, NESTED_BLOCK
from kbit._types import FLOATS, blocks_of

STATE = ".quant_state.bitsandbytes__"
TYPES = ("nf4", "fp4")
SUFFIXES = (
    *(STATE + name for name in TYPES),
    ".absmax",
    ".quant_map",
    ".nested_absmax",
    ".nested_quant_map",
)
_MOST_STATE_BYTES = 512


@functools.cache
def table(name: str) -> Tensor:
    return torch.tensor(kbit.codebook(name), dtype=torch.float32, device="cpu")


def _state(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    found = [tensors[STATE + type] for type in TYPES if STATE + type in tensors]
    if len(found) != 1:
        raise kbit.ArgumentError(f"{name} needs one quant_state; the checkpoint has {len(found)}")
    try:
        if found[0].numel() > _MOST_STATE_BYTES:
            raise ValueError(f"it is longer than {_MOST_STATE_BYTES} bytes")
        state = json.loads(bytes(found[0].tolist()))
        allowed = {"quant_type": TYPES, "blocksize": BLOCK_SIZES4, "dtype": FLOATS}
        if ".nested_absmax" in tensors or "nested_offset" in state:
            allowed["nested_blocksize"] = (NESTED_BLOCK,)
            state["nested_offset"] = float(state["nested_offset"])
        for key, values in allowed.items():
            if state[key] not in values:
                raise ValueError(f"its {key} is {state[key]!r}")
        state["shape"] = tuple(map(int, state["shape"]))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise kbit.ArgumentError(f"the quant_state of {name} is not usable: {cause}") from None
    return state


def read(name: str, tensors: Mapping[str, Tensor], shape: tuple[int, ...]) -> kbit.Weight4:
    """Checks every part against the shape that the model needs."""
    state = _state(name, tensors)
    if state["shape"] != shape:
        raise wrong_shape(name, state["shape"], shape)

    def part(suffix: str, dtype: torch.dtype, size: int) -> Tensor:
        if suffix not in tensors:
            raise missing(name + suffix)
        tensor = tensors[suffix].flatten()
        # The codes may be typed as floats, for FSDP.
        tensor = tensor if suffix else tensor.view(torch.uint8)
        if (tensor.dtype, tensor.numel()) != (dtype, size):
            raise kbit.ArgumentError(
                f"{name}{suffix} has {tensor.numel()} of {tensor.dtype}; it needs {size} of {dtype}"
            )
        return tensor

    weight = kbit.Weight4(
        codes=part("", torch.uint8, blocks_of(prod(shape), 2)),
        shape=shape,
        type=state["quant_type"],
        block_size=int(state["blocksize"]),
        dtype=state["dtype"],
    )
    blocks = blocks_of(prod(shape), weight.block_size)
    if "nested_offset" not in state:
        weight.absmax = part(".absmax", torch.float32, blocks)
        return weight
    weight.scale_codes = part(".absmax", torch.uint8, blocks)
    weight.nested_absmax = part(".nested_absmax", torch.float32, blocks_of(blocks, NESTED_BLOCK))
    weight.nested_offset = torch.tensor(state["nested_offset"], dtype=torch.float32, device="cpu")
    codebook = part(".nested_quant_map", torch.float32, len(table("dynamic_signed")))
    if not torch.equal(codebook.cpu(), table("dynamic_signed")):
        weight.nested_codebook = codebook
    return weight


def write(weight: Any) -> dict[str, Tensor]:
    """No two tensors share memory, as safetensors demands."""
    state = {"quant_type": weight.type, "blocksize": weight.block_size, "dtype": weight.dtype}
    state["shape"] = list(weight.shape)
    tensors = {"": weight.codes[:, None], ".absmax": weight.absmax}
    tensors[".quant_map"] = table(weight.type)
    if weight.absmax is None:
        state.update(nested_blocksize=NESTED_BLOCK, nested_dtype="float32")
        state["nested_offset"] = float(weight.nested_offset)
        tensors[".absmax"], tensors[".nested_absmax"] = weight.scale_codes, weight.nested_absmax
        tensors[".nested_quant_map"] = table("dynamic_signed")
    text = bytearray(json.dumps(state).encode())
    tensors[STATE + weight.type] = torch.frombuffer(text, dtype=torch.uint8)
    return {suffix: tensor.to("cpu", copy=True) for suffix, tensor in tensors.items()}


def plain_scales(weight: Any) -> Tensor:
    """The scales that the kernels decode from nested ones, bit for bit."""
    if weight.absmax is not None:
        return weight.absmax
    nested = weight.scale_codes, weight.nested_absmax, NESTED_BLOCK, weight.nested_codebook
    return kbit.dequantize8(*nested) + weight.nested_offset


def missing(name: str) -> kbit.ArgumentError:
    return kbit.ArgumentError(f"the checkpoint has no {name}")


def wrong_shape(name: str, found: Any, needed: Any) -> kbit.ArgumentError:
    return kbit.ArgumentError(f"{name} has shape {list(found)}; the model needs {list(needed)}")
