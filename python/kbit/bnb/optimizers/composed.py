"""A step made of PyTorch's operators, for the options and types that no kernel takes.

It follows docs/formats.md, as the kernels do, and works through a tensor a span at a time.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kbit._errors import ArgumentError
from kbit._optimizer import RULES, STATE_BLOCK
from kbit._types import blocks_of
from kbit.bnb.optimizers.settings import SEED_STRIDE, Settings
from kbit.bnb.optimizers.slots import Slot

State = dict[str, Any]
Averages = dict[str, Tensor]

# A CPU keeps a span in its cache, and a GPU needs enough work for each launch.
CPU_SPAN, GPU_SPAN = 1 << 18, 1 << 23
# bitsandbytes loads a tensor of this name without casting it, and has no other use for it.
AMSGRAD_KEY = "max2"


def _least_square(beta: float, beta2: float) -> float:
    """The least v / mean² that exact arithmetic can give."""
    return (1 - beta2) * (1 - beta**2 / beta2) / (1 - beta) ** 2 if beta**2 < beta2 < 1 else 0.0


def _blend(old: Tensor, new: Tensor, beta: float) -> Tensor:
    return (old * beta).add_(new, alpha=1 - beta)


def _adam(averages: Averages, g: Tensor, step: int, s: Settings, quantized: bool) -> Tensor:
    rest1, rest2 = (1 - s.beta1**step, 1 - s.beta2**step) if s.bias_correction else (1.0, 1.0)
    m = averages["m"] = _blend(averages["m"], g, s.beta1)
    v = _blend(averages["v"], g * g, s.beta2)
    if quantized:
        v = v.maximum(_least_square(s.beta1, s.beta2) * m * m)
    direction = m / rest1
    if "s" in averages:
        slow = averages["s"] = _blend(averages["s"], g, s.beta3)
        direction.add_(slow, alpha=s.alpha)
        if quantized:
            weight = min(0.5, _least_square(min(s.beta3, s.beta2), s.beta2)) * rest2
            v = v.maximum(weight * slow * slow)
    averages["v"] = v
    if s.amsgrad:
        v = averages["top"] = v.maximum(averages["top"])
    return direction.div_((v / rest2).sqrt_().add_(s.eps))


def _lion(averages: Averages, g: Tensor, step: int, s: Settings, quantized: bool) -> Tensor:
    old, averages["m"] = averages["m"], _blend(averages["m"], g, s.beta2)
    return _blend(old, g, s.beta1).sign_()


def _momentum(averages: Averages, g: Tensor, step: int, s: Settings, quantized: bool) -> Tensor:
    m = averages["m"] = (averages["m"] * s.beta1).add_(g, alpha=1 - s.dampening) if step > 1 else g
    return g.add(m, alpha=s.beta1) if s.nesterov else m


def _over_root(averages: Averages, g: Tensor, step: int, s: Settings, quantized: bool) -> Tensor:
    old = averages["m"]
    averages["m"] = _blend(old, g * g, s.beta1) if s.rule == "rmsprop" else old + g * g
    update = g / averages["m"].sqrt().add_(s.eps)
    if s.momentum:
        update = averages["velocity"] = update.add_(averages["velocity"], alpha=s.momentum)
    return update


_UPDATES = {
    "adam": _adam,
    "lamb": _adam,
    "ademamix": _adam,
    "lion": _lion,
    "momentum": _momentum,
    "lars": _momentum,
    "rmsprop": _over_root,
    "adagrad": _over_root,
}


def _add_state(state: State, param: Tensor, settings: Settings) -> None:
    if settings.amsgrad and AMSGRAD_KEY not in state:
        state[AMSGRAD_KEY] = param.new_zeros(param.shape, dtype=torch.float32)
    if settings.momentum and "state2" not in state:
        state["state2"] = param.new_zeros(param.shape, dtype=state["state1"].dtype)
        if "absmax1" in state:
            state.update(absmax2=torch.zeros_like(state["absmax1"]), qmap2=state["qmap1"])


def _round_randomly(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator(values.device).manual_seed(seed % (1 << 64))
    near = values.to(dtype)
    far = near.nextafter(torch.where(values > near, math.inf, -math.inf).to(dtype))
    chance = (values - near) / (far.to(values.dtype) - near)
    draws = torch.rand(values.shape, generator=generator, dtype=torch.float32, device=values.device)
    return torch.where(draws < chance, far, near)


class _Step:
    def __init__(
        self, param: Tensor, grad: Tensor, state: State, step: int, settings: Settings
    ) -> None:
        self.step, self.settings, self.count = step, settings, param.numel()
        self.written: list[tuple[Tensor, Tensor]] = []
        # The state and the update are f32, but a wider parameter keeps its digits.
        self.dtype = torch.float64 if param.dtype == torch.float64 else torch.float32
        for name, tensor in (("param", param), ("grad", grad)):
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                raise ArgumentError(f"{name} is {tensor.dtype}, {tensor.layout}; use dense floats")
        if grad.numel() != self.count or grad.device != param.device:
            raise ArgumentError(f"grad needs {self.count} values on {param.device}, as param has")
        (self.param,), self.grad = self._rows("param", param, 1, self.count), grad.reshape(-1)
        self.quantized = state["state1"].dtype == torch.uint8
        rule = RULES[settings.rule]
        squares = _UPDATES[settings.rule] is _over_root
        self.slots = self._slots(state, 1, ("m", "s")[: rule.state1_copies], squares)
        if rule.has_state2:
            self.slots |= self._slots(state, 2, ("v",), True)
        if settings.momentum:
            self.slots |= self._slots(state, 2, ("velocity",), False)
        if settings.amsgrad:
            self.slots["top"] = Slot(*self._rows(AMSGRAD_KEY, state[AMSGRAD_KEY], 1, self.count))
        self.lr = settings.lr.reshape(()) if isinstance(settings.lr, Tensor) else settings.lr
        self.decoupled = settings.rule == "lion" or (rule.has_state2 and settings.adam_w_mode)

    def _rows(self, name: str, tensor: Tensor | None, rows: int, size: int) -> list[Tensor]:
        if tensor is None or tensor.numel() != rows * size:
            found = "no" if tensor is None else tensor.numel()
            raise ArgumentError(f"{name} has {found} values; it needs {rows * size}")
        self.written.append((tensor, dense := tensor.contiguous()))
        return [dense.view(rows, size)[row] for row in range(rows)]

    def _decay(self, mean: str) -> float:
        s = self.settings
        betas = {
            "m": s.beta2 if s.rule == "lion" else s.beta1,
            "s": s.beta3,
            "velocity": s.momentum,
        }
        return 1.0 if s.skip_zeros else betas[mean]

    def _slots(
        self, state: State, number: int, names: tuple[str, ...], squares: bool
    ) -> dict[str, Slot]:
        def rows(key: str, size: int) -> list[Tensor]:
            return self._rows(key, state.get(key), len(names), size)

        values = rows(f"state{number}", self.count)
        if not self.quantized:
            return dict(zip(names, map(Slot, values), strict=True))
        scales = rows(f"absmax{number}", blocks_of(self.count, STATE_BLOCK))
        return {
            name: Slot(
                codes, absmax, state[f"qmap{number}"], squares, 0 if squares else self._decay(name)
            )
            for name, codes, absmax in zip(names, values, scales, strict=True)
        }

    def spans(self) -> list[slice]:
        size = CPU_SPAN if self.param.is_cpu else GPU_SPAN
        return [slice(at, at + size) for at in range(0, self.count, size)]

    def advance(self, span: slice) -> tuple[Tensor, Tensor, Tensor | None, Averages]:
        """The parameter, its update, where it stays as it is, and the new state. Writes nothing."""
        s, p, g = self.settings, self.param[span].to(self.dtype), self.grad[span].float()
        g = g if s.gnorm_scale == 1 else g * s.gnorm_scale
        frozen = g == 0 if s.skip_zeros else None
        if s.weight_decay and not self.decoupled:
            g = g.add(p.float(), alpha=s.weight_decay)
        old = {name: slot.read(span, p.device) for name, slot in self.slots.items()}
        new = dict(old)
        update = _UPDATES[s.rule](new, g, self.step, s, self.quantized)
        if frozen is not None:
            new = {name: torch.where(frozen, old[name], new[name]) for name in new}
        if self.quantized:
            spoilt = torch.stack([values * 0 for values in new.values()]).sum(0).isnan()
            new = {name: values.masked_fill(spoilt, 0) for name, values in new.items()}
            frozen = spoilt if frozen is None else frozen | spoilt
        return p, update if frozen is None else update.masked_fill(frozen, 0), frozen, new

    def squared_norms(self) -> Tensor:
        total = self.param.new_zeros(2, dtype=torch.float32)
        for span in self.spans():
            total += torch.stack([each.float().square().sum() for each in self.advance(span)[:2]])
        return total

    def apply(self, span: slice, rate: float | Tensor) -> None:
        s, (p, update, frozen, averages) = self.settings, self.advance(span)
        kept = p * (1 - self.lr * s.weight_decay) if self.decoupled and s.weight_decay else p
        moved = kept - rate * update
        if frozen is not None:
            moved = torch.where(frozen, p, moved)
        if s.stochastic_rounding and self.param.element_size() == 2:
            seed = (s.seed + self.step) * SEED_STRIDE + span.start
            moved = _round_randomly(moved, self.param.dtype, seed)
        self.param[span] = moved
        for name, values in averages.items():
            self.slots[name].write(span, values)


@torch.no_grad()
def composed_step(
    param: Tensor,
    grad: Tensor,
    state: State,
    step: int,
    settings: Settings,
    add_across_shards: Callable[[Tensor], None] | None = None,
) -> None:
    _add_state(state, param, settings)
    work = _Step(param, grad, state, step, settings)
    rate = work.lr
    if settings.max_unorm:
        squares = work.squared_norms()
        if add_across_shards:
            add_across_shards(squares)
        limit, norm = settings.max_unorm * squares[0].sqrt(), squares[1].sqrt()
        rate = rate * torch.where((norm > limit) & (squares[0] > 0), limit / norm, 1.0)
        if state.get("unorm_vec") is not None:
            state["unorm_vec"].copy_(squares[1])
    for span in work.spans():
        work.apply(span, rate)
    for tensor, dense in work.written:
        if dense is not tensor:
            tensor.copy_(dense)
