"""Whole models, through transformers and peft."""

import copy
from concurrent.futures import ThreadPoolExecutor

import bitsandbytes as bnb
import kbit.torch
import pytest
import torch
from helpers import error

# Several f32 products in a row, each good to 1e-5.
MODEL_ERROR = 1e-4


def test_qlora_learns_with_and_without_checkpointing(models, device):
    model = models.qlora(device)
    losses = models.train(model, models.tokens(model), bnb.optim.PagedAdamW8bit)
    assert losses[-1] < losses[1] < losses[0]
    model = models.qlora(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(models.train(model, models.tokens(model)), losses)


def test_two_processes_match_one(models, device, python, tmp_path):
    device = "cuda:0" if device == "cuda" else device
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: python("-m", "tiny_models", rank, tmp_path, device), (0, 1)))
    model = models.qlora(device)
    expected = models.train(model, models.tokens(model))
    first, second = (torch.load(tmp_path / f"losses{rank}") for rank in (0, 1))
    for name in ("ddp", "fsdp"):
        torch.testing.assert_close((first[name] + second[name]) / 2, expected)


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
