"""load_in_4bit quantizes experts too. The quantizer plans it, and _moe/loading.py does it."""

import inspect
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.quantizers import auto
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from kbit.bnb.guards import find
from kbit.torch._expert_forward import projections
from kbit.torch._experts import dense_experts
from kbit.transformers import _features
from kbit.transformers._moe.sources import EXPERT_KEY

_METHOD = "bitsandbytes_4bit"
# The codes, and a scale of 1 or 4 bytes for each 64.
_BYTES_PER_WEIGHT = {True: 0.5 + 1 / 64, False: 0.5 + 4 / 64}


def _may_store_4bit_experts(path: str) -> bool:
    if not str(path).endswith(".safetensors"):
        return True
    with safe_open(path, "pt") as file:
        return any(match and match["suffix"] for match in map(EXPERT_KEY.fullmatch, file.keys()))


class ExpertsQuantizer(Bnb4BitHfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        self.files: list[str] = list(kwargs.get("checkpoint_files") or ())
        self.dense_layers: dict[str, str] = {}
        """The experts that are not to be quantized, each with the reason."""
        self.stacks: set[str] = set()
        """The parameters that will take 4 bits."""
        layers = dense_experts(model)
        if self.pre_quantized and layers and not any(map(_may_store_4bit_experts, self.files)):
            return
        skipped = self.quantization_config.llm_int8_skip_modules
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        for path, experts in layers.items():
            names = [f"{path}.{name}" for name in projections(experts)]
            if not all(should_convert_module(name, skipped) for name in (path, *names)):
                self.dense_layers[path] = "llm_int8_skip_modules names them"
            elif tied.intersection(names):
                self.dense_layers[path] = "their weights are tied to others"
            else:
                self.stacks.update(names)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """What a device map is planned by."""
        if param_name in self.stacks:
            return _BYTES_PER_WEIGHT[self.quantization_config.bnb_4bit_use_double_quant]
        return super().param_element_size(model, param_name, param)


def apply() -> None:
    if reason := _features.reason("expert_checkpoints"):
        raise RuntimeError(f"expert_checkpoints is not in force, as {reason}")
    find(Bnb4BitHfQuantizer, "param_element_size", "self model param_name param")
    if "backend" not in inspect.signature(safe_open).parameters:
        raise TypeError("safe_open takes no backend")
    if (taken := auto.AUTO_QUANTIZER_MAPPING[_METHOD]) is not Bnb4BitHfQuantizer:
        raise TypeError(f"{taken.__qualname__} has replaced transformers' 4-bit quantizer")
    auto.AUTO_QUANTIZER_MAPPING[_METHOD] = ExpertsQuantizer
