"""Llama 4's experts: linear layers in a quantized checkpoint, and two stacks in a dense one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.base import SequentialLlama4TextExperts


def split_experts(model: Any, keys: Iterable[str]) -> None:
    if not any(".feed_forward.experts.0." in key for key in keys):
        return
    for path, module in list(model.named_modules()):
        if type(module).__name__ == "Llama4TextExperts":
            with torch.device("meta"):
                layers = SequentialLlama4TextExperts(model.config.get_text_config())
            model.set_submodule(path, layers.to(module.down_proj.dtype))


def with_stacked_experts(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    state = dict(state_dict)
    for path, module in model.named_modules():
        if isinstance(module, SequentialLlama4TextExperts) and f"{path}.0.up_proj.weight" in state:
            gate, up, down = (
                torch.stack([state.pop(f"{path}.{e}.{role}.weight").T for e in range(len(module))])
                for role in ("gate_proj", "up_proj", "down_proj")
            )
            state[f"{path}.gate_up_proj"] = torch.cat([gate, up], 2)
            state[f"{path}.down_proj"] = down
    return state
