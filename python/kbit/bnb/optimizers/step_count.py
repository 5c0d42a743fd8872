"""The step count of an optimizer whose step() is captured in a graph.

bitsandbytes keeps an int in each state, which a replay cannot advance. So every ordinary step
also writes its count to the device, and a capture puts that tensor in the place of the ints.
"""

from typing import Any

import torch
from torch import Tensor

from kbit._errors import UnsupportedError

State = dict[str, Any]


def is_on_device(step: object) -> bool:
    return isinstance(step, Tensor) and step.dtype == torch.int64


def _save_as_ints(optimizer: Any, saved: dict[str, Any]) -> None:
    """Loading would cast a tensor to the parameter's type."""
    for index, state in saved["state"].items():
        if is_on_device(state.get("step")):
            saved["state"][index] = {**state, "step": int(state["step"])}


def check_all_advance(optimizer: Any, states: list[State]) -> None:
    step = states[0]["step"]
    if is_on_device(step) and len(states) < sum(
        other.get("step") is step for other in optimizer.state.values()
    ):
        raise UnsupportedError(
            "parameters that were captured in a graph share one step count, so each needs a "
            "gradient and the same options; to part them, load the optimizer's own state_dict()"
        )


def following(states: list[State]) -> int | Tensor:
    step = states[0]["step"]
    return step + 1 if is_on_device(step) else int(step) + 1


class Count:
    """The device's copy of the count that some states share."""

    def __init__(self) -> None:
        self._tensor: Tensor | None = None
        self._value: int | None = None

    def record(self, states: list[State], step: int | Tensor, where: torch.device) -> None:
        if not isinstance(step, int):
            states[0]["step"].copy_(step)
            return
        if self._tensor is None:
            # One made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                self._tensor = torch.empty((), dtype=torch.int64, device=where)
        self._tensor.fill_(step)
        self._value = step
        for state in states:
            state["step"] = step

    def is_current(self, states: list[State]) -> bool:
        return is_on_device(states[0]["step"]) or states[0]["step"] == self._value

    def move_to_device(self, optimizer: Any, states: list[State]) -> None:
        if _save_as_ints not in optimizer._optimizer_state_dict_post_hooks.values():
            optimizer.register_state_dict_post_hook(_save_as_ints, prepend=True)
        if not is_on_device(states[0]["step"]):
            self._value = None
            for state in states:
                state["step"] = self._tensor
