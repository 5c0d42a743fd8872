"""What kbit adds to PyTorch models, beyond serving bitsandbytes."""

import torch

from kbit._errors import UnsupportedError
from kbit.bnb import status
from kbit.torch._experts import ExpertWeight4, quantize_experts

__all__ = ["ExpertWeight4", "quantize_experts", "use_stochastic_rounding"]


def _is_stepped_by_kbit(optimizer: torch.optim.Optimizer) -> bool:
    if "optimizer_step" not in status.patches:
        return False
    # It imports bitsandbytes, which has to be the one to import it first.
    from kbit.bnb.optimizers.step import is_stepped_by_kbit

    return is_stepped_by_kbit(optimizer)


def use_stochastic_rounding(optimizer: torch.optim.Optimizer, seed: int = 0) -> None:
    """Makes a bitsandbytes optimizer round 16-bit parameters up or down at random, without bias.

    It sets "stochastic_rounding" and "rounding_seed" in every parameter group. Replicas of a model
    must use the same seed, or they drift apart.
    """
    if not _is_stepped_by_kbit(optimizer):
        raise UnsupportedError(
            f"kbit does not step this {type(optimizer).__name__}; use a bitsandbytes optimizer "
            "on a device that kbit serves (see python -m kbit)"
        )
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(stochastic_rounding=True, rounding_seed=seed)
