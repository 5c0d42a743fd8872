"""step() for bitsandbytes' optimizers: one op for all the parameters that can share one.

The states keep bitsandbytes' layout. A group's arrays are checked and sorted into batches once.
Later steps only compare addresses and sizes, in loops that run inside the interpreter's C.
"""

import math
import weakref
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from bitsandbytes.optim.ademamix import AdEMAMix
from bitsandbytes.optim.optimizer import Optimizer1State, Optimizer2State, Optimizer8bit
from torch import Tensor

from kbit._errors import UnsupportedError
from kbit._frameworks.pytorch import TorchCall, place_of
from kbit._optimizer import (
    GRAD_MEMBER,
    TENSOR,
    TENSOR_MEMBERS,
    Kind,
    OptimizerState,
    StepOptions,
    describe_tensor,
    run_step,
)
from kbit.bnb import status, step_count
from kbit.bnb.codebooks import Translated, translate_state
from kbit.bnb.operators import record_update_norm

Config = dict[str, Any]
State = dict[str, Any]

# Paged state is fetched and stepped this many values at a time, so that little must be resident.
PAGED_BATCH_VALUES = 1 << 26
_STOCK_UPDATES = (Optimizer1State.update_step, Optimizer2State.update_step, AdEMAMix.update_step)
_STATE_KEYS = ("state1", "state2", "absmax1", "absmax2")
_CODEBOOK_KEYS = ("qmap1", "qmap2")
# Odd, so that each batch of a step gets a seed of its own.
_SEED_STRIDE = 0x9E3779B97F4A7C15
_NEEDS_WARM_UP = (
    "step() can be captured in a graph only after an ordinary step on the same parameters and "
    "state, with dense, aligned tensors and sorted codebooks"
)


@dataclass
class _Batch:
    """Parameters that one op can step. Between steps it holds none of their tensors."""

    kind: Kind
    indices: list[int] = field(default_factory=list)
    members: "array[int]" = field(default_factory=lambda: array("Q"))
    """Those of TENSOR, for each parameter in turn."""
    identity: list[Any] | None = None
    call: TorchCall | None = None
    """What holds the copies of a parameter that needs some. Such a batch is never used twice."""
    translated: list[Translated] = field(default_factory=list)
    count: step_count.Count = field(default_factory=step_count.Count)


@dataclass
class _Work:
    """A batch with this step's tensors."""

    batch: _Batch
    params: list[Tensor]
    states: list[State]
    grads: list[Tensor]

    def identity(self) -> list[Any] | None:
        """All that the checks depend on, but for the gradients' addresses. None if it is odd."""
        params, states, grads = self.params, self.states, self.grads
        try:
            if len(set(map(itemgetter("step"), states))) > 1:
                return None
            keys = [key for key in _STATE_KEYS + _CODEBOOK_KEYS if key in states[0]]
            held = chain.from_iterable(map(itemgetter(key), states) for key in keys)
            return [
                *map(Tensor.data_ptr, chain(params, held)),
                *map(Tensor.numel, chain(params, grads)),
                *map(Tensor.is_contiguous, chain(params, grads)),
                *map(attrgetter("dtype"), chain(params, grads)),
                *map(Tensor.get_device, grads),
                *map(type, grads),
            ]
        except (KeyError, RuntimeError, TypeError):
            return None

    def tensors(self) -> bytes:
        members = self.batch.members
        if not self.batch.call:
            members[GRAD_MEMBER::TENSOR_MEMBERS] = array("Q", map(Tensor.data_ptr, self.grads))
        return members.tobytes()


# For each optimizer and group: what decided the batches, and the batches.
_plans: weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, list[_Batch]]]]
_plans = weakref.WeakKeyDictionary()


def _has_stock_update(optimizer: Any) -> bool:
    return getattr(optimizer.update_step, "__func__", None) in _STOCK_UPDATES


def is_stepped_by_kbit(optimizer: Any) -> bool:
    return (
        isinstance(optimizer, Optimizer8bit)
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


def _learning_rate(lr: float | Tensor, where: torch.device) -> float | Tensor:
    """The kernel reads a tensor itself, so that nothing waits and a graph sees it change."""
    if isinstance(lr, Tensor) and lr.device == where and not lr.is_cpu:
        return lr.float()
    return float(lr)


def _options(
    rule: str, config: Config, group: Config, step: int | Tensor, batch_number: int
) -> StepOptions:
    beta1, beta2, beta3 = (*config["betas"], 0.0)[:3]
    alpha = config.get("alpha") or 0.0
    if config.get("t_alpha"):
        alpha *= min(1.0, int(step) / config["t_alpha"])
    if config.get("t_beta3"):
        beta3 = _scheduled_beta3(beta1, beta3, int(step) / config["t_beta3"])
    return StepOptions(
        rule=rule,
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


def _create_state(optimizer: Any, group: Config, group_index: int, index: int) -> None:
    param, paged = group["params"][index], optimizer.is_paged
    # Host memory is paged already, but some classes would still ask a GPU library for it.
    optimizer.is_paged = paged and not param.is_cpu
    try:
        optimizer.init_state(group, param, group_index, index)
        state = optimizer.state[param]
        if optimizer.optimizer_name == "ademamix" and state["state1"].shape == param.shape:
            # AdEMAMix32bit allocates one of the rule's two averages.
            both = param.new_empty(()).expand(2, *param.shape)
            state["state1"] = optimizer.get_state_buffer(both, dtype=state["state1"].dtype)
    finally:
        optimizer.is_paged = paged


def _flatten_strides(state: State) -> None:
    for key in ("state1", "state2"):
        held = state.get(key)
        if held is not None and not held.is_contiguous():
            # bitsandbytes' GPU kernels ignore the strides that zeros_like gave the state.
            flat = held.reshape(-1) if held.is_cpu else held.as_strided((held.numel(),), (1,))
            state[key] = flat.view(held.shape)


def _check(optimizer: Any, param: Tensor, label: str) -> tuple[_Batch, bytes]:
    """An empty batch that would suit the parameter, and its TENSOR."""
    call, state = TorchCall(f"param{label}", param), optimizer.state[param]
    call.describe(f"param{label}", param)
    call.describe(f"grad{label}", param.grad)
    if not param.is_contiguous():
        param.data = param.data.contiguous()
    if not param.grad.is_contiguous():
        param.grad = param.grad.contiguous()
    _flatten_strides(state)
    first, second = map(state.get, _CODEBOOK_KEYS)
    options = StepOptions(rule=optimizer.optimizer_name, codebook1=first, codebook2=second)
    arrays = OptimizerState(*map(state.get, _STATE_KEYS))
    translated = translate_state(arrays, options)
    kind, members = describe_tensor(call, label, param, param.grad, arrays, options)
    kept = call if call.copies or translated else None
    return _Batch(kind, call=kept, translated=translated), TENSOR.pack(*members)


def _is_for_bitsandbytes(param: Tensor, state: State, config: Config) -> bool:
    """0.49 has two options that no operator covers."""
    return (
        param.device.type not in status.devices
        or config.get("percentile_clipping", 100) < 100
        or (not config.get("block_wise", True) and state["state1"].dtype == torch.uint8)
    )


def _sort_into_batches(optimizer: Any, group_index: int, group: Config) -> list[_Batch]:
    """Checks every parameter that has a gradient, and steps those that kbit cannot."""
    batches: dict[Any, _Batch] = {}
    manager, paged_values = optimizer.mng, 0
    stock_config = getattr(optimizer.get_config, "__func__", None) is Optimizer8bit.get_config
    for index, param in enumerate(group["params"]):
        if param.grad is None:
            continue
        state = optimizer.state[param]
        if not state:
            _create_state(optimizer, group, group_index, index)
        if _is_for_bitsandbytes(param, state, optimizer.get_config(group_index, index, group)):
            optimizer.prefetch_state(param)
            optimizer.update_step(group, param, group_index, index)
            continue
        fresh, tensor = _check(optimizer, param, f"[{group_index}][{index}]")
        paged_values += param.numel() if optimizer.is_paged else 0
        overridden = id(param) in manager.pid2config or (group_index, index) in manager.index2config
        step = state["step"] if step_count.is_on_device(state["step"]) else int(state["step"])
        shared = param.device, fresh.kind, step, paged_values // PAGED_BATCH_VALUES
        key = index if fresh.call or overridden or not stock_config else shared
        batch = batches.setdefault(key, fresh)
        batch.indices.append(index)
        batch.members.frombytes(tensor)
    return list(batches.values())


def _work_for(optimizer: Any, group_index: int, group: Config, capturing: bool) -> list[_Work]:
    def gather(batch: _Batch) -> _Work:
        params = list(map(group["params"].__getitem__, batch.indices))
        states = list(map(optimizer.state.__getitem__, params))
        return _Work(batch, params, states, list(map(grads.__getitem__, batch.indices)))

    plans, manager = _plans.setdefault(optimizer, {}), optimizer.mng
    grads = list(map(attrgetter("grad"), group["params"]))
    present = [grad is not None for grad in grads]
    basis = present, set(manager.pid2config), set(manager.index2config)
    known_basis, batches = plans.get(group_index, (None, []))
    if known_basis == basis:
        work = list(map(gather, batches))
        if all(item.identity() == item.batch.identity for item in work):
            return work
    if capturing and any(present):
        raise UnsupportedError(_NEEDS_WARM_UP)
    plans.pop(group_index, None)
    batches = _sort_into_batches(optimizer, group_index, group)
    # The check replaces gradients that are not dense.
    grads = list(map(attrgetter("grad"), group["params"]))
    work = list(map(gather, batches))
    for item in work:
        step_count.check_all_advance(optimizer, item.states)
        item.batch.identity = None if item.batch.call else item.identity()
    covers_all = sum(len(batch.indices) for batch in batches) == sum(present)
    if covers_all and all(batch.identity for batch in batches):
        plans[group_index] = basis, batches
    return work


def _is_capturing(optimizer: Any) -> bool:
    firsts = (group["params"][0].device for group in optimizer.param_groups if group["params"])
    return any(place_of(where).is_capturing() for where in firsts if where.type in status.devices)


def _check_capture(work: _Work, config: Config) -> None:
    where = work.params[0].device
    if not place_of(where).is_capturing():
        raise UnsupportedError(f"step() cannot be captured in a graph: a parameter is on {where}")
    if config.get("t_alpha") or config.get("t_beta3"):
        raise UnsupportedError(
            "step() cannot be captured in a graph with t_alpha or t_beta3, whose schedules run on "
            "the host; call it outside the graph"
        )
    if not work.batch.count.is_current(work.states):
        raise UnsupportedError(_NEEDS_WARM_UP)


def _prefetch(optimizer: Any, work: _Work) -> bool:
    """Whether any of the state is paged."""
    paged = [
        param
        for param, state in zip(work.params, work.states, strict=True)
        if getattr(state["state1"], "is_paged", False)
    ]
    for param in paged:
        optimizer.prefetch_state(param)
    return bool(paged)


def _step_batch(rule: str, work: _Work, config: Config, group: Config, number: int) -> None:
    batch, states = work.batch, work.states
    call = batch.call or TorchCall("param", work.params[0])
    step = step_count.following(states)
    options = _options(rule, config, group, step, number)
    options.lr = _learning_rate(config["lr"], call.place.where)
    run_step(call, batch.kind, work.tensors(), step, options)
    for part in batch.translated:
        part.write_back()
    batch.count.record(states, step, call.place.where)
    if options.max_unorm > 0 and batch.kind.state_bits == 32:
        for state in states:
            if "unorm_vec" in state:
                arrays = OptimizerState(*map(state.get, _STATE_KEYS))
                record_update_norm(state["unorm_vec"], arrays, step, options)


def _step_all(optimizer: Any) -> None:
    capturing = _is_capturing(optimizer)
    everything = [
        (work, optimizer.get_config(index, work.batch.indices[0], group), group)
        for index, group in enumerate(optimizer.param_groups)
        for work in _work_for(optimizer, index, group, capturing)
    ]
    if capturing:
        for work, config, _ in everything:
            _check_capture(work, config)
        for work, _, _ in everything:
            work.batch.count.move_to_device(optimizer, work.states)
    paged_devices = set()
    for number, (work, config, group) in enumerate(everything):
        # A graph holds no prefetch; its kernels fault the pages in.
        if optimizer.is_paged and not capturing and _prefetch(optimizer, work):
            paged_devices.add(work.params[0].device)
        _step_batch(optimizer.optimizer_name, work, config, group, number)
    # Paged state looks like CPU tensors, which PyTorch would read without waiting.
    for where in paged_devices:
        torch.get_device_module(where).synchronize(where)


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
