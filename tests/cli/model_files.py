"""Reads and writes safetensors files and small model folders, independently of kbit."""

import json
import math
import random
import struct
from typing import NamedTuple


class Tensor(NamedTuple):
    type: str
    shape: list
    data: bytes

    def values(self):
        if self.type == "BF16":
            wide = b"".join(b"\0\0" + self.data[i : i + 2] for i in range(0, len(self.data), 2))
            return Tensor("F32", self.shape, wide).values()
        code = {"F32": "f", "F16": "e", "I8": "b", "U8": "B"}[self.type]
        return list(struct.unpack(f"<{math.prod(self.shape)}{code}", self.data))


def f32(shape, values):
    return Tensor("F32", list(shape), struct.pack(f"<{math.prod(shape)}f", *values))


def integers(kind, values, shape=None):
    size = {"I32": 4, "I64": 8}[kind]
    data = b"".join((value % 256**size).to_bytes(size, "little") for value in values)
    return Tensor(kind, shape or [len(values)], data)


def e4m3(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    size = (1 + mantissa / 8) * 2.0 ** (exponent - 7) if exponent else mantissa * 2.0**-9
    return -size if code & 128 else size


def noise(*shape, seed=0):
    generator = random.Random(seed)
    return f32(shape, [generator.gauss(0, 1) for _ in range(math.prod(shape))])


def framed(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def header_of(entries):
    """Lays out (name, type, shape, size) entries in order."""
    header, end = {}, 0
    for name, kind, shape, size in entries:
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    return header


def save(path, tensors, metadata=None):
    header = header_of((name, t.type, t.shape, len(t.data)) for name, t in tensors.items())
    header |= {"__metadata__": metadata} if metadata else {}
    path.write_bytes(framed(header) + b"".join(t.data for t in tensors.values()))
    return path


def read_header(path):
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def load(path):
    """The tensors of a file, or of all files in a folder."""
    if path.is_dir():
        return {k: v for file in path.glob("*.safetensors") for k, v in load(file).items()}
    header, start = read_header(path)
    header.pop("__metadata__", None)
    data = path.read_bytes()[start:]
    return {
        name: Tensor(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def save_model(folder, tensors, config=None, shards=1):
    """Deals the tensors out to the shards in turn, which parts weights from their scales."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}, indent=2))
    if shards == 1:
        save(folder / "model.safetensors", tensors)
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save(folder / file, {k: v for k, v in tensors.items() if weight_map[k] == file})
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder


def save_adapter(folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save(folder / "adapter_model.safetensors", named)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | settings))
    return folder


def factors(path, a, b):
    return {f"{path}.lora_A.weight": noise(*a), f"{path}.lora_B.weight": noise(*b)}


def small_tensors():
    return {
        "model.embed_tokens.weight": noise(10, 64),
        "model.layers.0.mlp.up_proj.weight": noise(12, 64, seed=1),
        "model.layers.0.mlp.up_proj.bias": noise(12),
        "model.layers.1.mlp.up_proj.weight": noise(12, 64, seed=2),
        "model.layers.10.mlp.up_proj.weight": noise(12, 64, seed=3),
    }


def save_large(path, layers, rows, columns):
    """A file of bf16 matrices that are holes but for their first rows, so it takes no time."""
    size = 2 * rows * columns
    entries = [(f"layers.{i}.proj.weight", "BF16", [rows, columns], size) for i in range(layers)]
    header = framed(header_of(entries))
    with path.open("wb") as file:
        file.write(header)
        for layer in range(layers):
            file.seek(len(header) + layer * size)
            file.write(b"\x80\x3f" * columns)
        file.truncate(len(header) + layers * size)
    return path


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def snapshot(folder):
    """Every path below a folder, hidden ones too, with the bytes of each file."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
