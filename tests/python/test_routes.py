"""The vendor route. Without a GPU, the CPU plugin plays one whose kernels are slow."""

import dataclasses
import functools
import itertools

import kbit
import pytest
import torch
from helpers import ERRORS, decoded, error, exact, linear4, linear8
from kbit._frameworks.pytorch import place_of
from kbit.torch import _product4, _product8, _profile, _routes, _tune
from kbit.torch._ops import product4
from kbit.torch._packed_layers import PackedWeight
from kbit.torch._packed_matrix import Matrix
from kbit.torch._term import Term


@pytest.fixture
def played(device, monkeypatch, tmp_path):
    """The kbit device, with no profile yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if device == "cpu":
        place = place_of(torch.device("cpu"))
        monkeypatch.setattr(place, "device", dataclasses.replace(place.device, backend="gpu"))
        # Old releases of PyTorch saturate on AVX2.
        monkeypatch.setattr(torch, "_int_mm", lambda a, b: a.int() @ b.int())
    monkeypatch.setattr(_product8, "_has_integer_product", {})
    for cached in (caches := (_routes._most_rows, _profile.load)):
        cached.cache_clear()
    yield place_of(torch.empty(0, device=device).device).device
    for cached in caches:
        cached.cache_clear()


@pytest.fixture
def ops(played, monkeypatch):
    """The 4-bit ops that ran, each with its count of values or rows."""
    monkeypatch.setattr(_routes, "_most_rows", lambda *_: 16)
    ran, run = [], _product4._run

    def record(op, *lent, **fields):
        ran.append((op, fields.get("count", fields.get("m"))))
        return run(op, *lent, **fields)

    monkeypatch.setattr(_product4, "_run", record)
    return ran


@pytest.mark.parametrize("panel_rows", [256, 1024, 2048])
@pytest.mark.parametrize("dtype", ERRORS, ids=str)
def test_many_rows_go_through_bounded_panels(device, ops, monkeypatch, dtype, panel_rows):
    n, k = 1600, 72
    monkeypatch.setattr(_product4, "PANEL_VALUES", panel_rows * k)
    layer = linear4(device, k, n, dtype)
    x = torch.randn(2, 20, k, device=device, dtype=dtype, requires_grad=True)
    y = layer(x)
    assert {op for op, _ in ops} == {"dequantize4"}
    assert (
        max(count for _, count in ops) <= panel_rows * k
        and error(y, exact(layer, x)) <= ERRORS[dtype]
    )
    ops.clear()
    y.backward(dy := torch.randn_like(y))
    assert {op for op, _ in ops} == {"dequantize4"} and len(ops) <= 4
    assert error(x.grad, dy.double() @ decoded(layer)) <= ERRORS[dtype]
    ops.clear()
    layer(x[0, :16])
    assert ops == [("matmul4", 16)]


def test_the_operator_takes_the_route_and_autocast_leaves_it(device, ops):
    weight, x = (
        kbit.quantize4(torch.randn(48, 64, device=device)),
        torch.randn(40, 64, device=device),
    )
    with torch.autocast(device, torch.bfloat16):
        y = product4(x.requires_grad_(), weight)
    assert ops == [("dequantize4", 48 * 64)]
    assert error(y, x.double() @ kbit.dequantize4(weight).double().T) <= ERRORS[torch.float32]


@pytest.mark.parametrize("backward", [False, True])
def test_groups(device, ops, monkeypatch, backward):
    monkeypatch.setattr(_product4, "_LEAST_GROUP_WORK", 0)
    weight = kbit.quantize4(torch.randn(3, 40, 72, device=device), nested=True)
    x = torch.randn(100, 40 if backward else 72, device=device)
    offsets, bias = torch.tensor([5, 50, 50, 90], device=device), torch.randn(3, 40, device=device)
    if backward:
        bias, expected = None, kbit.matmul4_grouped_backward(x, weight, offsets)
    else:
        expected = kbit.matmul4_grouped(x, weight, offsets, bias)
    assert error(product4(x, weight, bias, offsets, backward), expected) <= ERRORS[x.dtype]
    assert ops == [("dequantize4", 40 * 72)] * 2


@pytest.mark.parametrize("type", ["int4", "int8"])
def test_packed_layers_take_the_route_too(device, ops, monkeypatch, type):
    monkeypatch.setattr(_product4, "PANEL_VALUES", 1)
    codes = torch.randint(256, (600, 72 if type == "int8" else 36), dtype=torch.uint8)
    order, scales = torch.randperm(72).int(), torch.rand(600, 3).half()
    layer = PackedWeight(Matrix(type, 32, codes, scales, order=order)).to(device)
    x, dense = torch.randn(40, 72, device=device), layer.dequantize().double()
    y = layer(x.requires_grad_())
    y.backward(dy := torch.randn_like(y))
    assert {op for op, _ in ops} == {"dequantize4"} and len(ops) > 2
    assert (
        max(error(y, x.double() @ dense.T), error(x.grad, dy.double() @ dense)) <= ERRORS[x.dtype]
    )


def test_a_kernel_that_rounds_keeps_all_rows(device, ops, monkeypatch):
    monkeypatch.setattr(kbit._native, "query", lambda *_, m, **__: ("rounded_tile", m << 10, True))
    layer, x = linear4(device, 64, 32), torch.randn(4000, 64, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert ops == [("matmul4", 4000), ("matmul4_backward", 4000)]


@pytest.mark.parametrize(
    "plain, adding, ranks", [("rounded", "wgmma", [None]), ("rounded", "rounded", [8])]
)
def test_a_term_never_costs_the_int8_kernel(device, played, monkeypatch, plain, adding, ranks):
    weight = kbit.quantize4(torch.randn(48, 64, device=device))
    x, low, up = (torch.randn(shape, device=device) for shape in ((40, 64), (40, 8), (48, 8)))
    seen, run = [], _product4._run
    monkeypatch.setattr(
        kbit._native, "query", lambda *_, **k: (adding if "rank" in k else plain, 0, True)
    )
    monkeypatch.setattr(
        _product4, "_run", lambda *a, **k: seen.append(k.get("rank")) or run(*a, **k)
    )
    y = product4(x, weight, term=Term(low, up))
    assert seen == ranks and error(y, kbit.matmul4(x, weight) + low @ up.T) <= ERRORS[x.dtype]


def test_workspace_stays_below_the_decoded_weight(device, ops, monkeypatch):
    monkeypatch.setattr(_routes, "prefers_vendor", lambda *_: False)
    monkeypatch.setattr(kbit._native, "query", lambda *_, m, k, **__: ("wgmma", 6 * m * k, True))
    layer, x = linear4(device, 64, 800), torch.randn(1100, 64, device=device)
    assert error(layer(x), exact(layer, x)) <= ERRORS[x.dtype]
    assert ops == [("matmul4", 512), ("matmul4", 512), ("matmul4", 76)]


@pytest.mark.parametrize("k, n", [(96, 48), (50, 21)])
@pytest.mark.parametrize("dtype", ERRORS, ids=str)
def test_int8(device, ops, monkeypatch, dtype, k, n):
    layer, x = linear8(device, k, n), torch.randn(2, 20, k, device=device, dtype=dtype)
    x[0, 3, 7] = 40
    layer(x[0, :1])
    expected = kbit.int8_linear(x, layer.state.CB, layer.state.SCB, layer.bias, 6.0)
    codes = kbit.int8_quantize(x)[0]
    integers = kbit.int8_matmul(codes, layer.state.CB)
    monkeypatch.setattr(kbit, "int8_linear", None)
    monkeypatch.setattr(kbit, "int8_matmul", None)
    assert error(layer(x), expected) <= 2 * ERRORS[dtype]
    assert torch.equal(torch.ops.bitsandbytes.int8_linear_matmul(codes, layer.state.CB), integers)


def vendor_calls(monkeypatch, kernel):
    """Plays a tier whose int8 kernel has that name, and lists the rows of the vendor's products."""
    calls, by_vendor = [], _product8._by_vendor
    monkeypatch.setattr(kbit._native, "query", lambda *_, **__: (kernel, 0, True))
    monkeypatch.setattr(
        _product8, "_by_vendor", lambda x, w: calls.append(len(x)) or by_vendor(x, w)
    )
    return calls


@pytest.mark.parametrize("threshold, expected", [(0.0, [128, 1024]), (6.0, [1024])])
def test_int8_takes_the_route_sooner_where_it_need_not_wait(
    device, played, monkeypatch, threshold, expected
):
    w, absmax, _ = kbit.int8_quantize(torch.randn(16, 32, device=device))
    calls = vendor_calls(monkeypatch, "mma_tile64")
    for rows in (16, 128, 1024):
        _product8.linear8(torch.randn(rows, 32, device=device), w, absmax, None, threshold)
    assert calls == expected


def test_a_capture_takes_the_int8_route_only_where_nothing_waits(device, played, monkeypatch):
    w, absmax, _ = kbit.int8_quantize(torch.randn(16, 32, device=device))
    x, calls = torch.randn(1024, 32, device=device), vendor_calls(monkeypatch, "mma_tile64")

    def takes_route(threshold, is_capturing):
        calls.clear()
        monkeypatch.setattr(place_of(x.device), "is_capturing", lambda: is_capturing)
        _product8.linear8(x, w, absmax, None, threshold)
        return bool(calls)

    assert not takes_route(0.0, True), "the vendor's product has not been tried yet"
    assert takes_route(0.0, False) and takes_route(0.0, True) and not takes_route(6.0, True)


def test_a_vendor_product_that_saturates_is_passed_over(device, ops, monkeypatch):
    exact_product = torch._int_mm
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: exact_product(a, b).clamp(max=2**15))
    codes = torch.full((40, 96), 127, dtype=torch.int8, device=device)
    assert torch.ops.bitsandbytes.int8_linear_matmul(codes, codes).unique() == 127 * 127 * 96


@pytest.mark.parametrize("kernel", ["mma_tile64", "matmul_tile", "matrix_tall", "xmx4", "new"])
def test_only_hoppers_kernels_keep_training_sizes(played, kernel):
    for op, dtype in (("matmul4", torch.bfloat16), ("int8_matmul", torch.int8)):
        assert _routes.prefers_vendor(played, op, kernel, True, 4096, dtype)
        assert not _routes.prefers_vendor(played, op, "wgmma_tile256", True, 4096, dtype)


def test_tuning_stores_crossovers_that_are_then_followed(device, played, monkeypatch, capsys):
    def vendor_wins_from_64_rows(copies, x):
        next(copies)(x)
        return 40.0 if _routes.trial[0] else float(len(x))

    monkeypatch.setattr(_tune, "SHAPES", [(64, 128)])
    monkeypatch.setattr(_tune, "ROTATION_BYTES", 1)
    monkeypatch.setattr(_tune, "_gpus", lambda: [torch.empty(0, device=device).device])
    assert 0 < _tune._seconds(itertools.repeat(torch.neg), torch.ones(4, device=device)) < 1
    monkeypatch.setattr(_tune, "_seconds", vendor_wins_from_64_rows)
    monkeypatch.setattr(kbit._native, "query", lambda *_, **__: ("wgmma_tile", 0, True))
    monkeypatch.setattr(_tune, "LONGEST_IDLE_WAIT", 0)
    assert _tune.main([]) == 1 and "other work" in capsys.readouterr().err
    assert not _profile.path_of(played).exists()
    monkeypatch.setattr(_tune, "LONGEST_IDLE_WAIT", 60)
    assert _tune.main([]) == 0 and str(_profile.path_of(played)) in capsys.readouterr().out
    for op, dtype in _tune.PRODUCTS:
        choose = functools.partial(_routes.prefers_vendor, played, op, "wgmma_tile", True)
        assert not choose(48, dtype) and choose(49, dtype)


def test_a_kernel_that_never_loses_is_kept():
    timings = [_tune.Timing(rows, {"few" if rows < 8 else "many"}, 1, 2) for rows in _tune.ROWS]
    assert _tune.crossovers(timings) == {"few": 8, "many": None}


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda text: text[:-9], "is damaged"),
        (lambda text: text.replace(": 77", ': "77"'), "is damaged"),
        (lambda text: "[" * 60000, "is damaged"),
        (lambda text: text + " " * _profile.MOST_BYTES, "is damaged"),
        (lambda text: text.replace('"torch": "', '"torch": "1'), "another version"),
    ],
)
def test_a_bad_profile_is_ignored_with_one_message(played, caplog, change, reason):
    path = _profile.store(played, {"matmul4 float16 wgmma": 77})
    path.write_text(change(path.read_text()))
    for kernel in ("wgmma", "slab"):
        assert not _routes.prefers_vendor(played, "matmul4", kernel, True, 100, torch.float16)
    assert len(caplog.messages) == 1 and reason in caplog.text and str(path) in caplog.text


def test_tuning_without_a_gpu_says_so(monkeypatch, capsys):
    monkeypatch.setattr(_tune, "_gpus", list)
    assert _tune.main([]) == 1 and "no GPU" in capsys.readouterr().err
