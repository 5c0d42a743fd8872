"""Times products with int8 activations beside dense ones, in both directions.

Each is first compared with the exact product, and with the simulation of rounded_quality.py.
"""

import argparse
from collections.abc import Sequence

import torch
from binding import Device
from gpu_formats import FORMATS, RANK, PackedWeight, Product, decoded
from gpu_matmul import SHAPES
from gpu_timing import race
from gpu_weights import Weight4, normal, require_close
from rounded_simulation import Rounding

INT8_ACTIVATIONS = 1 << 3
# Each has a workspace of its own, so a few are enough to empty the cache.
LAYERS = 4
COMPARED_ROWS = 256

Weight = Weight4 | PackedWeight


def make_weight(device: Device, name: str, n: int, k: int) -> Weight:
    if name in FORMATS:
        return PackedWeight(FORMATS[name], n, k)
    return Weight4(device, normal(n, k) * 0.02)


def compare(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor) -> str:
    """The error of y = x · wᵀ, that of the simulation, and their correlation."""
    x, y = x[-COMPARED_ROWS:], y[-COMPARED_ROWS:].float()
    exact = x.float() @ w.float().T
    require_close("int8 activations", y, exact, 2e-2)
    ours, simulated = y - exact, Rounding()(x) @ Rounding()(w).T - exact
    match = (ours * simulated).sum() / (ours.norm() * simulated.norm())
    return f"{ours.norm() / exact.norm():.4f} {simulated.norm() / exact.norm():.4f} {match:5.2f}"


def time_row(
    device: Device, product: Product, weights: Sequence[Weight], dense: Sequence[torch.Tensor]
) -> None:
    (m, width), backward = product.y.shape, product.backward
    low, adapter = normal(m, RANK), normal(RANK, width) if backward else normal(width, RANK)
    term = {"rank": RANK, "low": low, "down" if backward else "up": adapter}
    rounded = product.calls(device, weights, flags=INT8_ACTIVATIONS)
    with_term = product.calls(device, weights, flags=INT8_ACTIVATIONS, **term)
    rounded[0]()
    errors = compare(product.x, dense[0].T if backward else dense[0], product.y)
    expected = product.y.addmm(low, adapter if backward else adapter.T)
    with_term[0]()
    require_close("the low-rank term", product.y, expected)
    plain = product.calls(device, weights)
    times = race(rounded, with_term, plain, [product.dense(w) for w in dense])
    cells = (f"{time:7.1f}" for time in times)
    way = "backward" if backward else "forward"
    print(f"{m:5} {way:8}", *cells, f"{times[-1] / times[0]:5.2f} ", errors, rounded[0].kernel)


def time_shape(device: Device, name: str, n: int, k: int, rows: Sequence[int]) -> None:
    print(f"{name}, {n} x {k}")
    weights = [make_weight(device, name, n, k) for _ in range(LAYERS)]
    dense = [decoded(device, w.kbit, n, k).bfloat16() for w in weights]
    for backward in (False, True):
        for m in rows:
            time_row(device, Product(m, n, k, torch.bfloat16, backward), weights, dense)


def shape(text: str) -> tuple[int, int]:
    n, k = text.split("x")
    return int(n), int(k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[2048, 4096, 8192], metavar="M")
    parser.add_argument("--shapes", nargs="+", type=shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--formats", nargs="+", choices=["nf4", *FORMATS], default=["nf4"])
    parser.add_argument("--tier", help="the highest kernel tier")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    device = Device("cuda", options.tier)
    print(f"{device.name}, torch {torch.__version__}")
    print(f"M: µs with the flag, also with a term of rank {RANK}, without the flag, and dense;")
    print("dense over the first; the error, that of the simulation, and their correlation")
    for name in options.formats:
        for n, k in options.shapes:
            time_shape(device, name, n, k, options.rows)


if __name__ == "__main__":
    main()
