"""Makes each override of GlobalOptimManager reach its own parameter, and no other.

bitsandbytes files an override under the parameter's place in a list, which any optimizer's list
also has, and under its id, which a later tensor may get. Here only the id counts, and only while
the parameter lives. The place serves to find a parameter that a move has replaced.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Config = dict[str, Any]

KNOWN_IN_REGISTER = "dict enumerate id index2config isinstance list pid2config"
KNOWN_IN_CHECK = """Parameter Tensor enumerate getattr id index2config isinstance mng
    module_weight_config_triple param_groups pid2config torch"""


@dataclass
class _Registered:
    """A parameter that register_parameters has seen, and that no optimizer has stepped yet."""

    param: Callable[[], Tensor | None]
    shape: torch.Size
    config: Config

    def was_moved_to(self, heir: Tensor) -> bool:
        """The program may still hold the original, but then on another device."""
        original = self.param()
        return heir.shape == self.shape and (original is None or original.device != heir.device)


# By id of an overridden parameter.
_references: dict[int, Callable[[], Tensor | None]] = {}
# By group and place in it.
_registered: dict[tuple[int, int], _Registered] = {}


def _follow(manager: Any, param: Tensor) -> Callable[[], Tensor | None]:
    key = id(param)

    def forget(_: object) -> None:
        _references.pop(key, None)
        manager.pid2config.pop(key, None)

    if key not in _references:
        # PyTorch moves some tensors by swapping them, which a weak reference would prevent.
        swaps = torch.__future__.get_swap_module_params_on_conversion()
        is_wrapper = hasattr(param, "__tensor_flatten__")
        _references[key] = (lambda: param) if swaps or is_wrapper else weakref.ref(param, forget)
    return _references[key]


def wrap_initialize(original: Callable[..., Any]) -> Callable[..., Any]:
    def initialize(self: Any) -> None:
        original(self)
        _references.clear()
        _registered.clear()

    return initialize


def wrap_override_config(original: Callable[..., Any]) -> Callable[..., Any]:
    def override_config(
        self: Any, parameters: Any, key: Any = None, value: Any = None, key_value_dict: Any = None
    ) -> None:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for known in self.pid2config.keys() & map(id, params):
            # It is updated in place, and other parameters may share it.
            self.pid2config[known] = dict(self.pid2config[known])
        original(self, params, key, value, key_value_dict)
        for param in params:
            if id(param) in self.pid2config and isinstance(param, Tensor):
                _follow(self, param)
        for entry in _registered.values():
            entry.config = self.pid2config.get(id(entry.param()), entry.config)

    return override_config


def register_parameters(self: Any, params: Any) -> None:
    groups = list(params)
    for group_index, group in enumerate(
        groups if isinstance(groups[0], dict) else [{"params": groups}]
    ):
        for index, param in enumerate(group["params"]):
            if (config := self.pid2config.get(id(param))) is not None:
                entry = _Registered(_follow(self, param), param.shape, config)
                _registered[group_index, index] = entry


def check_overrides(self: Any) -> None:
    configs = self.mng.pid2config
    places = {
        (group_index, index): param
        for group_index, group in enumerate(self.param_groups)
        for index, param in enumerate(group["params"])
    }
    own = {id(param): param for param in places.values()}

    def add(param: Tensor, config: Config) -> None:
        configs[id(param)] = {**configs[id(param)], **config} if id(param) in configs else config
        _follow(self.mng, param)

    for place, entry in list(_registered.items()):
        if id(entry.param()) in own:
            del _registered[place]
        elif place in places and entry.was_moved_to(heir := places[place]):
            add(heir, {**entry.config, **configs.get(id(heir), {})})
            del _registered[place]
    for module, name, config in self.mng.module_weight_config_triple:
        if id(param := getattr(module, name)) in own:
            add(param, config)


def wrap_get_config(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_config(self: Any, gindex: int, pindex: int, group: Config) -> Config:
        """Before 0.50, bitsandbytes looks an override up by place alone."""
        config: Config = original(self, gindex, pindex, group)
        if overrides := self.mng.pid2config:
            config.update(overrides.get(id(self.param_groups[gindex]["params"][pindex]), ()))
        return config

    return get_config
