"""The ops on NumPy arrays and DLPack tensors."""

import dataclasses
import sys
import threading
import tracemalloc

import kbit
import numpy as np
import pytest

F32_ERROR = 1e-5


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= F32_ERROR * np.linalg.norm(expected)


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


VIEWS = {
    "dense": lambda a: a,
    "row gaps": lambda a: np.concatenate([a, a], -1)[..., : a.shape[-1]],
    "uneven rows": lambda a: np.concatenate([a, a], -2)[..., : a.shape[-2], :],
    "column gaps": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "transposed": np.asfortranarray,
    "reversed": lambda a: a[..., ::-1, :].copy()[..., ::-1, :],
    "unaligned": unaligned,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
}


class Foreign:
    """Shows nothing but DLPack, in its form before version 1."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


def test_mxfp4():
    codes, scales = np.arange(32, dtype=np.uint8) * 8 + 1, np.array([127, 129], np.uint8)
    weight = kbit.Weight4(
        type="mxfp4", block_size=32, shape=(2, 32), codes=codes, scale_codes=scales
    )
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    values = np.concatenate([sizes, -sizes])[np.stack([codes & 15, codes >> 4], 1)]
    dense, x = values.reshape(2, 32) * np.array([[1], [4]], np.float32), random(3, 32)
    assert np.array_equal(kbit.dequantize4(weight), dense)
    assert_near(kbit.matmul4(x, weight), x @ dense.T)
    with pytest.raises(kbit.ArgumentError, match="mxfp4"):
        kbit.quantize4(dense, "mxfp4")


def test_known_bytes():
    assert kbit.quantize4(np.float32([1, -1, 1])).codes.tobytes() == b"\xf0\xf7"
    zeros = kbit.quantize4(np.zeros(64, np.float16))
    assert zeros.codes.tobytes() == b"\x77" * 32
    assert not kbit.dequantize4(zeros).any()
    steps = np.repeat(np.float32([1, 2, 3]), 64).reshape(2, 96)
    assert (kbit.dequantize4(kbit.quantize4(steps)) == steps).all()
    bits = np.float32([0, 1] * 50)
    assert (kbit.dequantize8(*kbit.quantize8(bits)) == bits).all()


@pytest.mark.parametrize("type4", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_dequantize4_follows_the_format(type4, nested):
    weight = kbit.quantize4(random(300, 96), type4, 32, nested)
    absmax = weight.absmax
    if nested:
        scales = np.float32(kbit.codebook("dynamic_signed"))[weight.scale_codes]
        absmax = scales * weight.nested_absmax.repeat(256)[: scales.size] + weight.nested_offset
        weight.nested_offset = float(weight.nested_offset)
    codes = np.stack([weight.codes >> 4, weight.codes & 15], -1).ravel()
    expected = np.float32(kbit.codebook(type4))[codes] * absmax.repeat(32)
    assert (kbit.dequantize4(weight).ravel() == expected).all()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_works_as_input_and_as_output(view):
    weight = kbit.quantize4(view(random(40, 96)), nested=True)
    dense, x, bias = kbit.dequantize4(weight), random(2, 3, 96, seed=1), random(40, seed=2)
    assert (weight.codes == kbit.quantize4(random(40, 96)).codes).all()
    out = view(np.zeros((2, 3, 40), np.float32))
    assert kbit.matmul4(view(x), weight, bias, out=out) is out
    assert_near(out, x @ dense.T + bias)
    assert_near(kbit.matmul4_backward(out, weight), out @ dense)
    assert_near(kbit.matmul(view(x), view(dense), bias), out)
    assert_near(kbit.matmul(out, view(dense), layout="kn"), out @ dense)


def test_out_may_be_the_input():
    weight, x = kbit.quantize4(random(64, 64)), random(70, 64, seed=1)
    expected = kbit.matmul4(x, weight)
    assert (kbit.matmul4(x, weight, out=x) == expected).all()


@pytest.mark.parametrize("view", ["dense", "row gaps"])
def test_inputs_are_not_copied(view):
    x = VIEWS[view](random(1024, 4096))
    tracemalloc.start()
    kbit.int8_outliers(x, 6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_grouped():
    weight = kbit.quantize4(random(3, 8, 64))
    dense, x, bias = kbit.dequantize4(weight), random(7, 64, seed=1), random(3, 8, seed=2)
    offsets, groups = np.int64([0, 2, 2, 6]), [0, 0, 2, 2, 2, 2]
    y = kbit.matmul4_grouped(x, weight, offsets, bias)
    assert_near(y[:6], np.einsum("mk,mnk->mn", x[:6], dense[groups]) + bias[groups])
    dx = kbit.matmul4_grouped_backward(y, weight, offsets)
    assert_near(dx[:6], np.einsum("mn,mnk->mk", y[:6], dense[groups]))
    assert not y[6].any() and not dx[6].any()


def test_int8_activations_are_opt_in(python):
    script = """
import numpy, kbit
w, x = (numpy.random.default_rng(0).standard_normal((n, 256), "float32") for n in (64, 20))
flat, grouped = kbit.quantize4(w), kbit.quantize4(w[None])
exact = x @ kbit.dequantize4(flat).T
for allowed in (False, True):
    for y in (
        kbit.matmul4(x, flat, int8_activations=allowed),
        kbit.matmul4_grouped(x, grouped, numpy.int64([0, 20]), int8_activations=allowed),
    ):
        print(numpy.linalg.norm(y - exact) / numpy.linalg.norm(exact))
"""
    errors = python("-c", script).stdout.split()
    by_variable = python("-c", script, KBIT_ACTIVATIONS="int8").stdout.split()
    assert max(map(float, errors[:2])) <= F32_ERROR and max(map(float, errors)) <= 2e-2
    assert errors[2:] == by_variable[:2]


def test_int8():
    x, bias = random(5, 96), random(24, seed=2)
    x[1, 7] = 50
    w, w_absmax, none = kbit.int8_quantize(random(24, 96, seed=1))
    codes, absmax, outliers = kbit.int8_quantize(x, threshold=6)
    assert none is None and outliers.nonzero()[0].tolist() == [7]
    assert (kbit.int8_outliers(x, 6) == outliers).all()
    product = kbit.int8_matmul(codes, w)
    assert (product == codes.astype(np.int32) @ w.T).all()
    inner = kbit.int8_rescale(product, absmax, w_absmax, bias)
    assert_near(inner, product * np.outer(absmax, w_absmax) / 127**2 + bias)
    whole = inner + np.outer(x[:, 7], kbit.int8_dequantize(w, w_absmax)[:, 7])
    assert_near(kbit.int8_linear(x, w, w_absmax, bias, threshold=6), whole)
    assert (kbit.int8_quantize(x, per="column")[1] == abs(x).max(0)).all()


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("on_device", [False, True])
def test_adamw_step(bits, on_device):
    params = [np.ones(300, np.float32), np.ones((4, 6), np.float32)[:, ::2], np.ones(0, np.float32)]
    states = [kbit.optimizer_state(param, bits=bits) for param in params]
    step, lr = (np.int64([1]), np.float32([0.1])) if on_device else (1, 0.1)
    options = kbit.StepOptions(lr=lr, weight_decay=0.5)
    kbit.optimizer_step(params, [param.copy() for param in params], states, step, options)
    for param in params:
        np.testing.assert_allclose(param, 0.85, rtol=1e-6)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("m, n, k", [(0, 8, 64), (3, 0, 64), (3, 8, 0)])
def test_empty(m, n, k, nested):
    weight = kbit.quantize4(random(n, k), nested=nested)
    assert kbit.dequantize4(weight).shape == (n, k)
    y = kbit.matmul4(random(m, k), weight)
    assert y.shape == (m, n) and not y.any()


def test_dlpack():
    w, x = random(16, 64), random(3, 64, seed=1)
    weight = kbit.quantize4(Foreign(w))
    result = kbit.matmul4(Foreign(np.asfortranarray(x)), weight)
    assert isinstance(result, kbit.Array)
    shared, old_form, address = (
        np.from_dlpack(result),
        np.from_dlpack(Foreign(result)),
        result.address,
    )
    del result
    assert shared.ctypes.data == old_form.ctypes.data == address
    assert (shared == kbit.matmul4(x, kbit.quantize4(w))).all()


@pytest.mark.parametrize("size", [0, -1, 2**64, 48, "64"])
def test_bad_block_size_lists_the_valid_ones(size):
    with pytest.raises(ValueError, match="32, 64, 128, 256, 512, 1024, 2048, 4096"):
        kbit.quantize4(random(64), block_size=size)


def test_refusals_name_the_operand():
    x, weight = random(2, 64), kbit.quantize4(random(8, 64))
    frozen = np.zeros((2, 8), np.float32)
    frozen.flags.writeable = False

    def changed(**parts):
        return lambda: kbit.matmul4(x, dataclasses.replace(weight, **parts))

    for message, call in {
        "x is float64": lambda: kbit.matmul4(x.astype(float), weight),
        "x is a list": lambda: kbit.quantize4([1.0]),
        "x has shape": lambda: kbit.matmul4(x[:, :32], weight),
        "bias has 7": lambda: kbit.matmul4(x, weight, random(7)),
        "out is read-only": lambda: kbit.matmul4(x, weight, out=frozen),
        "out has shape": lambda: kbit.matmul4(x, weight, out=random(8, 2)),
        "codes has 9 bytes": changed(codes=weight.codes[:9]),
        "absmax has 7": changed(absmax=weight.absmax[1:]),
        "absmax": changed(absmax=None),
        "codebook has 2": changed(codebook=[0.0, 1.0]),
        "block_size is 0": lambda: kbit.quantize8(x, 0),
        "codebook": lambda: kbit.quantize8(x, codebook=random(256)),
        "threshold": lambda: kbit.int8_quantize(x, -1),
        r"state1\[0\] has 128": lambda: kbit.optimizer_step(
            [x], [x + 1], [kbit.optimizer_state(x)], 1, kbit.StepOptions(rule="ademamix")
        ),
    }.items():
        with pytest.raises(kbit.ArgumentError, match=message):
            call()
    with pytest.raises(kbit.DeviceError, match="cpu:9"):
        kbit.device("cpu:9")


def test_an_op_releases_the_lock():
    """With switching put off, the other thread can only run while this one has let go."""
    weight, x = kbit.quantize4(random(1024, 1024)), random(256, 1024)
    out, go, ran = np.empty((256, 1024), np.float32), threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(kbit.matmul4(x, weight, out=out) is out and ran for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_it_needs_no_pytorch_and_survives_a_fork(python):
    script = """
import os, sys, numpy, kbit
x = numpy.ones(1 << 22, "float32")
kbit.quantize4(x)
if not os.fork():
    os._exit(int(kbit.quantize4(x).codes[0]))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 0xFF
assert "torch" not in sys.modules
"""

    python("-c", script, KBIT_NUM_THREADS="2")
