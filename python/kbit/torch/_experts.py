"""transformers' fused mixture-of-experts weights in 4 bits."""

import functools
import logging

import torch
from torch import Tensor, nn

import kbit
from kbit._frameworks.pytorch import DTYPES
from kbit._types import FLOATS
from kbit.torch._ops import stored_weight

_log = logging.getLogger("kbit")
_MIB = 1 << 20


class ExpertWeight4(nn.Module):
    """The [experts, out, in] weights of one projection.

    Its float parts are buffers of int32, so that model.to(dtype) moves them and never rounds them.
    """

    def __init__(self, name: str, dense: Tensor, type: str, block_size: int, nested: bool) -> None:
        super().__init__()
        weight = kbit.quantize4(dense, type, block_size, nested)
        scales: Tensor = weight.nested_absmax if nested else weight.absmax
        if weight.nonfinite_blocks if nested else not scales.isfinite().all():
            raise kbit.ArgumentError(f"{name} holds a NaN or an infinity")
        offset: Tensor = weight.nested_offset
        self.shape, self.type4, self.block_size = weight.shape, type, block_size
        self.register_buffer("codes", weight.codes)
        self.register_buffer("absmax_bits", scales.view(torch.int32))
        self.register_buffer("scale_codes", weight.scale_codes)
        self.register_buffer("offset_bits", offset.view(torch.int32) if nested else None)

    def _parts(self) -> tuple:
        offset = None if self.offset_bits is None else self.offset_bits.view(torch.float32)
        absmax = self.absmax_bits.view(torch.float32)
        layout = self.block_size, self.type4
        return self.codes, self.shape, absmax, *layout, self.scale_codes, None, offset

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Rows offsets[e] to offsets[e + 1] go through expert e. Other rows give zeros."""
        return torch.ops.kbit.matmul4(x, None, offsets, False, *self._parts())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return kbit.dequantize4(stored_weight(*self._parts()), dtype)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, type={self.type4}, block_size={self.block_size}"


def _projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _forward(
    experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Sorts the (token, expert) pairs by expert. No step waits for the device."""
    up, down = _projections(experts)
    count = getattr(experts, up).shape[0]
    tokens, choices = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    offsets = torch.searchsorted(chosen, torch.arange(count + 1, device=chosen.device))

    def project(name: str, rows: Tensor) -> Tensor:
        rows = getattr(experts, name)(rows, offsets)
        if not experts.has_bias:
            return rows
        # Expert parallelism marks the choices of other ranks with an index past the last expert.
        bias = getattr(experts, name + "_bias")[chosen.clamp(max=count - 1)]
        return rows + (bias * (chosen < count)[:, None]).to(rows.dtype)

    rows = project(up, hidden_states[order // choices])
    rows = project(down, experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows))
    rows = rows[order.argsort()].view(tokens, choices, rows.shape[-1])
    return (rows * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _is_dense(weight: object) -> bool:
    return (
        isinstance(weight, nn.Parameter)
        and weight.dim() == 3
        and any(weight.dtype == DTYPES[name] for name in FLOATS)
    )


def _is_dense_experts(module: nn.Module) -> bool:
    """transformers gives these attributes to every module that follows its experts interface."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed")) and all(
        _is_dense(getattr(module, name, None)) for name in _projections(module)
    )


def quantize_experts(
    model: nn.Module, type: str = "nf4", block_size: int = 64, nested: bool = True
) -> list[str]:
    """Replaces the model's fused 3-D expert weights in place, and gives their names.

    The experts are then frozen, and differentiable in their input. Expert weights in a layout that
    it does not know are left alone, with a warning that gives their size.
    """
    done: list[str] = []
    for path, module in list(model.named_modules()):
        if not _is_dense_experts(module):
            continue
        names = {name: f"{path}.{name}".lstrip(".") for name in _projections(module)}
        weights = {}
        for name, full_name in names.items():
            dense = getattr(module, name).detach()
            if dense.is_meta:
                raise kbit.ArgumentError(f"{full_name} is on the meta device; load it first")
            dense = dense.mT if module.is_transposed else dense
            weights[name] = ExpertWeight4(full_name, dense, type, block_size, nested)
        for name, weight in weights.items():
            delattr(module, name)
            module.add_module(name, weight)
        # accelerate's hooks call the forward that they found under this name.
        slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"
        setattr(module, slot, functools.partial(_forward, module))
        done += names.values()
    for name, left in model.named_parameters():
        if left.dim() == 3 and "expert" in name:
            _log.warning(
                "kbit: left %s alone (%.1f MiB): it is not in a layout that quantize_experts knows",
                name,
                left.numel() * left.element_size() / _MIB,
            )
    return done
