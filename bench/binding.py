"""libkbit for the benchmarks, on PyTorch tensors. The structs are read from the public headers.

KBIT_LIBRARY names the library; by default it is the one in build/. Only kbit's own kernels run,
and never the vendor route.
"""

import ctypes
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
SCALARS: dict[str, Any] = {
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "uint32_t": ctypes.c_uint32,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "kbit_stream": ctypes.c_void_p,
    "kbit_log_fn": ctypes.c_void_p,
}
DTYPES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
NF4 = 1
ADAM = 1
CONSTANT_WEIGHTS = 2
CONTEXT_NO_VENDOR = 4


def _read_structs() -> dict[str, Any]:
    headers = (path for path in (ROOT / "include/kbit").glob("*.h") if path.name != "plugin.h")
    source = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in headers), flags=re.S)
    structs = {}
    for name, body in re.findall(r"typedef struct kbit_(\w+) \{([^(]*?)\} kbit_\1;", source):
        fields = []
        for declaration in body.split(";")[:-1]:
            if "*" in declaration:
                fields.append((declaration.rpartition("*")[2], ctypes.c_void_p))
            else:
                kind, names = declaration.split(maxsplit=1)
                scalar = SCALARS.get(kind, ctypes.c_int32)
                fields += [(field.strip(), scalar) for field in names.split(",")]
        structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return structs


STRUCTS = _read_structs()
library = ctypes.CDLL(os.environ.get("KBIT_LIBRARY", str(ROOT / "build/core/libkbit.so")))
library.kbit_last_error.restype = ctypes.c_char_p


def check(status: int) -> None:
    if status:
        raise RuntimeError(library.kbit_last_error().decode())


def require_plain_bitsandbytes() -> None:
    adaptor = sys.modules.get("kbit.bnb")
    if adaptor and adaptor.status.devices:
        sys.exit("bitsandbytes runs on kbit in this Python, so it is no peer; set KBIT_BNB=0")


def struct(name: str, **fields: object) -> Any:
    """A kbit_<name>. Tensors and structs become pointers, and live as long as it does."""
    result = STRUCTS[name]()
    result.referents = fields
    if hasattr(result, "struct_size"):
        result.struct_size = ctypes.sizeof(result)
    for field, value in fields.items():
        if not hasattr(result, field):
            raise AttributeError(f"kbit_{name} has no field {field}")
        if isinstance(value, torch.Tensor):
            value = value.data_ptr()
        elif isinstance(value, torch.dtype):
            value = DTYPES[value]
        elif isinstance(value, ctypes.Structure | ctypes.Array):
            value = ctypes.addressof(value)
        setattr(result, field, value)
    return result


class Op:
    """One prepared call. On a GPU it has workspace, and runs on PyTorch's current stream."""

    def __init__(self, device: "Device", name: str, args: Any, options: Any) -> None:
        self.on_gpu = device.on_gpu
        self.options = options
        self.function = getattr(library, f"kbit_{name}")
        self.arguments = (device.handle, ctypes.byref(args), ctypes.byref(options))
        query = getattr(library, f"kbit_{name}_query")
        plan = struct("plan")
        check(query(*self.arguments, ctypes.byref(plan)))
        if self.on_gpu and plan.workspace_bytes:
            self.workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
            options.workspace = self.workspace.data_ptr()
            options.workspace_bytes = plan.workspace_bytes
            check(query(*self.arguments, ctypes.byref(plan)))
        self.kernel = ctypes.string_at(plan.kernel).decode()

    def __call__(self) -> None:
        if self.on_gpu:
            self.options.stream = torch.cuda.current_stream().cuda_stream
        check(self.function(*self.arguments))


class Device:
    def __init__(self, spec: str, kernels: str | None = None, plugins: str | None = None) -> None:
        texts = {"kernels": kernels, "plugin_path": plugins}
        buffers = {key: ctypes.create_string_buffer(t.encode()) for key, t in texts.items() if t}
        options = struct("context_options", flags=CONTEXT_NO_VENDOR, **buffers)
        context = ctypes.c_void_p()
        self.handle = ctypes.c_void_p()
        check(library.kbit_context_create(ctypes.byref(options), ctypes.byref(context)))
        check(library.kbit_device_open(context, spec.encode(), ctypes.byref(self.handle)))
        info = struct("device_info")
        check(library.kbit_device_get_info(self.handle, ctypes.byref(info)))
        self.name = ctypes.string_at(info.name).decode()
        self.on_gpu = ctypes.string_at(info.backend) != b"cpu"
        tiers = ctypes.cast(info.tiers, ctypes.POINTER(ctypes.c_char_p))
        self.tiers: list[str] = [tiers[i].decode() for i in range(info.tier_count)]

    def op(self, name: str, threads: int = 0, flags: int = 0, **args: object) -> Op:
        options = struct("exec", num_threads=threads, flags=flags)
        return Op(self, name, struct(f"{name}_args", **args), options)
