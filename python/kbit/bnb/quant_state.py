"""The codebooks of a 4-bit QuantState.

A graph capture cannot read a tensor, so they are read when a state is made, moved or unpickled.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kbit
from kbit._blockwise import CODEBOOK4_SIZE, NESTED_BLOCK, TYPES4
from kbit._devices import standard_name
from kbit._frameworks.pytorch import codebook_content, forget_content, note_copy
from kbit.bnb import status
from kbit.torch._ops import needs_dispatcher
from kbit.torch._stored import decode_by_look_up, stored_weight

QuantState = Any

# Until a state with its own 16 values has been seen, one that cannot be read counts as standard.
_any_own_map = False


def _content(values: Any) -> bytes | None:
    if not isinstance(values, Tensor) or needs_dispatcher(values):
        return None
    return codebook_content(values) if values.device.type in status.devices else None


def own_map(state: QuantState) -> Tensor | None:
    """The state's quant_map, unless that is the standard one of its type."""
    global _any_own_map
    code = state.code
    if not isinstance(code, Tensor) or code.numel() != CODEBOOK4_SIZE or code.is_meta:
        return None
    if (content := _content(code)) is None:
        return code if _any_own_map else None
    if standard_name(content) == state.quant_type:
        return None
    _any_own_map = True
    return code


def is_repacked(state: QuantState) -> bool:
    """For bitsandbytes' AVX-512 kernel. getattr would raise and catch, which is slow."""
    return bool(state.__dict__.get("packing_format_for_cpu"))


def is_known(state: QuantState) -> bool:
    """Whether kbit's ops take its layout."""
    if state.quant_type not in TYPES4 or is_repacked(state):
        return False
    return not state.nested or (state.state2.blocksize == NESTED_BLOCK and not state.state2.nested)


def parts_of(codes: Tensor, state: QuantState) -> tuple[Any, ...]:
    """The arguments of stored_weight."""
    layout, code = (state.blocksize, state.quant_type), own_map(state)
    if code is not None:
        code = code.to(codes.device)
    if not state.nested:
        return codes, state.shape, state.absmax, *layout, None, None, None, code
    inner, offset = state.state2, state.offset
    if not isinstance(offset, Tensor):
        offset = torch.full((), offset, dtype=torch.float32, device=codes.device)
    return codes, state.shape, inner.absmax, *layout, state.absmax, inner.code, offset, code


def _read(state: QuantState) -> None:
    """Only standard values are remembered. Others may be a placeholder's, which a broadcast or
    PyTorch's legacy file format will fill without a change of version."""
    if torch.compiler.is_compiling() or getattr(state, "quant_type", None) not in TYPES4:
        return
    if own_map(state) is not None:
        forget_content(state.code)
    content = _content(state.state2.code) if state.nested else None
    if content and standard_name(content) != "dynamic_signed":
        forget_content(state.state2.code)


def then_read(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: QuantState, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _read(self)
        return result

    return method


def restore(self: QuantState, attributes: dict[str, Any]) -> None:
    self.__dict__.update(attributes)
    _read(self)


def deep_copy(self: QuantState, memo: dict[int, Any]) -> QuantState:
    """Embedding4bit copies its state in each forward pass, which must not wait for the device."""
    result: QuantState = object.__new__(type(self))
    memo[id(self)] = result
    result.__dict__.update(copy.deepcopy(vars(self), memo))
    note_copy(self.code, result.code)
    return result


def wrap_dequantize(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def dequantize_4bit(
        A: Tensor,
        quant_state: QuantState = None,
        absmax: Tensor | None = None,
        out: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """The operator has no argument for a quant_map."""
        state = quant_state
        served = state is not None and A.device.type in status.devices and is_known(state)
        if not served or (code := own_map(state)) is None:
            return original(A, state, absmax, out, *args, **kwargs)
        weight = stored_weight(*parts_of(A, state))
        codebooks = (code, state.state2.code) if state.nested else (code,)
        if all(_content(values) is not None for values in codebooks):
            result: Tensor = kbit.dequantize4(weight, state.dtype, out=out)
        else:
            result = decode_by_look_up(weight, state.dtype)
            result = result if out is None else out.copy_(result)
        # Transposed codes stand for the transposed weight.
        return result.t() if A.shape[0] == 1 else result

    return dequantize_4bit
