"""The time of a linear layer in each packed format, beside one in NF4 and a dense one in bf16."""

import argparse
import functools

import torch
from kbit.torch._packed_layers import PackedWeight
from kbit.torch._packed_matrix import Matrix
from torch_steps import BF16, DEVICE, Work, race, report, to_nf4


def matrices(n: int, k: int) -> dict[str, Matrix]:
    def codes(columns: int, end: int = 256) -> torch.Tensor:
        return torch.randint(end, (n, columns), dtype=torch.uint8)

    scales, zeros = torch.rand(n, k // 128).half(), codes(k // 128, 16)
    order = torch.randperm(k).int()
    return {
        "mxfp4": Matrix("mxfp4", 32, codes(k // 2), codes(k // 32, 4) + 120),
        "int4": Matrix("int4", 128, codes(k // 2), scales),
        "int4, zero points": Matrix("int4", 128, codes(k // 2), scales, zeros),
        "int4, act-order": Matrix("int4", 128, codes(k // 2), scales, zeros, order=order),
        "nvfp4": Matrix("nvfp4", 16, codes(k // 2), codes(k // 16, 64) + 8, factors=torch.ones(1)),
        "fp8": Matrix("fp8", 128, codes(k, 119) + 8, scales.float()),
        "int8": Matrix("int8", k, codes(k), scales[:, :1]),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, default=[14336, 4096], metavar=("N", "K"))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 64], metavar="M")
    options = parser.parse_args()
    n, k = options.shape
    dense = torch.nn.Linear(k, n, bias=False, dtype=BF16, device=DEVICE)
    layers = {name: PackedWeight(matrix).to(DEVICE) for name, matrix in matrices(n, k).items()}
    nf4 = to_nf4(dense)
    for m in options.rows:
        x = torch.randn(m, k, dtype=BF16, device=DEVICE)
        for name, layer in {**layers, "dense": dense}.items():
            works: dict[str, Work] = {
                "ms": functools.partial(layer, x),
                "nf4_ms": functools.partial(nf4, x),
            }
            report(f"{name}, M = {m}", race(works, 1, 25, 1e-3))


if __name__ == "__main__":
    main()
