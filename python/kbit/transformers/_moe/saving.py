"""save_pretrained for a model with 4-bit experts: one bitsandbytes module for each matrix."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import BitsAndBytesConfig

import kbit
from kbit._types import float_name
from kbit.torch._expert_forward import projections
from kbit.torch._experts import quantized_experts
from kbit.transformers._moe import modules
from kbit.transformers._moe.joined import split
from kbit.transformers._moe.sources import EXPERT_KEY, ROLES, matrix_shape, roles_of

_ABSENT = object()


def _spelling(model: Any) -> dict[str, str]:
    """Some families' checkpoints call the projections w1, w3 and w2."""
    rules = get_model_conversion_mapping(model, add_legacy=False)
    numbered = any("*.w1.weight" in pattern for rule in rules for pattern in rule.source_patterns)
    return {role: name for name, role in ROLES.items()} if numbered else {}


def _by_expert(
    model: Any, state_dict: dict[str, Tensor], storage: torch.dtype
) -> dict[str, Tensor]:
    result, spelling = dict(state_dict), _spelling(model)
    for path, experts in quantized_experts(model).items():
        for projection in projections(experts):
            name, weight = f"{path}.{projection}", getattr(experts, projection)
            if (codes := result.get(name + ".codes")) is None:
                continue
            if codes.is_meta:
                codes = load_offloaded_parameter(model, name + ".codes")
            for part in weight.state_dict():
                result.pop(f"{name}.{part}", None)
            roles = roles_of(experts, projection)
            if getattr(weight, "pieces", None) == weight.shape[0]:
                roles = (projection,)
            dtype = getattr(weight, "source_dtype", None) or float_name(model.dtype)
            shape = matrix_shape(experts, projection, len(roles))
            for index, piece in enumerate(split(name, weight, codes, shape)):
                expert, role = index // len(roles), roles[index % len(roles)]
                key = f"{path}.{expert}.{spelling.get(role, role)}.weight"
                piece = replace(piece, codes=piece.codes.view(storage), dtype=dtype)
                result.update({key + suffix: t for suffix, t in modules.write(piece).items()})
    return result


def _config_for_experts_alone(model: Any) -> BitsAndBytesConfig:
    weight = next(iter(quantized_experts(model).values())).down_proj
    linear = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=weight.type4,
        bnb_4bit_use_double_quant=weight.scale_codes is not None,
        llm_int8_skip_modules=linear,
    )


@contextlib.contextmanager
def _attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def reversible(rules: list[Any] | None) -> list[Any] | None:
    """Without the quantizer's own steps, which saving would try to undo, and cannot."""
    return rules and [
        rule
        for rule in rules
        if not any(hasattr(step, "hf_quantizer") for step in getattr(rule, "operations", ()))
    ]


def wrap_revert(original: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    def revert(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Renames the experts' module once, and keeps a family's rules off the names within it."""
        layers, result, rest = quantized_experts(model), {}, {}

        @functools.cache
        def stored_name(path: str) -> str:
            (name,) = original(model, {path + ".0.": torch.empty(0)})
            return name.removesuffix(".0.")

        for key, tensor in state_dict.items():
            if (match := EXPERT_KEY.fullmatch(key)) and (path := match["prefix"]) in layers:
                result[stored_name(path) + key.removeprefix(path)] = tensor
            else:
                rest[key] = tensor
        return original(model, rest) | result if result else original(model, state_dict)

    return revert


def wrap_save(original: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(original)

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        quantizer = getattr(self, "hf_quantizer", None)
        is_served = self._hf_peft_config_loaded or hasattr(quantizer, "packed_layout")
        if is_served or not quantized_experts(self):
            return original(self, *args, **kwargs)
        if any(hasattr(module, "base_layer") for module in self.modules()):
            raise kbit.ArgumentError("the model holds adapters; merge or unload them first")
        if quantizer is None:
            config = _config_for_experts_alone(self)
        elif isinstance(quantizer, Bnb4BitHfQuantizer):
            config = quantizer.quantization_config
        else:
            raise kbit.UnsupportedError(
                f"4-bit experts cannot be saved beside the layers of a {type(quantizer).__name__}"
            )
        call = signature.bind(self, *args, **kwargs)
        if (tensors := call.arguments.get("state_dict")) is None:
            tensors = self.state_dict()
        call.arguments["state_dict"] = _by_expert(self, tensors, config.bnb_4bit_quant_storage)
        rules = reversible(getattr(self, "_weight_conversions", None))
        # With a quantizer, transformers would ignore the state dict that it is given.
        with (
            _attribute(self, "hf_quantizer", None),
            _attribute(self, "_weight_conversions", rules),
            _attribute(self.config, "quantization_config", config),
        ):
            return original(*call.args, **call.kwargs)

    return save_pretrained
