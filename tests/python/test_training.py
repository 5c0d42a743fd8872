"""Checkpointed blocks that replay graphs, against the same steps without."""

import functools

import pytest
import torch
from kbit._graph import capture, trace


@pytest.fixture
def captured(feature, monkeypatch):
    """One item for each graph. On the CPU a replay runs the traced operators."""
    feature("training", "fused_lora", "fused_norms")
    graphs, real = [], capture.capture

    def stand_in(graph, device, pool):
        graphs.append(device)
        if device.type != "cpu":
            return real(graph, device, pool)
        fixed = {n: n.meta["tensor"].detach() for n in graph.nodes if n.op == "placeholder"}
        return lambda: trace.run(graph, lambda n, v: fixed[n] if n in fixed else trace.call(n, v))

    monkeypatch.setattr(capture, "capture", stand_in)
    monkeypatch.setattr(capture, "DEVICE_TYPES", ("cpu", "cuda"))
    return graphs


def trainable(models, device, dtype=torch.float32, **options):
    model = models.decoder("llama", device, dtype)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return models.adapted(model, **options).train()


def step(model, seed, length=6, between=None, autocast=False):
    """The loss, the gradients and the next random number. Then the adapters move."""
    torch.manual_seed(seed)
    batch = torch.randint(model.config.vocab_size, (2, length)).to(model.device)
    mask = torch.ones_like(batch)
    mask[0, -1 - seed % 2 :] = 0
    with torch.autocast(model.device.type, torch.bfloat16, autocast):
        loss = model(input_ids=batch, attention_mask=mask, labels=batch, use_cache=False).loss
    if between:
        between()
    loss.backward()
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.cat([each.grad.flatten() for each in trained])
    for each in trained:
        each.data.mul_(0.9)
    model.zero_grad()
    return loss.detach(), gradients, torch.rand(1, device=model.device)


def check(program, monkeypatch, tolerance=1e-4):
    ours = program()
    monkeypatch.setattr(capture, "DEVICE_TYPES", ())
    for mine, theirs in zip(ours, program(), strict=True):
        assert (mine[0] - theirs[0]).abs() <= tolerance * theirs[0]
        assert (mine[1] - theirs[1]).norm() <= tolerance * theirs[1].norm()
        assert mine[2] == theirs[2]


@pytest.mark.parametrize("dropout, autocast", [(0, False), (0.2, False), (0.2, True)])
def test_steps(models, captured, monkeypatch, device, dropout, autocast):
    def program():
        dtype = torch.bfloat16 if autocast else torch.float32
        model = trainable(models, device, dtype, lora_dropout=dropout)
        return [step(model, n, size, autocast=autocast) for n, size in enumerate((6, 6, 5, 5, 6))]

    check(program, monkeypatch, 2**-5 if autocast else 1e-4)
    assert len(captured) == 4


@pytest.mark.parametrize("attention", [[], ["q_proj"]])
def test_steps_with_adapted_experts(moe, stored, captured, monkeypatch, device, attention):
    from kbit.transformers._block import Block

    def program():
        model = moe.in_4bit(stored("qwen3_moe"), device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = moe.with_lora(model, target_modules=attention).train()
        return [step(model, n, size) for n, size in enumerate((6, 6, 6, 5, 6))]

    replays, forward = [], Block.forward
    monkeypatch.setattr(Block, "forward", lambda *call: replays.append(1) or forward(*call))
    check(program, monkeypatch)
    assert (len(captured), len(replays)) == (4, 6)


@pytest.mark.parametrize("name", ["awq", "fp8-block"])
def test_steps_on_packed_weights(packed, models, captured, monkeypatch, device, name):
    def program():
        torch.manual_seed(0)
        model = packed.load(name, device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = models.adapted(model).train()
        return [step(model, n) for n in range(3)]

    check(program, monkeypatch)
    assert len(captured) == 2


@pytest.mark.parametrize("change", ["scaling", "hook", "backward hook", "moved", "frozen"])
def test_a_changed_block_is_not_replayed(models, captured, monkeypatch, device, change):
    def program():
        model = trainable(models, device)
        results = [step(model, 0), step(model, 1)]
        block, between = model.base_model.model.model.layers[1], None
        if change == "scaling":
            block.mlp.up_proj.scaling["default"] = 5.0
        elif change == "hook":
            block.mlp.register_forward_hook(lambda module, args, y: y * 2)
        elif change == "backward hook":
            block.mlp.register_full_backward_hook(lambda module, dx, dy: (dx[0] * 2,))
        elif change == "frozen":
            block.mlp.up_proj.lora_A.requires_grad_(False)
        else:
            between = functools.partial(move, block.input_layernorm.weight)
        return [*results, step(model, 2, between=between), step(model, 3)]

    def move(weight):
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)

    check(program, monkeypatch)
    assert len(captured) == 4


def test_an_outer_checkpoint_is_left_alone(models, captured):
    model = trainable(models, "cpu")
    batch = models.tokens(model)
    loss = torch.utils.checkpoint.checkpoint(
        lambda: model(input_ids=batch, labels=batch, use_cache=False).loss, use_reentrant=False
    )
    loss.backward()
    assert not captured
