"""Adapts each kind of array to the ops. No array library is imported before its user does."""

import sys

from kbit._frameworks.call import Call, Operand
from kbit._frameworks.dlpack import DLPackCall
from kbit._frameworks.ndarray import NumPyCall
from kbit._types import ArrayLike

__all__ = ["Call", "Operand", "begin"]


def begin(name: str, array: ArrayLike) -> Call:
    """Starts an op on the device of `array`, with results of its kind."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        import kbit._frameworks.pytorch as pytorch

        return pytorch.TorchCall(name, array)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(array, numpy.ndarray):
        return NumPyCall(name)
    return DLPackCall(name, array)
