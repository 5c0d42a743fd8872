"""Tokens a second through generate, and the time of a QLoRA step, on Llama-3-8B's shape.

Each contender has a process of its own, since kbit is on or off for a whole process. All of them
set up first, and then take turns. Each figure is a median. The weights are random.

The task "greedy" compares a real model's tokens from the graph with those of the eager loop.
"""

import argparse
import atexit
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

Work = Callable[[], object]
PROMPT, NEW_TOKENS = 128, 256
# The shapes that the steps cycle through. Only one that repeats is replayed from graphs.
BATCHES = {
    "504 and 520 tokens in turn": [(1, 504), (1, 520)],
    "512 tokens": [(1, 512)],
    "8,192 tokens": [(4, 2048)],
}


class Contender(NamedTuple):
    level: str
    """One of bf16, bitsandbytes, drop-in and extended."""
    options: dict[str, Any] = {}
    """Of generate."""
    activations: str = "float"


STATIC = {"cache_implementation": "static"}
DECODERS = {
    "bitsandbytes": Contender("bitsandbytes"),
    "bf16, compiled": Contender("bf16", STATIC),
    "kbit": Contender("extended", STATIC),
    "kbit, compiled": Contender("extended", {**STATIC, "compile_config": True}),
}
TRAINERS = {
    "bitsandbytes": Contender("bitsandbytes"),
    "kbit, drop-in": Contender("drop-in"),
    "kbit": Contender("extended"),
    "kbit, int8 activations": Contender("extended", activations="int8"),
}
UNDER_UNSLOTH = {
    "unsloth": Contender("bitsandbytes"),
    "kbit": Contender("extended"),
    "kbit, int8 activations": Contender("extended", activations="int8"),
}
UNSLOTH_BATCHES = {"8,192 tokens under unsloth": [(4, 2048)]}
QUESTIONS = [
    "What is gravity?",
    "Write a short story about a lighthouse.",
    "Explain how a hash table works.",
    "Give a recipe for pancakes.",
]


def llama(quantized: bool, layers: int, vocabulary: int, scale: int) -> Any:
    """Built a layer at a time on the device, so that the dense weights never exist together."""
    import bitsandbytes as bnb
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.LlamaConfig(
        hidden_size=4096 // scale,
        intermediate_size=14336 // scale,
        num_hidden_layers=max(layers // scale, 2),
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=vocabulary // scale,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for name, module in list(model.named_modules()):
        if not hasattr(module, "weight"):
            continue
        weight = module.to_empty(device=device).weight.data
        weight.normal_(std=0.02) if weight.dim() == 2 else weight.fill_(1)
        if quantized and name.endswith("_proj"):
            layer = bnb.nn.LinearNF4(*weight.shape[::-1], False, torch.bfloat16, device="meta")
            layer.weight = bnb.nn.Params4bit(weight, quant_type="nf4", module=layer)
            model.set_submodule(name, layer.to(device))
            del module.weight
    model.is_loaded_in_4bit = quantized
    return model.eval()


def decoding(contender: Contender, scale: int) -> dict[str, Work]:
    import torch
    import transformers

    model = llama(contender.level != "bf16", 32, 128256, scale)
    prompt = torch.randint(100, (1, PROMPT // scale), device=model.device)
    options = {"max_new_tokens": NEW_TOKENS // scale, "min_new_tokens": NEW_TOKENS // scale}
    options |= contender.options
    if "compile_config" in options:
        options["compile_config"] = transformers.CompileConfig()
    return {"generate": lambda: model.generate(prompt, pad_token_id=0, **options)}


def steps(model: Any, batches: dict[str, list[tuple[int, int]]], scale: int) -> dict[str, Work]:
    """Each gives its loss."""
    import bitsandbytes as bnb
    import torch

    optimizer = bnb.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad])
    generator = torch.Generator().manual_seed(0)

    def step_on(shapes: list[tuple[int, int]]) -> Work:
        sizes = ((rows, length // scale) for rows, length in shapes)
        drawn = [torch.randint(100, size, generator=generator).to(model.device) for size in sizes]
        turns = itertools.cycle(drawn)

        def step() -> object:
            batch = next(turns)
            with torch.autocast(model.device.type, torch.bfloat16):
                loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    return {name: step_on(shapes) for name, shapes in batches.items()}


def training(contender: Contender, scale: int) -> dict[str, Work]:
    import peft

    model = llama(True, 8, 8192, scale)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    return steps(model, BATCHES, scale)


def save_with_tokenizer(model: Any, folder: str) -> None:
    import tokenizers
    import transformers

    model.save_pretrained(folder)
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    words = [*special.values(), *(f"w{i}" for i in range(len(special), model.config.vocab_size))]
    table = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(table)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )


def training_under_unsloth(contender: Contender, scale: int) -> dict[str, Work]:
    """With unsloth's defaults. It loads only folders, and compiles into the current one."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    os.chdir(folder.name)
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    loader = importlib.import_module("unsloth").FastLanguageModel
    import torch

    if contender.level == "extended":
        import kbit.transformers

        if reason := kbit.transformers.status()["unsloth_lora"]:
            sys.exit(f"unsloth_lora is not in force, as {reason}")
    save_with_tokenizer(llama(False, 8, 49152, scale), "llama")
    torch.cuda.empty_cache()
    model, _ = loader.from_pretrained("llama", max_seq_length=2048, load_in_4bit=True)
    model = loader.get_peft_model(model, r=16, lora_alpha=16, random_state=0)
    loader.for_training(model)
    return steps(model, UNSLOTH_BATCHES, scale)


class Task(NamedTuple):
    prepare: Callable[[Contender, int], dict[str, Work]]
    contenders: dict[str, Contender]
    works: Iterable[str]


TASKS = {
    "decode": Task(decoding, DECODERS, ["generate"]),
    "qlora": Task(training, TRAINERS, BATCHES),
    "unsloth": Task(training_under_unsloth, UNDER_UNSLOTH, UNSLOTH_BATCHES),
}


def compare_greedy_tokens(name: str, count: int) -> None:
    """Where the loops first part, `gap` is how far apart the eager one has the two tokens."""
    import kbit.transformers
    import torch

    kbit.transformers.enable()
    import transformers

    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = {**prompt.to(model.device), **options}
        eager = model.generate(**prompt, return_dict_in_generate=True, output_logits=True)
        ours, theirs = model.generate(**prompt, **STATIC)[0, -count:], eager.sequences[0, -count:]
        same = int((ours == theirs).cumprod(0).sum())
        row: dict[str, object] = {"question": question, "same_tokens": same, "of": count}
        if same < count:
            logits = eager.logits[same][0]
            row.update(
                logit=float(logits[theirs[same]]),
                gap=float(logits[theirs[same]] - logits[ours[same]]),
            )
        print(json.dumps(row), flush=True)


def serve(task: str, name: str, scale: int) -> None:
    """Runs the work that each line of the input names, and answers with its figures."""
    prepare, contenders, _ = TASKS[task]
    # Libraries print too.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    compiles = task == "unsloth" or "compile_config" in contenders[name].options
    if contenders[name].level == "extended" and not compiles:
        # As on a machine without Triton.
        sys.modules["triton"] = None  # type: ignore[assignment]
    import torch

    works, has_gpu = prepare(contenders[name], scale), torch.cuda.is_available()
    wait = torch.cuda.synchronize if has_gpu else int
    for line in sys.stdin:
        wait()
        if has_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        result: Any = works[line.strip()]()
        wait()
        answer = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**20
        loss = None if result.dim() else float(result)
        print(json.dumps([*answer, loss]), file=answers, flush=True)


class Worker:
    def __init__(self, task: str, name: str, scale: int) -> None:
        level, _, activations = TASKS[task].contenders[name]
        switches = {
            "KBIT_BNB": str(int(level in ("drop-in", "extended"))),
            "KBIT_TRANSFORMERS": str(int(level == "extended")),
            "KBIT_ACTIVATIONS": activations,
        }
        command = [sys.executable, __file__, task, "--serve", name, "--scale", str(scale)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process: Any = subprocess.Popen(command, env=os.environ | switches, **pipes)

    def run(self, work: str) -> list[Any]:
        """Seconds, the peak of memory in MiB, and a step's loss."""
        print(work, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            sys.exit(f"{' '.join(self.process.args[2:5])} failed")
        return json.loads(answer)


def race(workers: dict[str, Worker], work: str, rounds: int, scale: int) -> list[dict[str, Any]]:
    """The set-up is what the first two rounds take more than the others."""
    runs = [[worker.run(work) for worker in workers.values()] for _ in range(rounds + 2)]
    results = []
    for name, (first, second, *rest) in zip(workers, zip(*runs, strict=True), strict=True):
        seconds = statistics.median(run[0] for run in rest)
        setup = first[0] + second[0] - 2 * seconds
        figures = {"ms": seconds * 1e3, "setup_s": setup, "peak_mib": rest[-1][1]}
        if work == "generate":
            figures["tokens_per_s"] = NEW_TOKENS // scale / seconds
        figures = {key: round(value, 1) for key, value in figures.items()}
        if rest[-1][2] is not None:
            figures["loss"] = round(rest[-1][2], 4)
        results.append({"work": work, "name": name} | figures)
        print(json.dumps(results[-1]), flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "greedy"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for greedy")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=int, default=1, help="divides the sizes: 32 is a trial")
    parser.add_argument("--json", type=Path, help="a file for plot_models.py")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    task, scale = options.task, options.scale
    if options.serve:
        return serve(task, options.serve, scale)
    if task == "greedy":
        return compare_greedy_tokens(options.model, NEW_TOKENS // scale)
    _, contenders, works = TASKS[task]
    workers = {name: Worker(task, name, scale) for name in contenders}
    results = [row for work in works for row in race(workers, work, options.rounds, scale)]
    for worker in workers.values():
        worker.process.communicate()
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
