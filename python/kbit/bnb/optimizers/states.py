"""An optimizer's state: making it, bringing older layouts up to date, saving and loading it."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from kbit._frameworks.pytorch import place_of
from kbit._optimizer import RULES, STATE_BLOCK
from kbit._types import blocks_of
from kbit.bnb import status
from kbit.bnb.optimizers import shards
from kbit.bnb.optimizers.slots import Slot

Config = dict[str, Any]
State = dict[str, Any]

# bitsandbytes before 0.44 had blocks of this many values.
OLD_BLOCK = 2048
_NESTED_KEY = "__bnb_optimizer_quant_state__"


def _for_shard(optimizer: Any, param: Tensor, config: Config) -> Any:
    """A stand-in whose init_state serves a shard, but picks the width by the whole parameter."""
    least = 0 if param.numel() >= config["min_8bit_size"] else math.inf
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), state={shards.local(param): optimizer.state[param]})
    stand_in.get_config = lambda *_: {**config, "min_8bit_size": least}
    return stand_in


def create(optimizer: Any, group: Config, group_index: int, index: int) -> None:
    param, paged = group["params"][index], optimizer.is_paged
    if shards.is_sharded(param):
        optimizer = _for_shard(optimizer, param, optimizer.get_config(group_index, index, group))
        (param,) = optimizer.state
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


def flatten_strides(state: State) -> None:
    for key in ("state1", "state2"):
        held = state.get(key)
        if held is not None and not held.is_contiguous():
            # bitsandbytes' GPU kernels ignore the strides that zeros_like gave the state.
            flat = held.reshape(-1) if held.is_cpu else held.as_strided((held.numel(),), (1,))
            state[key] = flat.view(held.shape)


def _merge_runs(state: State, number: int, scales: Tensor, count: int, squares: bool) -> Tensor:
    """The scales of whole blocks, from those of shorter runs. Recodes if a block has several."""
    run = count // scales.shape[1]
    absmax = scales[:, :: STATE_BLOCK // run].contiguous()
    if not absmax.repeat_interleave(STATE_BLOCK // run, 1)[:, : count // run].equal(scales):
        codebook, old = state[f"qmap{number}"], state[f"state{number}"]
        codes = old.reshape(len(scales), count).to(scales.device, copy=True)
        for row, runs in enumerate(scales):
            values = codebook[codes[row].int()] * runs.repeat_interleave(run)
            Slot(codes[row], absmax[row], codebook, squares).write(slice(0, count), values)
        state[f"state{number}"] = codes.view(old.shape)
    return absmax


def update_layout(rule: str, state: State, count: int) -> None:
    """Gives 8-bit state one scale for each block. Scales that fit no known layout are left."""
    if rule not in RULES or state.get("state1") is None or state["state1"].dtype != torch.uint8:
        return
    blocks = blocks_of(count, STATE_BLOCK)
    for number, rows in ((1, RULES[rule].state1_copies), (2, 1)):
        key, shape = f"absmax{number}", (rows, blocks) if rows > 1 else (blocks,)
        if key not in state and f"new_max{number}" in state:
            # block_wise=False, which bitsandbytes 0.50 dropped, had one scale for all.
            state[key] = state.pop(f"max{number}").expand(shape).contiguous()
            del state[f"new_max{number}"]
        if state.get(key) is None or state[key].shape == shape:
            continue
        size, spare = divmod(state[key].numel(), rows)
        if spare:
            continue
        scales = state[key].reshape(rows, size)
        if size == blocks_of(count, OLD_BLOCK):
            scales = scales.repeat_interleave(OLD_BLOCK // STATE_BLOCK, 1)[:, :blocks]
        elif size > blocks and count % size == 0 and STATE_BLOCK % (count // size) == 0:
            squares = RULES[rule].has_state2 if number == 2 else rule in ("rmsprop", "adagrad")
            scales = _merge_runs(state, number, scales, count, squares)
        if scales.shape[1] == blocks:
            state[key] = scales.reshape(shape).contiguous()


def wait_for(devices: set[torch.device]) -> None:
    for where in devices:
        torch.get_device_module(where).synchronize(where)


def _wait_if_paged(optimizer: Any) -> None:
    """Under WSL2 the host faults on paged memory while any kernel runs, even an unrelated one."""
    devices = {
        param.device
        for param, state in optimizer.state.items()
        if isinstance(param, Tensor) and getattr(state.get("state1"), "is_paged", False)
    }
    wait_for({d for d in devices if d.type not in status.devices or not place_of(d).is_capturing()})


def _numbered(optimizer: Any, saved: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    """The key of each saved state, and its parameter. bitsandbytes refuses unequal groups."""
    keys, params = (
        chain.from_iterable(group["params"] for group in groups)
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    return ((key, param) for key, param in zip(keys, params, strict=False) if key in saved["state"])


def _unnested(state: State) -> State:
    return {key: state[key] for key in state if key != _NESTED_KEY} | state.get(_NESTED_KEY, {})


def wrap_state_dict(original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.no_grad()
    def state_dict(self: Any) -> Any:
        _wait_if_paged(self)
        saved = original(self)
        if any(map(shards.is_sharded, self.state)):
            for key, param in _numbered(self, saved):
                # The nesting hides state from FSDP 1; flattened checkpoints cannot restore it.
                state = _unnested(saved["state"][key])
                sharded = shards.is_sharded(param)
                saved["state"][key] = shards.spread_state(param, state) if sharded else state
        return saved

    return state_dict


def _own_part(rule: str, param: Tensor, state: State) -> State:
    first = state.get("state1")
    is_plain = first is not None and not shards.is_sharded(first)
    if is_plain and state["state1"].shape[-param.dim() :] == param.shape:
        update_layout(rule, state, param.numel())
        state = shards.split_state(param, state)
    return {name: shards.local(held) for name, held in state.items()}


def wrap_load_state_dict(original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.no_grad()
    def load_state_dict(self: Any, state_dict: Any, move_to_device: bool = True) -> Any:
        _wait_if_paged(self)
        sharded = {key: p for key, p in _numbered(self, state_dict) if shards.is_sharded(p)}
        saved = dict(state_dict["state"])
        for key, param in sharded.items():
            saved[key] = _own_part(self.optimizer_name, param, _unnested(saved[key]))
        result = original(self, {**state_dict, "state": saved}, move_to_device)
        for param in sharded.values():
            update_layout(self.optimizer_name, self.state[param], shards.local(param).numel())
        return result

    return load_state_dict
