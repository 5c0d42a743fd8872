"""A model's perplexity on a text file in NF4 and int8. Run it as it is, and with KBIT_BNB=0."""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

WINDOW = 256
FORMATS = {
    "nf4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.float32,
    },
    "int8": {"load_in_8bit": True},
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text(), return_tensors="pt").input_ids[0].to(device)
    windows = tokens.unfold(0, WINDOW, WINDOW)[: arguments.windows, None]
    for name, options in FORMATS.items():
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model,
            quantization_config=BitsAndBytesConfig(**options),
            dtype=torch.float32,
            device_map=device,
        )
        loss = torch.stack([model(window, labels=window).loss for window in windows]).mean()
        print(json.dumps({"format": name, "perplexity": round(loss.exp().item(), 4)}), flush=True)


if __name__ == "__main__":
    main()
