"""Every change that kbit makes to the Python of bitsandbytes and peft: what operators cannot give.

A patch imports and checks all that it relies on before it changes anything, so one that no longer
fits costs only itself.
"""

import functools
import sys
from collections.abc import Callable

import _kbit_startup
import bitsandbytes as bnb
import torch
from bitsandbytes import functional

from kbit.bnb import status, warn
from kbit.bnb.guards import find, require, uses_only, wrap


class Needless(Exception):
    """The patch has nothing to do on this machine."""


def no_repacking() -> None:
    """Linear4bit would rewrite its CPU weights in place, and round their scales, on first use."""
    if "cpu" not in status.devices:
        raise Needless("kbit does not serve the CPU")
    flag = "support_avx512bf16_for_cpu"
    # The value is still stored, so that a pickled layer works without kbit.
    never = property(lambda _: False, lambda layer, value: vars(layer).update({flag: value}))
    setattr(bnb.nn.Linear4bit, flag, never)


def matmul_4bit() -> None:
    """The fused forward and backward. 0.49 has an operator for neither, 0.50 for the first."""
    from kbit.bnb import linear4

    owners = bnb.autograd._functions, bnb
    uses_only(owners[0].matmul_4bit, linear4.KNOWN_IN_MATMUL)
    wrap(linear4.wrap_matmul, "matmul_4bit", "A B quant_state out bias", *owners)


def linear_4bit() -> None:
    """A short way from the layer to the kernel."""
    from kbit.bnb import linear4

    if "matmul_4bit" not in status.patches:
        raise Needless("it builds on matmul_4bit")
    require(torch._C, linear4.PRIVATE_NAMES)
    uses_only(find(bnb.nn.Linear4bit, "forward", "self x"), linear4.KNOWN_IN_FORWARD)
    wrap(linear4.wrap_forward, "forward", "self x", bnb.nn.Linear4bit)


def quant_map() -> None:
    """A state's own 16 values count, and its codebooks are read before any graph capture."""
    from kbit.bnb import quant_state

    state = functional.QuantState
    parameters = "self absmax shape code blocksize quant_type dtype offset state2"
    find(state, "__init__", parameters)
    find(state, "to", "self device")
    if vars(state).keys() & {"__deepcopy__", "__getstate__", "__setstate__", "__reduce__"}:
        raise TypeError("QuantState has its own way to be copied")
    decoding = "A quant_state absmax out blocksize quant_type"
    wrap(quant_state.wrap_dequantize, "dequantize_4bit", decoding, functional)
    wrap(quant_state.then_read, "__init__", parameters, state)
    wrap(quant_state.then_read, "to", "self device", state)
    state.__deepcopy__, state.__setstate__ = quant_state.deep_copy, quant_state.restore


def moving() -> None:
    """A move, a cast or an offload takes all of a layer's parts along, and damages none."""
    from kbit.bnb import modules

    layers = bnb.nn.Linear4bit, bnb.nn.Embedding4bit, bnb.nn.Linear8bitLt
    for layer in layers:
        find(layer, "_apply", "self fn recurse")
        find(layer, "__setstate__", "self state")
    require(bnb.MatmulLtState, "CB SCB has_fp16_weights")
    wrap(modules.wrap_state_to, "to", "self device", functional.QuantState)
    for layer, wrapper in zip(layers, modules.APPLY_WRAPPERS, strict=True):
        wrap(wrapper, "_apply", "self fn recurse", layer)
    for layer in layers[:2]:
        wrap(modules.wrap_restore4, "__setstate__", "self state", layer)


def loading() -> None:
    """load_state_dict takes the scales with the codes."""
    from kbit.bnb import modules

    name, parameters = "_load_from_state_dict", modules.LOAD_PARAMETERS
    if name in vars(bnb.nn.Linear4bit):
        raise Needless("Linear4bit has its own way to load")
    find(bnb.nn.Linear8bitLt, name, parameters)
    find(functional.QuantState, "from_dict", "qs_dict device")
    wrap(modules.wrap_load4, name, parameters, bnb.nn.Linear4bit)
    wrap(modules.wrap_load8, name, parameters, bnb.nn.Linear8bitLt)


def int8_linear() -> None:
    """One op on the input's own type, instead of five after a cast to f16."""
    from kbit.bnb import int8

    require(bnb.MatmulLtState, "CB SCB idx threshold is_training has_fp16_weights")
    wrap(int8.wrap_matmul, "matmul", "A B out state threshold bias", bnb.autograd._functions, bnb)
    bnb.MatmulLtState.idx = int8.outlier_columns


def optimizer_options() -> None:
    """nesterov, amsgrad and the other options that bitsandbytes takes and then ignores."""
    from kbit.bnb.optimizers import settings, single, step

    parameters = "self group p gindex pindex"
    for kind in step.UPDATERS:
        find(kind, "get_config", "self gindex pindex group")
        find(kind, "update_step", parameters)
    for kind in step.UPDATERS:
        wrap(single.wrap_update_step, "update_step", parameters, kind)
    for kind in {kind for base in step.UPDATERS for kind in base.__subclasses__()}:
        if settings.drops_options(kind):
            kind.__init__ = functools.wraps(kind.__init__)(settings.wrap_init(kind.__init__))


def optimizer_overrides() -> None:
    """An override reaches its own parameter only."""
    from kbit.bnb.optimizers import overrides

    manager, base = bnb.optim.GlobalOptimManager, bnb.optim.optimizer.Optimizer8bit
    uses_only(find(manager, "register_parameters", "self params"), overrides.KNOWN_IN_REGISTER)
    uses_only(find(base, "check_overrides", "self"), overrides.KNOWN_IN_CHECK)
    wrappers = (
        (overrides.wrap_initialize, "initialize", "self", manager),
        (
            overrides.wrap_override_config,
            "override_config",
            "self parameters key value key_value_dict",
            manager,
        ),
        (lambda _: overrides.register_parameters, "register_parameters", "self params", manager),
        (lambda _: overrides.check_overrides, "check_overrides", "self", base),
        (overrides.wrap_get_config, "get_config", "self gindex pindex group", base),
    )
    for _, name, parameters, owner in wrappers:
        find(owner, name, parameters)
    for arguments in wrappers:
        wrap(*arguments)


def optimizer_state() -> None:
    """State dicts wait for paged memory, and hold DTensors for sharded parameters."""
    from kbit.bnb.optimizers import states

    base, loading = bnb.optim.optimizer.Optimizer8bit, "self state_dict move_to_device"
    find(base, "load_state_dict", loading)
    wrap(states.wrap_state_dict, "state_dict", "self", base)
    wrap(states.wrap_load_state_dict, "load_state_dict", loading, base)


def optimizer_step() -> None:
    """One op for all of a group's parameters, and no synchronisation."""
    from kbit.bnb.optimizers import step

    base = bnb.optim.optimizer.Optimizer8bit
    find(base, "get_config", "self gindex pindex group")
    find(base, "init_state", "self group p gindex pindex")
    find(base, "prefetch_state", "self p")
    updates = [find(kind, "update_step", "self group p gindex pindex") for kind in step.UPDATERS]
    for update in updates:
        uses_only(update, step.KNOWN_IN_UPDATE)
    uses_only(original := find(base, "step", "self closure"), step.KNOWN_IN_STEP)
    step.stock_updates[:] = updates
    # It must not pass for the original: unsloth replaces a step whose source it recognizes.
    base.step = step.wrap_step(original)
    base.step.__doc__ = original.__doc__


def native_symbols() -> None:
    """Paged memory, and the kernels that unsloth calls by address."""
    from bitsandbytes import cextension

    from kbit.bnb import symbols

    if cextension.BNB_BACKEND != "CPU" and not status.gpu:
        raise Needless("bitsandbytes keeps the GPU")
    library = symbols.Library(functional.lib)
    wrap(symbols.wrap_get_ptr, "get_ptr", "A", functional)
    functional.lib = cextension.lib = library


def peft_lora() -> None:
    """No copy of each 4-bit output."""
    from kbit.bnb import lora

    layer = sys.modules[_kbit_startup.PEFT_LAYERS].Linear4bit
    lora.check_hooks()
    uses_only(find(layer, "forward", "self x args kwargs"), lora.KNOWN_IN_FORWARD)
    wrap(lora.wrap_forward, "forward", "self x args kwargs", layer)


PATCHES = (
    no_repacking,
    matmul_4bit,
    linear_4bit,
    quant_map,
    moving,
    loading,
    int8_linear,
    optimizer_options,
    optimizer_overrides,
    optimizer_state,
    optimizer_step,
    native_symbols,
)
# Patches of other packages, and the module that each waits for.
LATER_PATCHES = {peft_lora: _kbit_startup.PEFT_LAYERS}


def apply(patch: Callable[[], None]) -> None:
    name = patch.__name__
    try:
        patch()
    except Needless as reason:
        status.skipped[name] = str(reason)
    except Exception as error:
        status.skipped[name] = f"what it relies on has changed: {error}"
        warn(f"skipped the patch {name}, as {status.skipped[name]}")
    else:
        status.skipped.pop(name, None)
        status.patches.append(name)


def apply_all() -> None:
    for patch in PATCHES:
        apply(patch)
    for patch, module in LATER_PATCHES.items():
        status.skipped[patch.__name__] = f"{module} has not been imported"
        _kbit_startup.after_import(module, functools.partial(apply, patch))
