"""Low-bit kernels on NumPy arrays, PyTorch tensors and DLPack tensors.

An op runs on the device of its first operand, and releases the GIL. Its results are NumPy arrays
for NumPy operands, tensors for PyTorch's, and otherwise kbit.Array.
"""

from kbit._blockwise import Weight4, dequantize4, dequantize8, quantize4, quantize8
from kbit._devices import Device, codebook, device
from kbit._errors import ArgumentError, DeviceError, Error, OutOfMemoryError, UnsupportedError
from kbit._frameworks.dlpack import Array
from kbit._int8 import (
    int8_dequantize,
    int8_linear,
    int8_matmul,
    int8_outliers,
    int8_quantize,
    int8_rescale,
)
from kbit._matmul import (
    gather_columns,
    matmul,
    matmul4,
    matmul4_backward,
    matmul4_grouped,
    matmul4_grouped_backward,
    matmul4_multi,
)
from kbit._native import version as __version__
from kbit._optimizer import OptimizerState, StepOptions, optimizer_state, optimizer_step

__all__ = [
    "ArgumentError",
    "Array",
    "Device",
    "DeviceError",
    "Error",
    "OptimizerState",
    "OutOfMemoryError",
    "StepOptions",
    "UnsupportedError",
    "Weight4",
    "__version__",
    "codebook",
    "dequantize4",
    "dequantize8",
    "device",
    "gather_columns",
    "int8_dequantize",
    "int8_linear",
    "int8_matmul",
    "int8_outliers",
    "int8_quantize",
    "int8_rescale",
    "matmul",
    "matmul4",
    "matmul4_backward",
    "matmul4_grouped",
    "matmul4_grouped_backward",
    "matmul4_multi",
    "optimizer_state",
    "optimizer_step",
    "quantize4",
    "quantize8",
]
