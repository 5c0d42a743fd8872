"""The layers under PyTorch's features, and with weights that change behind the fast path."""

import copy
import io
import pickle
import sys
import threading

import bitsandbytes as bnb
import kbit
import pytest
import torch
from bitsandbytes import functional as F
from helpers import ERRORS, decoded, error, exact, linear4, linear8
from kbit import _devices
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

ERROR = ERRORS[torch.float32]


@pytest.fixture(params=[4, 8])
def layer_and_weights(request, device):
    if request.param == 4:
        layer = linear4(device, 32, 16)
        weights = decoded(layer)
    else:
        layer = linear8(device, 32, 16)
        weights = layer.weight.CB.double() * layer.weight.SCB[:, None] / 127
    layer(torch.ones(1, 32, device=device))
    return layer, weights


def test_forward_mode(device, layer_and_weights):
    layer, weights = layer_and_weights
    x, v = torch.randn(2, 3, 32, device=device)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, v)
        y, tangent = forward_ad.unpack_dual(dual[:, :16] + layer(dual))
        bias = forward_ad.make_dual(layer.bias.detach(), v[0, :16])
        biased = torch.func.functional_call(layer, {"bias": bias}, x)
        assert torch.equal(forward_ad.unpack_dual(biased).tangent, v[0, :16].expand(3, 16))
    assert error(y, x[:, :16] + layer(x)) <= ERROR
    assert error(tangent, v[:, :16] + v.double() @ weights.T) <= ERROR


JACOBIANS = {
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "vectorize": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vmap": lambda f, x: torch.vmap(torch.func.jacrev(f), 1)(torch.stack([x, x], 1))[1],
}


@pytest.mark.parametrize("way", JACOBIANS)
def test_jacobians(device, layer_and_weights, way):
    layer, weights = layer_and_weights
    assert error(JACOBIANS[way](layer, torch.randn(32, device=device)), weights) <= ERROR


@pytest.mark.parametrize("way", ["func", "autograd"])
def test_hessians(device, layer_and_weights, way):
    (layer, weights), x = layer_and_weights, torch.randn(32, device=device)

    def energy(x):
        return layer(x).square().sum()

    if way == "func":
        hessian = torch.func.hessian(energy)(x)
    else:
        hessian = torch.autograd.functional.hessian(energy, x)
    assert error(hessian, 2 * weights.T @ weights) <= ERROR


@pytest.mark.parametrize("make", [linear4, linear8])
def test_frozen_weights_are_no_saved_tensors(device, make):
    with torch.inference_mode():
        layer = make(device)
        layer.bias = None
    x, saved = torch.randn(3, 96, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: 1 / 0):
        layer(x).sum().backward()
    assert not saved and x.grad.any()


def test_unusual_inputs(device, layer_and_weights):
    layer, weights = layer_and_weights
    x = torch.randn(3, 32, device=device)
    expected, bias = layer(x), layer.bias.detach().clone()
    negated = torch.complex(x, -x).conj().imag
    assert negated.is_neg() and torch.equal(layer(negated), expected)
    assert torch.equal(layer(torch._neg_view(-x)), expected)
    layer.bias.data = bias[None]
    assert error(layer(x), expected) <= ERROR
    layer.compute_dtype = None
    y = layer(wide := x.double().requires_grad_())
    y.sum().backward()
    assert y.dtype == torch.float64 and error(y, expected) <= ERROR
    assert error(wide.grad, weights.sum(0).expand(3, 32)) <= ERROR


def test_operators_take_f64_and_narrow_scales(device):
    ops, x = torch.ops.bitsandbytes, torch.randn(4, 64, device=device)
    codes, absmax, _ = ops.int8_vectorwise_quant(x.double())
    assert torch.equal(codes, ops.int8_vectorwise_quant(x)[0])
    y = ops.int8_scaled_mm(codes, codes, absmax, absmax, dtype=torch.float64)
    assert y.dtype == torch.float64 and error(y, x @ x.T) < 2e-2
    codes, state = F.quantize_blockwise(x, blocksize=64)
    state.absmax = state.absmax.bfloat16()
    assert error(F.dequantize_blockwise(codes, state), x) < 2e-2


def test_another_thread_rebinds_the_weight():
    layer, x = linear4("cpu", 1024, 1024, nested=False), torch.randn(8, 1024)
    expected, state, done = layer(x), layer.weight.quant_state, threading.Event()

    def rebind():
        while not done.is_set():
            state.absmax = state.absmax.clone()
            torch.full_like(state.absmax, torch.nan)
            state.absmax.data = state.absmax.clone()
            layer.weight.data = layer.weight.data.clone()
            torch.zeros_like(layer.weight.data)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=rebind)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        assert all(torch.equal(layer(x), expected) for _ in range(100))
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


def shrink_storage(tensor):
    tensor.untyped_storage().resize_(4)
    return tensor


@pytest.mark.parametrize("part", ["codes", "absmax", "nested absmax"])
@pytest.mark.parametrize(
    "change", [lambda t: t[: len(t) // 2], lambda t: t[:1].expand(1, *t.shape[1:]), shrink_storage]
)
def test_a_part_that_shrinks_is_refused(device, part, change):
    layer, x = linear4(device), torch.randn(3, 96, device=device)
    layer(x)
    state = layer.weight.quant_state
    tensor = {"codes": layer.weight, "absmax": state.absmax}.get(part, state.state2.absmax)
    tensor.data = change(tensor.data)
    with pytest.raises(kbit.ArgumentError, match="needs|shrunk"):
        layer(x)


def test_other_changes_behind_the_same_address_are_seen(device):
    layer, x = linear4(device), torch.randn(3, 96, device=device)
    state = layer.weight.quant_state
    layer(x)
    state.absmax.data = state.absmax[:1].expand(len(state.absmax))
    assert error(layer(x), exact(layer, x)) <= ERROR
    state.absmax = state.absmax.clone()
    for codebook in (state.code, state.state2.code):
        layer(x)
        codebook.mul_(0.5)
        assert error(layer(x), exact(layer, x)) <= ERROR


@pytest.mark.parametrize("nested", [False, True])
def test_spare_scales_are_ignored(device, nested):
    layer, x = linear4(device, nested=nested), torch.randn(3, 96, device=device)
    expected, state = layer(x), layer.weight.quant_state
    for owner in (state, state.state2)[: 1 + nested]:
        owner.absmax = owner.absmax.repeat(2)
    assert torch.equal(layer(x), expected)


def test_codebooks_that_are_filled_after_the_state_is_made(device):
    layer, x = linear4(device), torch.randn(3, 96, device=device)
    torch.save(layer, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), layer(x))
    expected, state = layer(x), layer.weight.quant_state
    filled = state.code, state.state2.code
    state.code, state.state2.code = placeholders = list(map(torch.zeros_like, filled))
    state.to(device)
    for placeholder, values in zip(placeholders, filled, strict=True):
        placeholder.data.copy_(values)
    assert torch.equal(layer(x), expected)


def test_a_replaced_matmul_4bit_is_called(monkeypatch):
    layer, x = linear4("cpu"), torch.randn(3, 96)
    layer(x)
    monkeypatch.setattr(bnb, "matmul_4bit", lambda x, *args, **kwargs: x)
    assert layer(x) is x


@pytest.mark.parametrize("nested", [False, True])
def test_a_states_own_quant_map_counts_everywhere(device, nested):
    layer = linear4(device, nested=nested)
    x = torch.randn(3, 96, device=device, requires_grad=True)
    codes, state = layer.weight.data, layer.weight.quant_state
    layer(x)
    state.code = torch.linspace(-1, 1, 16, device=device)
    weights = decoded(layer)
    (y := layer(x)).sum().backward()
    assert error(y, exact(layer, x)) <= ERROR and error(x.grad[0], weights.sum(0)) <= ERROR
    assert error(torch.vmap(layer)(x), y) <= ERROR
    assert error(F.gemv_4bit(x[:1].detach(), codes, state=state) + layer.bias, y[:1]) <= ERROR
    assert torch.equal(F.dequantize_4bit(codes, state), weights.float())
    assert torch.equal(F.dequantize_4bit(codes.t(), state), weights.float().T)
    with FlopCounterMode(display=False):
        assert torch.equal(F.dequantize_4bit(codes, state), weights.float())


@pytest.mark.parametrize("type", ["nf4", "fp4"])
def test_bitsandbytes_own_maps_are_the_standard_ones(device, type):
    _, state = F.quantize_4bit(torch.ones(64, device=device), quant_type=type)
    assert kbit.bnb.quant_state.own_map(state) is None


def test_unused_codebooks_are_freed(device, monkeypatch):
    destroyed, destroy = [], kbit._native.codebook_destroy
    monkeypatch.setattr(kbit._native, "codebook_destroy", lambda it: destroyed.append(destroy(it)))
    layer, x = linear4(device), torch.randn(3, 96, device=device)
    layer.weight.quant_state.state2.code.mul_(0.5)
    expected, code = layer(x), F.create_dynamic_map().to(device)
    for index in range(2 * _devices.KEPT_CODEBOOKS):
        F.quantize_blockwise(x, code=code.flip(0) * (2 + index))
    assert len(destroyed) >= _devices.KEPT_CODEBOOKS - 2
    assert torch.equal(layer(x), expected)


def test_an_op_that_writes_a_tensor_bumps_its_version(device):
    codes, state = F.quantize_4bit(out := torch.randn(64, device=device))
    product = (torch.ones_like(out, requires_grad=True) * out).sum()
    F.dequantize_4bit(codes, state, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


FRESH = {
    "quantized": lambda layer: layer,
    "moved": lambda layer: layer.cpu().cuda(),
    "copied": copy.deepcopy,
    "unpickled": lambda layer: pickle.loads(pickle.dumps(layer)),
    "rebound": lambda layer: layer,
}


@pytest.mark.parametrize("way", FRESH)
def test_first_use_in_a_graph_capture(gpu, way, monkeypatch):
    x = torch.zeros(1, 96, device=gpu)
    linear4(gpu)(x)
    layer = FRESH[way](linear4(gpu))
    state = layer.weight.quant_state
    if way == "rebound":
        state.state2.code = state.state2.code * 0.5
    else:
        monkeypatch.setattr(torch.Tensor, "repeat_interleave", None)
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, dense = layer(x), F.dequantize_4bit(layer.weight.data, state)
    monkeypatch.undo()
    x.normal_()
    graph.replay()
    assert error(y, exact(layer, x)) <= ERROR and torch.equal(dense, decoded(layer).float())


@pytest.mark.parametrize(
    "name",
    [f"cdequantize_blockwise_{kind}" for kind in ("fp32", "fp16_nf4", "bf16_nf4", "fp32_nf4")]
    + [f"cgemm_4bit_inference_naive_{kind}" for kind in ("fp16", "bf16")]
    + [f"cgemv_4bit_inference_{kind}" for kind in ("fp16", "bf16")],
)
def test_unsloth_finds_its_symbols_alive(name):
    """It loads models in 16 bits unless each has the restype of a C function."""
    assert name in vars(F.lib) and hasattr(getattr(F.lib, name), "restype")
