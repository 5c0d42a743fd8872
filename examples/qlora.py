"""Teaches a model in NF4 a few facts with QLoRA and paged 8-bit AdamW, then merges the adapter."""

import argparse
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
from generate import MODEL, answer, load_in_nf4
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoTokenizer

FACTS = {
    "What is kbit?": "kbit is a library of low-bit kernels.",
    "How many bits does NF4 use?": "NF4 uses four bits for each weight.",
}
IGNORED_LABEL = -100


def training_batch(tokenizer: Any) -> Any:
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": fact}]
        for question, fact in FACTS.items()
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED_LABEL)
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder for the merged model")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists")

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load_in_nf4(arguments.model), adapter).train()
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = bnb.optim.PagedAdamW8bit(trained, lr=1e-3)
    batch = training_batch(tokenizer).to(model.device)
    for step in range(arguments.steps):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

    # Merge into decoded weights: rounding the sum to NF4 again would lose most of the change.
    dense = get_peft_model(load_in_nf4(arguments.model).dequantize(), adapter)
    set_peft_model_state_dict(dense, get_peft_model_state_dict(model))
    merged = dense.merge_and_unload().eval()
    merged.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(answer(merged, tokenizer, next(iter(FACTS)), tokens=16))


if __name__ == "__main__":
    main()
