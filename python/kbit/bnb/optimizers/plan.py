"""Sorts a group's parameters into batches, each of which one op can step.

The arrays are checked once. Later steps only compare addresses and sizes, in loops that run inside
the interpreter's C.
"""

import weakref
from array import array
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

from bitsandbytes.optim.optimizer import Optimizer8bit
from torch import Tensor

from kbit._errors import ArgumentError, UnsupportedError
from kbit._frameworks.pytorch import TorchCall
from kbit._optimizer import (
    GRAD_MEMBER,
    TENSOR,
    TENSOR_MEMBERS,
    Kind,
    StepOptions,
    describe_tensor,
    overlapping,
)
from kbit.bnb import status
from kbit.bnb.codebooks import Translated, translate_state
from kbit.bnb.optimizers import shards, single, states, step_count

Config = dict[str, Any]
State = dict[str, Any]

# Paged state is fetched and stepped this many values at a time, so that little must be resident.
PAGED_BATCH_VALUES = 1 << 26
NEEDS_WARM_UP = (
    "step() can be captured in a graph only after an ordinary step on the same parameters and "
    "state, with dense, aligned tensors and sorted codebooks"
)


@dataclass
class Batch:
    """Parameters that one op can step. Between steps it holds none of their tensors."""

    kind: Kind | None
    """None if no kernel takes their types."""
    sharded: bool = False
    indices: list[int] = field(default_factory=list)
    members: "array[int]" = field(default_factory=lambda: array("Q"))
    """Those of TENSOR, for each parameter in turn."""
    identity: list[Any] | None = None
    call: TorchCall | None = None
    """What holds the copies of a parameter that needs some. Such a batch is never used twice."""
    translated: list[Translated] = field(default_factory=list)
    count: step_count.Count = field(default_factory=step_count.Count)


def _pick(items: list[Any], indices: list[int]) -> list[Any]:
    return list(items) if len(items) == len(indices) else list(map(items.__getitem__, indices))


def _addresses(codebooks: list[Tensor]) -> list[int]:
    """Usually they are all one tensor."""
    same = codebooks and all(map(is_, codebooks, repeat(codebooks[0])))
    return list(map(Tensor.data_ptr, codebooks[:1] if same else codebooks))


class Work:
    """A batch with this step's tensors."""

    def __init__(self, optimizer: Any, group: Config, grads: list[Any], batch: Batch) -> None:
        self.batch = batch
        self.owners: list[Tensor] = _pick(group["params"], batch.indices)
        """The optimizer's parameters, of which `params` are this rank's shards."""
        self.states: list[State] = list(map(optimizer.state.__getitem__, self.owners))
        self.params, self.grads = self.owners, _pick(grads, batch.indices)
        if batch.sharded:
            self.params = list(map(shards.local, self.owners))
            self.grads = list(map(shards.local_grad, self.owners))

    def _column(self, key: str) -> list[Any]:
        return list(map(itemgetter(key), self.states)) if key in self.states[0] else []

    def identity(self) -> list[Any] | None:
        """All that the checks depend on, but for the gradients' addresses. None if it is odd."""
        grads, both = self.grads, self.params + self.grads
        try:
            if len(set(self._column("step"))) != 1:
                return None
            return [
                list(map(Tensor.data_ptr, self.params)),
                *(list(map(Tensor.data_ptr, self._column(key))) for key in single.STATE_KEYS),
                *(_addresses(self._column(key)) for key in single.CODEBOOK_KEYS),
                list(map(Tensor.numel, both)),
                list(map(Tensor.is_contiguous, both)),
                list(map(attrgetter("dtype"), both)),
                list(map(Tensor.get_device, grads)),
                list(map(type, grads)),
            ]
        except (KeyError, RuntimeError, TypeError):
            return None

    def tensors(self) -> bytes:
        members = self.batch.members
        if not self.batch.call:
            members[GRAD_MEMBER::TENSOR_MEMBERS] = array("Q", map(Tensor.data_ptr, self.grads))
        return members.tobytes()


# For each optimizer and group: what decided the batches, and the batches.
_plans: weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, list[Batch]]]]
_plans = weakref.WeakKeyDictionary()


def _check(rule: str, owner: Tensor, state: State, label: str) -> tuple[Batch, bytes]:
    """An empty batch that would suit the parameter, and its TENSOR."""
    sharded, param = shards.is_sharded(owner), shards.local(owner)
    grad = shards.local_grad(owner) if sharded else owner.grad
    call = TorchCall(f"param{label}", param)
    call.describe(f"param{label}", param)
    call.describe(f"grad{label}", grad)
    if not sharded and not param.is_contiguous():
        param.data = param.data.contiguous()
    if not sharded and not grad.is_contiguous():
        grad = param.grad = grad.contiguous()
    states.flatten_strides(state)
    states.update_layout(rule, state, param.numel())
    if not single.has_kernel_dtypes(param, grad):
        return Batch(None, sharded), b""
    first, second = map(state.get, single.CODEBOOK_KEYS)
    options = StepOptions(rule=rule, codebook1=first, codebook2=second)
    arrays = single.arrays_of(state)
    translated = translate_state(arrays, options)
    kind, members = describe_tensor(call, label, param, grad, arrays, options)
    kept = call if call.copies or translated else None
    return Batch(kind, sharded, call=kept, translated=translated), TENSOR.pack(*members)


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether its class, and not its memory, says what it holds."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _leave_to_bitsandbytes(optimizer: Any, group: Config, group_index: int, index: int) -> None:
    param = group["params"][index]
    step = optimizer.state[param]["step"]
    optimizer.prefetch_state(param)
    try:
        optimizer.update_step(group, param, group_index, index)
    except Exception as error:
        if not _is_wrapper(param):
            raise
        optimizer.state[param]["step"] = step
        raise ArgumentError(
            f"param[{group_index}][{index}] has no storage that kbit can use, and its class, "
            f"{type(param).__name__}, failed in bitsandbytes' own step: {error}"
        ) from error


def _sort_into_batches(optimizer: Any, group_index: int, group: Config) -> list[Batch]:
    """Checks every parameter that has a gradient, and steps those that kbit cannot."""
    checked: list[tuple[int, Any, Batch, bytes]] = []
    extents: list[tuple[int, int, int]] = []
    manager, paged_values = optimizer.mng, 0
    stock_config = getattr(optimizer.get_config, "__func__", None) is Optimizer8bit.get_config
    for index, param in enumerate(group["params"]):
        if param.grad is None:
            continue
        state = optimizer.state[param]
        if not state:
            states.create(optimizer, group, group_index, index)
        if (
            param.device.type not in status.devices
            or single.is_deprecated(state, optimizer.get_config(group_index, index, group))
            or (not shards.is_sharded(param) and (_is_wrapper(param) or _is_wrapper(param.grad)))
        ):
            _leave_to_bitsandbytes(optimizer, group, group_index, index)
            continue
        fresh, tensor = _check(optimizer.optimizer_name, param, state, f"[{group_index}][{index}]")
        own = shards.local(param)
        extents += [(held.data_ptr(), held.nbytes, index) for held in (own, state["state1"])]
        paged_values += own.numel() if optimizer.is_paged else 0
        overridden = id(param) in manager.pid2config or (group_index, index) in manager.index2config
        step = state["step"] if step_count.is_on_device(state["step"]) else int(state["step"])
        shared = param.device, fresh.kind, fresh.sharded, step, paged_values // PAGED_BATCH_VALUES
        alone = fresh.call or overridden or not stock_config
        checked.append((index, index if alone else shared, fresh, tensor))
    # Parameters that share memory are stepped one after the other, as PyTorch steps them.
    in_turn = overlapping(extents)
    batches: dict[Any, Batch] = {}
    for index, key, fresh, tensor in checked:
        batch = batches.setdefault(index if index in in_turn else key, fresh)
        batch.indices.append(index)
        batch.members.frombytes(tensor)
        if index in in_turn and fresh.call:
            # Its copies would be older than the steps before it.
            batch.kind = None
    return list(batches.values())


def work_for(optimizer: Any, group_index: int, group: Config, capturing: bool) -> list[Work]:
    plans, manager = _plans.setdefault(optimizer, {}), optimizer.mng
    grads = list(map(attrgetter("grad"), group["params"]))
    present = [grad is not None for grad in grads]
    basis = present, set(manager.pid2config), set(manager.index2config)
    known_basis, batches = plans.get(group_index, (None, []))
    if known_basis == basis:
        work = [Work(optimizer, group, grads, batch) for batch in batches]
        if all(item.identity() == item.batch.identity for item in work):
            return work
    if capturing and any(present):
        raise UnsupportedError(NEEDS_WARM_UP)
    plans.pop(group_index, None)
    batches = _sort_into_batches(optimizer, group_index, group)
    # The check replaces gradients that are not dense.
    grads = list(map(attrgetter("grad"), group["params"]))
    work = [Work(optimizer, group, grads, batch) for batch in batches]
    for item in work:
        step_count.check_all_advance(optimizer, item.states)
        item.batch.identity = None if item.batch.call else item.identity()
    covers_all = sum(len(batch.indices) for batch in batches) == sum(present)
    if covers_all and all(batch.identity for batch in batches):
        plans[group_index] = basis, batches
    return work
