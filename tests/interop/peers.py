"""Loading models in transformers, and small random ones to try."""

import bitsandbytes as bnb
import torch
import transformers

TOKENS = torch.tensor([[5, 9, 17, 33, 2, 41, 8, 60]])
QUANTIZED_LAYERS = (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)


def load(folder, model_class=None, **options):
    """Fails if a weight is missing from the files, or has the wrong shape."""
    if model_class is None:
        config = transformers.AutoConfig.from_pretrained(folder)
        model_class = getattr(transformers, config.architectures[0])
    model, info = model_class.from_pretrained(
        folder, device_map="cpu", output_loading_info=True, **options
    )
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            assert getattr(module.weight, "quant_state", None), f"{name} is dense in the files"
        elif isinstance(module, torch.nn.Linear) and not isinstance(module, QUANTIZED_LAYERS):
            expected = (module.out_features, module.in_features)
            assert module.weight.shape == expected, f"{name} is quantized in the files"
    return model


def nf4(**options):
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | options
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)


def quantized_modules(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, QUANTIZED_LAYERS)}


def logits(model, **options):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        output = model(input_ids=TOKENS, **inputs, **options)
    return (output.logits if "logits" in output else output.start_logits).float()


def relative_error(values, reference):
    return float((values.double() - reference.double()).norm() / reference.double().norm())


def save_random(folder, config, model_class=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    build = getattr(model_class, "from_config", model_class)
    build(config).save_pretrained(folder, **options)
    return folder


def small_llama(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return transformers.LlamaConfig(**sizes | {"vocab_size": 96, "num_hidden_layers": 2} | changes)


def small_gpt2():
    return transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_positions=32, vocab_size=96)
