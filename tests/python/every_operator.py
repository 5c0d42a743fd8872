"""Calls each operator of bitsandbytes once, after writing its name to stderr."""

import sys

import bitsandbytes as bnb
import torch

torch.set_default_device(sys.argv[1])
f32, x, scale = torch.float32, torch.randn(64, 64), torch.ones(64)
bytes8, ints = torch.zeros(64, 64, dtype=torch.uint8), torch.ones(64, 64, dtype=torch.int8)
code, packed = bnb.functional.create_dynamic_map(), bytes8[:32].view(-1, 1)
step = ("momentum", x, x + 1)
CALLS = {
    "quantize_4bit": (x, 64, "nf4", torch.uint8),
    "dequantize_4bit": (packed, scale, 64, "nf4", (64, 64), f32),
    "quantize_blockwise": (x, code, 64),
    "dequantize_blockwise": (bytes8, scale, code, 64, f32),
    "gemv_4bit": (x, packed, (64, 64), scale, code[:16], 64),
    "gemm_4bit": (x, packed, (64, 64), scale, 64, "nf4"),
    "int8_linear_matmul": (ints, ints),
    "int8_vectorwise_quant": (x,),
    "int8_vectorwise_dequant": (ints, scale),
    "int8_double_quant": (x, 3.0),
    "int8_mm_dequant": (ints.int(), scale, scale),
    "int8_scaled_mm": (ints, ints, scale, scale),
    "int8_mixed_scaled_mm": (x, ints, ints, scale, scale, torch.tensor([3])),
    "optimizer_update_32bit": (*step, x * 0, None, None, 0, 0, 0.9, 0, 0, 0, 0, 0, 1, 0.1, 1),
    "optimizer_update_8bit_blockwise": (
        *(*step, bytes8, None, 0.9, 0, 0, 0, 0, 1, 0.1),
        *(code, None, torch.zeros(16), None, 0, 1),
    ),
}

for name in torch._C._dispatch_get_all_op_names():
    if name.startswith("bitsandbytes::"):
        base, _, overload = name.removeprefix("bitsandbytes::").partition(".")
        operator = getattr(torch.ops.bitsandbytes, base)
        out = [torch.empty_like(operator.default(*CALLS[base]))] if overload else []
        print("calling", name, file=sys.stderr, flush=True)
        getattr(operator, overload or "default")(*CALLS[base], *out)
        print("done", file=sys.stderr, flush=True)
