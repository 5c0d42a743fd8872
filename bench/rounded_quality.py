"""What a GPU's int8 activations cost a real NF4 model: its perplexity, and its loss after QLoRA.

Every product is simulated, however small, so this runs on any device. gpu_rounded.py shows that
the kernels agree with the simulation.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from bitsandbytes import functional as bnb_functional
from peft import LoraConfig, get_peft_model
from rounded_simulation import Rounding
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 256
TRAINING_WINDOW = 64
CANDIDATES = {
    "int8, not rotated": Rounding(block=1),
    "int8, not rotated, a scale for 128": Rounding(block=1, grain=128),
    "FP8, not rotated": Rounding(block=1, fp8=True),
    "FP8, not rotated, a scale for 128": Rounding(block=1, grain=128, fp8=True),
    "int8, rotated by 16": Rounding(block=16),
    "int8, rotated by 32": Rounding(block=32),
    "int8, rotated by 128": Rounding(block=128),
    "int8, rotated by 256": Rounding(block=256),
}


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, layer: "Layer") -> torch.Tensor:
        context.layer = layer
        return layer.multiply(x, backward=False)

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return context.layer.multiply(dy, backward=True), None


class Layer(torch.nn.Linear):
    """Holds decoded NF4 weights."""

    def __init__(self, dense: torch.nn.Linear) -> None:
        super().__init__(dense.in_features, dense.out_features, bias=False, device="meta")
        stored = bnb_functional.quantize_4bit(
            dense.weight.data, blocksize=64, quant_type="nf4", compress_statistics=True
        )
        self.weight = torch.nn.Parameter(bnb_functional.dequantize_4bit(*stored), False)
        self.bias = dense.bias
        self.round_by(None)

    def round_by(self, rounding: Rounding | None) -> None:
        self.rounding = rounding
        self.rounded: dict[bool, torch.Tensor] = {}

    def multiply(self, x: torch.Tensor, backward: bool) -> torch.Tensor:
        weight = self.weight.T if backward else self.weight
        if not self.rounding:
            return x @ weight.T
        if backward not in self.rounded:
            self.rounded[backward] = self.rounding(weight)
        return self.rounding(x) @ self.rounded[backward].T

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = RoundedProduct.apply(x, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias


def load(name: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for path, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(path, Layer(module))
    return model.requires_grad_(False)


def round_by(model: Any, rounding: Rounding | None) -> None:
    for module in model.modules():
        if isinstance(module, Layer):
            module.round_by(rounding)


@torch.no_grad()
def predict(model: Any, windows: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(w[None]).logits[:, :-1].log_softmax(-1) for w in windows])


def loss_of(predictions: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
    return -predictions.gather(-1, windows[:, 1:, None]).mean()


def compare(model: Any, windows: torch.Tensor, roundings: dict[str, Rounding]) -> None:
    exact = predict(model, windows)
    base = loss_of(exact, windows).exp()
    print(f"as they are: perplexity {base:.3f}", flush=True)
    x, w = torch.randn(2, 256, 4096, generator=torch.Generator().manual_seed(0))
    for title, rounding in roundings.items():
        round_by(model, rounding)
        predictions = predict(model, windows)
        perplexity = loss_of(predictions, windows).exp()
        divergence = (exact.exp() * (exact - predictions)).sum(-1).mean()
        error = (rounding(x) @ rounding(w).T - x @ w.T).norm() / (x @ w.T).norm()
        print(
            f"{title}: perplexity {perplexity:.3f} ({perplexity / base - 1:+.2%}), "
            f"KL divergence {divergence:.5f}, error on random data {error:.1e}",
            flush=True,
        )


def train(
    model: Any, rounding: Rounding | None, batches: torch.Tensor, held_out: torch.Tensor
) -> None:
    torch.manual_seed(0)
    round_by(model, rounding)
    tuned = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], lr=2e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    losses = []
    for batch in batches:
        loss = tuned(batch[None], labels=batch[None]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    last = losses[-max(1, len(losses) // 10) :]
    print(
        f"{'int8 activations' if rounding else 'as they are'}, after {len(batches)} steps: "
        f"loss {sum(last) / len(last):.4f} in the last tenth, "
        f"{loss_of(predict(tuned, held_out), held_out):.4f} on the windows held out",
        flush=True,
    )
    tuned.unload()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    parser.add_argument("--steps", type=int, default=200, help=f"of {TRAINING_WINDOW} tokens each")
    parser.add_argument("--candidates", action="store_true", help="also try other roundings")
    options = parser.parse_args()
    text = "".join(path.read_text() for path in options.texts)
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    held, trained = options.windows * WINDOW, options.steps * TRAINING_WINDOW
    if len(tokens) < held + trained:
        parser.error(f"the texts have {len(tokens)} tokens, and {held + trained} are needed")
    windows = tokens[:held].view(-1, WINDOW)
    model = load(options.model)
    others = CANDIDATES if options.candidates else {}
    compare(model, windows, {"int8 activations": Rounding(), **others})
    if options.steps:
        order = torch.randperm(options.steps, generator=torch.Generator().manual_seed(0))
        batches = tokens[held : held + trained].view(-1, TRAINING_WINDOW)[order]
        for rounding in (None, Rounding()):
            train(model, rounding, batches, windows)


if __name__ == "__main__":
    main()
