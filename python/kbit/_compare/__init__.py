"""Measures what quantizing cost: runs two causal language models on the same text."""

import argparse
import codecs
import contextlib
import json
import math
import sys
from importlib import resources
from typing import Any

from kbit import _hub
from kbit._command import fail

BAR_COLUMNS = 50
# No tokenizer averages more, so a large file need not be read to its end.
MOST_BYTES_PER_TOKEN = 64


def at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of at least 2")
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m kbit compare", description=__doc__)
    add = parser.add_argument
    add("original", metavar="ORIGINAL", help="a model's folder or hub name")
    add("quantized", metavar="QUANTIZED", help="the same model, quantized")
    add(
        "--text", metavar="FILE", help="plain text like that of your task (default: a short sample)"
    )
    add(
        "--tokens",
        metavar="N",
        type=at_least_two,
        default=16384,
        help="use at most that much of the text (default %(default)s)",
    )
    add(
        "--context",
        metavar="N",
        type=at_least_two,
        default=512,
        help="tokens in each run of the models (default %(default)s)",
    )
    add(
        "--device",
        help="PyTorch's name for it, such as cpu or cuda:1 (default: the GPUs, if there are any)",
    )
    add("--json", action="store_true", help="print one JSON object")
    return parser.parse_args(arguments)


def read_text(path: str | None, tokens: int) -> str:
    if path is None:
        return (resources.files(__name__) / "sample.txt").read_text(encoding="utf-8")
    limit = min(tokens * MOST_BYTES_PER_TOKEN, 1 << 30)
    with open(path, "rb") as file:
        data = file.read(limit)
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < limit)
    except UnicodeDecodeError as error:
        fail(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8")
    return text.replace("\r\n", "\n")


def print_report(report: dict[str, Any]) -> None:
    before, after = report["original_perplexity"], report["quantized_perplexity"]
    print(f"Tokens:         {report['tokens']:,}, in runs of up to {report['context']}")
    print(f"Perplexity:     {before:.3f} -> {after:.3f} ({after / before - 1:+.1%})")
    print(f"KL divergence:  {report['kl_divergence']:.4f} nats for each token")
    print(f"Same top token: {report['top_token_agreement']:.1%}")
    errors = report["layer_errors"]
    if errors:
        print("\nRelative error of the hidden state after each layer:")
    for layer, error in enumerate(errors):
        bar = "#" * round(BAR_COLUMNS * error / (max(errors) or 1))
        print(f"{layer:4} {error:7.2%} {bar}".rstrip())


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    try:
        text = read_text(options.text, options.tokens)
    except OSError as error:
        fail(f"cannot read {options.text}: {error.strerror}")
    try:
        from kbit._compare import measure
    except ModuleNotFoundError as error:
        fail(f"compare needs {error.name}: pip install torch transformers accelerate bitsandbytes")
    names = (options.original, options.quantized)
    original, quantized = (_hub.fetch(name) if _hub.is_hub_name(name) else name for name in names)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # libraries print lines of their own
            report = measure.compare(
                original, quantized, text, options.tokens, options.context, options.device
            )
    except measure.CompareError as error:
        fail(error)
    if not all(map(math.isfinite, [*report["layer_errors"], report["kl_divergence"]])):
        fail("the models' outputs hold a NaN or an infinity")
    if options.json:
        print(json.dumps({"original": names[0], "quantized": names[1]} | report, indent=2))
        return 0
    print_report(report)
    if options.text is None:
        print("\nThe sample is short, so these figures are rough: give your own with --text FILE.")
    return 0
