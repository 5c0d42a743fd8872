"""The layers that kbit gives unsloth. A module with its signatures stands in, as it needs a GPU."""

import sys
import types

import kbit.transformers
import pytest
import torch
from helpers import decoded, error, linear4
from kbit.bnb.quant_state import parts_of
from kbit.torch import _routes, _term_op
from kbit.torch._product4 import keeps_many_rows
from kbit.transformers import _features

BF16 = torch.bfloat16
# Several bf16 roundings in a row, each good to 4e-3.
BF16_ERROR = 1e-2


@pytest.fixture
def ours(monkeypatch):
    import bitsandbytes  # noqa: F401 (the feature needs it served)
    from kbit.transformers import _unsloth_lora

    monkeypatch.setattr(_unsloth_lora, "LEAST_ROWS", 8)
    monkeypatch.setattr(_routes, "_most_rows", lambda *_: _routes.ANY)
    keeps_many_rows.cache_clear()
    yield _unsloth_lora
    keeps_many_rows.cache_clear()


@pytest.fixture
def unsloth(ours, monkeypatch):
    module = types.ModuleType(_features.FEATURES["unsloth_lora"])
    for name, parameters in ours._PARAMETERS.items():
        forward = f"def forward({parameters.replace(' ', ', ')}): return matmul_lora(X)"
        exec(f"import torch\nclass {name}(torch.autograd.Function):\n {forward}", vars(module))
    module.TRACE_LORA_FUNCTIONS, module._apply = True, lambda function, *args: "unsloth's"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def adapted(device, k, n, rank, scale):
    """unsloth's five arguments for a layer, and the layer in f64."""
    layer = linear4(device, k, n, BF16)
    a, b = (
        torch.randn(size, device=device).div(8).requires_grad_() for size in ((rank, k), (n, rank))
    )
    arguments = layer.weight, layer.weight.quant_state, a, b, scale
    return arguments, lambda x: x.double() @ (decoded(layer) + scale * b.double() @ a.double()).T


def gated(gate, up):
    return torch.nn.functional.silu(gate) * up


def gated_backward(dy, gate, up):
    sigmoid = gate.float().sigmoid()
    d_gate = dy * up * sigmoid * (1 + gate * (1 - sigmoid))
    return gated(gate, up), dy * torch.nn.functional.silu(gate), d_gate.to(dy.dtype)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kind", ["LoRA_W", "LoRA_QKV", "LoRA_MLP"])
def test_results_and_gradients(ours, unsloth, device, kind, compiles):
    ours.apply()
    shapes = {"LoRA_W": [(64, 128)], "LoRA_QKV": [(64, 128), (64, 64), (64, 64)]}
    shapes = shapes.get(kind, [(64, 128), (64, 128), (128, 64)])
    layers = [adapted(device, *shape, 8 << i, 0.5 + i) for i, shape in enumerate(shapes)]
    flat, exact = [each for layer, _ in layers for each in layer], [layer for _, layer in layers]
    rest = {"LoRA_W": (), "LoRA_QKV": (True, None, None, None, None)}
    rest = rest.get(kind, (gated, gated_backward, True, None, None, None, None))
    x = torch.randn(2, 40, 64, device=device).to(BF16).requires_grad_()

    function = getattr(unsloth, kind)

    def run(x):
        y = unsloth._apply(function, x, *flat, *rest)
        return torch.cat(y, -1) if kind == "LoRA_QKV" else y

    torch.compiler.reset()
    torch._dynamo.mark_dynamic(x, 1)
    with torch.autocast(device, BF16):
        y = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiles else run)(x)
    if kind == "LoRA_MLP":
        expected = exact[2](gated(exact[0](x), exact[1](x)))
    else:
        expected = torch.cat([layer(x) for layer in exact], -1)
    leaves, dy = [x, *flat[2::5], *flat[3::5]], torch.randn_like(y)
    results = ((r, *torch.autograd.grad(r, leaves, dy.to(r.dtype))) for r in (y, expected))
    assert all(error(*pair) < BF16_ERROR for pair in zip(*results, strict=True))


@pytest.mark.parametrize("case", ["few rows", "dropout", "bias", "dense", "disabled", "slower"])
def test_unsloth_keeps_the_rest(ours, unsloth, monkeypatch, case):
    ours.apply()
    (codes, state, a, b, scale), _ = adapted("cpu", 64, 32, 8, 1.0)
    if case == "slower":
        monkeypatch.setattr(_routes, "_most_rows", lambda *_: 256)
    x = torch.randn(1, 7 if case == "few rows" else 8, 64).to(BF16)
    adapter = (None, None, None) if case == "disabled" else (a, b, scale)
    options = {"dropout": (0.1, None), "bias": (None, b[:, 0])}.get(case, ())
    base = codes, None if case == "dense" else state
    assert unsloth._apply(unsloth.LoRA_W, x, *base, *adapter, *options) == "unsloth's"


def test_the_operator_checks_a_weight_again_once_it_changes(device, monkeypatch):
    layer, checks, check = linear4(device), [], _term_op._check
    monkeypatch.setattr(_term_op, "_check", lambda *args: checks.append(1) or check(*args))
    monkeypatch.setattr(_term_op, "_checked", {})
    x, low, up = (torch.randn(size, device=device) for size in ((3, 96), (3, 8), (272, 8)))
    state = layer.weight.quant_state

    def multiply():
        return _term_op.matmul4_with_term(x, low, up, False, *parts_of(layer.weight.data, state))

    for change in (
        int,
        int,
        state.state2.code.neg_,
        lambda: state.absmax.set_(state.absmax.flip(0)),
    ):
        change()
        assert error(multiply(), x.double() @ decoded(layer).T + low @ up.T) < 1e-5
    assert len(checks) == 3
    state.absmax.data = state.absmax[:7]
    with pytest.raises(kbit.ArgumentError, match="needs"):
        multiply()


def block_forward(self, x):
    return x + self.mlp(x)


def normalizing_forward(self, x):
    return x + self.mlp(x).softmax(-1)


@pytest.mark.parametrize(
    "case", ["plain", "compiled", "other block", "changed block", "wrapped", "hooked", "other mlp"]
)
def test_a_recomputation_spares_only_a_product_that_nothing_reads(
    ours, unsloth, device, monkeypatch, case
):
    ours.apply()
    layers = [adapted(device, *shape, 8, 1.0)[0] for shape in [(64, 128), (64, 128), (128, 64)]]
    flat = [each for layer in layers for each in layer]
    rest, function = (gated, gated_backward, True, None, None, None, None), unsloth.LoRA_MLP
    unsloth.apply_lora_mlp_swiglu = lambda _, x: unsloth._apply(function, x, *flat, *rest)
    forward = normalizing_forward if "block" in case else block_forward
    block = type("Block", (torch.nn.Module,), {"forward": forward})()
    block.mlp = mlp = torch.nn.Module()
    mlp.forward = types.MethodType(unsloth.apply_lora_mlp_swiglu, mlp)
    mlp.down_proj = types.SimpleNamespace(weight=layers[2][0])
    if case == "wrapped":
        block.forward = lambda x: block_forward(block, x).softmax(-1)
    elif case == "hooked":
        mlp.register_forward_hook(lambda _, x, y: y.softmax(-1))
    elif case == "other mlp":
        mlp.forward = lambda x: unsloth.apply_lora_mlp_swiglu(mlp, x).softmax(-1)

    replayed = [None]
    stand_in = types.SimpleNamespace(
        LlamaDecoderLayer_fast_forward=block_forward if case == "other block" else forward,
        gradient_checkpoint_replay_module=lambda: replayed[0],
    )
    for name in ("unsloth.models.llama", "unsloth_zoo.gradient_checkpointing"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    torch.compiler.reset()
    run = torch.compile(block, fullgraph=True, backend="aot_eager") if case == "compiled" else block
    x, dy = torch.randn(2, 2, 8, 64, device=device).to(BF16)
    leaves, passes = [x.requires_grad_(), *flat[2::5], *flat[3::5]], []
    for replayed[0] in (None, block):
        with torch.autocast(device, BF16):
            y = run(x)
        passes.append((y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))))
    (whole, *expected), (recomputed, *gradients) = passes
    assert all(map(torch.equal, gradients, expected)) and not torch.equal(whole, x)
    assert torch.equal(recomputed, x if case in ("plain", "compiled") else whole)


def test_a_cpu_is_not_faster():
    assert not keeps_many_rows(torch.device("cpu"), BF16)


def test_a_changed_unsloth_is_left_alone(ours, unsloth):
    before = unsloth._apply
    unsloth.LoRA_W.forward = lambda ctx, X, W, W_quant, A, B, S, dropout_p, bias: W.rotated
    with pytest.raises(TypeError, match="now also uses rotated"):
        ours.apply()
    unsloth.LoRA_New = type("LoRA_New", (torch.autograd.Function,), {})
    with pytest.raises(TypeError, match="now also has LoRA_New"):
        ours.apply()
    assert unsloth._apply is before


def test_the_status_lists_it_where_unsloth_is_installed(tmp_path, monkeypatch):
    (tmp_path / "unsloth.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert "unsloth_lora" in kbit.transformers.status()
