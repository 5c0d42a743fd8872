"""bitsandbytes' layers and functions, served by kbit."""

import copy
import ctypes
import gc
import pickle
import weakref

import bitsandbytes as bnb
import kbit
import pytest
import torch
from bitsandbytes import functional as F
from helpers import ERRORS, Hollow, decoded, error, exact, linear4, linear8
from kbit.bnb import patches, status
from kbit.torch import _product4
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


def test_everything_is_served(device):
    defined = {
        name.removeprefix("bitsandbytes::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("bitsandbytes::")
    }
    assert device in status.devices and not status.warnings
    assert set(status.operators) == defined


def test_a_patch_that_does_not_fit_is_skipped(monkeypatch, caplog):
    monkeypatch.setattr(status, "skipped", {})
    monkeypatch.setattr(status, "warnings", [])
    monkeypatch.setattr(bnb.nn.Linear4bit, "forward", changed := lambda self, x, scale: x)
    patches.apply(patches.linear_4bit)
    assert bnb.nn.Linear4bit.forward is changed
    assert "skipped the patch linear_4bit" in caplog.text


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", ERRORS, ids=str)
@pytest.mark.parametrize("shape", [(96,), (5, 96), (2, 40, 96)], ids=str)
def test_linear4_both_ways(device, dtype, nested, shape):
    layer = linear4(device, dtype=dtype, nested=nested)
    x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    first, y = layer(x), layer(x)
    assert torch.equal(first, y) and error(y, exact(layer, x)) <= ERRORS[dtype]
    dy = torch.randn_like(y)
    y.backward(dy)
    assert error(x.grad, dy.double() @ decoded(layer)) <= ERRORS[dtype]
    assert error(layer.bias.grad, dy.double().view(-1, 272).sum(0)) <= ERRORS[dtype]


def test_linear4_takes_views_and_empty_input(device):
    layer, x = linear4(device), torch.randn(6, 96, device=device)
    expected = layer(x)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for view in (x.T.contiguous().T, x.repeat(1, 2)[:, :96], shifted):
        assert error(layer(view), expected) <= ERRORS[x.dtype]
    empty = x[:0].requires_grad_()
    layer(empty).sum().backward()
    assert empty.grad.shape == (0, 96)
    assert F.dequantize_4bit(*F.quantize_4bit(x[:0])).shape == (0, 96)


def test_unaligned_memory():
    x = torch.frombuffer(bytearray(1 + 4 * 96), dtype=torch.float32, offset=1)
    x.numpy()[:] = range(96)
    layer = linear4("cpu")
    assert torch.equal(layer(x.clone()), layer(x))


def test_a_forward_pass_leaves_the_stored_bytes(device):
    layer = linear4(device, 128, 64, torch.bfloat16).eval()
    layer.support_avx512bf16_for_cpu = True
    before = copy.deepcopy(layer.state_dict())
    with torch.no_grad():
        layer(torch.randn(1, 128, device=device, dtype=torch.bfloat16))
    assert torch.equal(layer.weight.data, before["weight"])
    assert b"kbit" not in pickle.dumps(layer)
    after = layer.to("cpu").state_dict()
    assert all(torch.equal(after[name].cpu(), value.cpu()) for name, value in before.items())


def test_codes_typed_as_bf16_survive(device):
    stored = torch.tensor([0x81, 0x7F, 0xC1, 0xFF] * 8, dtype=torch.uint8, device=device)
    values = F.get_4bit_type("nf4", device)[torch.tensor([8, 1, 7, 15, 12, 1, 15, 15] * 8)]
    codes, state = F.quantize_4bit(values, quant_type="nf4", quant_storage=torch.bfloat16)
    assert torch.equal(codes.view(torch.uint8).flatten(), stored)
    spread = codes.view(torch.int16).repeat(1, 2).view(torch.bfloat16)[:, :1]
    assert torch.equal(F.dequantize_4bit(spread, state), values)


@pytest.mark.parametrize("name", ["linear", "shuffled"])
def test_an_unsorted_codebook_gives_the_nearest_values(device, name):
    if name == "linear":
        code = F.create_linear_map(total_bits=3)
    else:
        code = F.create_dynamic_map()[torch.randperm(256)]
    assert (code.diff() < 0).any()
    code, x = code.to(device), torch.rand(1000, device=device) * 2 - 1
    x[0] = 1
    codes, state = F.quantize_blockwise(x, code=code)
    least = (x[:, None] - code).abs().amin(1)
    assert codes.dtype == torch.uint8
    torch.testing.assert_close((F.dequantize_blockwise(codes, state) - x).abs(), least)


def test_a_layer_that_bitsandbytes_has_repacked():
    layer, x = linear4("cpu", 128, 64, nested=False), torch.randn(3, 128)
    weight, state = layer.weight, layer.weight.quant_state
    state.absmax = state.absmax.bfloat16().float()
    expected = exact(layer, x)
    weight.data, _ = F._convert_weight_packed_for_cpu(weight.data, state)
    with torch.no_grad():
        assert error(layer(x), expected) <= ERRORS[x.dtype]


def test_changes_to_a_weight_are_seen(device):
    layer, x = linear4(device), torch.randn(3, 96, device=device)
    state = layer.weight.quant_state
    for owner, name, value in (
        (layer.weight, "data", layer.weight.data.flip(0)),
        (state, "absmax", state.absmax.flip(0)),
        (state.state2, "absmax", state.state2.absmax * 2),
        (state.state2, "code", state.state2.code / 2),
        (state, "offset", state.offset * 3),
        (state, "offset", (state.offset / 2).bfloat16()),
    ):
        layer(x)
        setattr(owner, name, value)
        assert error(layer(x), exact(layer, x)) <= ERRORS[x.dtype], name


def test_a_call_is_lent_workspace_only_if_its_plan_wants_some(device, monkeypatch):
    asked, offered = [], []

    def wants_some_for_many_rows(op, device, threads, **fields):
        asked.append(fields["m"])
        return "wgmma", 64 * (fields["m"] > 1), True

    monkeypatch.setattr(kbit._native, "query", wants_some_for_many_rows)
    monkeypatch.setattr(_product4, "_run", lambda *lent, **_: offered.append(bool(lent[-1])))
    layer = linear4(device)
    for rows in (1, 1, 30, 30, 1):
        layer(torch.ones(rows, 96, device=device))
    assert asked == [1, 30, 1] and offered == [False, False, True, True, False]


def test_a_used_layer_can_be_freed(device):
    layer = linear4(device)
    layer(torch.randn(3, 96, device=device))
    scales = weakref.ref(layer.weight.quant_state.absmax)
    del layer
    gc.collect()
    assert scales() is None


def test_operands_without_storage_are_named(device):
    x = torch.randn(2, 96, device=device)
    with pytest.raises(kbit.ArgumentError, match="x has no storage.*Hollow"):
        kbit.quantize4(Hollow(x))
    layer = linear4(device, nested=False)
    layer(x)
    state = layer.weight.quant_state
    freed = state.absmax.clone()
    freed.untyped_storage().resize_(0)
    for state.absmax in (Hollow(freed), freed, torch.empty_like(freed, device="meta")):
        with pytest.raises(kbit.ArgumentError, match="absmax has no storage"):
            layer(x)


def test_operands_on_another_device_are_named(gpu):
    layer, x = linear4(gpu, nested=False), torch.randn(2, 96, device=gpu)
    layer(x)
    with pytest.raises(kbit.ArgumentError, match="codes is on cuda:0, but x is on cpu"):
        layer(x.cpu())
    state = layer.weight.quant_state
    state.absmax = state.absmax.cpu()
    for call in (lambda: layer(x), lambda: F.dequantize_4bit(layer.weight.data, state)):
        with pytest.raises(kbit.ArgumentError, match="absmax is on cpu"):
            call()


def test_autocast(device):
    layer, x = linear4(device), torch.randn(8, 96, device=device, requires_grad=True)
    layer(x)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == torch.float32 and torch.equal(y, y.bfloat16().float())
    assert error(y, exact(layer, x)) <= 2 * ERRORS[torch.bfloat16]


def test_second_derivative(device):
    layer, x = linear4(device), torch.randn(4, 96, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    slope.sum().backward()
    weights = decoded(layer)
    assert error(x.grad, (2 * (weights.T @ weights).sum(0)).expand(4, 96)) <= 2 * ERRORS[x.dtype]


def test_a_dispatch_mode_sees_the_product(device):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    layer, x = linear4(device), torch.randn(4, 96, device=device)
    expected = layer(x)
    with Recorder():
        y = layer(x)
    assert "kbit.matmul4.default" in seen and torch.equal(y, expected)


@pytest.mark.parametrize("training", [False, True])
def test_int8_never_passes_through_f16(device, training):
    layer = linear8(device).train(training)
    x = torch.randn(4, 96, device=device, dtype=torch.bfloat16)
    x[:, 5] = 1e5
    y = layer(x.requires_grad_())
    weights = layer.state.CB.double() * layer.state.SCB[:, None] / 127
    assert error(y, x.double() @ weights.T + layer.bias) <= ERRORS[x.dtype]
    y.backward(dy := torch.randn_like(y))
    assert error(x.grad, dy.double() @ weights) <= ERRORS[x.dtype]
    assert not training or layer.state.idx.tolist() == [5]


def stack(device):
    return torch.nn.Sequential(linear4(device, 96, 96), linear8(device), linear4(device, 48, 32))


def forward_and_backward(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.sum(), x)


def assert_same(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    model, x = stack(device), torch.randn(4, 96, device=device, requires_grad=True)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, forward_and_backward(model, x)[1])


@pytest.mark.skipif(torch.__version__ < "2.8", reason="dynamo cannot trace Params4bit before 2.8")
def test_compile_as_one_graph(device):
    model, x = stack(device), torch.randn(4, 96, device=device)
    expected = forward_and_backward(model, x)
    # Inductor on the CPU would spend half a minute in the C++ compiler.
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same(forward_and_backward(compiled, x), expected)


@pytest.mark.parametrize("warm", [False, True])
def test_cuda_graph(gpu, warm):
    model, x = stack(gpu), torch.zeros(4, 96, device=gpu)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward_and_backward(model if warm else stack(gpu), x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = forward_and_backward(model, x)
    x.normal_(std=4)
    graph.replay()
    assert_same(results, forward_and_backward(model, x))


def test_dlpack_on_a_gpu(gpu):
    class Foreign:
        __dlpack__ = (x := torch.randn(8, 64, device=gpu)).__dlpack__
        __dlpack_device__ = x.__dlpack_device__

    result = torch.from_dlpack(kbit.dequantize4(kbit.quantize4(Foreign())))
    assert torch.equal(result, kbit.dequantize4(kbit.quantize4(Foreign.x)))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("name, dtype", [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_symbols_that_unsloth_calls(device, name, dtype, bare):
    if bare and device == "cpu" and torch.cuda.is_available():
        pytest.skip("a bare address is taken to be on the GPU")
    layer = linear4(device, 128, 64, dtype)
    codes, state, number = layer.weight.data, layer.weight.quant_state, ctypes.c_int
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if device == "cuda" else 0)

    def at(*tensors):
        return [ctypes.c_void_p(t.data_ptr()) if bare else F.get_ptr(t) for t in tensors]

    absmax = torch.empty(state.absmax.shape, device=device)
    nested = at(state.state2.code, state.absmax, state.state2.absmax, absmax)
    F.lib.cdequantize_blockwise_fp32(*nested, number(256), number(len(absmax)), stream)
    absmax += state.offset
    dense = torch.empty(64, 128, device=device, dtype=dtype)
    dequantize = getattr(F.lib, f"cdequantize_blockwise_{name}_nf4")
    dequantize(F.get_ptr(None), *at(codes, absmax, dense), number(64), number(64 * 128), stream)
    assert torch.equal(dense, decoded(layer).to(dtype))

    x, y = torch.randn(128, device=device, dtype=dtype), dense.new_empty(64)
    gemv = getattr(F.lib, f"cgemm_4bit_inference_naive_{name}")
    operands = at(x, codes, absmax, state.code, y)
    gemv(*map(number, (64, 1, 128)), *operands, *map(number, (64, 64, 64, 64)), stream)
    assert error(y, decoded(layer) @ x.double()) <= ERRORS[dtype]
