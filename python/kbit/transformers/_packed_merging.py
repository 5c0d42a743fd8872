"""Merging an adapter into a packed model first makes it dense, as kbit writes no such codes."""

from collections.abc import Callable
from typing import Any

from peft.tuners.tuners_utils import BaseTuner

from kbit.bnb.guards import find, wrap


def _wrap_merge(original: Callable[..., Any]) -> Callable[..., Any]:
    def merge(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(getattr(self.model, "hf_quantizer", None), "packed_layout"):
            self.model.dequantize()
        return original(self, *args, **kwargs)

    return merge


def apply() -> None:
    merges = {
        "merge_and_unload": "self progressbar safe_merge adapter_names",
        "merge_adapter": "self adapter_names safe_merge",
    }
    for name, parameters in merges.items():
        find(BaseTuner, name, parameters)
    for name, parameters in merges.items():
        wrap(_wrap_merge, name, parameters, BaseTuner)
