"""Teaches the 4-bit experts of a mixture-of-experts model a sentence, then merges the adapter.

Without --model it makes a small random model, which takes seconds on a CPU and needs no download.
"""

import argparse
import tempfile
from pathlib import Path

import kbit.transformers
import torch
from generate import load_in_nf4
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, Qwen3MoeConfig

PROMPT, ENDING = "kbit keeps", " its experts in four bits."


def save_small_model(folder: str) -> str:
    tokenizer = ByT5Tokenizer()
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def fine_tune(name: str, output: Path, steps: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    adapter = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(prepare_model_for_kbit_training(load_in_nf4(name)), adapter).train()
    model.print_trainable_parameters()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)

    def encode(text: str) -> torch.Tensor:
        return tokenizer.encode(text, add_special_tokens=False, return_tensors="pt").to(
            model.device
        )

    sentence, prompt = encode(PROMPT + ENDING), encode(PROMPT)
    for step in range(steps):
        loss = model(input_ids=sentence, labels=sentence, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(output / "adapter")

    # Merge into decoded weights: rounding the sum to NF4 again would lose most of the change.
    dense = load_in_nf4(name).dequantize()
    merged = PeftModel.from_pretrained(dense, output / "adapter").merge_and_unload()
    merged.save_pretrained(output / "merged")
    tokenizer.save_pretrained(output / "merged")
    answer = merged.generate(prompt, max_length=sentence.shape[1], do_sample=False)
    print(tokenizer.decode(answer[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "output", type=Path, help="a new folder for the adapter and the merged model"
    )
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists")

    kbit.transformers.enable()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        fine_tune(arguments.model or save_small_model(folder), arguments.output, arguments.steps)


if __name__ == "__main__":
    main()
