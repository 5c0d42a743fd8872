"""Every change that kbit makes to the Python of bitsandbytes and peft: what operators cannot give.

A patch first looks up all that it needs, so that one which does not fit changes nothing.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import bitsandbytes as bnb
from bitsandbytes import cextension, functional
from bitsandbytes.autograd import _functions as autograd
from bitsandbytes.nn.modules import Linear4bit
from bitsandbytes.optim.optimizer import Optimizer8bit

from kbit.bnb import installed_version, int8, linear4, lora, optimizers, status, symbols, warn


def _find(owner: Any, name: str, parameters: str) -> Callable[..., Any]:
    function = getattr(owner, name)
    found = " ".join(inspect.signature(function).parameters)
    if found != parameters:
        raise TypeError(f"{name} takes ({found}), not ({parameters})")
    return function


def _wrap(wrapper: Callable[..., Any], name: str, parameters: str, *owners: Any) -> None:
    original = _find(owners[0], name, parameters)
    replacement = functools.update_wrapper(wrapper(original), original)
    for owner in owners:
        setattr(owner, name, replacement)


def no_repacking() -> None:
    """Linear4bit would rewrite its CPU weights in place, and round their scales, on first use."""
    flag = "support_avx512bf16_for_cpu"
    if "cpu" in status.devices:
        # The value is still stored, so that a pickled layer works without kbit.
        never = property(lambda _: False, lambda layer, value: vars(layer).update({flag: value}))
        setattr(Linear4bit, flag, never)


def matmul_4bit() -> None:
    """The fused forward and backward. 0.49 has an operator for neither, 0.50 for the first."""
    _wrap(linear4.wrap_matmul, "matmul_4bit", "A B quant_state out bias", autograd, bnb)


def linear_4bit() -> None:
    """A short way from the layer to the kernel."""
    _wrap(linear4.wrap_forward, "forward", "self x", Linear4bit)


def int8_linear() -> None:
    """One op on the input's own type, instead of five after a cast to f16."""
    state_type = autograd.MatmulLtState
    _wrap(int8.wrap_matmul, "matmul", "A B out state threshold bias", autograd, bnb)
    state_type.idx = int8.outlier_columns


def optimizer_step() -> None:
    """One op for all of a group's parameters, and no synchronisation."""
    _find(Optimizer8bit, "get_config", "self gindex pindex group")
    _find(Optimizer8bit, "init_state", "self group p gindex pindex")
    _find(Optimizer8bit, "prefetch_state", "self p")
    _wrap(optimizers.wrap_step, "step", "self closure", Optimizer8bit)


def native_symbols() -> None:
    """Paged memory, and the kernels that unsloth calls by address."""
    if cextension.BNB_BACKEND != "CPU" and not status.gpu:
        return
    library = symbols.Library(functional.lib)
    _wrap(symbols.wrap_get_ptr, "get_ptr", "A", functional)
    functional.lib = cextension.lib = library


def peft_lora() -> None:
    """No copy of each 4-bit output. Only speed is at stake, so a newer peft is left in silence."""

    def patch() -> None:
        with contextlib.suppress(AttributeError, TypeError, metadata.PackageNotFoundError):
            if lora.OLDEST_PEFT <= installed_version("peft") <= lora.NEWEST_PEFT:
                layer = sys.modules[lora.MODULE].Linear4bit
                _wrap(lora.wrap_forward, "forward", "self x args kwargs", layer)

    lora.waiting.append(patch)


PATCHES = (
    no_repacking,
    matmul_4bit,
    linear_4bit,
    int8_linear,
    optimizer_step,
    native_symbols,
    peft_lora,
)


def apply_all() -> None:
    for patch in PATCHES:
        try:
            patch()
        except (AttributeError, TypeError) as error:
            warn(f"skipped the patch {patch.__name__}, as bitsandbytes has changed: {error}")
        else:
            status.patches.append(patch.__name__)
