"""The fused LoRA layer and norm, against the code of peft and transformers."""

import contextlib
import copy
import inspect

import bitsandbytes as bnb
import kbit.bnb
import pytest
import torch

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def unfused(feature, monkeypatch):
    """Puts the original code back, for the length of a with block."""
    from peft.tuners.lora.bnb import Linear4bit
    from peft.tuners.lora.layer import Linear
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    feature("fused_lora", "fused_norms", "packed_lora")

    @contextlib.contextmanager
    def block():
        with monkeypatch.context() as patch:
            for kind in (Linear4bit, Linear, LlamaRMSNorm):
                patch.setattr(kind, "forward", inspect.unwrap(kind.forward))
            yield

    return block


def lora_layer(models, device, compute, adapters=F32, **options):
    model = torch.nn.Sequential(bnb.nn.LinearNF4(128, 96, True, compute)).to(device)
    model.is_loaded_in_4bit = True
    options = {"r": 8, "lora_alpha": 12, "init_lora_weights": False, **options}
    config = models.peft.LoraConfig(target_modules=["0"], **options)
    layer = models.peft.inject_adapter_in_model(config, model)[0]
    layer.lora_A.to(adapters), layer.lora_B.to(adapters)
    return layer


def outcome(layer, x, autocast=None):
    """The output's node, and the output with all the gradients."""
    torch.manual_seed(1)
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = layer(x)
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return y.grad_fn, (y, *torch.autograd.grad(y, leaves, torch.randn_like(y)))


def is_fused(node):
    return "Lora4" in (node.next_functions[0][0] if "ToCopy" in node.name() else node).name()


def assert_near(ours, theirs, tolerance):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine.dtype, mine.shape) == (other.dtype, other.shape)
        assert (mine.double() - other).norm() <= tolerance * other.double().norm()


@pytest.mark.parametrize("dropout", [0, 0.25])
@pytest.mark.parametrize(
    "given, compute, adapters, autocast",
    [
        (F32, F32, F32, None),
        (BF16, BF16, BF16, None),
        (BF16, BF16, F32, None),
        (BF16, BF16, F32, BF16),
        (BF16, F32, F32, BF16),
        (F32, BF16, F32, BF16),
        (F16, F16, F32, F16),
    ],
)
def test_gradients(models, unfused, device, given, compute, adapters, autocast, dropout):
    layer = lora_layer(models, device, compute, adapters, lora_dropout=dropout)
    for shape, has_grad in (((2, 5, 128), True), ((128,), True), ((7, 128), False)):
        x = torch.randn(shape, device=device).to(given).requires_grad_(has_grad)
        node, ours = outcome(layer, x, autocast)
        with unfused():
            _, theirs = outcome(layer, x, autocast)
        assert_near(ours, theirs, 1e-5 if (given, autocast) == (F32, None) else 2**-7)
        assert is_fused(node)


@pytest.mark.parametrize("name", ["gptq-act-order", "ct-nvfp4", "fp8-block"])
@pytest.mark.parametrize(
    "given, autocast, dropout", [(F32, None, 0), (F32, BF16, 0.25), (BF16, None, 0), (F32, F16, 0)]
)
def test_packed_bases(models, packed, unfused, device, name, given, autocast, dropout):
    base = packed.load(name, device, given).model.layers[0].mlp.down_proj
    base.bias = torch.nn.Parameter(torch.randn(base.out_features).to(device, given), False)
    options = {"r": 8, "lora_alpha": 12, "lora_dropout": dropout, "init_lora_weights": False}
    config = models.peft.LoraConfig(target_modules=["0"], **options)
    layer = models.peft.inject_adapter_in_model(config, torch.nn.Sequential(base))[0].train()
    layer.lora_A.float(), layer.lora_B.float()
    x = torch.randn(2, 40, base.in_features, device=device).to(given).requires_grad_()
    node, ours = outcome(layer, x, autocast)
    with unfused():
        _, theirs = outcome(layer, x, autocast)
    assert_near(ours, theirs, 1e-5 if (given, autocast) == (F32, None) else 2**-7)
    assert is_fused(node)
    base.packed.register_forward_hook(lambda *_: None)
    assert not is_fused(outcome(layer, x, autocast)[0])


@pytest.mark.parametrize("is_native", [True, False])
def test_the_kernel_adds_the_term_where_it_can(models, unfused, monkeypatch, is_native):
    from kbit.torch import _product4

    layer, x = lora_layer(models, "cpu", F32), torch.randn(5, 128, requires_grad=True)
    with unfused():
        _, theirs = outcome(layer, x)
    ranks, run = [], _product4._run
    monkeypatch.setattr(
        kbit._native, "query", lambda *_, **k: ("", 0, is_native or "rank" not in k)
    )
    monkeypatch.setattr(
        _product4, "_run", lambda *a, **k: ranks.append(k.get("rank")) or run(*a, **k)
    )
    assert_near(outcome(layer, x)[1], theirs, 1e-5)
    assert ranks == [8 if is_native else None] * 2


def test_an_adapter_that_does_not_fit_never_reaches_the_kernel(models, unfused):
    layer = lora_layer(models, "cpu", F32)
    layer(x := torch.randn(5, 128))
    layer.lora_B["default"].weight.data = torch.randn(96, 4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x)


def test_second_derivatives_and_in_place_use(models, unfused, device):
    layer = lora_layer(models, device, F32, lora_dropout=0.25)
    x = torch.randn(128, 6, device=device).t().requires_grad_()
    leaves = [x, layer.lora_A["default"].weight, layer.lora_B["default"].weight]

    def second():
        torch.manual_seed(1)
        first = torch.autograd.grad(layer(x).mul_(2).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    ours = second()
    with unfused():
        assert_near(ours, second(), 1e-4)


@pytest.mark.parametrize("case", ["dora", "bias", "hook", "base hook", "two", "f16", "f32 input"])
def test_other_layers_take_pefts_code(models, unfused, device, case):
    options = {"dora": {"use_dora": True}, "bias": {"lora_bias": True}}.get(case, {})
    layer = lora_layer(models, device, F16 if case == "f16" else BF16, **options)
    if "hook" in case:
        part = layer.lora_A["default"] if case == "hook" else layer.base_layer
        part.register_forward_hook(lambda module, args, y: y * 2)
    if case == "two":
        for table in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
            table["second"] = copy.deepcopy(table["default"])
        layer.set_adapter(["default", "second"])
    x = torch.randn(3, 128, device=device).to({"f16": F16, "f32 input": F32}.get(case, BF16))
    node, ours = outcome(layer, x)
    with unfused():
        assert_near(ours, outcome(layer, x)[1], 0)
    assert not is_fused(node)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_models_gradients(models, unfused, device, reentrant, monkeypatch):
    model = models.decoder("llama", device)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = models.adapted(model, lora_dropout=0.1).train()
    batch = models.tokens(model)

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        return [each.grad for each in model.parameters() if each.requires_grad]

    with unfused():
        theirs = gradients()
    calls, linear4 = [], kbit.bnb.linear4
    for owner, name in ((linear4, "multiply"), (torch, "rms_norm")):
        real = getattr(owner, name)

        def counted(*args, real=real, name=name, **kwargs):
            calls.append("backward" if kwargs.get("backward") else name)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)
    assert_near(gradients(), theirs, 1e-4)
    # A recomputation that can stop early spares each block's last product.
    assert calls.count("multiply") == {None: 14, False: 26, True: 28}[reentrant]
    assert calls.count("rms_norm") == (5 if reentrant is None else 9)


def test_only_adapted_4bit_models_get_the_fused_norm(models, unfused, monkeypatch):
    models.adapted(models.decoder("qwen3", "cpu"))
    monkeypatch.delattr(torch, "rms_norm")
    plain, adapted = models.decoder("qwen3", "cpu"), models.adapted(models.decoder("qwen3", "cpu"))
    plain.train()(models.tokens(plain))
    adapted.eval()(models.tokens(plain))
    with pytest.raises(AttributeError, match="rms_norm"):
        adapted.train()(models.tokens(plain))


def test_the_features_reach_the_first_model_of_a_process(models, python):
    script = """
import tiny_models, kbit.bnb, kbit.transformers
model = tiny_models.adapted(tiny_models.decoder("llama", "cpu"))
print(set(kbit.transformers.status().values()), "peft_lora" in kbit.bnb.status.patches)
print(sum("_kbit_fused" in vars(module) for module in model.modules()))
"""
    assert python("-c", script, KBIT_TRANSFORMERS="1").stdout == "{None} True\n5\n"
