"""The step of one parameter, as bitsandbytes' operators and update_step take it."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from kbit._optimizer import RULES, OptimizerState, StepOptions, optimizer_step
from kbit._types import choose
from kbit.bnb.codebooks import translate_state
from kbit.bnb.optimizers import states
from kbit.bnb.optimizers.composed import composed_step
from kbit.bnb.optimizers.settings import Config, Settings, learning_rate, settings_for

State = dict[str, Any]

STATE_KEYS = ("state1", "state2", "absmax1", "absmax2")
CODEBOOK_KEYS = ("qmap1", "qmap2")
_OPTION_NAMES = {field.name for field in fields(StepOptions)}
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def has_kernel_dtypes(param: Tensor, grad: Tensor) -> bool:
    return param.dtype == grad.dtype and param.dtype in _KERNEL_DTYPES


def arrays_of(state: State) -> OptimizerState:
    return OptimizerState(*map(state.get, STATE_KEYS))


def record_update_norm(state: State, step: int | Tensor, options: StepOptions) -> None:
    """bitsandbytes keeps the squared norm of a limited update with 32-bit state. No op gives it."""
    unorm_vec = state.get("unorm_vec")
    if unorm_vec is None or state["state1"].dtype == torch.uint8:
        return
    update: Tensor = state["state1"].to(unorm_vec.device)
    if state.get("state2") is not None:
        deviation = (state["state2"].to(unorm_vec.device) / (1 - options.beta2**step)).sqrt_()
        update = update / (1 - options.beta1**step) / deviation.add_(options.eps)
    unorm_vec.copy_(torch.linalg.vector_norm(update).square())


def run_operator(given: dict[str, Any]) -> None:
    """`given` holds the operator's arguments, most of which are options or state by their names."""
    param, grad, step = given["p"], given["g"], given["step"]
    choose("optimizer_name", given["optimizer_name"], RULES)
    settings = Settings(
        rule=given["optimizer_name"],
        codebook1=given.get("qmap1"),
        codebook2=given.get("qmap2"),
        **{name: given[name] for name in _OPTION_NAMES & given.keys()},
    )
    settings.weight_decay = max(settings.weight_decay, 0.0)
    settings.max_unorm = max(settings.max_unorm, 0.0)
    if not (has_kernel_dtypes(param, grad) and settings.suits_kernel() and step >= 1):
        composed_step(param, grad, given, step, settings)
        return
    settings.lr = learning_rate(settings.lr, param.device)
    arrays = arrays_of(given)
    translated = translate_state(arrays, settings)
    optimizer_step([param], [grad], [arrays], step, settings)
    for part in translated:
        part.write_back()
    if settings.max_unorm:
        record_update_norm(given, step, settings)


def is_deprecated(state: State, config: Config) -> bool:
    """0.49 has two options that only its own library serves."""
    return config.get("percentile_clipping", 100) < 100 or (
        not config.get("block_wise", True) and state["state1"].dtype == torch.uint8
    )


def wrap_update_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.no_grad()
    def update_step(self: Any, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        """For loops other than kbit's: a subclass's, or that on a device which kbit leaves."""
        state, config = self.state[p], self.get_config(gindex, pindex, group)
        if self.optimizer_name in RULES and not is_deprecated(state, config):
            assert p.grad is not None
            states.update_layout(self.optimizer_name, state, p.grad.numel())
            settings = settings_for(self, config, group, state["step"] + 1)
            if not settings.is_plain():
                composed_step(p, p.grad, state, int(state["step"]) + 1, settings)
                state["step"] = state["step"] + 1
                return
        original(self, group, p, gindex, pindex)

    return update_step
