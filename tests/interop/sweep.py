"""Holds kbit quantize to transformers' own quantizing, on a small model of each type.

As a program it tries every causal and image-text type, or those named, and prints a tally:
KBIT_BNB=0 python tests/interop/sweep.py build/cli/kbit [TYPE]...
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from peers import load, logits, nf4, quantized_modules, relative_error
from small_models import class_names, class_of, small_configs

SWEPT_TASKS = ["IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"]
MODEL_TYPES = sorted({model_type for task in SWEPT_TASKS for model_type in class_names(task)})
# With plain scales both sides have the same codes. bitsandbytes codes nested ones less exactly on
# the CPU, which moves the logits by 2e-3.
PLAIN_SCALES = nf4(bnb_4bit_use_double_quant=False)
TOLERANCE = 1e-5

SAME = "the same modules and logits"
SAME_MODULES = "the same modules; transformers gives no logits for text alone"
LOADS = "it loads; transformers cannot reload its own quantized model"
NOT_BUILT = "not built small, or not loaded dense"


def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception:  # a model that transformers cannot handle raises errors of every kind
        return None


def exact_logits(model):
    """Without bitsandbytes' repacking for AVX-512, which rounds to bf16 and takes few shapes."""
    for module in quantized_modules(model).values():
        module.support_avx512bf16_for_cpu = False
    torch.manual_seed(0)
    return logits(model, use_cache=False)


def finite_logits(model):
    values = attempt(exact_logits, model)
    return values if values is not None and values.isfinite().all() else None


def save_best(folder, model_type):
    """Prefers a config that runs. Says whether there is any that loads."""
    model_class = class_of(model_type, SWEPT_TASKS)
    best = None
    for config in small_configs(model_type, model_class):
        torch.manual_seed(0)
        model = attempt(model_class, config)
        if model and finite_logits(model.eval()) is not None:
            best = model
            break
        best = best or model
    best.save_pretrained(folder)
    return load(folder)


def reloaded(model, folder):
    model.save_pretrained(folder)
    return load(folder)


def check_type(command, folder, model_type):
    """Gives the verdict, or raises if kbit is at fault."""
    if not attempt(save_best, folder / "dense", model_type):
        return NOT_BUILT
    theirs = attempt(load, folder / "dense", quantization_config=PLAIN_SCALES)
    result = subprocess.run(
        [command, "quantize", folder / "dense", folder / "ours", "--no-nested"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    try:
        ours = load(folder / "ours")
        differing = theirs and quantized_modules(ours).keys() ^ quantized_modules(theirs).keys()
        assert theirs and not differing, sorted(differing or ())[:4]
    except Exception:
        if theirs and attempt(reloaded, theirs, folder / "theirs"):
            raise
        load(folder / "ours")
        return LOADS
    expected = finite_logits(theirs)
    if expected is None:
        return SAME_MODULES
    error = relative_error(exact_logits(ours), expected)
    assert error < TOLERANCE or not expected.any(), error
    return SAME


def verdict_of(check, model_type):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            return model_type, check(Path(folder), model_type), ""
        except Exception as error:
            return model_type, "FAILED", repr(error)[:400]


def tally(check, model_types):
    """Says whether any type failed."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    verdicts = defaultdict(list)
    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        work = pool.imap_unordered(partial(verdict_of, check), model_types or MODEL_TYPES)
        for model_type, verdict, detail in work:
            print(f"{model_type}: {verdict} {detail}", flush=True)
            verdicts[verdict].append(model_type)
    for verdict, names in verdicts.items():
        print(f"\n{len(names)}: {verdict}\n{' '.join(sorted(names))}")
    return "FAILED" in verdicts


if __name__ == "__main__":
    sys.exit(tally(partial(check_type, sys.argv[1]), sys.argv[2:]))
