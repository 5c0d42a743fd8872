"""The forward of a module that follows transformers' experts interface, on 4-bit weights."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kbit.torch import _thin
from kbit.torch._routing import gather, sort_pairs, sum_rows, weights_by_row


def projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _activate(experts: nn.Module, rows: Tensor) -> Tensor:
    gated = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return gated.to(rows.dtype)


def _project(
    experts: nn.Module, name: str, x: Tensor, thin: _thin.Thin, adapters: list[_thin.Adapter] | None
) -> Tensor:
    x = thin.shaped(x)
    y = experts._modules[name](x, thin.routing.offsets)
    for adapter in adapters or ():
        if adapter.projection == name:
            y = thin.add(y, x, adapter)
    y = y.flatten(end_dim=-2)
    if not experts.has_bias:
        return y
    bias = pad(getattr(experts, name + "_bias"), (0, 0, 0, 1))
    return y + bias[thin.routing.experts()].to(y.dtype)


def _compute_dtype(x: Tensor, preferred: torch.dtype | None) -> torch.dtype:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return preferred if preferred and x.dtype is torch.float32 else x.dtype


def forward(
    experts: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: list[_thin.Adapter] | None = None,
) -> Tensor:
    names = projections(experts)
    up, down = experts._modules[names[0]], experts._modules[names[1]]
    count, (tokens, choices) = up.shape[0], top_k_index.shape
    x = hidden_states.to(_compute_dtype(hidden_states, up.compute_dtype))
    has_norm = vars(experts).get("has_post_expert_norm", False)

    if tokens == 1 and not (adapters or experts.has_bias or has_norm):
        # Decoding is bound by the host. One token needs no map from rows to tokens, and only the
        # last product has to zero the rows of no expert.
        _, order, offsets = sort_pairs(top_k_index, count)
        rows = down(_activate(experts, up(x.expand(choices, -1), offsets, False)), offsets)
        return (top_k_weights.index_select(1, order).to(x.dtype) @ rows).to(hidden_states.dtype)

    if adapters:
        way = _thin.way_for(x, tokens * choices, count, adapters)
        thin = way(top_k_index, count, x.dtype)
    else:
        thin = _thin.Thin(top_k_index, count)
    routing = thin.routing
    rows = _project(experts, names[0], gather(x, routing), thin, adapters)
    rows, weights = _activate(experts, rows), weights_by_row(top_k_weights.to(x.dtype), routing)
    if not (experts.has_bias or has_norm):
        # The rest is linear, so the weights can go on the narrower rows.
        rows = _project(experts, names[1], rows * weights, thin, adapters)
        return sum_rows(rows, routing).to(hidden_states.dtype)
    rows = _project(experts, names[1], rows, thin, adapters)
    if has_norm:
        rows = experts._apply_post_expert_norm(rows, routing.experts().clamp(max=count - 1))
    return sum_rows(rows * weights, routing).to(hidden_states.dtype)
