"""What int8 activations cost a real NF4 model: its perplexity, and how far its predictions move.

Each setting runs in a process of its own, since KBIT_ACTIVATIONS is read once.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch_perplexity import FORMATS, WINDOW
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

DOT_ROWS = 4


@torch.no_grad()
def predict(name: str, tokens: list[list[int]], activations: str, rows: int) -> NDArray[np.float32]:
    """The log-probabilities of each next token, from calls of `rows` tokens."""
    os.environ["KBIT_ACTIVATIONS"] = activations
    config = BitsAndBytesConfig(**FORMATS["nf4"])
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    windows = torch.tensor(tokens)
    logits = []
    for window in windows:
        cache = None
        for part in window.split(rows):
            output = model(part[None], past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            logits.append(output.logits[0])
    return torch.cat(logits).view(*windows.shape, -1)[:, :-1].log_softmax(-1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(), return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, WINDOW, WINDOW)[: options.windows]
    reference = None
    for activations, rows in (("float", WINDOW), ("int8", WINDOW), ("int8", DOT_ROWS)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(predict, options.model, windows.tolist(), activations, rows)
            predictions = torch.from_numpy(job.result())
        reference = predictions if reference is None else reference
        perplexity = (-predictions.gather(-1, windows[:, 1:, None]).mean()).exp()
        divergence = (reference.exp() * (reference - predictions)).sum(-1).mean()
        same = (predictions.argmax(-1) == reference.argmax(-1)).float().mean()
        print(
            f"{activations}, {rows} rows: perplexity {perplexity:.3f}, "
            f"KL divergence {divergence:.5f}, same first choice {same:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
