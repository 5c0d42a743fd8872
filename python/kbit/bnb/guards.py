"""What a patch checks before it changes anything. Each check raises if its target has changed."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any


def require(owner: Any, names: str) -> None:
    for name in names.split():
        getattr(owner, name)


def find(owner: Any, name: str, parameters: str) -> Callable[..., Any]:
    function = getattr(owner, name)
    found = " ".join(inspect.signature(function).parameters)
    if found != parameters:
        raise TypeError(f"{name} takes ({found}), not ({parameters})")
    return function


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def uses_only(function: Callable[..., Any], names: str) -> None:
    """For a function that a shortcut skips: a new global or attribute in it is new behaviour."""
    if unknown := _names_in(inspect.unwrap(function).__code__) - set(names.split()):
        raise TypeError(f"{function.__qualname__} now also uses {', '.join(sorted(unknown))}")


def wrap(wrapper: Callable[..., Any], name: str, parameters: str, *owners: Any) -> None:
    original = find(owners[0], name, parameters)
    replacement = functools.update_wrapper(wrapper(original), original)
    for owner in owners:
        setattr(owner, name, replacement)
