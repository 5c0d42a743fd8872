"""8-bit optimizers against 32-bit ones: the largest step, in learning rates, and the final loss.

Both see the same start and the same batches. A step is measured without weight decay.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import bitsandbytes as bnb
import torch
from torch import Tensor
from torch.nn import functional

OPTIMIZERS = {
    "adamw": (bnb.optim.AdamW8bit, torch.optim.AdamW),
    "ademamix": (bnb.optim.AdEMAMix8bit, bnb.optim.AdEMAMix),
}
DECAY = 0.01
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The parameters, the loss on the batch of a step, and the loss on a fixed set.
Task = tuple[list[Tensor], Callable[[int], Tensor], Callable[[], Tensor]]


def qlora(arguments: argparse.Namespace) -> Task:
    """Rank 16 on every linear layer of a model in NF4. One window in eight is held out."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        arguments.model, quantization_config=nf4, dtype=torch.float32, device_map=DEVICE
    )
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text(), return_tensors="pt").input_ids[0].to(DEVICE)
    windows = tokens.unfold(0, arguments.tokens, arguments.tokens)
    windows = windows[torch.randperm(len(windows))]
    held_out, taught = windows.tensor_split([len(windows) // 8])

    def loss(batch: Tensor) -> Tensor:
        result: Tensor = model(input_ids=batch, labels=batch, use_cache=False).loss
        return result

    params = [param for param in model.parameters() if param.requires_grad]
    return params, lambda step: loss(taught[step % len(taught)][None]), lambda: loss(held_out)


def embedding(_: argparse.Namespace) -> Task:
    """Rows are drawn by Zipf's law, and are so short that rare ones share blocks with others."""
    rows, width, classes = 8192, 32, 16
    table = (0.1 * torch.randn(rows, width)).to(DEVICE).requires_grad_()
    head = torch.randn(width, classes).to(DEVICE)
    labels = torch.randint(classes, (rows,)).to(DEVICE)
    frequency = 1 / (1 + torch.randperm(rows).float())

    def loss(seed: int, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        used = torch.multinomial(frequency, count, True, generator=generator).to(DEVICE)
        return functional.cross_entropy(table[used] @ head, labels[used])

    return [table], lambda step: loss(1 + step, 256), lambda: loss(0, 65536)


TASKS = {"qlora": (qlora, 2e-4), "embedding": (embedding, 1e-3)}


@torch.no_grad()
def largest_step(optimizer: torch.optim.Optimizer, params: list[Tensor], lr: float) -> float:
    decayed = [param * (1 - lr * DECAY) for param in params]
    optimizer.step()
    moves = [(param - old).abs().max() for param, old in zip(params, decayed, strict=True)]
    return float(torch.stack(moves).max()) / lr


def train(task: Task, kind: type, lr: float, steps: int) -> dict[str, float]:
    """Leaves the parameters as it found them."""
    params, batch_loss, fixed_loss = task
    start = [param.detach().clone() for param in params]
    optimizer, largest = kind(params, lr=lr, weight_decay=DECAY), 0.0
    for step in range(steps):
        batch_loss(step).backward()
        largest = max(largest, largest_step(optimizer, params, lr))
        optimizer.zero_grad()
    with torch.no_grad():
        final = float(fixed_loss())
        for param, old in zip(params, start, strict=True):
            param.copy_(old)
        return {"largest_step": largest, "first_loss": float(fixed_loss()), "final_loss": final}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--tokens", type=int, default=32, help="in each step of qlora")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    build, lr = TASKS[arguments.task]
    task, losses = build(arguments), []
    for bits, kind in zip((8, 32), OPTIMIZERS[arguments.optimizer], strict=True):
        result = train(task, kind, lr, arguments.steps)
        losses.append(result["final_loss"])
        print(json.dumps({"bits": bits, **result}), flush=True)
    print(json.dumps({"loss_ratio": losses[0] / losses[1]}))


if __name__ == "__main__":
    main()
