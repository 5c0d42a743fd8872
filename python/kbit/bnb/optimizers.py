"""step() for bitsandbytes' optimizers: one op for all the parameters that can share one.

The states keep bitsandbytes' layout. A parameter's arrays are checked once, and again only when
their addresses change.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from bitsandbytes.optim.ademamix import AdEMAMix
from bitsandbytes.optim.optimizer import Optimizer1State, Optimizer2State, Optimizer8bit
from torch import Tensor

from kbit._errors import UnsupportedError
from kbit._frameworks.pytorch import TorchCall
from kbit._optimizer import TENSOR, Kind, OptimizerState, StepOptions, describe_tensor, run_step
from kbit.bnb import status

Config = dict[str, Any]
State = dict[str, Any]

# Paged state is fetched and stepped this many values at a time, so that little must be resident.
PAGED_BATCH_VALUES = 1 << 26
_STOCK_UPDATES = (Optimizer1State.update_step, Optimizer2State.update_step, AdEMAMix.update_step)
_STATE_KEYS = ("state1", "state2", "absmax1", "absmax2")
# Odd, so that each batch of a step gets a seed of its own.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class _Checked(NamedTuple):
    identity: tuple[Any, ...]
    where: torch.device
    kind: Kind
    size: int
    address: int
    state_members: tuple[int, ...]
    codebooks: tuple[Any, Any]
    """Held, so that their ids in `identity` are not reused."""


class _Batch(NamedTuple):
    config: Config
    kind: Kind
    step: int
    params: list[Tensor]
    states: list[State]
    tensors: list[bytes]
    call: TorchCall | None = None
    """The call that holds its copies, for a parameter that needs some."""


_checked: weakref.WeakKeyDictionary[Any, dict[int, _Checked]] = weakref.WeakKeyDictionary()


def _has_stock_update(optimizer: Any) -> bool:
    return getattr(optimizer.update_step, "__func__", None) in _STOCK_UPDATES


def is_stepped_by_kbit(optimizer: Any) -> bool:
    return (
        "optimizer_step" in status.patches
        and isinstance(optimizer, Optimizer8bit)
        and _has_stock_update(optimizer)
        and all(
            param.device.type in status.devices
            for group in optimizer.param_groups
            for param in group["params"]
        )
    )


def _scheduled_beta3(beta1: float, beta3: float, progress: float) -> float:
    """AdEMAMix raises the half-life linearly, from that of beta1 to that of beta3."""
    if progress >= 1 or beta1 == 0:
        return beta3
    return min(beta3, math.exp(1 / ((1 - progress) / math.log(beta1) + progress / math.log(beta3))))


def _options(rule: str, config: Config, group: Config, step: int, batch_number: int) -> StepOptions:
    beta1, beta2, beta3 = (*config["betas"], 0.0)[:3]
    alpha = config.get("alpha") or 0.0
    if config.get("t_alpha"):
        alpha *= min(1.0, step / config["t_alpha"])
    if config.get("t_beta3"):
        beta3 = _scheduled_beta3(beta1, beta3, step / config["t_beta3"])
    return StepOptions(
        rule=rule,
        lr=float(config["lr"]),
        beta1=beta1,
        beta2=beta2,
        beta3=beta3,
        alpha=alpha,
        eps=config["eps"],
        weight_decay=config["weight_decay"],
        max_unorm=config["max_unorm"],
        skip_zeros=config["skip_zeros"],
        stochastic_rounding=group.get("stochastic_rounding", False),
        seed=group.get("rounding_seed", 0) + batch_number * _SEED_STRIDE,
    )


def _identity(param: Tensor, state: State) -> tuple[Any, ...]:
    get = state.get
    second, absmax1, absmax2 = get("state2"), get("absmax1"), get("absmax2")
    return (
        param.data_ptr(),
        param.numel(),
        param.dtype,
        param.is_contiguous(),
        state["state1"].data_ptr(),
        second is None or second.data_ptr(),
        absmax1 is None or absmax1.data_ptr(),
        absmax2 is None or absmax2.data_ptr(),
        id(get("qmap1")),
        id(get("qmap2")),
    )


def _repair_state(optimizer: Any, param: Tensor, state: State) -> None:
    for key in ("state1", "state2"):
        held = state.get(key)
        if held is not None and not held.is_contiguous():
            # bitsandbytes' GPU kernels ignore the strides that zeros_like gave the state.
            flat = held.reshape(-1) if held.is_cpu else held.as_strided((held.numel(),), (1,))
            state[key] = flat.view(held.shape)
    first = state["state1"]
    if optimizer.optimizer_name == "ademamix" and first.shape == param.shape and not state["step"]:
        # AdEMAMix32bit allocates one of the rule's two averages.
        both = param.new_empty(()).expand(2, *param.shape)
        state["state1"] = optimizer.get_state_buffer(both, dtype=first.dtype).contiguous()


def _check(
    optimizer: Any, param: Tensor, state: State, label: str
) -> tuple[_Checked, _Batch | None]:
    """The checked arrays, and a batch of their own if some had to be copied."""
    call = TorchCall(f"param{label}", param)
    call.describe(f"param{label}", param)
    if not param.is_contiguous():
        param.data = param.data.contiguous()
    _repair_state(optimizer, param, state)
    codebooks = state.get("qmap1"), state.get("qmap2")
    options = StepOptions(
        rule=optimizer.optimizer_name, codebook1=codebooks[0], codebook2=codebooks[1]
    )
    arrays = OptimizerState(*map(state.get, _STATE_KEYS))
    kind, members = describe_tensor(call, label, param, param.grad, arrays, options)
    count, address, _, *state_members = members
    identity = () if call.copies else _identity(param, state)
    entry = _Checked(identity, param.device, kind, count, address, tuple(state_members), codebooks)
    if not call.copies:
        return entry, None
    return entry, _Batch(
        {}, kind, int(state["step"]) + 1, [param], [state], [TENSOR.pack(*members)], call
    )


def _is_usable(grad: Tensor, entry: _Checked, param: Tensor) -> bool:
    return (
        type(grad) is Tensor
        and grad.dtype is param.dtype
        and grad.is_contiguous()
        and grad.numel() == entry.size
        and grad.device == entry.where
    )


def _is_for_bitsandbytes(param: Tensor, config: Config) -> bool:
    """0.49 has two options that no operator covers."""
    return (
        param.device.type not in status.devices
        or config.get("percentile_clipping", 100) < 100
        or not config.get("block_wise", True)
    )


def _batches(optimizer: Any, group_index: int, group: Config) -> Iterator[_Batch]:
    """Checks all of a group's parameters, and sorts them by what an op must have in common."""
    checked = _checked.setdefault(optimizer, {})
    manager, states = optimizer.mng, optimizer.state
    custom = getattr(optimizer.get_config, "__func__", None) is not Optimizer8bit.get_config
    by_place, by_id = manager.index2config, manager.pid2config
    shared: Config | None = None
    batches: dict[Any, _Batch] = {}
    paged, values_so_far = optimizer.is_paged, 0
    for index, param in enumerate(group["params"]):
        grad = param.grad
        if grad is None:
            continue
        key, state = id(param), states[param]
        if custom or key in by_id or (by_place and (group_index, index) in by_place):
            config = optimizer.get_config(group_index, index, group)
        else:
            config = shared = shared or optimizer.get_config(group_index, index, group)
        entry = checked.get(key)
        address = grad.data_ptr() if entry and state and _is_usable(grad, entry, param) else 0
        if not (entry and address and entry.identity == _identity(param, state)):
            if not state:
                optimizer.init_state(group, param, group_index, index)
            if _is_for_bitsandbytes(param, config):
                optimizer.prefetch_state(param)
                optimizer.update_step(group, param, group_index, index)
                continue
            if grad.layout == torch.strided and not grad.is_contiguous():
                param.grad = grad.contiguous()
            entry, alone = _check(optimizer, param, state, f"[{group_index}][{index}]")
            if alone:
                batches[key] = alone._replace(config=config)
                continue
            checked[key], address = entry, param.grad.data_ptr()
        if paged:
            values_so_far += entry.size
        step = state["step"]
        common = id(config), entry.where, entry.kind, int(step), values_so_far // PAGED_BATCH_VALUES
        batch = batches.get(common)
        if batch is None:
            batch = batches[common] = _Batch(config, entry.kind, int(step) + 1, [], [], [])
        batch.params.append(param)
        batch.states.append(state)
        batch.tensors.append(TENSOR.pack(entry.size, entry.address, address, *entry.state_members))
    return iter(batches.values())


def _step_all(optimizer: Any) -> None:
    work = [
        (group, batch)
        for index, group in enumerate(optimizer.param_groups)
        for batch in _batches(optimizer, index, group)
    ]
    paged_devices = set()
    for number, (group, batch) in enumerate(work):
        call = batch.call or TorchCall("param", batch.params[0])
        if call.place.is_capturing():
            raise UnsupportedError(
                "step() cannot be captured in a graph, as its step count lives on the host; "
                "call it outside the graph, or use kbit.optimizer_step with a step tensor"
            )
        if optimizer.is_paged:
            for param, state in zip(batch.params, batch.states, strict=True):
                if getattr(state["state1"], "is_paged", False):
                    optimizer.prefetch_state(param)
                    paged_devices.add(call.place.where)
        options = _options(optimizer.optimizer_name, batch.config, group, batch.step, number)
        run_step(call, batch.kind, batch.tensors, batch.step, options)
        for state in batch.states:
            state["step"] = batch.step
    # Paged state looks like CPU tensors, which PyTorch would read without waiting.
    for where in paged_devices:
        torch.cuda.synchronize(where)


def wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        if not _has_stock_update(self):
            return original(self, closure)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            if not self.initialized:
                self.check_overrides()
                self.to_gpu()
                self.initialized = True
            _step_all(self)
        return loss

    return step
