"""What transformers asks of a quantization method."""

import contextlib
import copy
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import kbit
from kbit.torch._experts import dequantize_experts, quantized_experts
from kbit.torch._packed_layers import PackedLinear, unpack_linear
from kbit.transformers._moe.sources import Checkpoint
from kbit.transformers._packed import layouts, llama4, saving
from kbit.transformers._packed.decoded import Decoded
from kbit.transformers._packed.targets import targets_of


class PackedConfig(QuantizationConfigMixin):
    """The checkpoint's own settings, which are saved as they were read."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.quant_method = settings, settings["quant_method"]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings)


class PackedQuantizer(HfQuantizer):
    is_trainable = True
    is_compileable = False

    def __init__(self, config: PackedConfig, scheme: layouts.Scheme) -> None:
        super().__init__(config, pre_quantized=True)
        self.packed_layout = scheme
        self.planned: dict[str, int] = {}
        """The bits of each weight that will be packed."""
        self.decoded: dict[str, Decoded] = {}
        """The packed modules that were loaded dense, by their keys in a dense checkpoint."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Finds the packed weights for a device map. Loading reports what is wrong with them."""
        with contextlib.ExitStack() as files, contextlib.suppress(kbit.Error):
            tensors: dict[str, Any] = {}
            for path in kwargs.get("checkpoint_files") or ():
                if str(path).endswith(".safetensors"):
                    file = files.enter_context(safe_open(path, "pt"))
                    tensors.update({key: file.get_slice(key) for key in file.offset_keys()})
            llama4.split_experts(model, tensors)
            checkpoint = Checkpoint(model, tensors, get_model_conversion_mapping(model))
            for target, modules in targets_of(model, checkpoint, self.packed_layout).packed.items():
                self.planned[target] = self.packed_layout.layout_of(modules[0]).bits

    def _convert_model_for_quantization(self, model: Any) -> None:
        """transformers would split Llama 4's experts by the quant_method, not by the tensors."""

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """With room for the scales of groups of 32."""
        if param_name not in self.planned:
            return param.element_size()
        return self.planned[param_name] / 8 + 5 / 32

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return None if model._hf_peft_config_loaded else saving.stored_state(model), {}

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = dtype or model.dtype
        for path, weight in saving.packed_weights(model).items():
            if weight.codes.is_meta:
                raise kbit.ArgumentError(f"{path} is offloaded, so it cannot be made dense")
        for experts in quantized_experts(model).values():
            dequantize_experts(experts, dtype)
        for module in list(model.modules()):
            if isinstance(module, PackedLinear):
                unpack_linear(module, dtype)
        self.remove_quantization_config(model)
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        # The rules that would have joined dense experts were never used, and saving needs them.
        model._weight_conversions = None
        return model
