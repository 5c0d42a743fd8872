"""--merge-lora on adapters that are damaged at random, and on weights of several panels."""

import math
import random

import pytest
from model_files import Tensor, f32, factors, load, noise, save_adapter, save_model

LAYER = "model.layers.0"
EXPERTS = f"{LAYER}.mlp.experts"


def test_a_damaged_adapter_is_refused_or_gives_a_whole_model(kbit, tmp_path):
    weights = {"model.embed_tokens.weight": noise(6, 4), f"{LAYER}.self_attn.q_proj.bias": noise(4)}
    weights[f"{LAYER}.self_attn.q_proj.weight"] = noise(4, 4)
    for name in ("0.gate", "0.up", "0.down", "1.gate", "1.up", "1.down"):
        weights[f"{EXPERTS}.{name}_proj.weight"] = noise(*((4, 3) if "down" in name else (3, 4)))
    source = save_model(tmp_path / "source", weights, {"model_type": "qwen3_moe", "vocab_size": 6})
    sound = factors(f"{EXPERTS}.base_layer", (4, 4), (6, 4)) | factors(EXPERTS, (4, 3), (4, 4))
    sound |= factors(f"{LAYER}.self_attn.q_proj", (2, 4), (4, 2)) | factors(
        "lm_head", (2, 4), (7, 2)
    )
    sound |= {"model.embed_tokens.weight": noise(7, 4), f"{LAYER}.self_attn.q_proj.bias": noise(4)}
    extras = ["lm_head.weight", "score.weight", "lm_head.lora_magnitude_vector"]
    extras += [f"{EXPERTS}.1.up_proj.weight", f"{EXPERTS}.lora_B.bias"]
    changes = [{}, {}, {}, {"r": 0}, {"r": 1.5}, {"r": 1}, {"task_type": "SEQ_CLS"}]
    changes += [{"target_parameters": ["down_proj"]}, {"modules_to_save": ["embed_tokens", 3]}]
    generator, statuses = random.Random(0), []
    for attempt in range(60):
        tensors, settings = (
            dict(sound),
            {"r": 2, "target_parameters": ["gate_up_proj", "down_proj"]},
        )
        if attempt:
            name = generator.choice([*sound, *extras])
            shape = generator.choices([0, 1, 2, 3, 4, 4, 6, 7], k=generator.choice([0, 1, 2, 2, 3]))
            tensors[name] = noise(*shape)._replace(type=generator.choice(["F32", "F32", "I32"]))
            tensors.pop(generator.choice([name, "", "", ""]), None)
            settings |= generator.choice(changes)
        adapter = save_adapter(tmp_path / "adapter", tensors, **settings)
        out = tmp_path / f"out{attempt}"
        result = kbit("dequantize", source, out, "--merge-lora", adapter, status=None)
        statuses.append(result.returncode)
        if result.returncode:
            assert result.stderr.startswith("kbit: error:") and not out.exists(), result.stderr
        else:
            written = load(out)
            assert all(written[name].shape[1:] == weights[name].shape[1:] for name in weights)
    assert statuses[0] == 0 and set(statuses) == {0, 1}


@pytest.mark.parametrize("name", ["h.0.mlp.c_fc", "h.0.linear"])
def test_dora_across_panels(kbit, tmp_path, name):
    """The sum is 2 everywhere, so each weight becomes its output's magnitude over sqrt(inputs)."""
    rows, columns = 1500, 1501
    n, k = (columns, rows) if name.endswith("c_fc") else (rows, columns)
    ones = Tensor("F32", [rows, columns], f32([1], [1]).data * (rows * columns))
    source = save_model(tmp_path / "source", {f"{name}.weight": ones}, {"model_type": "gpt2"})
    tensors = {
        f"{name}.lora_A.weight": f32([1, k], [1] * k),
        f"{name}.lora_B.weight": f32([n, 1], [1] * n),
        f"{name}.lora_magnitude_vector": f32([n], range(n)),
    }
    adapter = save_adapter(tmp_path / "adapter", tensors, r=1, lora_alpha=1, use_dora=True)
    kbit("dequantize", source, tmp_path / "out", "--merge-lora", adapter)
    values = load(tmp_path / "out")[f"{name}.weight"].values()
    last_input = values[-columns:] if name.endswith("c_fc") else values[columns - 1 :: columns]
    assert last_input == pytest.approx([i / math.sqrt(k) for i in range(n)], rel=1e-6)
