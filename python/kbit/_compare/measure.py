"""Loads the two models, and sums their differences over the text."""

import os
import sys
from typing import Any

import torch
import transformers
from tqdm import tqdm

import kbit.transformers

# Log-probabilities are f32 over the whole vocabulary, so they are made for few tokens at a time.
ROWS_AT_A_TIME = 64


class CompareError(Exception):
    """Bad input, in the user's terms."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def load_tokenizer(folders: tuple[str, str]) -> Any:
    """Without its files, transformers makes up an empty one."""
    files = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
    for folder in folders:
        if any(os.path.isfile(os.path.join(folder, name)) for name in files):
            try:
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # tokenizers raises this very class
                raise CompareError(
                    f"cannot load the tokenizer of {folder}: {first_line(error)}"
                ) from error
    raise CompareError(f"neither {folders[0]} nor {folders[1]} has a tokenizer")


def load_model(folder: str, device: str | None) -> Any:
    placement = device or ("auto" if torch.accelerator.is_available() else "cpu")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if (
            config.is_encoder_decoder
            or not (with_images or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
            or "MaskedLM" in str(config.architectures)
        ):
            raise CompareError(
                f"{folder} is no causal language model. Compare its weights with "
                "`kbit inspect --against`"
            )
        auto = (
            transformers.AutoModelForImageTextToText
            if with_images
            else transformers.AutoModelForCausalLM
        )
        model, info = auto.from_pretrained(
            folder,
            dtype="auto",
            device_map=placement,
            output_loading_info=True,
            trust_remote_code=False,
        )
    except CompareError:
        raise
    except Exception as error:  # each library on the way has its own classes
        raise CompareError(f"cannot load {folder}: {first_line(error)}") from error
    if info["missing_keys"]:
        raise CompareError(f"{folder} lacks the tensor '{min(info['missing_keys'])}'")
    return model


def split_text(tokenizer: Any, text: str, tokens: int, context: int) -> list[list[int]]:
    """Each run starts as the tokenizer starts a text: some models fail without their BOS token."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:tokens]
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = context - len(start)
    runs = [start + ids[first : first + step] for first in range(0, len(ids), step)]
    if len(ids) < 2:
        raise CompareError("the text has fewer than two tokens")
    return [run for run in runs if len(run) > 1]


def sum_over_logits(original: Any, quantized: Any, targets: Any) -> Any:
    """The two losses, KL(original, quantized), and the count of equal top tokens."""
    sums = torch.zeros(4, dtype=torch.float64)
    for p, q, target in zip(
        *(t.split(ROWS_AT_A_TIME) for t in (original, quantized, targets)), strict=True
    ):
        p, q = p.float().log_softmax(-1), q.to(p.device).float().log_softmax(-1)
        losses = [-log.gather(-1, target.to(p.device)[:, None]).sum() for log in (p, q)]
        divergence = torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum()
        sums += torch.stack([*losses, divergence, (p.argmax(-1) == q.argmax(-1)).sum()]).cpu()
    return sums


def mean_layer_errors(original: Any, quantized: Any) -> Any:
    """Token by token, since the huge activations of a few tokens would hide all the others."""
    errors = []
    for a, b in zip(original[1:], quantized[1:], strict=True):
        a, b = a.float(), b.to(a.device).float()
        ratios = (b - a).norm(dim=-1) / a.norm(dim=-1).clamp(min=1e-30)
        errors.append(float(ratios.mean()))
    return torch.tensor(errors, dtype=torch.float64)


@torch.no_grad()
def compare(
    original: str, quantized: str, text: str, tokens: int, context: int, device: str | None
) -> dict[str, Any]:
    for folder in (original, quantized):
        if not os.path.isfile(os.path.join(folder, "config.json")):
            raise CompareError(f"{folder} is no model folder with a config.json")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    kbit.transformers.enable()  # for 4-bit experts
    tokenizer = load_tokenizer((original, quantized))
    split_text(tokenizer, text, tokens, context)  # refuses an empty text before the models load
    # The quantized model goes first, since only the other can spill from a GPU to the host.
    models = [load_model(folder, device) for folder in (quantized, original)][::-1]
    configs = [model.config.get_text_config() for model in models]
    for size in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if len({getattr(config, size, None) for config in configs}) > 1:
            raise CompareError(f"{original} and {quantized} differ in {size}: are they one model?")
    context = min(context, getattr(configs[0], "max_position_embeddings", None) or context)
    runs = split_text(tokenizer, text, tokens, max(context, 2))
    if max(map(max, runs)) >= models[0].get_input_embeddings().weight.shape[0]:
        raise CompareError(f"the tokenizer has more tokens than {original}")

    count = sum(len(run) - 1 for run in runs)
    sums = layer_sums = torch.zeros((), dtype=torch.float64)
    with tqdm(total=count, desc="comparing", unit=" tokens", disable=None, leave=False) as progress:
        for run in runs:
            ids = torch.tensor([run])
            a, b = (
                model(input_ids=ids.to(model.device), output_hidden_states=True, use_cache=False)
                for model in models
            )
            sums = sums + sum_over_logits(a.logits[0, :-1], b.logits[0, :-1], ids[0, 1:])
            layer_sums = layer_sums + (len(run) - 1) * mean_layer_errors(
                a.hidden_states or (), b.hidden_states or ()
            )
            progress.update(len(run) - 1)
    means = sums / count
    return {
        "tokens": count,
        "context": context,
        "original_perplexity": float(means[0].exp()),
        "quantized_perplexity": float(means[1].exp()),
        "kl_divergence": float(means[2]),
        "top_token_agreement": float(means[3]),
        "layer_errors": (layer_sums / count).tolist(),
    }
