"""kbit dequantize on the flat stacks of quantize_experts, and on experts that are not all there."""

import json
import struct

import pytest
from model_files import Tensor, load, noise, save, save_model

EXPERTS, HIDDEN, INNER = 3, 64, 96
PATH = "model.layers.0.mlp.experts"


def flat_stack(kbit, tmp_path, name, rows, columns, options):
    """The same codes and scales as those of one tall matrix, whose decoded values it also gives."""
    small, back = tmp_path / f"{name}-small", tmp_path / f"{name}-back"
    kbit("quantize", save(tmp_path / name, {"a.weight": noise(rows, columns)}), small, *options)
    kbit("dequantize", small, back)
    parts = {key.split(".")[-1]: tensor for key, tensor in load(small).items()}
    stack = {"codes": parts["weight"]._replace(shape=[rows * columns // 2])}
    stack["absmax_bits"] = parts.get("nested_absmax", parts["absmax"])._replace(type="I32")
    if "nested_absmax" in parts:
        state = next(tensor for key, tensor in parts.items() if key.startswith("bitsandbytes"))
        offset = struct.pack("<f", json.loads(state.data)["nested_offset"])
        stack |= {"scale_codes": parts["absmax"], "offset_bits": Tensor("I32", [], offset)}
    return {f"{PATH}.{name}.{key}": part for key, part in stack.items()}, load(back)["a.weight"]


@pytest.mark.parametrize("options", ["", "--type fp4", "--no-nested --block-size 128"])
@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe"])
def test_flat_stacks(kbit, tmp_path, model_type, options):
    shapes = {"gate_up_proj": (2 * INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
    tensors, expected = {}, {}
    for name, (n, k) in shapes.items():
        stack, dense = flat_stack(kbit, tmp_path, name, EXPERTS * n, k, options.split())
        tensors |= stack
        values, shape = dense.values(), [EXPERTS, n, k]
        if model_type == "gpt_oss":
            matrices = [values[e * n * k : (e + 1) * n * k] for e in range(EXPERTS)]
            values = [x for matrix in matrices for column in range(k) for x in matrix[column::k]]
            shape = [EXPERTS, k, n]
        expected[f"{PATH}.{name}"] = (shape, values)
    config = {"model_type": model_type, "hidden_size": HIDDEN, "num_local_experts": EXPERTS}
    source = save_model(tmp_path / "source", tensors, config, shards=2)
    assert kbit.json("dequantize", source, tmp_path / "out")["module_count"] == 2
    assert {k: (v.shape, v.values()) for k, v in load(tmp_path / "out").items()} == expected

    lone = save(tmp_path / "lone", tensors)
    assert "config.json" in kbit("dequantize", lone, tmp_path / "other", status=1).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: None}, f"lacks the expert '{PATH}.0.down_proj"),
        ({2: None}, f"lacks the expert '{PATH}.2.down_proj"),
        ({1: noise(4, 64)}, f"'{PATH}.1.down_proj.weight' differ in shape"),
    ],
)
def test_a_bad_expert_is_named(kbit, tmp_path, change, message):
    experts = dict.fromkeys(range(EXPERTS), noise(2, 64)) | change
    dense = {f"e.{number}.down_proj.weight": tensor for number, tensor in experts.items() if tensor}
    kbit("quantize", save(tmp_path / "dense", dense), tmp_path / "small")
    tensors = {PATH + name[1:]: tensor for name, tensor in load(tmp_path / "small").items()}
    config = {"model_type": "qwen3_moe", "num_experts": EXPERTS}
    source = save_model(tmp_path / "source", tensors, config)
    assert message in kbit("dequantize", source, tmp_path / "out", status=1).stderr
