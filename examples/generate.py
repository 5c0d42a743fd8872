"""Answers a prompt with a model in NF4. Nothing here names kbit: installing it is enough."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_in_nf4(name: str) -> Any:
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, dtype=dtype, device_map=device
    )


def answer(model: Any, tokenizer: Any, prompt: str, tokens: int) -> str:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    arguments = parser.parse_args()
    model, tokenizer = load_in_nf4(arguments.model), AutoTokenizer.from_pretrained(arguments.model)
    print(answer(model, tokenizer, arguments.prompt, arguments.tokens))


if __name__ == "__main__":
    main()
