"""ggml's IQ4_NL product as a peer for cpu.py, through a shared libggml-cpu."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any

import torch

TYPE_F32 = 0
TYPE_IQ4_NL = 20
CONTEXT_BYTES = 1 << 20
DISTINCT_ROWS = 64  # its quantizer is slow, and the product's time does not depend on the values


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """Copies of one matrix, in ggml's repacked layout where the build has one."""

    def __init__(self, library: str, weight: torch.Tensor, copies: int, threads: int) -> None:
        self.library = ctypes.CDLL(library)
        self.backend = self.call("ggml_backend_cpu_init")
        self.call("ggml_backend_cpu_set_n_threads", self.backend, threads)
        n, self.k = weight.shape
        rows = weight[:DISTINCT_ROWS].float()
        row_bytes = self.call("ggml_row_size", TYPE_IQ4_NL, c_int64(self.k)).value
        blocks = torch.empty(DISTINCT_ROWS, row_bytes, dtype=torch.uint8)
        sizes = map(c_int64, (0, DISTINCT_ROWS, self.k))
        self.call("ggml_quantize_chunk", TYPE_IQ4_NL, rows, blocks, *sizes, None)
        blocks = blocks.repeat(n // DISTINCT_ROWS, 1)

        context = self.new_context()
        self.weights = [self.new_matrix(context, TYPE_IQ4_NL, n) for _ in range(copies)]
        self.call("ggml_backend_alloc_ctx_tensors_from_buft", context, self.best_buffer_type())
        for matrix in self.weights:
            self.upload(matrix, blocks)

    def call(self, name: str, *args: Any) -> c_void_p:
        function = getattr(self.library, name)
        function.restype = c_void_p
        return c_void_p(
            function(*(c_void_p(a.data_ptr()) if torch.is_tensor(a) else a for a in args))
        )

    def new_context(self) -> c_void_p:
        return self.call("ggml_init", InitParams(CONTEXT_BYTES, None, True))

    def new_matrix(self, context: c_void_p, ggml_type: int, rows: int) -> c_void_p:
        return self.call(
            "ggml_new_tensor_2d", context, c_int(ggml_type), *map(c_int64, (self.k, rows))
        )

    def upload(self, matrix: c_void_p, values: torch.Tensor) -> None:
        self.call("ggml_backend_tensor_set", matrix, values, c_size_t(0), c_size_t(values.nbytes))

    def best_buffer_type(self) -> c_void_p:
        registry = self.call("ggml_backend_cpu_reg")
        address = self.call(
            "ggml_backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
        )
        list_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value or 0)
        types = list_types(self.call("ggml_backend_reg_dev_get", registry, c_size_t(0)))
        index = 0
        while types[index]:
            name = self.call("ggml_backend_buft_name", c_void_p(types[index]))
            if ctypes.cast(name, c_char_p).value == b"CPU_REPACK":
                return c_void_p(types[index])
            index += 1
        return self.call("ggml_backend_cpu_buffer_type")

    def products(self, x: torch.Tensor) -> list[Callable[[], object]]:
        """One call for each copy of the weights."""
        context = self.new_context()
        activations = self.new_matrix(context, TYPE_F32, len(x))
        graphs = []
        for matrix in self.weights:
            graphs.append(self.call("ggml_new_graph_custom", context, c_size_t(4), False))
            result = self.call("ggml_mul_mat", context, matrix, activations)
            self.call("ggml_build_forward_expand", graphs[-1], result)
        self.call("ggml_backend_alloc_ctx_tensors", context, self.backend)
        self.upload(activations, x.float())
        return [partial(self.call, "ggml_backend_graph_compute", self.backend, g) for g in graphs]
