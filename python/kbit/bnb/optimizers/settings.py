"""What one step does, from an optimizer's options, and the options that bitsandbytes drops."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kbit._optimizer import StepOptions

Config = dict[str, Any]

# Constructors take these and forget them. The values are those under which a rule is the plain one.
DROPPED_OPTIONS = {
    "nesterov": False,
    "amsgrad": False,
    "bias_correction": True,
    "adam_w_mode": True,
}
# bitsandbytes keeps these in "betas", and so overlooks them in a group or an override.
_BETA_NAMES = {
    "momentum": ("momentum", "dampening"),
    "lars": ("momentum", "dampening"),
    "rmsprop": ("alpha", "momentum"),
}
# How many of the betas each kernel reads.
_KERNEL_BETAS = {"adam": 2, "lamb": 2, "lion": 2, "ademamix": 3, "adagrad": 0}
_LIMITED_RULES = ("adam", "lamb", "momentum", "lars")
_LARGEST = torch.finfo(torch.float32).max
# Odd, so that each batch of a step gets a seed of its own.
SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclass(kw_only=True)
class Settings(StepOptions):
    """Also what no kernel does. Each has the meaning that it has in PyTorch or, for LAMB, Apex."""

    nesterov: bool = False
    dampening: float = 0.0
    amsgrad: bool = False
    bias_correction: bool = True
    adam_w_mode: bool = True
    momentum: float = 0.0
    """RMSprop's."""

    def is_plain(self) -> bool:
        """Whether bitsandbytes' own update_step would follow every option."""
        added = self.nesterov or self.dampening or self.amsgrad or self.momentum
        return self.bias_correction and self.adam_w_mode and not added

    def suits_kernel(self) -> bool:
        betas = (self.beta1, self.beta2, self.beta3)[: _KERNEL_BETAS.get(self.rule, 1)]
        sizes = self.alpha, self.eps, self.weight_decay, self.max_unorm
        return (
            self.is_plain()
            and all(0 <= beta < 1 for beta in betas)
            and all(0 <= size <= _LARGEST for size in sizes)
            and 0 < self.gnorm_scale <= _LARGEST
            and (not self.max_unorm or self.rule in _LIMITED_RULES)
        )


def learning_rate(lr: float | Tensor, where: torch.device) -> float | Tensor:
    """The kernel reads a tensor itself, so that nothing waits and a graph sees it change."""
    if isinstance(lr, Tensor) and lr.device == where and not lr.is_cpu:
        return lr.float()
    value = float(lr)
    # Only a tensor may be negative, as a schedule that ends at zero can be by a rounding error.
    return (
        value if 0 <= value < math.inf else torch.full((), value, dtype=torch.float32, device=where)
    )


def _scheduled_beta3(beta1: float, beta3: float, progress: float) -> float:
    """AdEMAMix raises the half-life linearly, from that of beta1 to that of beta3."""
    if progress >= 1 or beta1 == 0:
        return beta3
    return min(beta3, math.exp(1 / ((1 - progress) / math.log(beta1) + progress / math.log(beta3))))


def settings_for(optimizer: Any, config: Config, group: Config, step: int | Tensor) -> Settings:
    """`config` is what get_config gives: some of the group's options, and the overrides."""
    rule, given = optimizer.optimizer_name, {**optimizer.defaults, **group, **config}
    betas = [*map(float, config["betas"]), 0.0, 0.0][:3]
    for place, name in enumerate(_BETA_NAMES.get(rule, ())):
        # get_config makes up an alpha of 0 for a group that has none.
        if name in given and (given[name] or name != "alpha"):
            betas[place] = float(given[name])
    settings = Settings(
        rule=rule,
        lr=config["lr"],
        beta1=betas[0],
        beta2=betas[1],
        beta3=betas[2],
        alpha=float(config.get("alpha") or 0.0),
        eps=float(config["eps"]),
        weight_decay=max(float(config["weight_decay"]), 0.0),
        max_unorm=max(float(config["max_unorm"]), 0.0),
        skip_zeros=config["skip_zeros"],
        stochastic_rounding=given.get("stochastic_rounding", False),
        seed=given.get("rounding_seed", 0),
    )
    if rule in ("momentum", "lars"):
        settings.nesterov, settings.dampening = given.get("nesterov", False), betas[1]
    elif rule in ("adam", "lamb"):
        for name in ("amsgrad", "bias_correction", "adam_w_mode"):
            setattr(settings, name, given.get(name, DROPPED_OPTIONS[name]))
    elif rule == "rmsprop":
        settings.momentum = betas[1]
    if config.get("t_alpha"):
        settings.alpha *= min(1.0, int(step) / config["t_alpha"])
    if config.get("t_beta3"):
        settings.beta3 = _scheduled_beta3(betas[0], betas[2], int(step) / config["t_beta3"])
    return settings


def drops_options(kind: Any) -> bool:
    init = vars(kind).get("__init__")
    return bool(init and DROPPED_OPTIONS.keys() & inspect.signature(init).parameters.keys())


def wrap_init(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """Keeps only what is not the default, so that groups otherwise look as they always did."""
        original(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        if "max_unorm" in given and given.get("args") is None:
            # 0.49's LAMB drops this too.
            self.args.max_unorm = given["max_unorm"]
        for name, value in given.items():
            if name in DROPPED_OPTIONS and bool(value) != DROPPED_OPTIONS[name]:
                for group in (self.defaults, *self.param_groups):
                    group.setdefault(name, bool(value))

    return __init__
