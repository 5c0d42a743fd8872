"""When a product on a GPU leaves kbit's fused kernel for its decoder and PyTorch's matmul.

The plugin says which kernel would run, so one table serves every GPU and tier, and each shape that
a tuned kernel declines. `bench/torch_routes.py` measures the crossovers, and `kbit tune`
overrules them for its machine.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping

import torch

from kbit import Device
from kbit.torch import _profile

ANY = math.inf
# For a kernel that has not been timed: up to here, a product is bound by reading its weights.
FEW_ROWS = 16

# By the start of a kernel's name, the most rows for which it is kept. The first match counts.
MOST_ROWS4 = {
    "wgmma": ANY,
    "slab": ANY,
    "mma_gemm": 256,
    "turing_gemm": 128,
    "gemv4_m16_f32": 48,
    "mma_tile": 128,
    "gemv4_m": 16,
    "gemv4_batch": 4,
    "matmul_tile": 0,
}
MOST_ROWS8 = {"wgmma": ANY, "mma_tile": 384, "imma_gemv": 256, "int8_gemv": ANY, "int8_tile": 64}
MOST_ROWS8_WITHOUT_OUTLIERS = {"wgmma": ANY, "imma_gemv": 32}
# In 16 bits, the vendor's backward product overtakes even Hopper's.
MOST_BACKWARD_ROWS = 3072
# With TF32 allowed, PyTorch's f32 product overtakes the exact one.
MOST_ROWS_BESIDE_TF32 = 128
# After an op's name: its kernel also adds a low-rank term, which costs the vendor's route a pass.
WITH_TERM = "+low_rank"
# Likewise: no outlier columns are sought, so the vendor's route need not wait for the device.
WITHOUT_OUTLIERS = "-outliers"


# While the routes are timed: whether to take the vendor's, and the kernels that were on offer.
trial: tuple[bool, set[str]] | None = None


@contextlib.contextmanager
def forced(by_vendor: bool) -> Iterator[set[str]]:
    global trial
    trial = by_vendor, set()
    try:
        yield trial[1]
    finally:
        trial = None


def rounds(kernel: str) -> bool:
    """Whether it multiplies in int8, which a plugin does only when asked to and when it gains."""
    return kernel.startswith("rounded")


def key_of(op: str, dtype: torch.dtype, kernel: str) -> str:
    return f"{op} {str(dtype).removeprefix('torch.')} {kernel}".strip()


def _first(table: Mapping[str, float], kernel: str, default: float) -> float:
    return next((value for name, value in table.items() if kernel.startswith(name)), default)


@functools.cache
def _most_rows(device: Device, op: str, dtype: torch.dtype, kernel: str) -> float:
    measured = _profile.load(device).limits
    if (key := key_of(op, dtype, kernel)) in measured:
        return ANY if (most := measured[key]) is None else most
    table = MOST_ROWS8 if dtype is torch.int8 else MOST_ROWS4
    if op.endswith(WITHOUT_OUTLIERS):
        table = MOST_ROWS8_WITHOUT_OUTLIERS
    rows = _first(table, kernel, FEW_ROWS)
    return (
        min(rows, MOST_BACKWARD_ROWS) if op == "matmul4_backward" and dtype.itemsize == 2 else rows
    )


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # The older flag raises once a program has set the newer one.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def prefers_vendor(
    device: Device, op: str, kernel: str, is_native: bool, rows: float, dtype: torch.dtype
) -> bool:
    """`dtype` is that of x, or int8."""
    if trial:
        trial[1].add(kernel)
        return trial[0]
    if is_native and rounds(kernel):
        return False
    if not is_native or rows > _most_rows(device, op, dtype, kernel):
        return True
    return dtype is torch.float32 and rows > MOST_ROWS_BESIDE_TF32 and _allows_tf32()
