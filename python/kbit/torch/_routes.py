"""When a product on a GPU leaves kbit's fused kernel for its decoder and PyTorch's matmul.

The plugin says which kernel would run, so one table serves every GPU and tier, and each shape that
a tuned kernel declines. `bench/torch_routes.py` measures the crossovers.
"""

import functools
import math

import torch

ANY = math.inf
# For a kernel that has not been timed: up to here, a product is bound by reading its weights.
FEW_ROWS = 16

# By the start of a kernel's name, the most rows for which it is kept. The first match counts.
MOST_ROWS4 = {
    "wgmma": ANY,
    "slab": ANY,
    "mma_stream": 32,
    "mma_tile32_f32": 32,
    "mma_tile": 48,
    "gemv4_batch": 4,
    "matmul_tile": 0,
}
MOST_ROWS8 = {"wgmma": ANY, "mma_tile": 64}
# With TF32 allowed, PyTorch's f32 product overtakes the exact one.
MOST_ROWS_BESIDE_TF32 = 128


@functools.cache
def _most_rows(kernel: str, bits: int) -> float:
    table = MOST_ROWS4 if bits == 4 else MOST_ROWS8
    return next((rows for name, rows in table.items() if kernel.startswith(name)), FEW_ROWS)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # The older flag raises once a program has set the newer one.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def prefers_vendor(kernel: str, is_native: bool, rows: float, dtype: torch.dtype) -> bool:
    """`dtype` is that of the activations, or int8."""
    if not is_native or rows > _most_rows(kernel, 8 if dtype is torch.int8 else 4):
        return True
    return dtype is torch.float32 and rows > MOST_ROWS_BESIDE_TF32 and _allows_tf32()
