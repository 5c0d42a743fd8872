"""The features of kbit.transformers.

The feature NAME is the function `apply` of the module _NAME here. That checks all that it relies on
before it changes anything, and raises if something no longer fits, which costs only that feature.
"""

import functools
import importlib.util
import logging
import sys

import _kbit_startup

# Each feature, and the module after whose import it is applied.
FEATURES = {
    "decoding": "transformers.generation.utils",
    "fused_lora": _kbit_startup.PEFT_LAYERS,
    "training": "transformers.modeling_layers",
    "fused_norms": "peft.tuners.tuners_utils",
    "expert_checkpoints": "transformers.modeling_utils",
    "experts": "transformers.modeling_utils",
    "expert_lora": "peft.tuners.lora.layer",
    "packed_checkpoints": "transformers.modeling_utils",
    "packed_merging": "peft.tuners.tuners_utils",
    "packed_lora": "peft.tuners.lora.layer",
    "unsloth_lora": "unsloth.kernels.fast_lora",
}
# These are listed only where their package is installed.
_OPTIONAL = {"unsloth_lora": "unsloth"}

_OFF = "neither kbit.transformers.enable() nor KBIT_TRANSFORMERS=1 has switched it on"
_reasons: dict[str, str | None] = {}
_log = logging.getLogger("kbit")


def listed() -> list[str]:
    def is_installed(package: str | None) -> bool:
        return not package or package in sys.modules or bool(importlib.util.find_spec(package))

    return [name for name in FEATURES if is_installed(_OPTIONAL.get(name))]


def reason(name: str) -> str | None:
    """Why the feature is not in force."""
    return _reasons.get(name, _OFF)


def _apply(name: str) -> None:
    try:
        importlib.import_module(f"kbit.transformers._{name}").apply()
    except Exception as error:
        _reasons[name] = f"what it relies on has changed: {error}"
        _log.warning("kbit: %s is not in force, as %s", name, _reasons[name])
    else:
        _reasons[name] = None


def switch_on(*names: str) -> None:
    for name in names:
        if name not in _reasons:
            _reasons[name] = f"{FEATURES[name]} has not been imported"
            _kbit_startup.after_import(FEATURES[name], functools.partial(_apply, name))
