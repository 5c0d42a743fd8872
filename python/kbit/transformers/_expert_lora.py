"""peft's LoRA on 4-bit experts, with peft's own layers, options and files.

peft finds and wraps the experts as it does on a dense model, since it is shown parameters of the
dense shape. Its wrappers then pass their factors to the experts, and build no dense weight.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, check_adapters_to_merge
from torch import Tensor, nn

from kbit.bnb.guards import find, require, wrap
from kbit.torch._expert_forward import projections
from kbit.torch._expert_weight import ExpertWeight4
from kbit.torch._experts import quantized_experts, swap_weights
from kbit.torch._thin import Adapter

_log = logging.getLogger("kbit")


def _stand_in(experts: nn.Module, weight: ExpertWeight4) -> nn.Parameter:
    """It has the dense shape, and the memory of one value."""
    value = torch.zeros((), dtype=torch.float32, device=weight._device())
    dense = value.expand(weight.shape)
    return nn.Parameter(dense.mT if experts.is_transposed else dense, requires_grad=False)


@contextlib.contextmanager
def _looking_dense(layers: list[nn.Module]) -> Iterator[None]:
    held = {e: {name: getattr(e, name) for name in projections(e)} for e in layers}
    try:
        for experts, weights in held.items():
            swap_weights(experts, {name: _stand_in(experts, w) for name, w in weights.items()})
        yield
    finally:
        for experts, weights in held.items():
            swap_weights(experts, weights)


def _wrap_inject(original: Callable[..., None]) -> Callable[..., None]:
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        layers, config = list(quantized_experts(model).values()), self.peft_config[adapter_name]
        wants_all = getattr(config, "target_modules", None) == "all-linear"
        with _looking_dense(layers):
            original(self, model, adapter_name, *args, **kwargs)
        if layers and wants_all and not getattr(config, "target_parameters", None):
            _log.warning(
                'kbit: peft\'s "all-linear" leaves out the experts of this model; '
                "for them, add target_parameters=%s to a LoraConfig",
                list(projections(layers[0])),
            )

    return inject_adapter


def _weight_of(wrapper: Any) -> ExpertWeight4 | None:
    weight = wrapper.get_base_layer()._modules.get(wrapper.parameter_name)
    return weight if isinstance(weight, ExpertWeight4) else None


def _wrap_get_param(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def get_param(self: Any) -> Tensor:
        weight = _weight_of(self)
        return original(self) if weight is None else _stand_in(self.get_base_layer(), weight)

    return get_param


def _factor(linear: Any, x: Tensor) -> Tensor:
    if type(linear) is nn.Linear and not linear.weight.is_meta:
        return linear.weight
    # A layer that is sharded or offloaded on its own has its weight only inside its forward.
    return linear(torch.eye(linear.in_features, dtype=linear.weight.dtype, device=x.device)).T


def _wrap_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (
            _weight_of(self) is None
            or self.disable_adapters
            or self.merged
            or "adapter_names" in kwargs
        ):
            return original(self, x, *args, **kwargs)
        adapters = list(kwargs.pop("adapters", ()))
        for name in self.active_adapters:
            if name in self.lora_A:
                a, b = _factor(self.lora_A[name], x), _factor(self.lora_B[name], x)
                adapters.append(Adapter(self.parameter_name, a, b, self.scaling[name]))
        return self.base_layer(x, *args, adapters=adapters, **kwargs)

    return forward


@torch.no_grad()
def _add_changes(wrapper: Any, weight: ExpertWeight4, names: list[str], sign: int) -> None:
    """The sum is rounded to 4 bits again, as peft does for a Linear4bit."""
    dense, (count, n, k) = weight.dequantize(), weight.shape
    for name in names:
        a = wrapper.lora_A[name].weight.to(dense).reshape(count, -1, k)
        b = wrapper.lora_B[name].weight.to(dense).reshape(n, -1, count).permute(2, 0, 1)
        dense.baddbmm_(b, a, alpha=sign * wrapper.scaling[name])
    weight._requantize(f"{wrapper.parameter_name} with the adapter {', '.join(names)}", dense)


def _wrap_merge(original: Callable[..., None]) -> Callable[..., None]:
    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if (weight := _weight_of(self)) is None:
            return original(self, safe_merge, adapter_names)
        if names := [n for n in check_adapters_to_merge(self, adapter_names) if n in self.lora_A]:
            warnings.warn(
                "Merging into 4-bit experts rounds them again, which can lose a small change. "
                "To keep it, merge into a dequantized model.",
                stacklevel=2,
            )
            _add_changes(self, weight, names, 1)
            self.merged_adapters += names

    return merge


def _wrap_unmerge(original: Callable[..., None]) -> Callable[..., None]:
    def unmerge(self: Any) -> None:
        if (weight := _weight_of(self)) is None or not self.merged:
            return original(self)
        _add_changes(self, weight, [n for n in self.merged_adapters if n in self.lora_A], -1)
        self.merged_adapters.clear()

    return unmerge


def apply() -> None:
    patches = (
        (
            _wrap_inject,
            "inject_adapter",
            "self model adapter_name autocast_adapter_dtype low_cpu_mem_usage state_dict",
            BaseTuner,
        ),
        (_wrap_get_param, "get_param", "self", ParamWrapper),
        (_wrap_forward, "forward", "self x args kwargs", ParamWrapper),
        (_wrap_merge, "merge", "self safe_merge adapter_names", ParamWrapper),
        (_wrap_unmerge, "unmerge", "self", ParamWrapper),
    )
    require(ParamWrapper, "active_adapters disable_adapters get_base_layer merged")
    for _, name, parameters, owner in patches:
        find(owner, name, parameters)
    for patch in patches:
        wrap(*patch)
