"""kbit quantize --experts, from each way of storing dense experts."""

import pytest
from model_files import config_of, f32, load, noise, save, save_model, snapshot

EXPERTS, HIDDEN, INNER = 3, 32, 48
ATTENTION = {"model.layers.0.self_attn.q_proj.weight": noise(HIDDEN, HIDDEN)}
SHAPES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}


def separate(path):
    return {
        f"{path}.{expert}.{name}.weight": noise(*shape, seed=f"{expert}{name}")
        for expert in range(EXPERTS)
        for name, shape in SHAPES.items()
    }


def stack(tensors, path, names, transposed=False):
    columns = SHAPES[names[0]][1]
    values = []
    for expert in range(EXPERTS):
        flat = [v for name in names for v in tensors[f"{path}.{expert}.{name}.weight"].values()]
        values += [v for c in range(columns) for v in flat[c::columns]] if transposed else flat
    rows = len(values) // EXPERTS // columns
    return f32([EXPERTS, columns, rows] if transposed else [EXPERTS, rows, columns], values)


def quantized_alone(kbit, tmp_path, matrices):
    """As ordinary modules, under names that say nothing of experts."""
    renamed = {name.replace("experts", "others"): tensor for name, tensor in matrices.items()}
    kbit("quantize", save(tmp_path / "matrices", renamed), tmp_path / "alone")
    return {k.replace("others", "experts"): v for k, v in load(tmp_path / "alone").items()}


def quantized_experts(kbit, tmp_path, model_type, tensors):
    source = save_model(tmp_path / "source", ATTENTION | tensors, {"model_type": model_type}, 2)
    result = kbit("quantize", source, tmp_path / "nf4", "--experts")
    assert "kbit.transformers.enable()" in result.stderr and "left alone" not in result.stderr
    assert config_of(tmp_path / "nf4")["quantization_config"]["llm_int8_skip_modules"] is None
    assert (
        0.05 < kbit.json("inspect", tmp_path / "nf4", "--against", source)["relative_error"] < 0.12
    )
    return {name: tensor for name, tensor in load(tmp_path / "nf4").items() if "experts" in name}


def test_separate_experts_keep_their_names(kbit, tmp_path):
    matrices = separate("model.layers.0.mlp.experts")
    written = quantized_experts(kbit, tmp_path, "qwen3_moe", matrices)
    assert written == quantized_alone(kbit, tmp_path, matrices)


@pytest.mark.parametrize(
    ("model_type", "names", "transposed"),
    [
        ("qwen3_moe", ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], False),
        ("qwen3_vl_moe", ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], True),
        (
            "granitemoe",
            ["block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"],
            False,
        ),
    ],
)
def test_stacks_are_cut_into_matrices(kbit, tmp_path, model_type, names, transposed):
    path = f"model.layers.0.{names[0].partition('.')[0]}.experts"
    matrices = separate(path)
    stacks = {
        f"model.layers.0.{names[0]}": stack(matrices, path, ["gate_proj", "up_proj"], transposed),
        f"model.layers.0.{names[1]}": stack(matrices, path, ["down_proj"], transposed),
    }
    written = quantized_experts(kbit, tmp_path, model_type, stacks)
    assert written == quantized_alone(kbit, tmp_path, matrices)


def test_gpt_oss_keeps_gate_and_up_together(kbit, tmp_path):
    path = "model.layers.0.mlp.experts"
    parts = separate(path)
    bias = {f"{path}.down_proj_bias": noise(EXPERTS, HIDDEN)}
    stacks = {
        f"{path}.gate_up_proj": stack(parts, path, ["gate_proj", "up_proj"], transposed=True),
        f"{path}.down_proj": stack(parts, path, ["down_proj"], transposed=True),
    }
    matrices = {name: tensor for name, tensor in parts.items() if "down" in name}
    for expert in range(EXPERTS):
        gate, up = (
            parts[f"{path}.{expert}.{name}_proj.weight"].values() for name in ("gate", "up")
        )
        matrices[f"{path}.{expert}.gate_up_proj.weight"] = f32([2 * INNER, HIDDEN], gate + up)
    written = quantized_experts(kbit, tmp_path, "gpt_oss", stacks | bias)
    assert written == quantized_alone(kbit, tmp_path, matrices) | bias

    kbit("quantize", tmp_path / "nf4", tmp_path / "stacked")
    restacked = load(tmp_path / "stacked")
    assert all(restacked[name].shape == tensor.shape for name, tensor in stacks.items())
    kbit("quantize", tmp_path / "nf4", tmp_path / "fp4", "--experts", "--type", "fp4")


@pytest.mark.parametrize("options", [[], ["--skip", "down_proj"]])
def test_llama_4_has_its_experts_as_linear_layers(kbit, tmp_path, options):
    path = "model.layers.0.feed_forward.experts"
    matrices = separate(path)
    stacks = {
        f"{path}.gate_up_proj": stack(matrices, path, ["gate_proj", "up_proj"], transposed=True),
        f"{path}.down_proj": stack(matrices, path, ["down_proj"], transposed=True),
    }
    source = save_model(tmp_path / "source", ATTENTION | stacks, {"model_type": "llama4_text"})
    assert not kbit("quantize", source, tmp_path / "nf4", *options).stderr
    written = {name: tensor for name, tensor in load(tmp_path / "nf4").items() if path in name}
    assert written == (matrices if options else quantized_alone(kbit, tmp_path, matrices))
    kbit("dequantize", tmp_path / "nf4", tmp_path / "back")
    assert load(tmp_path / "back").keys() == load(source).keys()
    error = kbit.json("inspect", tmp_path / "back", "--against", source)["relative_error"]
    assert stacks.items() <= load(tmp_path / "back").items() if options else error < 0.12


def test_without_the_flag_the_warning_names_it(kbit, tmp_path):
    matrices = separate("model.layers.0.mlp.experts")
    source = save_model(tmp_path / "source", ATTENTION | matrices, {"model_type": "qwen3_moe"})
    assert "--experts" in kbit("quantize", source, tmp_path / "nf4").stderr
    assert matrices.items() <= load(tmp_path / "nf4").items()
    kbit("quantize", source, tmp_path / "int8", "--experts", "--type", "int8", status=2)


def test_a_layers_experts_are_skipped_together(kbit, tmp_path):
    first, tenth = (separate(f"model.layers.{i}.block_sparse_moe.experts") for i in (1, 10))
    names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    for old, new in names.items():
        first, tenth = ({k.replace(old, new): v for k, v in t.items()} for t in (first, tenth))
    source = save_model(tmp_path / "source", first | tenth, {"model_type": "mixtral"})
    kbit("quantize", source, tmp_path / "nf4", "--experts", "--skip", "1.mlp.experts.2.w3")
    written = load(tmp_path / "nf4")
    assert first.items() <= written.items()
    assert all(written[name].type == "U8" for name in tenth)
    skipped = config_of(tmp_path / "nf4")["quantization_config"]["llm_int8_skip_modules"]
    assert skipped == [
        "lm_head",
        "model.layers.1.block_sparse_moe.experts",
        "model.layers.1.mlp.experts",
    ]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("dbrx", []),
        ("ernie4_5_vl_moe", []),
        ("diffusion_gemma", []),
        ("qwen3_moe", ["--block-size", 1024]),
    ],
)
def test_experts_that_could_not_be_loaded_stay_dense(kbit, tmp_path, model_type, options):
    matrices = separate("model.layers.0.mlp.experts")
    source = save_model(tmp_path / "source", ATTENTION | matrices, {"model_type": model_type})
    assert "left alone" in kbit("quantize", source, tmp_path / "nf4", "--experts", *options).stderr
    assert matrices.items() <= load(tmp_path / "nf4").items()


def test_a_missing_expert_is_named(kbit, tmp_path):
    matrices = separate("model.layers.0.mlp.experts")
    del matrices["model.layers.0.mlp.experts.1.up_proj.weight"]
    source = save_model(tmp_path / "source", matrices, {"model_type": "qwen3_moe"})
    before = snapshot(tmp_path)
    result = kbit("quantize", source, tmp_path / "nf4", "--experts", status=1)
    assert "experts.1.up_proj" in result.stderr and snapshot(tmp_path) == before


def test_inspect_gives_a_layers_experts_one_line_for_each_matrix(kbit, test_data):
    lines = kbit("inspect", test_data / "bnb-moe").stdout.splitlines()
    experts = [line for line in lines if ".experts." in line]
    assert [line.split()[0] for line in experts] == [
        f"model.layers.0.mlp.experts.*.{name}_proj" for name in ("down", "gate", "up")
    ]
    assert all(line.endswith("(4 experts)") for line in experts)
    assert experts[0].index("nf4/64") == lines[0].index("format")
    report = kbit.json("inspect", test_data / "bnb-moe")
    listed = [module for module in report["modules"] if ".experts." in module["name"]]
    assert len(listed) == 12 and report["expert_parameters"] == 12 * 128 * 192
    assert report["expert_bytes"] == sum(module["bytes"] for module in listed)


def test_bench_counts_the_experts_that_a_token_reaches(kbit, test_data):
    report = kbit.json("bench", test_data / "bnb-moe")
    token = report["token"]
    assert (token["experts_per_token"], token["experts"]) == (2, 4)
    shares = [
        row["seconds"] * row["layers"] / (2 if row["experts"] else 1) for row in report["results"]
    ]
    assert token["seconds"] == pytest.approx(sum(shares), rel=1e-4)
    assert token["seconds"] < report["total"]["seconds"]
