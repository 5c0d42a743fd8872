"""transformers loads, saves, counts and dequantizes 4-bit experts.

These are patches, and not a quantizer's methods, since a model that went through quantize_experts
has no quantizer.
"""

import functools
from collections.abc import Callable
from math import prod
from typing import Any

from transformers import core_model_loading, modeling_utils

from kbit.bnb.guards import find, require, wrap
from kbit.torch._expert_weight import ExpertWeight4
from kbit.torch._experts import dequantize_experts, quantized_experts
from kbit.transformers._moe import loading, saving


def _wrap_dequantize(original: Callable[..., Any]) -> Callable[..., Any]:
    def dequantize(self: Any, dtype: Any = None) -> Any:
        if not (layers := quantized_experts(self)):
            return original(self, dtype)
        dtype = dtype or self.dtype
        for experts in layers.values():
            dequantize_experts(experts, dtype)
        self._weight_conversions = saving.reversible(getattr(self, "_weight_conversions", None))
        if (quantizer := getattr(self, "hf_quantizer", None)) is None:
            return self
        if not getattr(self, "is_loaded_in_4bit", False) or any(
            type(param).__name__ == "Params4bit" for param in self.parameters()
        ):
            original(self, dtype)
        else:
            quantizer.remove_quantization_config(self)
        return self

    return dequantize


def _wrap_count(original: Callable[..., int]) -> Callable[..., int]:
    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        """transformers counts codes that are parameters, but not those that are buffers."""
        weights = () if only_trainable else self.modules()
        buffers = sum(prod(weight.shape) for weight in weights if type(weight) is ExpertWeight4)
        return original(self, only_trainable, exclude_embeddings) + buffers

    return num_parameters


def apply() -> None:
    model = modeling_utils.PreTrainedModel
    patches = (
        (
            loading.wrap_load,
            "convert_and_load_state_dict_in_model",
            "model state_dict load_config disk_offload_index",
            modeling_utils,
        ),
        (saving.wrap_revert, "revert_weight_conversion", "model state_dict", modeling_utils),
        (_wrap_dequantize, "dequantize", "self dtype", model),
        (_wrap_count, "num_parameters", "self only_trainable exclude_embeddings", model),
    )
    require(core_model_loading, "Transpose WeightConverter WeightRenaming rename_source_key")
    for _, name, parameters, owner in patches:
        find(owner, name, parameters)
    model.save_pretrained = functools.wraps(model.save_pretrained)(
        saving.wrap_save(model.save_pretrained)
    )
    for patch in patches:
        wrap(*patch)
