"""What spares a layer's call its checks, on each path that a version of PyTorch may take."""

import weakref

import kbit
import pytest
import torch
from helpers import Hollow, error
from kbit.torch import _shortcuts
from kbit.torch._packed_layers import Matrix, PackedWeight, pack_linear
from kbit.torch._product4 import reusable_product
from kbit.torch._term import Term


@pytest.fixture(params=["exchange API", "attributes"])
def placement(request):
    if request.param == "attributes":
        return _shortcuts._placement_by_attributes
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("needs DLPack's C exchange API")
    assert _shortcuts.placement is not _shortcuts._placement_by_attributes
    return _shortcuts.placement


CHANGES = {
    "moved": lambda tensor: tensor.clone(),
    "shifted": lambda tensor: tensor.as_strided((4, 4), (4, 1), 1),
    "shortened": lambda tensor: tensor[:3],
    "transposed": lambda tensor: tensor.t(),
    "expanded": lambda tensor: tensor[:1].expand(4, 4),
    "retyped": lambda tensor: tensor.view(torch.int32),
    "absent": lambda tensor: None,
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
    "hollow": Hollow,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_placement_changes_with_its_tensors(placement, device, change):
    first, second = torch.ones(2, 20, device=device)[:, :16].view(2, 4, 4)
    before = placement([first, None, second])
    assert placement([first.detach(), None, second.mul_(2)]) == before
    assert placement([first, None, CHANGES[change](second)]) != before


@pytest.mark.parametrize("size", [0, 4])
def test_a_placement_changes_with_the_size_of_a_storage(placement, device, size):
    tensor = torch.ones(16, device=device)
    before = placement([tensor])
    # A GPU's allocator gives the same address out again.
    tensor.untyped_storage().resize_(0).resize_(size)
    assert placement([tensor]) != before


def test_the_list_keeps_the_memory(placement):
    placement(held := [tensor := torch.ones(16)])
    storage, tensor.data = weakref.ref(tensor.untyped_storage()), torch.ones(16)
    assert storage() is held[1]


def test_only_the_exchange_api_is_taken_for_it():
    capsule = torch.ones(1).__dlpack__()
    assert not any(map(kbit._native.placement_by, (None, 1 << 20, capsule)))


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("shape", [(5,), (1, 1, 5), (2, 3, 4, 5)], ids=str)
def test_a_result_is_like_new_empty(device, monkeypatch, is_direct, shape):
    if not is_direct:
        monkeypatch.setattr(_shortcuts, "_INDUCTOR", None)
    x = torch.ones(3, dtype=torch.float16, device=device)
    new_result = _shortcuts.allocator(x, shape)
    for infers in (False, True):
        with torch.inference_mode(infers), torch.device("meta"):
            ours, theirs = (
                (y.shape, y.stride(), y.dtype, y.device, y.is_inference())
                for y in (new_result(x), x.new_empty(shape))
            )
        assert ours == theirs


def test_each_call_has_its_own_term(device, monkeypatch):
    monkeypatch.setattr(kbit._native, "query", lambda *_, **__: ("wgmma", 1, True))
    weight = kbit.quantize4(torch.randn(64, 64, device=device))
    x, dense = torch.randn(3, 64, device=device), kbit.dequantize4(weight, torch.float32).double()
    product = reusable_product(x, weight)
    lows, ups = torch.randn(2, 3, 16, device=device), torch.randn(2, 64, 16, device=device)
    for low, up in (
        (lows[0].clone(), ups[0].clone()),
        (lows[1].clone(), ups[1].clone()),
        (lows[0, :, :8], ups[0, :, :8]),
        (lows[0, :, :8].clone(), ups[0, :, :8]),
        (lows[0, :, :8].clone(), torch._neg_view(ups[0, :, :8])),
    ):
        y = product.multiply(x, None, False, Term(low, up))
        assert error(y, x.double() @ dense.T + low.double() @ up.double().T) < 1e-5


@pytest.fixture
def packed_layer(device):
    layer = torch.nn.Linear(64, 16, device=device)
    codes = torch.randint(256, (16, 32), dtype=torch.uint8, device=device)
    pack_linear(layer, PackedWeight(Matrix("int4", 32, codes, torch.rand(16, 2, device=device))))
    return layer.requires_grad_(False)


@pytest.mark.parametrize("part", ["codes", "scale_bytes"])
def test_a_packed_layer_sees_its_parts_change(packed_layer, device, part):
    layer, x = packed_layer, torch.randn(3, 64, device=device)
    tensor = getattr(layer.packed, part)
    layer(x)
    tensor.data = whole = tensor.flip(0)
    assert error(layer(x), x @ layer.weight.T + layer.bias) < 1e-5
    tensor.data = whole[:8]
    with pytest.raises(kbit.ArgumentError, match="needs"):
        layer(x)


def test_a_hook_on_a_packed_weight_is_called(packed_layer, device):
    x = torch.randn(3, 64, device=device)
    before = packed_layer(x)
    packed_layer.packed.register_forward_hook(lambda _, x, y: -y)
    assert torch.equal(packed_layer(x), -before)
