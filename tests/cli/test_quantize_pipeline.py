"""The folder of a diffusers pipeline."""

import json

import pytest
from model_files import load, noise, save, save_model, snapshot

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def pipeline(tmp_path):
    folder = tmp_path / "pipeline"
    for name in ("transformer", "vae", "scheduler"):
        (folder / name).mkdir(parents=True)
    for name, class_name, weight in [
        ("transformer", "FluxTransformer2DModel", "proj_out"),
        ("vae", "AutoencoderKL", "decoder.mid_block.attentions.0.to_q"),
    ]:
        (folder / name / "config.json").write_text(json.dumps({"_class_name": class_name}))
        save(
            folder / name / WEIGHTS,
            {f"{weight}.weight": noise(4, 32), "x_embedder.weight": noise(4, 32)},
        )
    save(folder / "transformer" / "diffusion_pytorch_model.fp16.safetensors", {})
    (folder / "scheduler" / "scheduler_config.json").write_text("{}")
    encoder = {"encoder.block.0.layer.0.SelfAttention.q.weight": noise(4, 32)}
    save_model(tmp_path / "t5", encoder, {"model_type": "t5", "architectures": ["T5EncoderModel"]})
    (folder / "text_encoder").symlink_to(tmp_path / "t5")
    save(folder / "flux1-dev.safetensors", {})
    index = {
        name: ["library", "Class"] for name in ("scheduler", "text_encoder", "transformer", "vae")
    }
    (folder / "model_index.json").write_text(json.dumps(index | {"image_encoder": [None, None]}))
    return folder


def test_the_large_parts_are_quantized_and_the_rest_is_copied(kbit, pipeline, tmp_path):
    report = kbit.json("quantize", pipeline, tmp_path / "nf4")
    assert report["parts"] == ["text_encoder", "transformer"] and report["module_count"] == 3
    assert report["left_out"] == [
        "transformer/diffusion_pytorch_model.fp16.safetensors",
        "flux1-dev.safetensors",
    ]
    assert report["choices"][-1]["tensor"] == "transformer/x_embedder.weight"
    for part in report["parts"]:
        kbit("quantize", pipeline / part, tmp_path / part)
        assert snapshot(tmp_path / "nf4" / part) == snapshot(tmp_path / part)
    for part in ("vae", "scheduler"):
        assert snapshot(tmp_path / "nf4" / part) == snapshot(pipeline / part)
    assert (tmp_path / "nf4/model_index.json").is_file()
    kbit("quantize", pipeline, tmp_path / "nf4", "--force", "--type", "int8")


def test_choosing_parts_and_skipping_in_one(kbit, pipeline, tmp_path):
    kbit(
        "quantize",
        pipeline,
        tmp_path / "a",
        "--part",
        "transformer/",
        "--part",
        "vae",
        "--skip",
        "proj_out",
    )
    assert snapshot(tmp_path / "a/text_encoder") == snapshot(tmp_path / "t5")
    assert load(tmp_path / "a/transformer")["proj_out.weight"].type == "F32"
    assert load(tmp_path / "a/vae")["decoder.mid_block.attentions.0.to_q.weight"].type == "U8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--part", "unet"], "only text_encoder, transformer, vae"),
        (["--skip", "nothing"], "no module 'nothing'"),
        (["--skip", "proj_out", "--skip", "x_embedder"], "transformer has nothing to quantize"),
        (["--head"], "no output head"),
    ],
)
def test_a_mistake_leaves_nothing(kbit, pipeline, tmp_path, options, message):
    before = snapshot(tmp_path)
    assert message in kbit("quantize", pipeline, tmp_path / "nf4", *options, status=1).stderr
    assert snapshot(tmp_path) == before


def test_part_needs_a_pipeline(kbit, pipeline, tmp_path):
    result = kbit("quantize", pipeline / "vae", tmp_path / "nf4", "--part", "vae", status=1)
    assert "model_index.json" in result.stderr
