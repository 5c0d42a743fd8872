"""A small Flux pipeline, against diffusers' own quantizing."""

import json

import diffusers
import pytest
import torch
import transformers
from diffusers.quantizers.bitsandbytes import replace_with_bnb_linear
from peers import load, nf4, quantized_modules, relative_error

PARTS = ["text_encoder", "text_encoder_2", "transformer"]


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(**sizes, num_hidden_layers=2, vocab_size=96, eos_token_id=2)
    t5 = transformers.T5Config(
        d_model=64,
        d_ff=64,
        d_kv=32,
        num_layers=2,
        num_heads=2,
        vocab_size=96,
        feed_forward_proj="gated-gelu",
    )
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=16, shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=None,
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=None,
        transformer=diffusers.FluxTransformer2DModel(
            num_layers=1,
            num_single_layers=2,
            attention_head_dim=32,
            num_attention_heads=2,
            joint_attention_dim=64,
            pooled_projection_dim=64,
            guidance_embeds=True,
            axes_dims_rope=(8, 12, 12),
        ),
    )
    folder = tmp_path_factory.mktemp("flux")
    pipeline.to(torch.bfloat16).save_pretrained(folder)
    return folder


def replaced_by_diffusers(folder):
    """With the folder's own skip list. Loading the weights too would need a GPU."""
    config = json.loads((folder / "config.json").read_text())
    skipped = config.pop("quantization_config", {}).get("llm_int8_skip_modules") or []
    settings = diffusers.BitsAndBytesConfig(load_in_4bit=True)
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel.from_config(config)
    return set(quantized_modules(replace_with_bnb_linear(model, skipped, None, settings)))


def stored_modules(kbit, folder):
    return {module["name"] for module in kbit.json("inspect", folder)["modules"]}


def test_the_modules_are_diffusers_own_choice(kbit, flux, tmp_path):
    report = kbit.json("quantize", flux, tmp_path / "nf4")
    assert report["parts"] == PARTS and report["known_architecture"]
    modules = stored_modules(kbit, tmp_path / "nf4/transformer")
    assert modules == replaced_by_diffusers(flux / "transformer")
    assert modules == replaced_by_diffusers(tmp_path / "nf4/transformer")
    assert {"single_transformer_blocks.1.proj_out", "x_embedder", "context_embedder"} < modules
    for part in PARTS[:2]:
        theirs = quantized_modules(load(flux / part, quantization_config=nf4()))
        assert quantized_modules(load(tmp_path / "nf4" / part)).keys() == theirs.keys()


@pytest.mark.parametrize(
    "skip", ["proj_out", "single_transformer_blocks.0", "norm_out", "linear_1"]
)
def test_diffusers_agrees_with_skip(kbit, flux, tmp_path, skip):
    kbit("quantize", flux, tmp_path / "nf4", "--part", "transformer", "--skip", skip)
    modules = stored_modules(kbit, tmp_path / "nf4/transformer")
    assert modules == replaced_by_diffusers(tmp_path / "nf4/transformer")
    assert modules < replaced_by_diffusers(flux / "transformer")


def denoise(folder, **options):
    pipeline = diffusers.FluxPipeline.from_pretrained(
        folder, torch_dtype=torch.bfloat16, tokenizer=None, tokenizer_2=None, **options
    ).to("cuda")
    tokens = torch.tensor([[5, 9, 17, 33, 2]], device="cuda")
    with torch.no_grad():
        return pipeline(
            prompt_embeds=pipeline.text_encoder_2(tokens)[0],
            pooled_prompt_embeds=pipeline.text_encoder(tokens).pooler_output,
            height=16,
            width=16,
            num_inference_steps=3,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images


@pytest.mark.skipif(not torch.cuda.is_available(), reason="diffusers loads 4 bits only on a GPU")
def test_the_image_is_that_of_diffusers_own_quantizing(kbit, flux, tmp_path):
    kbit("quantize", flux, tmp_path / "nf4")
    settings = nf4(bnb_4bit_compute_dtype=torch.bfloat16).to_diff_dict()
    own = diffusers.PipelineQuantizationConfig(
        quant_backend="bitsandbytes_4bit",
        quant_kwargs={
            key: value for key, value in settings.items() if "_4bit" in key and key[0] != "_"
        },
        components_to_quantize=PARTS,
    )
    theirs = denoise(flux, quantization_config=own)
    error = relative_error(denoise(tmp_path / "nf4"), theirs)
    cost_of_quantizing = relative_error(denoise(flux), theirs)
    print(f"error {error:.2g}; against the dense pipeline {cost_of_quantizing:.2g}")
    assert error <= cost_of_quantizing / 10
