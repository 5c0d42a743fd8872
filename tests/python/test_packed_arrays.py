"""The packed types, the low-rank term and shared inputs on arrays, against NumPy."""

import dataclasses

import kbit
import numpy as np
import pytest
import torch
from test_arrays import VIEWS, Foreign, assert_near, random

TYPES = ["int4", "nvfp4", "fp8", "int8"]
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.arange(256).byte().view(torch.float8_e4m3fn).float().numpy()
KINDS = {"numpy": np.asarray, "torch": torch.as_tensor, "dlpack": Foreign}


def made(type, *shape, seed=0):
    """A random weight of that shape, and its values."""
    rng, (*rows, k) = np.random.default_rng(seed), shape
    size = 16 if type == "nvfp4" else int(rng.choice([6, 32, 48, k, 1000]))
    blocks, of_column = (*rows, -(-k // size)), np.arange(k) // size
    weight = kbit.Weight4(type=type, shape=shape, block_size=size, codes=None)
    if type in ("fp8", "int8"):
        weight.codes = rng.choice(np.flatnonzero(np.isfinite(E4M3)), shape).astype(np.uint8)
        values = E4M3[weight.codes] if type == "fp8" else weight.codes - np.float32(128)
    else:
        codes = rng.integers(16, size=shape, dtype=np.uint8)
        weight.codes = codes[..., ::2] | codes[..., 1::2] << 4
        values = E2M1[codes] if type == "nvfp4" else np.float32(codes) - 8
    if type == "nvfp4":
        weight.scale_codes = rng.integers(127, size=blocks, dtype=np.uint8)
        weight.factors = rng.random((*rows, 1) if seed % 2 else (1,), np.float32)
        return weight, values * (E4M3[weight.scale_codes] * weight.factors)[..., of_column]
    weight.scales = rng.random(blocks).astype((np.float32, np.float16)[seed % 2])
    if type == "int4" and seed % 3:
        weight.zero_points = rng.integers(16, size=blocks, dtype=np.uint8)
        values = values + 8 - weight.zero_points[..., of_column]
    return weight, values * weight.scales[..., of_column]


def as_kind(kind, weight):
    parts = vars(weight).items()
    arrays = {name: KINDS[kind](part) for name, part in parts if isinstance(part, np.ndarray)}
    return dataclasses.replace(weight, **arrays)


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("seed, kind", list(enumerate(2 * [*KINDS])))
def test_each_op_takes_each_type(type, seed, kind):
    def run(op, *operands):
        given = (KINDS[kind](it) if isinstance(it, np.ndarray) else it for it in operands)
        return np.from_dlpack(op(*given))

    n, k = 5 + 7 * seed, 40 + 22 * seed
    (weight, dense), (stack, denses) = made(type, n, k, seed=seed), made(type, 2, n, k, seed=seed)
    weight, stack = as_kind(kind, weight), as_kind(kind, stack)
    x, dy, bias = random(3, k), random(3, n), random(n)
    assert (run(kbit.dequantize4, weight) == dense).all()
    assert_near(run(kbit.matmul4, x, weight, bias), x @ dense.T + bias)
    assert_near(run(kbit.matmul4_backward, dy, weight), dy @ dense)
    offsets, of_row = np.int64([0, 1, 3]), denses[[0, 1, 1]]
    assert_near(run(kbit.matmul4_grouped, x, stack, offsets), np.einsum("mk,mnk->mn", x, of_row))
    dx = run(kbit.matmul4_grouped_backward, dy, stack, offsets)
    assert_near(dx, np.einsum("mn,mnk->mk", dy, of_row))


@pytest.mark.parametrize("wrap", [torch.as_tensor, Foreign])
@pytest.mark.parametrize("type, part", [("fp8", "codes"), ("nvfp4", "scale_codes")])
def test_e4m3_may_be_typed(wrap, type, part):
    weight, dense = made(type, 4, 32)
    weight = as_kind("torch", weight)
    setattr(weight, part, getattr(weight, part).view(torch.float8_e4m3fn))
    weight.codes = wrap(weight.codes)
    assert (np.from_dlpack(kbit.dequantize4(weight)) == dense).all()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_low_rank_term(view):
    (weight, dense), x, dy = made("int4", 24, 64), random(2, 3, 64), random(2, 3, 24)
    low, up, down = random(2, 3, 5, seed=1), random(24, 5, seed=2), random(5, 64, seed=3)
    y = kbit.matmul4(x, weight, low_rank=(view(low), view(up)))
    assert_near(y, x @ dense.T + low @ up.T)
    dx = kbit.matmul4_backward(dy, weight, low_rank=(view(low), view(down)))
    assert_near(dx, dy @ dense + low @ down)
    assert_near(kbit.matmul4(x, weight, low_rank=(low[..., :0], up[:, :0])), x @ dense.T)


@pytest.mark.parametrize("kind", KINDS)
def test_several_weights_on_one_input(kind):
    nf4, wrap = kbit.quantize4(random(7, 64)), KINDS[kind]
    pairs = [made("fp8", 9, 64), (nf4, kbit.dequantize4(nf4)), made("nvfp4", 20, 64)]
    x, bias, low, up = random(2, 3, 64), random(9), random(6, 4), random(20, 4)
    results = kbit.matmul4_multi(
        wrap(x),
        [as_kind(kind, weight) for weight, _ in pairs],
        [wrap(bias), None, None],
        low_ranks=[None, None, (wrap(low), wrap(up))],
    )
    added = bias, 0, (low @ up.T).reshape(2, 3, 20)
    for y, (_, dense), extra in zip(results, pairs, added, strict=True):
        assert_near(np.from_dlpack(y), x @ dense.T + extra)
    assert kbit.matmul4_multi(x, []) == ()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_gather_columns(view):
    x, orders = random(4, 10), np.int32([np.random.default_rng(s).permutation(10) for s in (0, 1)])
    assert (kbit.gather_columns(view(x), orders[0]) == x[:, orders[0]]).all()
    expected = np.take_along_axis(x, orders[[0, 1, 1, 1]], 1) * np.float32([[1], [1], [1], [0]])
    assert (kbit.gather_columns(view(x), view(orders), np.int64([0, 1, 3])) == expected).all()
    expected = x[:, orders[1]]
    assert (kbit.gather_columns(x, orders[1], out=x) == expected).all()


def changed(type, **parts):
    return dataclasses.replace(made(type, 4, 32)[0], **parts)


X, WEIGHT = random(3, 32), changed("int4")
BAD = {
    "scales is None": lambda: kbit.matmul4(X, changed("fp8", scales=None)),
    "scales has 1 values": lambda: kbit.matmul4(X, changed("int8", scales=random(1))),
    "codes is int8": lambda: kbit.matmul4(X, changed("int8", codes=np.ones((4, 32), np.int8))),
    "codes has 64 bytes": lambda: kbit.matmul4(X, changed("fp8", codes=WEIGHT.codes)),
    "factors has 3 values": lambda: kbit.matmul4(X, changed("nvfp4", factors=random(3))),
    "factors is set": lambda: kbit.matmul4(X, changed("int4", factors=random(1))),
    "block_size is 0": lambda: kbit.matmul4(X, changed("int4", block_size=0)),
    "at least one dimension": lambda: kbit.dequantize4(changed("fp8", shape=())),
    "type is 'int4'": lambda: kbit.quantize4(X, "int4"),
    "not a pair": lambda: kbit.matmul4(X, WEIGHT, low_rank=random(2, 3, 4)),
    "low has 2 rows": lambda: kbit.matmul4(X, WEIGHT, low_rank=(random(2, 8), random(4, 8))),
    "up has shape": lambda: kbit.matmul4(X, WEIGHT, low_rank=(random(3, 8), random(8, 4))),
    "weights has 5": lambda: kbit.matmul4_multi(X, [WEIGHT] * 5),
    "biases has 1": lambda: kbit.matmul4_multi(X, [WEIGHT] * 2, [None]),
    "needs 16 columns": lambda: kbit.matmul4_multi(X[:, :16], [WEIGHT]),
    "order has shape": lambda: kbit.gather_columns(X, np.int32([0])),
    r"order\[31\] is 32": lambda: kbit.gather_columns(X, np.arange(1, 33, dtype=np.int32)),
}


@pytest.mark.parametrize("message", BAD)
def test_what_is_wrong_is_named(message):
    with pytest.raises(kbit.ArgumentError, match=message):
        BAD[message]()
