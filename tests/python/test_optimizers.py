"""bitsandbytes' optimizers, stepped by kbit."""

import io
from unittest import mock

import bitsandbytes as bnb
import kbit
import kbit.torch
import pytest
import torch
from bitsandbytes import optim
from helpers import Hollow, error
from kbit import _native
from kbit._frameworks.pytorch import place_of

SIZES = (8292, 100, 0, 131072)


def parameters(device, dtype=torch.float32, sizes=SIZES):
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(size, generator=generator).to(device, dtype).requires_grad_() for size in sizes
    ]


def train(optimizer, steps, step=None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in steps:
        generator = torch.Generator().manual_seed(100 + seed)
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        step(optimizer) if step else optimizer.step()
    return torch.cat([param.detach().flatten() for param in params])


def ones(device, dtype=torch.float32):
    param = torch.ones(8192, device=device, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param


@pytest.mark.parametrize("kind", [optim.AdamW, optim.AdamW8bit, optim.PagedAdamW8bit])
def test_decay_comes_before_the_update(device, kind):
    param = ones(device)
    assert kind([param], lr=0.1, weight_decay=0.5).step(lambda: 7) == 7
    torch.testing.assert_close(param, torch.full_like(param, 0.85))


def test_adamw_matches_pytorch(device):
    def groups():
        params = parameters(device)
        return [{"params": params[:1], "lr": 0.1}, {"params": params[1:], "weight_decay": 0.3}]

    expected = train(torch.optim.AdamW(groups()), range(5))
    torch.testing.assert_close(train(optim.AdamW(groups()), range(5)), expected)


KINDS = {
    "adamw8": optim.AdamW8bit,
    "paged": optim.PagedAdamW8bit,
    "paged32": optim.PagedAdamW32bit,
    "lion8": optim.Lion8bit,
    "lamb": optim.LAMB,
    "ademamix8": lambda params: optim.AdEMAMix8bit(params, t_alpha=3, t_beta3=3),
    "sgd": lambda params: optim.SGD(params, lr=0.1, momentum=0.9),
    "lars": lambda params: optim.LARS(params, lr=1.0, momentum=0.9),
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
}


def one_by_one(optimizer):
    group = optimizer.param_groups[0]
    if group["params"][0].is_cpu and bnb.__version__.startswith("0.49"):
        pytest.skip("0.49 calls these operators only on a GPU")
    for index, param in enumerate(group["params"]):
        if not optimizer.state[param]:
            optimizer.init_state(group, param, 0, index)
        optimizer.update_step(group, param, 0, index)


@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU")
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_one_step_for_all_equals_an_operator_for_each(device, kind):
    together = train(kind(parameters(device, torch.bfloat16)), range(4))
    assert torch.equal(
        together, train(kind(parameters(device, torch.bfloat16)), range(4), one_by_one)
    )
    assert together.isfinite().all()
    assert not torch.equal(together, torch.cat(parameters(device, torch.bfloat16)))


def test_it_is_one_op_for_each_kind_of_state(device, monkeypatch):
    optimizer = optim.AdamW8bit(parameters(device, sizes=[4096, 10] * 20))
    train(optimizer, range(1))
    calls, run = [], _native.run
    monkeypatch.setattr(_native, "run", lambda *a, **k: (calls.append(k), run(*a, **k)))
    monkeypatch.setattr(torch.cuda, "synchronize", None)
    optimizer.step()
    assert [(call["state_bits"], call["tensor_count"]) for call in calls] == [(8, 20), (32, 20)]


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("name", ["adamw8", "paged", "ademamix8", "lamb"])
def test_resuming_gives_the_same_bits(device, name, stochastic):
    first = KINDS[name](params := parameters(device, torch.bfloat16))
    if stochastic:
        kbit.torch.use_stochastic_rounding(first, seed=5)
    train(first, range(2))
    torch.save((params, first.state_dict()), saved := io.BytesIO())
    expected = train(first, range(2, 5))
    params, state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    second = KINDS[name](params)
    second.load_state_dict(state)
    assert torch.equal(train(second, range(2, 5)), expected)


def test_moved_parameters_late_gradients_and_overrides(device):
    def run(kind, override):
        early, late, other = params = parameters(device, sizes=[(40, 30)] * 3)
        optimizer = kind([{"params": params[:2]}, {"params": [other], **override}], lr=0.1)
        if not override:
            optimizer.mng.override_config(other, "lr", 0.5)
            optimizer.mng.register_parameters(optimizer.param_groups)
        for step in range(4):
            for param in (early, other, late)[: 3 if step else 2]:
                param.grad = (param.detach() + step).T.contiguous().T
            optimizer.step()
            early.data = early.data.T.contiguous().T if step % 2 else early.data.clone()
        return torch.cat(params)

    try:
        torch.testing.assert_close(run(optim.AdamW, {}), run(torch.optim.AdamW, {"lr": 0.5}))
    finally:
        optim.GlobalOptimManager.get_instance().initialize()


def test_a_state_that_was_swapped_is_checked_again(device):
    optimizer = optim.AdamW8bit([param := ones(device)])
    optimizer.step()
    state = optimizer.state[param]
    state["absmax2"].data = state["absmax2"][1:].clone()
    with pytest.raises(kbit.ArgumentError, match=r"absmax2\[0\]\[0\] has 31 values"):
        optimizer.step()


def test_the_update_norm_is_kept(device):
    """From g = 1, both rules first update every value by 1."""
    for name in ("lamb", "lars"):
        optimizer = KINDS[name]([param := ones(device)])
        optimizer.step()
        assert optimizer.state[param]["unorm_vec"].item() == pytest.approx(len(param), rel=1e-4)


def test_an_infinite_gradient_spoils_nothing(device):
    param = ones(device)
    param.grad[3] = float("inf")
    optim.Adam8bit([param]).step()
    assert param[3] == 1 and param.isfinite().all() and (param < 1).sum() == len(param) - 1


def test_ademamix_in_every_form(device):
    def change(kind):
        return train(kind(parameters(device, sizes=[8292])), range(10)) - parameters(device)[0]

    assert torch.equal(change(optim.AdEMAMix32bit), change(optim.AdEMAMix))
    assert error(change(optim.AdEMAMix8bit), change(optim.AdEMAMix)) < 0.05


@pytest.mark.parametrize("stochastic", [False, True])
def test_stochastic_rounding(device, stochastic):
    param = ones(device, torch.bfloat16)
    optimizer = optim.Adam([param], lr=1e-4)
    if stochastic:
        kbit.torch.use_stochastic_rounding(optimizer)
    for _ in range(100):
        optimizer.step()
    assert param.float().mean().item() == (pytest.approx(0.99, abs=5e-4) if stochastic else 1)


def test_stochastic_rounding_is_never_ignored():
    with pytest.raises(kbit.UnsupportedError, match="does not step this AdamW"):
        kbit.torch.use_stochastic_rounding(torch.optim.AdamW([ones("cpu")]))


def test_a_refused_step_changes_nothing(device):
    good, hollow = ones(device), Hollow(ones(device)).requires_grad_()
    hollow.grad = Hollow(hollow)
    optimizer = bnb.optim.Adam([good, hollow])
    with pytest.raises(kbit.ArgumentError, match=r"param\[0\]\[1\] has no storage"):
        optimizer.step()
    assert (good == 1).all() and optimizer.state[good]["step"] == 0


def test_a_side_stream(gpu):
    param = ones(gpu)
    optimizer = optim.SGD([param], lr=1.0, momentum=0.5)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        param.grad.fill_(3)
        optimizer.step()
    torch.cuda.synchronize()
    assert (param == -3.5).all()


def test_paged_state(gpu):
    optimizer = optim.PagedAdamW8bit(params := parameters(gpu))
    assert torch.equal(
        train(optimizer, range(3)), train(optim.AdamW8bit(parameters(gpu)), range(3))
    )
    assert optimizer.state[params[-1]]["state1"].is_paged


def capture(optimizer):
    """Gives what replays step(). The CPU has no graphs, so there each replay is a capture."""
    where = optimizer.param_groups[0]["params"][0].device
    if where.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.param_groups[0]["params"][0].grad.mul_(1)
            optimizer.step()
        return graph.replay

    def replay():
        with mock.patch.object(place_of(where), "is_capturing", lambda: True):
            optimizer.step()

    return replay


@pytest.mark.parametrize("name", ["adamw8", "paged", "lamb", "sgd"])
def test_a_captured_step_gives_the_same_bits(device, name):
    def run(captured):
        optimizer = KINDS[name](params := parameters(device, torch.bfloat16))
        kbit.torch.use_stochastic_rounding(optimizer)
        lr = optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
        train(optimizer, range(2))
        replay = capture(optimizer) if captured else optimizer.step
        for step in (replay, replay, optimizer.step, replay):
            lr.mul_(0.5)
            for param in params:
                param.grad.copy_(param.detach().sin())
            step()
        assert isinstance(optimizer.state[params[0]]["step"], torch.Tensor) == captured
        saved = optimizer.state_dict()["state"].values()
        assert {(type(state["step"]), state["step"]) for state in saved} == {(int, 6)}
        return torch.cat(params)

    assert torch.equal(run(True), run(False))


def test_captures_that_would_be_wrong_are_refused(device):
    def refused(optimizer, message):
        with pytest.raises(kbit.UnsupportedError, match=message):
            capture(optimizer)()

    refused(optim.AdamW8bit([ones(device)]), "only after an ordinary step")
    train(scheduled := KINDS["ademamix8"]([ones(device)]), range(1))
    refused(scheduled, "t_alpha")
    train(reset := optim.AdamW8bit([param := ones(device)]), range(2))
    reset.state[param]["step"] = 0
    refused(reset, "only after an ordinary step")

    train(optimizer := optim.AdamW8bit(params := [ones(device), ones(device)]), range(1))
    capture(optimizer)()
    params[1].grad = None
    with pytest.raises(kbit.UnsupportedError, match="share one step count"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [3, 2]


@pytest.mark.parametrize("step", [None, one_by_one], ids=["together", "operator"])
def test_state_with_unsorted_codebooks(device, step):
    def run(shuffled):
        optimizer = optim.AdamW8bit(parameters(device, torch.bfloat16, sizes=[8292]))
        kbit.torch.use_stochastic_rounding(optimizer)
        if shuffled:
            maps = optimizer.name2qmap
            maps.update({name: values[torch.randperm(256)] for name, values in maps.items()})
        return train(optimizer, range(3), step)

    assert torch.equal(run(True), run(False))
