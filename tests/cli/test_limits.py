"""What a model past the limits costs to refuse, and how cost grows with a model within them.

Memory is always checked. Times are printed, and checked only with KBIT_TEST_TIMES=1.
"""

import functools
import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest
from model_files import framed, header_of, save_large

MB = 10**6
MOST_TENSORS, MOST_VALUES, MOST_SHARDS, MOST_HEADER_BYTES = 2**19, 2**18, 2**14, 2**26
INDEX = "model.safetensors.index.json"
CHECK_TIMES = bool(os.environ.get("KBIT_TEST_TIMES"))
EMPTY = b'{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'

# A child's peak starts at that of its parent, so the parent must be smaller than pytest.
METER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, used = os.wait4(child, 0)
print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
"""


class Cost(NamedTuple):
    seconds: float
    memory: int
    error: str

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.memory // MB} MB"


@pytest.fixture
def measure(kbit, without_asan):
    def run(*arguments, status=0):
        command = [sys.executable, "-S", "-c", METER, kbit.path, *arguments]
        env = kbit.environment({"KBIT_BACKEND": "cpu", "KBIT_NUM_THREADS": 1})
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        code, seconds, memory = result.stdout.split()
        assert int(code) == status, result.stderr
        return Cost(float(seconds), int(memory), result.stderr)

    return run


def members(count, value=EMPTY, stem=b"t"):
    return b",".join(b'"%s%d":%s' % (stem, i, value) for i in range(count))


def header(*parts):
    return framed(b"{" + b",".join(parts) + b"}")


def one_file(*parts):
    return {"model.safetensors": header(*parts)}


def index_of(*shards):
    """Every entry names the tensor t0, which JSON allows."""
    return b'{"weight_map":{%s}}' % b",".join(b'"t0":"%s"' % name.encode() for name in shards)


@functools.cache
def nearly_full():
    return members(MOST_TENSORS - 1, stem=b"x" * 68)


def everything_at_once(last_shard):
    """The most memory that each file can hold on to, before the last shard passes a limit."""
    metadata = b'"__metadata__":{' + members(MOST_VALUES - 2, b'""', b"x" * 18) + b"}"
    return {
        "config.json": b'{"a":[' + b"{}," * (MOST_VALUES // 2 - 4) + b"0]}",
        INDEX: index_of("a", "b", "c").ljust(MOST_HEADER_BYTES),
        "a": header(metadata),
        "b": header(nearly_full()),
        "c": header(last_shard.ljust(MOST_HEADER_BYTES - len(metadata) - 100)),
    }


def three_large_headers():
    return {INDEX: index_of(*"abc")} | dict.fromkeys("abc", header(b" " * (MOST_HEADER_BYTES - 2)))


PAST_LIMITS = {
    "header": ("the limit is 64 MiB", lambda: one_file(b" " * MOST_HEADER_BYTES)),
    "index": ("the limit is 64 MiB", lambda: {INDEX: bytes(MOST_HEADER_BYTES + 1)}),
    "config": ("the limit is 8 MiB", lambda: {"config.json": bytes(2**23 + 1)}),
    "values": ("262144 items", lambda: {"config.json": b"[" + b"0," * MOST_VALUES + b"0]"}),
    "nesting": ("64 levels", lambda: one_file(b'"t":' + b"[" * (MOST_HEADER_BYTES - 10))),
    "tensors": ("524288 entries", lambda: one_file(nearly_full(), members(2))),
    "shards": ("16384 shards", lambda: {INDEX: index_of(*map(str, range(MOST_SHARDS + 1)))}),
    "headers": ("128 MiB of headers", three_large_headers),
    "everything": ("more than 524288 tensors", lambda: everything_at_once(members(2))),
}


def cost_of_inspecting(measure, folder, files, status):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    cost = measure("inspect", folder, status=status)
    for name in files:
        (folder / name).unlink()
    return cost


@pytest.mark.parametrize("case", PAST_LIMITS)
def test_a_refusal_is_cheap(measure, tmp_path, case):
    message, make_files = PAST_LIMITS[case]
    cost = cost_of_inspecting(measure, tmp_path, make_files(), status=1)
    print(case, cost)
    assert message in cost.error
    assert cost.memory <= 256 * MB
    assert cost.seconds <= 1 or not CHECK_TIMES


def test_a_model_at_every_limit_fits_in_memory(measure, tmp_path):
    files = everything_at_once(members(1))
    cost = cost_of_inspecting(measure, tmp_path, files, status=0)
    print("at every limit:", cost)
    assert cost.memory <= 256 * MB


def costs_of_commands(measure, folder, layers, side):
    large, small, back = (folder / name for name in ("large", "small", "back"))
    save_large(large, layers, side, side)
    costs = {
        "quantize": measure("quantize", large, small),
        "dequantize": measure("dequantize", small, back),
        "inspect": measure("inspect", small, "--against", large),
    }
    for path in (large, small, back):
        path.unlink()
    return costs


def ten_times_larger(measure, folder, layers, side):
    small = costs_of_commands(measure, folder, layers, side)
    large = costs_of_commands(measure, folder, 10 * layers, side)
    for command, cost in small.items():
        print(f"{command}: {cost}; ten times larger: {large[command]}")
        yield cost, large[command]


@pytest.mark.parametrize(("layers", "side", "bytes_per_layer"), [(2, 2048, 0), (300, 32, 3000)])
def test_growth_of_memory(measure, monkeypatch, tmp_path, layers, side, bytes_per_layer):
    """Only the list of names grows with the model."""
    # Where glibc may move this threshold, the peak varies by 8 MB from run to run.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))
    for small, large in ten_times_larger(measure, tmp_path, layers, side):
        assert large.memory <= small.memory + 4 * MB + 9 * layers * bytes_per_layer


def save_holes(folder, config, entries):
    """A model of zeros that takes no room."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(framed(header_of(entries)))
        file.truncate(file.tell() + sum(size for *_, size in entries))
    return folder


def test_stacked_experts_are_held_one_at_a_time(measure, tmp_path):
    experts, side = 32, 1024
    entries = [
        (f"model.layers.0.mlp.experts.{name}", "BF16", [experts, side, n], 2 * experts * side * n)
        for name, n in [("gate_up_proj", 2 * side), ("down_proj", side)]
    ]
    source = save_holes(tmp_path / "dense", {"model_type": "gpt_oss"}, entries)
    cost = measure("quantize", source, tmp_path / "nf4", "--experts")
    print("experts:", cost)
    assert cost.memory < entries[0][3] / 2


def test_a_packed_source_is_held_one_module_at_a_time(measure, tmp_path):
    layers, side = 32, 2048
    entries = [
        (f"model.layers.{i}.mlp.up_proj.{name}", kind, [n, n], size * n * n)
        for i in range(layers)
        for name, kind, n, size in [
            ("weight", "F8_E4M3", side, 1),
            ("weight_scale_inv", "F32", 16, 4),
        ]
    ]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "llama", "dtype": "bfloat16", "quantization_config": settings}
    cost = measure("quantize", save_holes(tmp_path / "fp8", config, entries), tmp_path / "nf4")
    print("FP8:", cost)
    assert cost.memory < layers * side * side / 2


if CHECK_TIMES:

    @pytest.mark.parametrize(("layers", "side"), [(16, 2048), (3000, 32)])
    def test_growth_of_time(measure, tmp_path, layers, side):
        for small, large in ten_times_larger(measure, tmp_path, layers, side):
            assert large.seconds <= 15 * small.seconds
