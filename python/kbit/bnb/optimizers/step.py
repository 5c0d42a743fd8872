"""step() for bitsandbytes' optimizers: one op for all the parameters that can share one.

The states keep bitsandbytes' layout. What no kernel takes is composed of PyTorch's operators.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.optim.ademamix import AdEMAMix
from bitsandbytes.optim.optimizer import Optimizer1State, Optimizer2State, Optimizer8bit
from torch import Tensor

from kbit._errors import UnsupportedError
from kbit._frameworks.pytorch import TorchCall, place_of
from kbit._optimizer import RULES, run_step
from kbit.bnb import status
from kbit.bnb.optimizers import shards, single, states, step_count
from kbit.bnb.optimizers.composed import composed_step
from kbit.bnb.optimizers.plan import NEEDS_WARM_UP, Work, work_for
from kbit.bnb.optimizers.settings import SEED_STRIDE, Config, Settings, learning_rate, settings_for

UPDATERS = Optimizer1State, Optimizer2State, AdEMAMix
KNOWN_IN_STEP = """check_overrides enable_grad enumerate grad init_state initialized is_paged len
    param_groups prefetch_state state sync_gpu to_gpu torch update_step"""
KNOWN_IN_UPDATE = """F NotImplementedError contiguous data dtype exp float float32 get get_config
    grad len log math min optimizer_name optimizer_update_32bit optimizer_update_8bit
    optimizer_update_8bit_blockwise percentile_clipping state super torch uint8 update_step"""
# The update_step methods for which step() can stand in.
stock_updates: list[Callable[..., Any]] = []


def _has_stock_update(optimizer: Any) -> bool:
    update = getattr(optimizer.update_step, "__func__", None)
    return update in stock_updates and optimizer.optimizer_name in RULES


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


def _is_capturing(optimizer: Any) -> bool:
    firsts = (group["params"][0].device for group in optimizer.param_groups if group["params"])
    return any(place_of(where).is_capturing() for where in firsts if where.type in status.devices)


def _takes_kernel(work: Work, settings: Settings) -> bool:
    needs_other_ranks = work.batch.sharded and settings.max_unorm
    return work.batch.kind is not None and settings.suits_kernel() and not needs_other_ranks


def _check_capture(optimizer: Any, work: Work, config: Config, group: Config) -> None:
    where = work.params[0].device
    if not place_of(where).is_capturing():
        raise UnsupportedError(f"step() cannot be captured in a graph: a parameter is on {where}")
    if config.get("t_alpha") or config.get("t_beta3"):
        raise UnsupportedError(
            "step() cannot be captured in a graph with t_alpha or t_beta3, whose schedules run on "
            "the host; call it outside the graph"
        )
    if not _takes_kernel(work, settings_for(optimizer, config, group, 1)):
        raise UnsupportedError(
            "step() cannot be captured in a graph with options or types that no kernel takes, "
            "such as nesterov, amsgrad and float64; call it outside the graph"
        )
    if not work.batch.count.is_current(work.states):
        raise UnsupportedError(NEEDS_WARM_UP)


def _prefetch(optimizer: Any, work: Work) -> bool:
    """Whether any of the state is paged."""
    paged = [
        param
        for param, state in zip(work.owners, work.states, strict=True)
        if getattr(state["state1"], "is_paged", False)
    ]
    for param in paged:
        optimizer.prefetch_state(param)
    return bool(paged)


def _mark_written(tensors: list[Tensor]) -> None:
    """So that backward through a graph that saved the old values is an error."""
    try:
        torch.autograd.graph.increment_version(tensors)
    except RuntimeError:  # PyTorch 2.4 takes one at a time.
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def _step_by_kernel(work: Work, step: int | Tensor, settings: Settings) -> None:
    batch = work.batch
    assert batch.kind
    call = batch.call or TorchCall("param", work.params[0])
    run_step(call, batch.kind, work.tensors(), step, settings)
    for part in batch.translated:
        part.write_back()
    # No graph holds the state, and marking it too costs a step of LoRA's many tensors 15%.
    _mark_written(work.params)
    if settings.max_unorm:
        for state in work.states:
            single.record_update_norm(state, step, settings)


def _step_by_operators(work: Work, step: int, settings: Settings) -> None:
    for owner, *tensors in zip(work.owners, work.params, work.grads, work.states, strict=True):
        add = functools.partial(shards.add_across, owner) if work.batch.sharded else None
        composed_step(*tensors, step, settings, add)
        settings.seed += 1 << 32


def _step_batch(optimizer: Any, work: Work, config: Config, group: Config, number: int) -> None:
    where, step = work.params[0].device, step_count.following(work.states)
    settings = settings_for(optimizer, config, group, step)
    settings.lr = learning_rate(settings.lr, where)
    settings.seed += number * SEED_STRIDE
    if _takes_kernel(work, settings):
        _step_by_kernel(work, step, settings)
    else:
        _step_by_operators(work, int(step), settings)
    if work.batch.sharded:
        _mark_written(work.owners)
    work.batch.count.record(work.states, step, where)


def _step_all(optimizer: Any) -> None:
    capturing = _is_capturing(optimizer)
    everything = [
        (work, optimizer.get_config(index, work.batch.indices[0], group), group)
        for index, group in enumerate(optimizer.param_groups)
        for work in work_for(optimizer, index, group, capturing)
    ]
    if capturing:
        for work, config, group in everything:
            _check_capture(optimizer, work, config, group)
        for work, _, _ in everything:
            work.batch.count.move_to_device(optimizer, work.states)
    paged_devices = set()
    for number, (work, config, group) in enumerate(everything):
        # A graph holds no prefetch; its kernels fault the pages in.
        if optimizer.is_paged and not capturing and _prefetch(optimizer, work):
            paged_devices.add(work.params[0].device)
        _step_batch(optimizer, work, config, group, number)
    # Paged state looks like CPU tensors, which PyTorch would read without waiting.
    states.wait_for(paged_devices)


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
