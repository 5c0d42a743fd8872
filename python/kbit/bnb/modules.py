"""Moving, casting and loading bitsandbytes' layers, whose scales are no parameters or buffers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.functional import QuantState
from bitsandbytes.nn import Int8Params, Params4bit
from torch import Tensor

from kbit._types import blocks_of

LOAD_PARAMETERS = (
    "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"
)
Method = Callable[..., Any]


def wrap_state_to(original: Method) -> Method:
    def to(self: Any, device: Any) -> Any:
        """Offloading brings back only the codes from the meta device, so the scales wait here."""
        is_meta = isinstance(device, str | torch.device) and str(device).startswith("meta")
        return original(self, "cpu" if is_meta and not self.absmax.is_meta else device)

    return to


def _keeping_type(fn: Method, codes: Tensor) -> Method:
    def convert(tensor: Tensor) -> Any:
        result = fn(tensor)
        if tensor is codes and result.dtype != tensor.dtype:
            return tensor.to(result.device)
        return result

    return convert


def _state_of(layer: Any) -> Any:
    """A layer keeps a spare reference, for when sharding has made its weight a plain parameter."""
    weight = layer._parameters.get("weight")
    state = getattr(weight, "quant_state", None)
    is_packed = weight is not None and (weight.dim() < 2 or weight.shape[1] == 1)
    return getattr(layer, "quant_state", None) if state is None and is_packed else state


def wrap_apply4(original: Method) -> Method:
    def _apply(self: Any, fn: Method, recurse: bool = True) -> Any:
        if _state_of(self) is None:
            return original(self, fn, recurse)
        before = self._parameters["weight"].device
        result = original(self, _keeping_type(fn, self._parameters["weight"]), recurse)
        state, after = _state_of(self), self._parameters["weight"].device
        if getattr(self, "quant_state", None) is not None:
            self.quant_state = state
        if after != before and state is not None and not state.absmax.is_meta:
            state.to(after)
        return result

    return _apply


def wrap_restore4(original: Method) -> Method:
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        """A deep copy would get a second state as its spare, which then goes stale."""
        original(self, state)
        own = getattr(self._parameters.get("weight"), "quant_state", None)
        if own is not None and getattr(self, "quant_state", None) is not None:
            self.quant_state = own

    return __setstate__


def wrap_apply8(original: Method) -> Method:
    def _apply(self: Any, fn: Method, recurse: bool = True) -> Any:
        before = self._parameters.get("weight")
        if before is None or before.dtype != torch.int8:
            return original(self, fn, recurse)
        result = original(self, _keeping_type(fn, before), recurse)
        weight = self._parameters["weight"]
        # The first forward pass hands both from the weight to the state.
        for owner in (weight, self.state):
            codes, scales = getattr(owner, "CB", None), getattr(owner, "SCB", None)
            if codes is not None and codes.device != weight.device and type(weight.data) is Tensor:
                owner.CB = weight.data
            if scales is not None and not (scales.is_meta or weight.is_meta):
                owner.SCB = scales.to(weight.device)
        return result

    return _apply


APPLY_WRAPPERS = wrap_apply4, wrap_apply4, wrap_apply8


def _tensors(state: Any) -> list[Tensor]:
    nested = [state.offset, state.state2.absmax, state.state2.code] if state.nested else []
    return [state.absmax, state.code, *nested]


def _layout(state: Any) -> list[Any]:
    tensors = [(it.shape, it.dtype, it.device) for it in _tensors(state) if torch.is_tensor(it)]
    return [state.quant_type, state.blocksize, state.shape, *tensors]


def _saved_state(layer: Any, stats: dict[str, Any], codes: Tensor, device: torch.device) -> Any:
    state = QuantState.from_dict(stats, device)
    shape = layer.out_features, layer.in_features
    if tuple(state.shape) != shape or 2 * codes.nbytes < shape[0] * shape[1]:
        found = f"{codes.nbytes} bytes for the shape {list(state.shape)}"
        raise ValueError(f"it has {found}, but the layer's shape is {list(shape)}")
    blocks = blocks_of(shape[0] * shape[1], state.blocksize)
    if state.absmax.numel() != blocks or state.absmax.is_floating_point() == state.nested:
        raise ValueError("its scales do not fit its codes")
    return state


def _take_state(layer: Any, state: Any, assign: bool) -> None:
    weight = layer.weight
    old = _state_of(layer)
    if not assign and old is not None and _layout(old) == _layout(state):
        # In place, as for any parameter, so that a captured graph sees the new values.
        for target, source in zip(_tensors(old), _tensors(state), strict=True):
            target.copy_(source)
        old.dtype, state = state.dtype, old
    elif not assign:
        state = copy.deepcopy(state)
    layer.quant_state = state
    if hasattr(weight, "quant_state"):
        weight.quant_state, weight.bnb_quantized = state, True
        weight.blocksize, weight.quant_type = state.blocksize, state.quant_type
        weight.compress_statistics = state.nested
        layer.quant_storage = weight.quant_storage = weight.dtype


def _fitted(weight: Tensor, codes: Tensor) -> Tensor:
    """The saved bytes, in the weight's storage type if it has one, after making room for them."""
    if getattr(weight, "bnb_quantized", True) and weight.nbytes == codes.nbytes:
        return codes.flatten().view(weight.dtype).view(weight.shape)
    weight.requires_grad_(False).data = torch.empty_like(codes, device=weight.device)
    return codes


def wrap_load4(original: Method) -> Method:
    def load(self: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> Any:
        key, weight, errors = prefix + "weight", self._parameters.get("weight"), rest[-1]
        names = [name for name in state_dict if name.startswith(key + ".")]
        assign = metadata.get("assign_to_params_buffers", False)
        if weight is None or key not in state_dict or not names or (weight.is_meta and not assign):
            return original(self, state_dict, prefix, metadata, *rest)
        # The caller's dictionary stays whole.
        state_dict = dict(state_dict)
        stats = {name.removeprefix(key + "."): state_dict.pop(name) for name in names}
        codes = state_dict[key].detach()
        try:
            state = _saved_state(self, stats, codes, (codes if assign else weight).device)
        except (AssertionError, KeyError, ValueError) as error:
            errors.append(f"cannot load the 4-bit weight {key}: {error!r}")
            return None
        # Unpickling leaves a plain parameter. A sharded one is left to its own way of loading.
        is_whole = type(weight.data) is Tensor and type(codes.data) is Tensor
        if is_whole and not assign:
            state_dict[key] = _fitted(weight, codes)
        elif is_whole:
            # PyTorch compares the shapes before it assigns.
            self.weight = state_dict[key] = Params4bit(codes, module=self)
        failures = len(errors)
        result = original(self, state_dict, prefix, metadata, *rest)
        if len(errors) == failures:
            with torch.no_grad():
                _take_state(self, state, assign)
        return result

    return load


def wrap_load8(original: Method) -> Method:
    def load(self: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> Any:
        """bitsandbytes looks for the scales on the weight, which loses them in a forward pass."""
        weight, state = self._parameters.get("weight"), self.state
        codes, scales = state_dict.get(prefix + "weight"), state_dict.get(prefix + "SCB")
        if hasattr(weight, "SCB") and not state.has_fp16_weights and scales is not None:
            if codes is not None and metadata.get("assign_to_params_buffers"):
                room = torch.empty_like(scales)
                assigned = Int8Params(codes, requires_grad=False, CB=codes, SCB=room)
                state_dict = {**state_dict, prefix + "weight": assigned}
            elif weight.SCB is None and state.SCB is not None:
                weight.CB, weight.SCB = weight.data, state.SCB
        return original(self, state_dict, prefix, metadata, *rest)

    return load
