"""from_pretrained keeps other libraries' low-bit checkpoints packed, and needs none of them.

A quantizer is registered for a whole quant_method, so this patches the choice of one instead: the
variants that kbit does not cover then stay with transformers.
"""

import logging
from collections.abc import Callable
from math import prod
from typing import Any

from transformers import modeling_utils

from kbit.bnb.guards import find, wrap
from kbit.transformers import _features
from kbit.transformers._packed import configs, loading, saving
from kbit.transformers._packed.quantizer import PackedConfig, PackedQuantizer

_log = logging.getLogger("kbit")


def _quantizer_for(config: Any) -> PackedQuantizer | None:
    holders = config, config.get_text_config(decoder=True)
    found = next(filter(None, (getattr(it, "quantization_config", None) for it in holders)), None)
    settings = found.to_dict() if isinstance(found, PackedConfig) else found
    if not (isinstance(settings, dict) and settings.get("quant_method") in list(configs.METHODS)):
        return None
    try:
        scheme = configs.scheme_of(settings)
    except configs.NotCovered as reason:
        _log.warning("kbit: transformers loads this checkpoint by itself, as %s", reason)
        return None
    if configs.quantizes_activations(settings):
        _log.warning("kbit: this checkpoint asks for quantized activations; they stay as they are")
    return PackedQuantizer(PackedConfig(settings), scheme)


def _wrap_choice(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_hf_quantizer(
        config: Any, quantization_config: Any, device_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_free = quantization_config is None and not kwargs.get("gguf_file")
        if not (is_free and (quantizer := _quantizer_for(config))):
            return original(config, quantization_config, device_map, *args, **kwargs)
        config.quantization_config = quantizer.quantization_config
        return quantizer, config, device_map

    return get_hf_quantizer


def _wrap_count(original: Callable[..., int]) -> Callable[..., int]:
    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        weights = () if only_trainable else saving.packed_weights(self).values()
        uncounted = sum(prod(weight.shape) - weight.codes.numel() for weight in weights)
        return original(self, only_trainable, exclude_embeddings) + uncounted

    return num_parameters


def apply() -> None:
    if reason := _features.reason("expert_checkpoints"):
        raise RuntimeError(f"expert_checkpoints is not in force, as {reason}")
    model = modeling_utils.PreTrainedModel
    patches = (
        (
            _wrap_choice,
            "get_hf_quantizer",
            "config quantization_config device_map weights_only user_agent gguf_file",
            modeling_utils,
        ),
        (
            loading.wrap_load,
            "convert_and_load_state_dict_in_model",
            "model state_dict load_config disk_offload_index",
            modeling_utils,
        ),
        (saving.wrap_revert, "revert_weight_conversion", "model state_dict", modeling_utils),
        (_wrap_count, "num_parameters", "self only_trainable exclude_embeddings", model),
    )
    for _, name, parameters, owner in patches:
        find(owner, name, parameters)
    for patch in patches:
        wrap(*patch)
