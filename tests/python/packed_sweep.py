"""Holds a packed model of each type to its dense twin, in transformers and in the command.

As a program it tries every causal and image-text type, or those named, and prints a tally:
python tests/python/packed_sweep.py [TYPE]...
"""

import copy
import re
import subprocess
import sys
from pathlib import Path

import kbit
import packed_models
import torch
from helpers import error
from kbit._command import command_path

sys.path.append(str(Path(__file__).parents[1] / "interop"))
import sweep
from peers import TOKENS, load

TOLERANCE = 1e-4
BLOCK = 128
STACK = re.compile(r".*\.experts\.(gate_up|up|down)_proj")
FP8 = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}

SAME = "the same logits, gradients and files"
PARTLY_DENSE = "the same, with some modules loaded dense"
WRITES = "the same files; its forward writes to its weights, which is refused"
NO_LINEAR = "it has no linear layer to pack"
SAME_FILES = "the same files; transformers gives no logits for text alone"


def by_blocks(weight):
    """FP8 codes, their scales, and the values that they stand for."""
    *_, n, k = weight.shape
    largest = torch.max_pool2d(weight.abs().float()[None], BLOCK, ceil_mode=True)[0]
    scales = largest.clamp(min=1e-6) / 448
    each = torch.kron(scales, torch.ones(BLOCK, BLOCK))[..., :n, :k]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return codes, scales, (codes.float() * each).to(weight.dtype)


def keys_to_pack(model, tensors):
    """Linear layers but for the head, experts, and matrices that are split or joined on loading."""

    def content(matrix):
        return matrix.shape, matrix.detach().float().numpy().tobytes()

    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
    others = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    others += filter(None, [model.get_output_embeddings()])
    linear = {content(m.weight) for m in layers} - {content(m.weight) for m in others}
    matrices = {k: t for k, t in tensors.items() if t.dim() == 2 and k.endswith(".weight")}
    rest = {content(tensor) for tensor in model.state_dict().values()} - linear
    stacks = [key for key, tensor in tensors.items() if tensor.dim() == 3 and STACK.fullmatch(key)]
    return stacks + [key for key, matrix in matrices.items() if content(matrix) not in rest]


def write_pair(folder, model):
    config, dense = packed_models.files(folder / "dense")
    packed = dict(dense)
    for key in keys_to_pack(model, dense):
        packed[key], packed[key + "_scale_inv"], dense[key] = by_blocks(dense[key])
    packed_models.write(folder / "twin", config, dense)
    packed_models.write(folder / "packed", config | {"quantization_config": FP8}, packed)
    return packed, dense


def logits_and_gradient(model):
    """The gradient is that of the embeddings, so it passes through every layer."""
    table = model.requires_grad_(False).get_input_embeddings().requires_grad_().weight
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    logits = model(input_ids=TOKENS, use_cache=False, **inputs).logits
    return logits, *torch.autograd.grad(logits.square().sum(), table)


def check_files(folder, model, stored, decoded):
    model.save_pretrained(folder / "saved")
    saved = packed_models.files(folder / "saved")[1]
    assert packed_models.same_bytes(saved, stored), sorted(saved.keys() ^ stored.keys())[:4]
    command = [command_path(), "dequantize", folder / "packed", folder / "decoded", "--dtype=f32"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = packed_models.files(folder / "decoded")[1]
    assert all(found[key].to(tensor.dtype).equal(tensor) for key, tensor in decoded.items())
    copy.deepcopy(model).dequantize().save_pretrained(folder / "dense")
    assert packed_models.same_bytes(packed_models.files(folder / "dense")[1], decoded)


def check_type(folder, model_type):
    """Gives the verdict, or raises if kbit is at fault."""
    if not (dense := sweep.attempt(sweep.save_best, folder / "dense", model_type)):
        return sweep.NOT_BUILT
    stored, decoded = write_pair(folder, dense)
    if stored.keys() == decoded.keys():
        return NO_LINEAR
    model, info = type(dense).from_pretrained(folder / "packed", output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    check_files(folder, model, stored, decoded)
    expected = sweep.attempt(logits_and_gradient, load(folder / "twin"))
    if expected is None or not all(it.isfinite().all() and it.any() for it in expected):
        return SAME_FILES
    try:
        errors = list(map(error, logits_and_gradient(model), expected))
    except kbit.UnsupportedError as refusal:
        assert "cannot be changed" in str(refusal)
        return WRITES
    assert max(errors) < TOLERANCE, errors
    return PARTLY_DENSE if model.hf_quantizer.decoded else SAME


if __name__ == "__main__":
    sys.exit(sweep.tally(check_type, sys.argv[1:]))
