"""Moving, casting, offloading and loading bitsandbytes' layers."""

import copy
import gc
import pickle

import bitsandbytes as bnb
import pytest
import torch
from helpers import ERRORS, error, exact, linear4, linear8

CASTS = {
    "half": lambda model: model.half(),
    "float": lambda model: model.float(),
    "to": lambda model: model.to(next(model.parameters()).device, torch.float16),
    "type": lambda model: model.type(torch.float64),
}


def stored(layer):
    return layer.weight.data.view(torch.uint8).clone()


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_a_cast_leaves_the_codes(device, storage, cast):
    embedding = bnb.nn.Embedding4bit(8, 64, quant_storage=storage).to(device)
    layers = [linear4(device, quant_storage=storage), embedding, linear8(device)]
    before = list(map(stored, layers))
    CASTS[cast](torch.nn.Sequential(*layers))
    assert all(map(torch.equal, map(stored, layers), before))
    assert layers[0].weight.dtype == storage
    assert (layers[0].bias.dtype == torch.float32) == (cast == "float")


TARGETS = {
    "same": lambda device: linear4(device),
    "plain scales": lambda device: linear4(device, nested=False),
    "bf16 storage": lambda device: linear4(device, quant_storage=torch.bfloat16),
    "fp4": lambda device: bnb.nn.LinearFP4(96, 272).to(device),
    "not quantized": lambda device: bnb.nn.Linear4bit(96, 272, device=device),
}


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
@pytest.mark.parametrize("kind", TARGETS)
def test_loading_one_layer_into_another(device, kind, options):
    source, target = (torch.nn.Sequential(it) for it in (linear4(device), TARGETS[kind](device)))
    x = torch.randn(3, 96, device=device)
    if kind != "not quantized":
        target(x)
    saved = source.state_dict()
    names = list(saved)
    assert not any(target.load_state_dict(saved, **options)) and list(saved) == names
    expected = source(x)
    assert torch.equal(target(x), expected) and torch.equal(target.to(device)(x), expected)
    assert list(target.state_dict()) == names
    if not options.get("assign"):
        source[0].weight.quant_state.state2.absmax.zero_()
        assert torch.equal(target(x), expected)


def test_loading_into_a_layer_on_the_meta_device(device):
    source, x = linear4(device), torch.randn(3, 96, device=device)
    target = bnb.nn.Linear4bit(96, 272, device="meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target(x), source(x))


@pytest.mark.parametrize("fault", ["shape", "weight.absmax", "weight.nested_absmax"])
def test_a_saved_layer_that_does_not_fit_changes_nothing(device, fault):
    layer, x = linear4(device), torch.randn(3, 96, device=device)
    expected = layer(x)
    saved = linear4(device, *((272, 96) if fault == "shape" else ())).state_dict()
    saved.pop(fault, None)
    with pytest.raises(RuntimeError, match="cannot load the 4-bit weight"):
        layer.load_state_dict(saved, strict=False)
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_an_int8_layer_that_has_run(device, assign):
    source, target, x = linear8(device), linear8(device), torch.randn(3, 96, device=device)
    target(x)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(target(x), source(x))


@pytest.mark.parametrize("nested", [False, True])
def test_offloading(device, nested):
    accelerate = pytest.importorskip("accelerate")
    model = torch.nn.Sequential(linear4(device, nested=nested), linear4(device, 272, 32))
    x = torch.randn(3, 96, device=device, requires_grad=True)
    expected = model.requires_grad_(False)(x)
    (slope,) = torch.autograd.grad(expected.sum(), x)
    accelerate.cpu_offload(model, torch.device(device))
    for _ in range(2):
        assert model[0].weight.is_meta and model[0].weight.quant_state.absmax.is_cpu
        assert torch.equal(y := model(x), expected)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], slope)


@pytest.mark.parametrize("has_run", [False, True])
def test_moving_a_model_moves_every_part(gpu, has_run):
    before, x = torch.cuda.memory_allocated(), torch.randn(3, 96)
    model = copy.deepcopy(torch.nn.Sequential(linear4(gpu, 96, 96), linear8(gpu)))
    expected = copy.deepcopy(model)(x.to(gpu)).detach().cpu()
    if has_run:
        model(x.to(gpu))
    # The copy's weight refers to the layer that it was copied from.
    model[0].weight.module = None
    gc.collect()
    model.cpu()
    # bitsandbytes keeps one codebook.
    assert torch.cuda.memory_allocated() - before <= 1024
    assert error(model(x), expected) < 2e-2
    assert torch.equal(model.to(gpu)(x.to(gpu)).cpu(), expected)


def test_a_layer_that_has_run_gives_shapes_on_the_meta_device(device):
    layer = linear4(device)
    layer(x := torch.randn(3, 96, device=device))
    layer.weight, layer.bias = layer.weight.to("meta"), None
    assert layer(x.to("meta")).shape == (3, 272)


def test_copies_are_whole_and_apart(device):
    layer, x = linear4(device), torch.randn(3, 96, device=device)
    expected = layer(x)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), expected) and other.quant_state is other.weight.quant_state
        other.weight.quant_state.state2.code.mul_(2)
        assert error(other(x), exact(other, x)) <= ERRORS[x.dtype]
        assert torch.equal(layer(x), expected)
