"""Whole models, through transformers and peft."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import bitsandbytes as bnb
import kbit.torch
import pytest
import torch
from helpers import error, linear4

# Several f32 products in a row, each good to 1e-5.
MODEL_ERROR = 1e-4


def test_qlora_learns_with_and_without_checkpointing(models, device):
    model = models.qlora(device)
    losses = models.train(model, models.tokens(model), bnb.optim.PagedAdamW8bit)
    assert losses[-1] < losses[1] < losses[0]
    model = models.qlora(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(models.train(model, models.tokens(model)), losses)


def lora_layer(models, device, dtype, **options):
    model = torch.nn.Sequential(linear4(device, dtype=dtype))
    model.is_loaded_in_4bit = True
    config = models.peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False, **options)
    (layer,) = models.peft.inject_adapter_in_model(config, model)
    x = torch.randn(2, 5, 96, device=device, dtype=dtype, requires_grad=True)
    layer(x)
    return layer, x


def assert_as_peft(layer, x, context=contextlib.nullcontext):
    """Gives the output of the patched forward."""

    def run(forward):
        torch.manual_seed(1)
        with context():
            y = forward(layer, x)
        learners = [x, *(param for param in layer.parameters() if param.requires_grad)]
        return y, *torch.autograd.grad(y, learners, torch.randn_like(y), allow_unused=True)

    ours = run(type(layer).forward)
    torch.testing.assert_close(ours, run(type(layer).forward.__wrapped__), rtol=0, atol=0)
    return ours[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("alpha", [1 / 64, 4, 8, 12])
def test_the_lora_shortcut_gives_the_bits_of_peft(models, device, dtype, alpha):
    layer, x = lora_layer(models, device, dtype, lora_alpha=alpha, lora_dropout=0.1 * (alpha > 4))
    for adapter_dtype in (torch.float32, dtype):
        layer.lora_A.to(adapter_dtype)
        layer.lora_B.to(adapter_dtype)
        base, _ = assert_as_peft(layer, x).grad_fn.next_functions[0]
        assert type(base).__name__ == "Matmul4Backward"
    assert_as_peft(layer, x, lambda: torch.autocast(device, torch.bfloat16))


@pytest.mark.parametrize("part", ["lora_dropout", "lora_A", "lora_B"])
def test_the_lora_shortcut_calls_every_hook(models, part):
    layer, x = lora_layer(models, "cpu", torch.float32)
    module, everywhere, seen = getattr(layer, part)["default"], torch.nn.modules.module, []
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        module.register_full_backward_hook,
        module.register_full_backward_pre_hook,
        everywhere.register_module_forward_hook,
        everywhere.register_module_forward_pre_hook,
    ):
        seen.clear()
        with register(lambda called, tensors, *_: seen.append((called, tensors[0].dim()))):
            layer(x).sum().backward()
        assert (module, 3) in seen, register
    module.forward = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError):
        layer(x)


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_the_lora_shortcut_leaves_the_rest_to_peft(models, device):
    assert_as_peft(*lora_layer(models, device, torch.float32, use_dora=True))
    layer, x = lora_layer(models, device, torch.float32)
    adapted, plain = layer(x), layer.base_layer(x)
    assert torch.equal(layer(x, adapter_names=["__base__"] * 2), plain)
    if torch.__version__ >= "2.8":
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), adapted)
    layer.enable_adapters(False)
    assert torch.equal(layer(x), plain)
    layer.enable_adapters(True)
    layer.merge()
    assert_as_peft(layer, x)


def test_two_processes_match_one(models, moe, device, python, tmp_path):
    moe.dense("qwen3_moe").save_pretrained(tmp_path / "moe")
    device = "cuda:0" if device == "cuda" else device
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: python("-m", "tiny_models", rank, tmp_path, device), (0, 1)))
    model = models.qlora(device)
    expected = models.train(model, models.tokens(model))
    first, second = (torch.load(tmp_path / f"losses{rank}") for rank in (0, 1))
    for name in ("ddp", "fsdp"):
        torch.testing.assert_close((first[name] + second[name]) / 2, expected)
    model = moe.trainee(tmp_path / "moe", device)
    expected = models.train(model, models.tokens(model), torch.optim.AdamW)
    assert expected[-1] < expected[0] and len(first["experts"]) == 4
    for name, losses in first["experts"].items():
        assert error((losses + second["experts"][name]) / 2, expected) < MODEL_ERROR, name
    if device == "cpu":
        first, second = (torch.load(tmp_path / f"fsdp2-{rank}") for rank in (0, 1))
        check_qlora_under_fsdp2(models, first, second)
        check_sharded_optimizers(first, second)


def check_qlora_under_fsdp2(models, first, second):
    """Shards cut the blocks of 8-bit state elsewhere, so the updates are close but not equal."""
    start = models.adapters(model := models.qlora("cpu"))
    expected = models.train(model, models.tokens(model), models.narrow_adamw)
    assert error(first["adapters"] - start, models.adapters(model) - start) < 0.02
    losses = (first["losses"] + second["losses"]) / 2
    assert error(losses - expected[0], expected - expected[0]) < 0.02


def check_sharded_optimizers(first, second):
    import sharded

    start = sharded.whole(sharded.tensors("cpu"))
    for name, kind in sharded.KINDS.items():
        model, found = sharded.tensors("cpu"), first[name]
        expected = sharded.train(model, optimizer := kind(model.parameters()), range(sharded.STEPS))
        widths = [state["state1"].dtype for state in optimizer.state.values()]
        assert found["widths"] == second[name]["widths"] == widths
        assert all(map(torch.equal, found["two"], found["through"])), name
        for way in ("through", "one", "unsharded", "resharded"):
            errors = [
                error(result - old, wanted - old)
                for result, wanted, old in zip(found[way], expected, start, strict=True)
            ]
            # The first parameter's shards are whole blocks.
            assert errors[0] < 1e-4 and max(errors) < 0.02, (name, way, errors)


@pytest.mark.parametrize("name, nested", [("qwen3_moe", True), ("gpt_oss", False)])
def test_experts_match_their_dequantized_twin(models, device, name, nested):
    model = models.moe(name).to(device)
    twin = copy.deepcopy(model)
    names = kbit.torch.quantize_experts(model, nested=nested)
    assert len(names) == 4 and not [p for p in model.parameters() if p.dim() == 3]
    for path in names:
        dense, weight = twin.get_parameter(path), model.get_submodule(path).dequantize()
        weight = weight.mT if name == "gpt_oss" else weight
        assert 0 < error(weight, dense) < 0.1
        dense.data.copy_(weight)
    batch = models.tokens(model)
    outputs = [each(batch, labels=batch) for each in (model, twin)]
    assert error(outputs[0].logits, outputs[1].logits) < MODEL_ERROR
    sum(output.loss for output in outputs).backward()
    for path, param in model.named_parameters():
        assert error(param.grad, twin.get_parameter(path).grad) < MODEL_ERROR, path

    before = model.get_submodule(names[0]).dequantize()
    moved = copy.deepcopy(model).to(torch.bfloat16)
    assert torch.equal(moved.get_submodule(names[0]).dequantize(), before)
    assert moved(batch).logits.isfinite().all()
    assert kbit.torch.quantize_experts(model) == []


def test_experts_compile(models, device):
    model = models.moe("qwen3_moe").to(device)
    kbit.torch.quantize_experts(model)
    block, x = model.model.layers[0].mlp, torch.randn(2, 5, 64, device=device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), block(x))


def test_experts_are_never_left_in_silence(models, caplog):
    unknown = torch.nn.ParameterDict({"experts": torch.zeros(4, 256, 256)})
    assert kbit.torch.quantize_experts(unknown) == []
    assert "left experts alone (1.0 MiB)" in caplog.text
    model = models.moe("qwen3_moe")
    model.model.layers[0].mlp.experts.down_proj.data[1, 2, 3] = float("nan")
    with pytest.raises(ValueError, match="layers.0.mlp.experts.down_proj holds a NaN"):
        kbit.torch.quantize_experts(model)
    assert model(models.tokens(model)).logits.shape[:2] == (4, 12)
