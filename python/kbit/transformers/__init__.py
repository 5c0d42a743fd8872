"""What kbit adds to transformers and peft when it is asked to."""

from kbit.transformers import _features

__all__ = ["enable", "status"]


def enable() -> None:
    """Switches every feature on, as KBIT_TRANSFORMERS=1 does. Call it before from_pretrained.

    It imports neither transformers nor peft: a feature takes effect when its package is imported.
    """
    _features.switch_on(*_features.FEATURES)


def status() -> dict[str, str | None]:
    """For each feature, None if it is in force, and otherwise why it is not."""
    return {name: _features.reason(name) for name in _features.listed()}
