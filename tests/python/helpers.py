import bitsandbytes as bnb
import torch

# The most that a product may differ from the exact one, by norm.
ERRORS = {torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}


def error(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.detach().double()
    return float((actual.detach().double() - expected).norm() / expected.norm())


def linear4(device, inputs=96, outputs=272, dtype=torch.float32, nested=True, **options):
    layer = bnb.nn.Linear4bit(
        inputs,
        outputs,
        compute_dtype=dtype,
        compress_statistics=nested,
        quant_type="nf4",
        **options,
    ).to(device)
    layer.bias.data = layer.bias.data.to(dtype)
    return layer


def linear8(device, inputs=96, outputs=48):
    return bnb.nn.Linear8bitLt(inputs, outputs, has_fp16_weights=False, threshold=6.0).to(device)


def decoded(layer):
    """The weights of a 4-bit layer, by PyTorch alone."""
    state = layer.weight.quant_state
    absmax = state.absmax
    if state.nested:
        factors = state.state2.absmax.repeat_interleave(256)[: len(absmax)]
        absmax = state.state2.code[absmax.long()] * factors + state.offset
    packed = layer.weight.data.view(torch.uint8).flatten().long()
    values = state.code[torch.stack([packed >> 4, packed & 15], 1).flatten()]
    return (values * absmax.repeat_interleave(state.blocksize)).view(state.shape).double()


def exact(layer, x):
    return x.double() @ decoded(layer).T + layer.bias.double()


class Hollow(torch.Tensor):
    """A tensor subclass without storage, as DTensor is."""

    @staticmethod
    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.detach.default, torch.ops.aten.zeros_like.default):
            return cls(args[0])
        return NotImplemented
