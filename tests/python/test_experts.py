"""Mixture-of-experts models in 4 bits: their results, and training them."""

import copy
from pathlib import Path

import kbit.torch
import pytest
import torch
from helpers import error
from kbit.torch import _thin

# Several f32 products in a row, each good to 1e-5.
MODEL_ERROR = 1e-4
# Several bf16 roundings in a row, each good to 4e-3.
BF16_ERROR = 2e-2
FAMILIES = [
    "qwen3_moe",
    "mixtral",
    "deepseek_v3",
    "glm4_moe",
    "qwen3_next",
    "gpt_oss",
    "granitemoe",
]


def outputs(moe, model):
    batch = moe.tokens(model)
    output = model(batch, labels=batch, use_cache=False)
    output.loss.backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return {"logits": output.logits, **trained}


def assert_same(ours, theirs, tolerance=MODEL_ERROR):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert error(ours[name], theirs[name]) < tolerance, name


def adapted_twin(moe, model, twin, folder):
    """The dense model, with the adapter's files."""
    model.save_pretrained(folder)
    return moe.peft.PeftModel.from_pretrained(twin, folder, is_trainable=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_twin_before_and_after_a_save(moe, stored, device, tmp_path, family):
    original, model = moe.dense(family), moe.in_4bit(stored(family), device)
    assert model.num_parameters() == original.num_parameters()
    assert not [name for name, p in model.named_parameters() if p.dim() == 3 and "expert" in name]
    twin = copy.deepcopy(model).dequantize()
    for name, param in twin.named_parameters():
        if name.endswith("_proj"):
            assert 0.05 < error(param.cpu(), original.get_parameter(name)) < 0.1
    model.save_pretrained(tmp_path / "saved")

    model = moe.with_lora(model, lora_alpha=5)
    expected = outputs(moe, adapted_twin(moe, model, twin, tmp_path / "adapter"))
    before = outputs(moe, model)
    assert len(before) >= 5
    assert_same(before, expected)
    reloaded = moe.load(tmp_path / "saved", device)
    after = outputs(moe, adapted_twin(moe, model, reloaded, tmp_path / "adapter"))
    assert all(torch.equal(after[name], before[name]) for name in before)


@pytest.mark.parametrize(
    "options", [{"target_modules": "all-linear", "target_parameters": None}, {}]
)
def test_experts_learn_after_quantize_experts(moe, device, tmp_path, options):
    model = moe.dense("mixtral").to(device)
    kbit.torch.quantize_experts(model)
    twin = copy.deepcopy(model).dequantize()
    assert model.num_parameters() == twin.num_parameters()
    model = moe.with_lora(model, **options)
    ours = outputs(moe, model)
    assert sum(".experts." in name for name in ours) == 8
    assert_same(ours, outputs(moe, adapted_twin(moe, model, twin, tmp_path)))
    losses = moe.train(model, moe.tokens(model))
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("tokens, choices", [(1, 3), (2, 1), (9, 2), (70, 4), (300, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_routing_gives_the_dense_result(
    moe, device, tmp_path, monkeypatch, tokens, choices, dtype
):
    """One expert is idle, one is crowded, and some choices are another rank's."""
    model = moe.dense("qwen3_moe", num_hidden_layers=1, num_experts=6).to(device)
    kbit.torch.quantize_experts(model)
    twin = copy.deepcopy(model).dequantize()
    chosen = torch.tensor([0, 0, 0, 0, 1, 3, 4, 5, 6])[torch.randint(9, (tokens, choices))]
    chosen[0, 0] = 0
    inputs = torch.randn(tokens, 64).to(dtype), torch.rand(tokens, choices).to(dtype)

    def run(owner, dtype):
        experts = owner.get_decoder().layers[0].mlp.experts
        x, weights = (each.to(device, dtype, copy=True).requires_grad_() for each in inputs)
        if owner is twin:
            y = experts(x, chosen.clamp(max=5).to(device), weights * (chosen < 6).to(device))
        else:
            y = experts(x, chosen.to(device), weights)
        factors = [p for name, p in experts.named_parameters() if "lora" in name]
        return dict(enumerate([y, *torch.autograd.grad(y.square().sum(), [x, weights, *factors])]))

    tolerance = MODEL_ERROR if dtype is torch.float32 else BF16_ERROR
    assert_same(run(model, dtype), run(twin, torch.float32), tolerance)
    model = moe.with_lora(model, r=8, lora_alpha=12)
    twin = adapted_twin(moe, model, twin, tmp_path)
    expected = run(twin, torch.float32)
    assert_same(run(model, dtype), expected, tolerance)
    for way in (_thin.Tiled, _thin.Masked, _thin.Grouped):
        monkeypatch.setattr(_thin, "way_for", lambda *_, way=way: way)
        assert_same(run(model, dtype), expected, tolerance)


def test_preparing_and_checkpointing_change_nothing(moe, stored, device):
    def loaded():
        return moe.in_4bit(stored("qwen3_moe"), device, torch.bfloat16)

    expected = outputs(
        moe, moe.with_lora(moe.peft.prepare_model_for_kbit_training(loaded(), False))
    )
    model = moe.peft.prepare_model_for_kbit_training(loaded())
    experts = model.model.layers[0].mlp.experts
    assert sum(p.nbytes for p in experts.parameters()) == moe.EXPERTS * 3 * 64 * 256 // 2
    model = moe.with_lora(model).train()
    assert model.is_gradient_checkpointing
    assert_same(outputs(moe, model), expected)
    with torch.autocast(device, torch.bfloat16):
        assert experts(*routed(device)).dtype is torch.float32
        assert all(value.isfinite().all() for value in outputs(moe, model).values())


def routed(device, tokens=20):
    chosen = torch.rand(tokens, 4, device=device).topk(2)
    return torch.randn(tokens, 64, device=device), chosen.indices, chosen.values


def test_adapters_switch_add_up_and_merge(moe, stored, device):
    model = moe.in_4bit(stored("gpt_oss"), device)
    twin, inputs = copy.deepcopy(model).dequantize(), routed(device)
    model, twin = (moe.with_lora(each) for each in (model, twin))
    for each in (model, twin):
        each.add_adapter("second", copy.deepcopy(each.peft_config["default"]))
        each.base_model.set_adapter(["default", "second"])
    twin.load_state_dict({k: v for k, v in model.state_dict().items() if "lora" in k}, strict=False)

    def run(owner):
        return owner.get_decoder().layers[0].mlp.experts(*inputs)

    adapted = run(model)
    assert error(adapted, run(twin)) < MODEL_ERROR
    with model.disable_adapter(), twin.disable_adapter():
        plain = run(model)
        assert error(plain, run(twin)) < MODEL_ERROR
    with pytest.warns(UserWarning, match="rounds them again"):
        model.merge_adapter()
    assert error(run(model), adapted) < error(plain, adapted) / 3
    model.unmerge_adapter()
    with model.disable_adapter():
        assert error(run(model), plain) < error(adapted, plain) / 3


def test_adapted_experts_compile(moe, stored, device):
    """Inductor would take minutes on a CPU."""
    model = moe.with_lora(moe.in_4bit(stored("gpt_oss"), device))
    block, x = model.get_decoder().layers[0].mlp, torch.randn(2, 9, 64, device=device)
    trained = [p for p in block.parameters() if p.requires_grad]
    backend, results = "aot_eager" if device == "cpu" else "inductor", []
    for run in (torch.compile(block, fullgraph=True, backend=backend), block):
        y = run(x)[0]
        results.append(dict(enumerate([y, *torch.autograd.grad(y.square().sum(), trained)])))
    assert_same(*results)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_graph_replays_with_other_routing(moe, stored, gpu, tokens):
    model = moe.in_4bit(stored("qwen3_moe"), gpu)
    plain, inputs = model.model.layers[0].mlp.experts, routed(gpu, tokens)
    for experts in (plain, moe.with_lora(model).get_decoder().layers[0].mlp.experts):
        with torch.no_grad():
            experts(*inputs)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = experts(*inputs)
            for held, new in zip(inputs, routed(gpu, tokens), strict=True):
                held.copy_(new)
            graph.replay()
            assert error(y, experts(*inputs)) < MODEL_ERROR


def test_the_example_learns_its_sentence(moe, python, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "moe.py"
    output = python(example, tmp_path / "out", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1").stdout
    assert output.endswith("kbit keeps its experts in four bits.\n")
