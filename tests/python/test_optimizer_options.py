"""No option of an optimizer is ignored, and odd parameters get PyTorch's result."""

import copy
import functools
import gc
import inspect
from unittest import mock

import bitsandbytes as bnb
import kbit
import kbit.torch
import pytest
import torch
from bitsandbytes import functional, optim
from helpers import error
from kbit.bnb.optimizers import composed, settings
from test_optimizers import KINDS, one_by_one, ones, parameters, train

SIZES = (4096 + 300, 100, 0)
SINCE_050 = pytest.mark.skipif(
    bnb.__version__.startswith("0.49"), reason="0.49 runs this only on its own GPU library"
)
LAMB8, LARS8 = (pytest.param(kind, marks=SINCE_050) for kind in (optim.LAMB8bit, optim.LARS8bit))


def change(kind, device, dtype=torch.float32, steps=6, step=None):
    params = parameters(device, dtype, SIZES)
    start = torch.cat(params).detach().double()
    return train(kind(params), range(steps), step).double() - start


def both(name, **options):
    return [functools.partial(getattr(each, name), **options) for each in (optim, torch.optim)]


AS_IN_PYTORCH = {
    "nesterov": both("SGD", lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampening": both("SGD", lr=0.1, momentum=0.9, dampening=0.5),
    "amsgrad": both("AdamW", lr=0.1, betas=(0.9, 0.5), amsgrad=True),
    "rmsprop momentum": both("RMSprop", momentum=0.9, weight_decay=0.1),
}


@pytest.mark.parametrize("ours, theirs", AS_IN_PYTORCH.values(), ids=AS_IN_PYTORCH)
def test_options_give_pytorchs_result(device, ours, theirs):
    expected = change(theirs, device)
    assert error(change(ours, device), expected) < 1e-5
    assert error(change(ours, device, step=one_by_one), expected) < 1e-5
    narrow = functools.partial(ours, optim_bits=8)
    assert 1e-5 < error(change(narrow, device), expected) < 0.05


@pytest.mark.parametrize("ours", [pair[0] for pair in AS_IN_PYTORCH.values()], ids=AS_IN_PYTORCH)
def test_options_and_their_state_are_saved(device, ours):
    first = ours(params := parameters(device, torch.bfloat16, SIZES), optim_bits=8)
    train(first, range(2))
    second = ours(copy.deepcopy(params), optim_bits=8)
    second.load_state_dict(first.state_dict())
    assert torch.equal(train(second, range(2, 4)), train(first, range(2, 4)))


def test_options_of_a_group(device):
    def grouped(kind, params):
        own = {"params": params[:1], "momentum": 0.5, "nesterov": False}
        optimizer = kind([own], lr=0.1, momentum=0.9, nesterov=True)
        optimizer.add_param_group({"params": params[1:]})
        return optimizer

    ours, theirs = (functools.partial(grouped, each.SGD) for each in (optim, torch.optim))
    assert error(change(ours, device), change(theirs, device)) < 1e-5


def test_every_option_of_every_class_counts():
    """An option is either refused or changes the result."""
    others = {"lr": 0.3, "betas": (0.5, 0.6, 0.7), "eps": 0.1, "weight_decay": 0.5, "alpha": 0.5}
    others.update(momentum=0.5, dampening=0.5, max_unorm=1e-3, t_alpha=9, t_beta3=9, lr_decay=0.1)
    others.update(initial_accumulator_value=1.0, centered=True)
    others.update({name: not usual for name, usual in settings.DROPPED_OPTIONS.items()})
    about_storage = {"params", "args", "optim_bits", "min_8bit_size", "is_paged"}
    about_storage |= {"percentile_clipping", "block_wise"}

    def result(kind, options):
        param = torch.linspace(-1, 1, 64).requires_grad_()
        optimizer = kind([param], **options)
        for size in (1.0, 0.01, 0.01):
            param.grad = size * (5 * param.detach()).cos()
            optimizer.step()
        return param

    kinds = [kind for kind in vars(optim).values() if hasattr(kind, "update_step")]
    assert len(kinds) > 30
    for kind in kinds:
        names = inspect.signature(kind).parameters.keys() - about_storage
        base = {"lr": 0.1, "weight_decay": 0.1} | ({"momentum": 0.9} if "momentum" in names else {})
        usual = result(kind, base)
        for name in names:
            try:
                changed = result(kind, base | {name: others[name]})
            except (ValueError, NotImplementedError) as refusal:
                assert "support" in str(refusal) and not isinstance(refusal, kbit.Error)
            else:
                assert not torch.equal(changed, usual), (kind, name)


@pytest.mark.parametrize("bits, skip_zeros", [(8, False), (8, True), (32, True)])
@pytest.mark.parametrize("name", kbit._optimizer.RULES)
def test_the_composed_step_is_the_kernels(device, monkeypatch, name, bits, skip_zeros):
    """One step from the same state, over several spans."""
    monkeypatch.setattr(composed, "CPU_SPAN" if device == "cpu" else "GPU_SPAN", 1024)
    param = torch.randn(2500, device=device)
    arrays = kbit.optimizer_state(param, name, bits)
    options = settings.Settings(rule=name, lr=0.1, weight_decay=0.1, skip_zeros=skip_zeros)
    options.max_unorm = 0.1 * (name in ("lamb", "lars"))
    grads = torch.randn(3, 2500, device=device) * 10 ** (-6 * torch.rand(2500, device=device))
    grads[2, ::7] = 0
    grads[2, 5] = float("inf") if bits == 8 else 1
    for step in (1, 2):
        kbit.optimizer_step([param], [grads[step - 1]], [arrays], step, options)
    if arrays.state2 is not None:
        arrays.state2[::5] = 0
    state = {key: held.clone() for key, held in vars(arrays).items() if held is not None}
    for number in (1, 2):
        state[f"qmap{number}"] = functional.create_dynamic_map(signed=number == 1).to(device)
    twin, start = param.clone(), param.clone()
    composed.composed_step(twin, grads[2], state, 3, options)
    kbit.optimizer_step([param], [grads[2]], [arrays], 3, options)
    assert error(twin - start, param - start) < 1e-4
    for key, held in vars(arrays).items():
        if held is not None and held.dtype == torch.uint8:
            assert (state[key] != held).sum() <= 3
        elif held is not None:
            assert error(state[key], held) < 1e-6


@pytest.mark.parametrize("step", [None, one_by_one], ids=["together", "operator"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.AdamW8bit, KINDS["lars"], KINDS["ademamix8"]])
@pytest.mark.parametrize(
    "dtypes", [(torch.float64,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.half)]
)
def test_other_types(device, kind, dtypes, step):
    def run(own, gradients):
        param = parameters(device, torch.bfloat16, SIZES)[0].detach().to(own).requires_grad_()
        optimizer = kind([param])
        optimizer.param_groups[0]["lr"] = 0.25
        param.grad, param.grad_dtype = torch.zeros_like(param), None
        param.grad.data = param.detach().float().sin().half().to(gradients)
        step(optimizer) if step else optimizer.step()
        assert param.dtype == own
        return param.detach()

    expected = run(torch.float32, torch.float32)
    torch.testing.assert_close(run(*dtypes).to(expected), expected, atol=1e-5, rtol=2**-8)


def test_f64_keeps_its_digits(device):
    param = ones(device, torch.float64)
    optim.Adam([param], lr=1e-12).step()
    assert (1 - param).mean().item() == pytest.approx(1e-12, rel=1e-3, abs=0)


def test_the_composed_step_rounds_at_random_too(device):
    optimizer = optim.Adam([param := ones(device, torch.bfloat16)], lr=5e-4, amsgrad=True)
    kbit.torch.use_stochastic_rounding(optimizer)
    for _ in range(20):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.parametrize("step", [None, one_by_one], ids=["together", "operator"])
@pytest.mark.parametrize(
    "name, options",
    [
        ("AdamW", {"lr": -1e-20}),
        ("AdamW", {"lr": -0.1}),
        ("AdamW", {"eps": -1e-20}),
        ("AdamW", {"weight_decay": -1e-20}),
        ("AdamW", {"betas": (-1e-20, torch.tensor(0.5))}),
        ("SGD", {"betas": (1.0, 0.0), "momentum": 1.0}),
    ],
)
def test_a_schedule_may_leave_the_usual_range(device, name, options, step):
    def scheduled(module, params):
        extra = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(module, name)(params, lr=0.1, **extra)
        optimizer.param_groups[0].update(options, foreach=False)
        return optimizer

    expected = change(functools.partial(scheduled, torch.optim), device, steps=2)
    found = change(functools.partial(scheduled, optim), device, steps=2, step=step)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_any_rule_takes_a_limit(device):
    param = ones(device)
    optim.optimizer.Optimizer1State("rmsprop", [param], lr=1.0, max_unorm=0.25).step()
    torch.testing.assert_close(param, torch.full_like(param, 0.75))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("sharing", ["twice", "tied", "overlapping"])
def test_parameters_that_share_memory(device, sharing):
    def run(kind):
        memory = parameters(device, sizes=[1 << 17])[0].detach()
        first, second = torch.nn.Parameter(memory), torch.nn.Parameter(memory)
        if sharing == "overlapping":
            first.data, second.data = memory[:-256], memory[256:]
        params = [first, ones(device), first if sharing == "twice" else second]
        train(kind(params, lr=0.1, weight_decay=0.5), range(3))
        return memory

    expected = run(functools.partial(torch.optim.AdamW, foreach=False))
    torch.testing.assert_close(run(optim.AdamW), expected)


def test_an_array_given_twice_is_stepped_twice(device):
    param, options = torch.zeros(1 << 17, device=device), kbit.StepOptions(rule="lion", lr=1.0)
    states = [kbit.optimizer_state(param, "lion") for _ in range(2)]
    with mock.patch.object(kbit._native, "run", wraps=kbit._native.run) as run:
        kbit.optimizer_step([param] * 2, [torch.ones_like(param)] * 2, states, 1, options)
    assert run.call_count == 2 and (param == -2).all()


@pytest.mark.parametrize("kind", [optim.LAMB, LAMB8])
def test_lamb_follows_its_paper(device, kind):
    """The published rule, without decay. The trust ratio is below 1 here."""
    param = (0.1 * torch.randn(8192, device=device)).requires_grad_()
    start, optimizer = param.detach().clone(), kind([param], lr=0.01)
    x, m, v = start.double(), 0, 0
    for step in range(1, 6):
        param.grad = g = torch.randn_like(param)
        m, v = 0.9 * m + 0.1 * g.double(), 0.999 * v + 0.001 * g.double() ** 2
        r = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
        x = x - 0.01 * x.norm() / r.norm() * r
        optimizer.step()
    assert error(param - start, x - start) < (0.02 if kind is optim.LAMB8bit else 1e-5)


@pytest.mark.parametrize("kind", [optim.LARS, LARS8])
def test_lars_starts_as_in_its_paper_and_goes_on_as_bitsandbytes_defines_it(device, kind):
    """As published, the first step is lr·η·‖w‖ long. PytorchLARS then limits the momentum."""
    ours, theirs = (functools.partial(k, lr=0.5, momentum=0.9) for k in (kind, optim.PytorchLARS))
    first = change(ours, device, steps=1)[: SIZES[0]]
    length = first.norm() / parameters(device, sizes=SIZES)[0].norm()
    assert length.item() == pytest.approx(0.01, rel=1e-4)
    for options in ({}, {"nesterov": True}, {"dampening": 0.5, "weight_decay": 0.1}):
        found, expected = (change(functools.partial(k, **options), device) for k in (ours, theirs))
        assert error(found, expected) < (0.02 if kind is optim.LARS8bit else 1e-4)


def test_lambs_own_options(device):
    """Without a limit, LAMB with adam_w_mode=False is Adam with PyTorch's L2 decay."""
    ours = functools.partial(optim.LAMB, weight_decay=0.5, max_unorm=0.0, adam_w_mode=False)
    theirs = functools.partial(torch.optim.Adam, weight_decay=0.5)
    assert error(change(ours, device), change(theirs, device)) < 1e-4
    optim.LAMB([param := ones(device)], lr=0.1, max_unorm=0.0, bias_correction=False).step()
    torch.testing.assert_close(param, torch.full_like(param, 1 - 0.1 * 0.1 / 0.001**0.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [optim.LAMB, LAMB8, KINDS["lars"]])
def test_a_tensor_of_zeros_learns(device, kind, dtype):
    param = ones(device, dtype)
    param.data.zero_()
    (optimizer := kind([param])).step()
    torch.testing.assert_close(param, torch.full_like(param, -optimizer.defaults["lr"]))


@pytest.mark.parametrize("step", [None, one_by_one], ids=["together", "operator"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_step_spoils_an_older_graph(device, dtype, step):
    optimizer = optim.AdamW8bit([param := ones(device, dtype)])
    for _ in range(3):
        loss = param.square().sum()
        step(optimizer) if step else optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_source_of_step_is_kbits():
    """unsloth puts a loop in the place of a step whose source is bitsandbytes'."""
    step = optim.optimizer.Optimizer8bit.step
    assert "sync_gpu" not in inspect.getsource(step)
    assert "kbit" in inspect.getsourcefile(inspect.unwrap(step))
    assert list(inspect.signature(step).parameters) == ["self", "closure"]


@SINCE_050
def test_a_subclass_of_tensor_gets_the_operators(device):
    from torch.testing._internal.two_tensor import TwoTensor

    halves = [torch.ones(8, device=device) for _ in range(2)]
    param = TwoTensor(*halves).requires_grad_()
    param.grad = TwoTensor(torch.ones(8, device=device), -torch.ones(8, device=device))
    optim.Adam([param], lr=0.5).step()
    assert [round(half.mean().item(), 4) for half in halves] == [0.5, 1.5]


@pytest.fixture
def manager():
    yield (instance := optim.GlobalOptimManager.get_instance())
    instance.initialize()


def rates(*params):
    """How far one step of a new optimizer moves each."""
    before = [param.detach().clone() for param in params]
    for param in params:
        param.grad = torch.ones_like(param)
    optim.Adam(params, lr=0.25).step()
    return [round((old - p).mean().item(), 4) for old, p in zip(before, params, strict=True)]


def test_a_module_override_reaches_only_its_parameter(manager):
    layer, other = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    manager.override_config(layer.weight, "eps", 1.0)
    manager.register_module_override(layer, "weight", {"lr": 2.0})
    assert rates(*layer.parameters()) == [1.0, 0.25]
    assert rates(*other.parameters()) == [0.25, 0.25]
    assert rates(layer.bias, layer.weight) == [0.25, 1.0]


def test_a_registered_override_reaches_only_its_parameter(manager):
    first, second, third = parameters("cpu", sizes=[4] * 3)
    manager.override_config([first, second], "lr", 2.0)
    manager.override_config(first, "lr", 1.0)
    manager.register_parameters([first, second])
    assert rates(third, first, second) == [0.25, 1.0, 2.0]
    del first, second
    gc.collect()
    assert not manager.pid2config and rates(*parameters("cpu", sizes=[4] * 2)) == [0.25] * 2


def test_an_override_follows_a_copy_to_another_device(manager):
    original = torch.ones(4, device="meta")
    manager.override_config(original, "lr", 2.0)
    manager.register_parameters([original])
    assert rates(torch.ones(5)) == [0.25] and rates(torch.ones(4)) == [2.0]
    assert rates(torch.ones(4)) == [0.25]


@pytest.mark.parametrize("how", ["overwrite", "swap"])
def test_an_override_survives_a_move(manager, monkeypatch, how):
    monkeypatch.setattr(torch.__future__, f"_{how}_module_params_on_conversion", True)
    layer = torch.nn.Linear(4, 4).bfloat16()
    manager.override_config(layer.weight, "lr", 2.0)
    manager.register_parameters(layer.parameters())
    assert rates(*layer.float().parameters()) == [2.0, 0.25]
