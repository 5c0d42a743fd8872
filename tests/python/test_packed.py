"""Other libraries' low-bit checkpoints in transformers: their results, and training them."""

import copy

import kbit
import pytest
import torch
from helpers import error

# Several f32 products in a row, each good to 1e-5.
MODEL_ERROR = 1e-4
# Several bf16 roundings in a row, each good to 4e-3.
BF16_ERROR = 2e-2
LINEAR = [
    "awq", "ct-fp8", "ct-int4", "ct-int4-asym", "ct-int8", "ct-mxfp4", "ct-nvfp4", "fp8-block",
    "gptq", "gptq-act-order", "modelopt-nvfp4",
]  # fmt: skip
WITH_EXPERTS = ["ct-int4-moe", "gpt-oss-mxfp4"]
# A plain product, a gather before one, byte scales, and a stack.
WAYS = ["ct-int4", "gptq-act-order", "ct-nvfp4", "gpt-oss-mxfp4"]


def adapted(moe, model, **options):
    if "experts" not in dict(model.model.layers[0].mlp.named_children()):
        options = {"target_modules": "all-linear", "target_parameters": None, **options}
    return moe.with_lora(model, **options)


def gradients(model, batch):
    model(batch, labels=batch, use_cache=False).loss.backward()
    found = torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])
    model.zero_grad()
    return found


def assert_trains_as(moe, model, twin, batch, **options):
    model, twin = adapted(moe, model, **options), adapted(moe, twin, **options)
    twin.load_state_dict({k: v for k, v in model.state_dict().items() if "lora_" in k}, False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ours = gradients(model.train(), batch.to(model.device))
    assert error(ours, gradients(twin.train(), batch.to(twin.device))) < MODEL_ERROR


def assert_learns(model, batch):
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad]), []
    for _ in range(4):
        (loss := model(batch, labels=batch, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.995 * losses[0]


@pytest.mark.parametrize("name", LINEAR + WITH_EXPERTS)
def test_logits_and_gradients(packed, moe, device, name):
    (batch, logits), model = packed.expected(name), packed.load(name, device)
    assert error(model(batch.to(device)).logits.cpu(), logits) < MODEL_ERROR
    in_16_bits = packed.load(name, device, "auto")
    assert error(in_16_bits(batch.to(device)).logits.cpu().float(), logits) < BF16_ERROR
    twin = copy.deepcopy(model).dequantize()
    assert error(twin(batch.to(device)).logits.cpu(), logits) < MODEL_ERROR
    assert model.num_parameters() == twin.num_parameters()
    assert_trains_as(moe, model, twin, batch)
    assert_learns(adapted(moe, in_16_bits, init_lora_weights=True), batch.to(device))


@pytest.mark.parametrize("name", LINEAR + WITH_EXPERTS)
def test_the_weights_stay_packed_and_are_saved_as_they_were_read(packed, device, tmp_path, name):
    model, (config, tensors) = packed.load(name, device, "auto"), packed.files(name)
    batch = packed.expected(name)[0].to(device)
    model(batch, labels=batch).loss.backward()
    assert packed.held_over_stored(model, tensors) <= 1.05
    model.save_pretrained(tmp_path)
    saved_config, saved = packed.files(tmp_path)
    assert saved_config["quantization_config"] == config["quantization_config"]
    assert packed.same_bytes(saved, tensors)


@pytest.mark.parametrize("index, name", list(enumerate(LINEAR)))
def test_experts_in_each_format(packed, moe, device, tmp_path, index, name):
    folder, twin = packed.with_experts(name, ("mixtral", "qwen3_moe")[index % 2], tmp_path)
    model, batch = packed.load(folder, device), moe.tokens(twin)
    for tokens in (batch, batch[:1, :1]):
        assert error(model(tokens.to(device)).logits.cpu(), twin(tokens).logits) < MODEL_ERROR
    model.save_pretrained(tmp_path / "saved")
    assert packed.same_bytes(packed.files(tmp_path / "saved")[1], packed.files(folder)[1])
    assert_trains_as(moe, model, twin, batch)


@pytest.mark.parametrize("name", LINEAR)
def test_a_layer_with_a_bias_is_one_product(packed, device, monkeypatch, name):
    layer = packed.load(name, device).model.layers[0].mlp.down_proj
    layer.bias = torch.nn.Parameter(torch.randn(layer.out_features, device=device))
    x = torch.randn(1, layer.in_features, device=device, requires_grad=True)
    expected = torch.nn.functional.linear(x, layer.weight.clone(), layer.bias)
    ran, run = [], kbit._native.run
    for owner, function in ((kbit._native, "run"), (kbit.torch._product4, "_run")):
        monkeypatch.setattr(owner, function, lambda *a, **k: ran.append(a[0]) or run(*a, **k))
    y = layer(x)
    assert ran == ["gather_columns"] * ("act-order" in name) + ["matmul4"]
    dy = torch.randn_like(y)
    for ours, theirs in zip(
        *(torch.autograd.grad(r, (x, layer.bias), dy) for r in (y, expected)), strict=True
    ):
        assert error(ours, theirs) < 1e-5
    assert error(y, expected) < 1e-5
    assert error(torch.vmap(layer)(x.double()), expected) < 1e-5


def test_dora(packed, moe, device):
    model, batch = packed.load("awq", device), packed.expected("awq")[0]
    assert_trains_as(moe, model, copy.deepcopy(model).dequantize(), batch, use_dora=True)


@pytest.mark.parametrize("name", ["gptq", "ct-int4-moe"])
def test_trainer_and_then_a_merge_that_loads_as_a_dense_model(packed, moe, tmp_path, name):
    batch, transformers = packed.expected(name)[0], packed.transformers
    model = adapted(moe, packed.load(name), target_modules=["q_proj"], init_lora_weights=True)
    before = model(batch, labels=batch).loss
    options = {"max_steps": 6, "learning_rate": 1e-2, "use_cpu": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, gradient_checkpointing=True, **options)
    rows = [{"input_ids": batch[0], "labels": batch[0]}]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    after = model.eval()(batch, labels=batch)
    assert after.loss < 0.99 * before
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    config, tensors = packed.files(tmp_path / "merged")
    assert "quantization_config" not in config and all(key.endswith(".weight") for key in tensors)
    assert error(packed.load(tmp_path / "merged")(batch).logits, after.logits) < MODEL_ERROR


def test_a_write_to_a_packed_weight_is_refused(packed, moe):
    layer = packed.load("awq").model.layers[0].mlp.up_proj
    writes = (
        lambda: layer.weight.data.add_(1),
        lambda: setattr(layer.weight, "data", layer.weight + 1),
        lambda: adapted(moe, packed.load("awq"), init_lora_weights="pissa"),
    )
    for write in writes:
        with pytest.raises(kbit.UnsupportedError, match="dequantize"):
            write()


@pytest.mark.parametrize("name", WAYS)
def test_compile_and_autocast(packed, device, name):
    model = packed.load(name, device)
    block = model.model.layers[0].mlp
    x = torch.randn(2, 3, model.config.hidden_size, device=device, requires_grad=True)

    def both_ways(function):
        y = function(x)
        y = y[0] if isinstance(y, tuple) else y
        return torch.cat([y.float(), *torch.autograd.grad(y.square().sum(), x)])

    eager = both_ways(block)
    torch.compiler.reset()
    compiled = torch.compile(
        block, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    assert error(both_ways(compiled), eager) < MODEL_ERROR
    with torch.autocast(device, torch.bfloat16):
        assert MODEL_ERROR < error(both_ways(block), eager) < 2 * BF16_ERROR


@pytest.mark.parametrize("name", WAYS)
def test_layers_on_disk(packed, tmp_path, name):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = packed.load(name, {**places, "model.layers": "disk"}, offload_folder=tmp_path / "disk")
    batch, logits = packed.expected(name)
    assert any(p.is_meta for key, p in model.named_parameters() if key.endswith("codes"))
    assert error(model(batch).logits, logits) < MODEL_ERROR


def test_a_device_map_is_planned_for_the_packed_size(packed):
    dense_bytes = 4 * packed.load("ct-int4-moe").num_parameters()
    model = packed.load("ct-int4-moe", "auto", max_memory={"cpu": int(0.75 * dense_bytes)})
    assert not any(param.is_meta for param in model.parameters())
