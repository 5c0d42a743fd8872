"""One optimizer step over a list of arrays."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from kbit._blockwise import CODEBOOK8_SIZE
from kbit._errors import ArgumentError
from kbit._frameworks import Call, begin
from kbit._types import FLOATS, ITEM_SIZES, ArrayLike, blocks_of, choose

STATE_BLOCK = 256
STATE_BITS = {"float32": 32, "uint8": 8}
# kbit_optimizer_tensor: count, param, grad, state1, state2, absmax1, absmax2, state1_count.
TENSOR = struct.Struct("qPPPPPPq")
TENSOR_MEMBERS, GRAD_MEMBER = 8, 2
_SKIP_ZEROS, _STOCHASTIC_ROUNDING = 1, 2


class Rule(NamedTuple):
    number: int
    has_state2: bool
    state1_copies: int = 1


RULES = {
    "adam": Rule(1, True),
    "ademamix": Rule(2, True, 2),
    "lion": Rule(3, False),
    "momentum": Rule(4, False),
    "rmsprop": Rule(5, False),
    "adagrad": Rule(6, False),
    "lamb": Rule(7, True),
    "lars": Rule(8, False),
}


@dataclass(eq=False)
class OptimizerState:
    """The state of one parameter: float32, or uint8 with an absmax for each 256 values."""

    state1: ArrayLike
    state2: ArrayLike | None = None
    absmax1: ArrayLike | None = None
    absmax2: ArrayLike | None = None


@dataclass(kw_only=True)
class StepOptions:
    """What a step does. A rule ignores the fields that it has no use for."""

    rule: str = "adam"
    lr: float | ArrayLike = 1e-3
    """A float32 array of one value is read when the kernel runs."""
    beta1: float = 0.9
    beta2: float = 0.999
    beta3: float = 0.9999
    alpha: float = 5.0
    eps: float = 1e-8
    weight_decay: float = 0.0
    gnorm_scale: float = 1.0
    max_unorm: float = 0.0
    skip_zeros: bool = False
    stochastic_rounding: bool = False
    seed: int = 0
    codebook1: ArrayLike | None = None
    codebook2: ArrayLike | None = None


class Kind(NamedTuple):
    """What the tensors of one call have in common."""

    dtype: str
    state_bits: int
    codebook1: int
    codebook2: int


def optimizer_state(param: ArrayLike, rule: str = "adam", bits: int = 8) -> OptimizerState:
    """A fresh state of 8 or 32 bits, on the parameter's device."""
    call = begin("param", param)
    traits = choose("rule", rule, RULES)
    dtype = choose("bits", bits, {size: name for name, size in STATE_BITS.items()})
    values = call.describe("param", param)
    copies = (traits.state1_copies,) if traits.state1_copies > 1 else ()
    blocks = blocks_of(values.size, STATE_BLOCK)
    return OptimizerState(
        call.zeros((*copies, *values.shape), dtype)[0],
        call.zeros(values.shape, dtype)[0] if traits.has_state2 else None,
        call.zeros((*copies, blocks), "float32")[0] if bits == 8 else None,
        call.zeros((blocks,), "float32")[0] if bits == 8 and traits.has_state2 else None,
    )


def describe_tensor(
    call: Call,
    label: str,
    param: ArrayLike,
    grad: ArrayLike,
    state: OptimizerState,
    options: StepOptions,
) -> tuple[Kind, tuple[int, ...]]:
    """Checks one parameter's arrays, and gives the members of TENSOR."""
    traits = choose("rule", options.rule, RULES)
    values = call.update(f"param{label}", param, FLOATS)
    count = values.size
    gradient = call.read(f"grad{label}", grad, (values.dtype,), count)
    first = call.update(f"state1{label}", state.state1, STATE_BITS, traits.state1_copies * count)
    bits, blocks = STATE_BITS[first.dtype], blocks_of(count, STATE_BLOCK)

    def part(name: str, used: bool, dtype: str, size: int) -> int:
        return (
            call.update(name + label, getattr(state, name), (dtype,), size).address if used else 0
        )

    members = (
        count,
        values.address,
        gradient.address,
        first.address,
        part("state2", traits.has_state2, first.dtype, count),
        part("absmax1", bits == 8, "float32", traits.state1_copies * blocks),
        part("absmax2", bits == 8 and traits.has_state2, "float32", blocks),
        first.size,
    )
    codebook1 = call.codebook("codebook1", options.codebook1, CODEBOOK8_SIZE)
    codebook2 = call.codebook("codebook2", options.codebook2, CODEBOOK8_SIZE)
    return Kind(values.dtype, bits, codebook1, codebook2), members


def overlapping(extents: Iterable[tuple[int, int, int]]) -> set[int]:
    """From (address, bytes, owner), the owners whose memory is not theirs alone."""
    found: set[int] = set()
    reach, holder = 0, 0
    for start, size, owner in sorted(extents):
        if size and start < reach:
            found |= {holder, owner}
        if start + size > reach:
            reach, holder = start + size, owner
    return found


def run_step(
    call: Call, kind: Kind, tensors: bytes, step: int | ArrayLike, options: StepOptions
) -> None:
    """Steps an array of TENSOR that describe_tensor has checked."""
    fields: dict[str, float] = {}
    if isinstance(step, Real):
        fields["step"] = int(step)  # type: ignore[call-overload]
    else:
        fields["device_step"] = call.read("step", step, ("int64",), 1).address
    if isinstance(options.lr, Real):
        fields["lr"] = float(options.lr)
    else:
        fields["device_lr"] = call.read("lr", options.lr, ("float32",), 1).address
    if options.gnorm_scale == 0:
        # The C API would read it as unset.
        raise ArgumentError("gnorm_scale is 0; use a positive factor")
    call.run(
        "optimizer_step",
        rule=RULES[options.rule].number,
        dtype=FLOATS[kind.dtype],
        state_bits=kind.state_bits,
        flags=_SKIP_ZEROS * bool(options.skip_zeros)
        | _STOCHASTIC_ROUNDING * bool(options.stochastic_rounding),
        tensors=tensors,
        tensor_count=len(tensors) // TENSOR.size,
        tensor_stride=TENSOR.size,
        beta1=options.beta1,
        beta2=options.beta2,
        beta3=options.beta3,
        alpha=options.alpha,
        eps=options.eps,
        weight_decay=options.weight_decay,
        gnorm_scale=options.gnorm_scale,
        max_unorm=options.max_unorm,
        seed=options.seed,
        codebook1=kind.codebook1,
        codebook2=kind.codebook2,
        **fields,
    )


def optimizer_step(
    params: Sequence[ArrayLike],
    grads: Sequence[ArrayLike],
    states: Sequence[OptimizerState],
    step: int | ArrayLike,
    options: StepOptions,
) -> None:
    """Updates the parameters and their states in place. They share a device, dtype and state size.

    `step` counts from 1. An int64 array of one value is read when the kernel runs.
    """
    if not len(params) == len(grads) == len(states):
        raise ArgumentError(
            f"there are {len(params)} params, {len(grads)} grads and {len(states)} states"
        )
    if len(params) == 0:
        return
    # Indexing a stacked array makes new objects, which must outlive the call.
    params, grads = list(params), list(grads)
    call = begin("param[0]", params[0])
    described = [
        describe_tensor(call, f"[{i}]", param, grad, state, options)
        for i, (param, grad, state) in enumerate(zip(params, grads, states, strict=True))
    ]
    first = described[0][0]
    for i, (kind, _) in enumerate(described):
        if kind != first:
            raise ArgumentError(
                f"param[{i}] is {kind.dtype} with {kind.state_bits}-bit state, but param[0] is "
                f"{first.dtype} with {first.state_bits}-bit state; step them in separate calls"
            )
    item_bytes = ITEM_SIZES[first.dtype]
    extents = (
        extent
        for i, (_, (count, param, _, state1, *_)) in enumerate(described)
        for extent in ((param, count * item_bytes, i), (state1, count * first.state_bits // 8, i))
    )
    packed = [TENSOR.pack(*members) for _, members in described]
    # One op would step shared memory from several threads at once.
    for tensors in packed if overlapping(extents) else [b"".join(packed)]:
        run_step(call, first, tensors, step, options)
