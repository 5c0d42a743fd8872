"""Loads the experts of a 4-bit model, one matrix at a time, before transformers loads the rest.

transformers' converters would hold a dense stack twice, and do not tell which expert a tensor is.
"""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

import kbit
from kbit._frameworks.pytorch import place_of
from kbit.torch._expert_weight import quantize_finite
from kbit.torch._experts import dense_experts, install, unknown_experts
from kbit.transformers._moe import modules
from kbit.transformers._moe.joined import JoinedWeight4, can_join
from kbit.transformers._moe.sources import Checkpoint, Source, find_sources, matrix_shape

BLOCK_SIZE = 64
_GIB = 1 << 30
_log = logging.getLogger("kbit")


def _decoded(piece: Tensor | kbit.Weight4) -> Tensor:
    return kbit.dequantize4(piece, "float32") if isinstance(piece, kbit.Weight4) else piece


class _Loader:
    def __init__(self, model: Any, checkpoint: Checkpoint, load_config: Any, index: Any) -> None:
        self.model, self.checkpoint, self.load_config, self.index = (
            model,
            checkpoint,
            load_config,
            index,
        )
        self.quantizer = load_config.hf_quantizer
        self.options = self.quantizer.quantization_config
        self.loaded: set[str] = set()
        self.left_dense: dict[str, list[str]] = defaultdict(list)
        """By reason."""

    def device(self, name: str) -> torch.device:
        return torch.device(get_device(self.load_config.device_map, name, valid_torch_device=True))

    def reason_to_stay_dense(self, path: str, sources: list[Source]) -> str | None:
        """For experts that are stored dense. It is empty if nobody asked for 4-bit experts."""
        if not hasattr(self.quantizer, "dense_layers"):
            return ""
        if self.quantizer.pre_quantized:
            return "the checkpoint stores them so; `kbit quantize --experts` writes 4-bit ones"
        if path in self.quantizer.dense_layers:
            return self.quantizer.dense_layers[path]
        for source in sources:
            shape = matrix_shape(source.experts, source.projection, source.pieces)
            if prod(shape) % BLOCK_SIZE:
                return f"matrices of {list(shape)} do not fill whole blocks of {BLOCK_SIZE}"
        return self.reason_against_device(path)

    def reason_against_device(self, path: str) -> str | None:
        try:
            place_of(torch.empty(0, device=self.device(path + ".down_proj")).device)
        except kbit.Error as error:
            return str(error)
        return None

    def quantize(self, path: str, source: Source, matrices: Any) -> Iterator[kbit.Weight4]:
        device = self.device(f"{path}.{source.projection}")
        dtype = getattr(source.experts, source.projection).dtype
        type, nested = self.options.bnb_4bit_quant_type, self.options.bnb_4bit_use_double_quant
        for name, matrix in matrices:
            yield quantize_finite(name, matrix.to(device, dtype), type, BLOCK_SIZE, nested)

    def join(self, path: str, source: Source, pieces: list[Any]) -> JoinedWeight4:
        name = f"{path}.{source.projection}"
        storage = self.options.bnb_4bit_quant_storage
        weight = JoinedWeight4(pieces, source.count, self.device(name), storage)
        weight.compute_dtype = self.options.bnb_4bit_compute_dtype
        self.loaded.update(f"{name}.{part}" for part in weight.state_dict())
        if get_device(self.load_config.device_map, name) == "disk":
            folder = self.load_config.disk_offload_folder
            self.index = offload_weight(weight.codes.data, name + ".codes", folder, self.index)
        return weight

    def install(self, experts: nn.Module, weights: dict[str, JoinedWeight4]) -> None:
        install(experts, weights)
        for module in (experts, *weights.values()):
            module._is_hf_initialized = True

    def quantize_layer(self, path: str, sources: list[Source], read: Callable[..., Any]) -> None:
        weights = {
            source.projection: self.join(
                path, source, list(self.quantize(path, source, read(source)))
            )
            for source in sources
        }
        self.install(sources[0].experts, weights)

    def load_4bit_layer(self, path: str, sources: list[Source]) -> None:
        stacks = {source: [piece for _, piece in source.matrices()] for source in sources}
        reason = self.reason_against_device(path)
        if not all(map(can_join, stacks.values())):
            reason = "the checkpoint stores a layer's experts in layouts that do not join"
        if not reason:
            weights = {s.projection: self.join(path, s, pieces) for s, pieces in stacks.items()}
            self.install(sources[0].experts, weights)
            return
        self.left_dense[reason].append(path)
        for source, pieces in stacks.items():
            name = f"{path}.{source.projection}"
            dense = torch.cat(
                [_decoded(p).to(self.checkpoint.expected[name].dtype) for p in pieces]
            )
            dense = dense.unflatten(0, (source.count, -1))
            self.checkpoint.tensors[name] = (
                dense.mT.contiguous() if source.experts.is_transposed else dense
            )

    def load_layer(self, path: str, sources: list[Source]) -> bool:
        """False if the layer is to be quantized once transformers has assembled it."""
        keys = [key for source in sources for key in source.keys]
        has_keys = all(source.keys for source in sources)
        if has_keys and any(map(self.checkpoint.is_4bit, keys)):
            self.load_4bit_layer(path, sources)
        elif (reason := self.reason_to_stay_dense(path, sources)) is not None:
            self.left_dense[reason].append(path)
            return True
        elif has_keys:
            self.quantize_layer(path, sources, Source.matrices)
        else:
            return False
        for key in keys:
            self.checkpoint.drop(key)
        return True

    def decode_routers(self) -> None:
        """transformers 4 had them as linear layers, and so stored them in 4 bits."""
        for key in [key for key in self.checkpoint.tensors if modules.STATE in key]:
            key = key.partition(modules.STATE)[0]
            name = self.checkpoint.name_in_model(key)
            param = self.checkpoint.expected.get(name)
            if param is not None and type(self.model.get_parameter_or_buffer(name)) is nn.Parameter:
                dense = _decoded(self.checkpoint.read_module(key, tuple(param.shape)))
                self.checkpoint.drop(key)
                self.checkpoint.tensors[key] = dense.to(param.dtype)

    def cast_the_rest(self) -> None:
        """From a 4-bit checkpoint, transformers leaves some dense weights in their stored type."""
        planned = [
            re.compile(glob.replace("*", ".*")) for glob in self.load_config.dtype_plan or ()
        ]
        for name, param in self.model.named_parameters():
            is_dense = type(param) is nn.Parameter and param.is_floating_point()
            if is_dense and not any(pattern.search(name) for pattern in planned):
                param.data = param.data.to(self.checkpoint.expected[name].dtype)

    def report(self) -> None:
        for reason, paths in self.left_dense.items():
            size = sum(
                p.nbytes for path in paths for p in self.model.get_submodule(path).parameters()
            )
            if reason:
                names = paths[0] + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
                _log.warning("kbit: left %s dense (%.2f GiB): %s", names, size / _GIB, reason)


def _assembled(source: Source) -> Iterator[tuple[str, Tensor]]:
    for expert, matrix in enumerate(getattr(source.experts, source.projection).detach()):
        for piece in (matrix.T if source.experts.is_transposed else matrix).chunk(source.pieces):
            yield f"expert {expert} of {source.projection}", piece


class _Unread:
    """Stands for safetensors' slice, which would hold a tensor twice while it reads it."""

    def __init__(self, file: Any, key: str) -> None:
        self.file, self.key = file, key

    def get_shape(self) -> list[int]:
        return self.file.get_slice(self.key).get_shape()

    def get_dtype(self) -> str:
        return self.file.get_slice(self.key).get_dtype()

    def __getitem__(self, index: Any) -> Tensor:
        return self.file.get_tensor(self.key)[index]


@contextlib.contextmanager
def _unmapped(files: list[str], tensors: dict[str, Any]) -> Iterator[None]:
    """Pages of a mapped file would stay in the process's memory once they had been read."""
    with contextlib.ExitStack() as stack:
        for path in files:
            if str(path).endswith(".safetensors"):
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
                for key in file.keys():  # noqa: SIM118
                    if key in tensors and not isinstance(tensors[key], Tensor):
                        tensors[key] = _Unread(file, key)
        yield


def _refuse_state_dict_layout(keys: Any) -> None:
    for key in keys:
        if key.endswith(".down_proj.absmax_bits"):
            raise kbit.ArgumentError(
                f"{key} is from the state dict of a model with 4-bit experts. Give it to "
                "load_state_dict of a model with the same quantization, and use save_pretrained"
            )


def wrap_load(original: Callable[..., Any]) -> Callable[..., Any]:
    def load(model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any = None) -> Any:
        _refuse_state_dict_layout(state_dict)
        quantizer = load_config.hf_quantizer
        # The model has its quantizer when it is an adapter that is being loaded.
        is_ours = isinstance(quantizer, Bnb4BitHfQuantizer) and not hasattr(model, "hf_quantizer")
        if is_ours and hasattr(quantizer, "dense_layers") and (unknown := unknown_experts(model)):
            _log.warning(
                "kbit: left %s and its like dense (%.2f GiB): "
                "they are outside transformers' experts interface",
                next(iter(unknown)),
                sum(unknown.values()) / 1024,
            )
        if not is_ours or not (layers := dense_experts(model)):
            return original(model, state_dict, load_config, disk_offload_index)

        checkpoint = Checkpoint(model, state_dict, load_config.weight_mapping or [])
        loader = _Loader(model, checkpoint, load_config, disk_offload_index)
        with _unmapped(getattr(quantizer, "files", []), checkpoint.tensors):
            sources = find_sources(checkpoint, layers)
            later = [path for path in layers if not loader.load_layer(path, sources[path])]
            loader.decode_routers()
            info, loader.index = original(model, checkpoint.tensors, load_config, loader.index)
        for name in sorted(info.missing_keys - loader.loaded - model.all_tied_weights_keys.keys()):
            if name.rpartition(".")[0] in layers and name not in info.conversion_errors:
                raise modules.missing(name)
        info.missing_keys -= loader.loaded
        if quantizer.pre_quantized and loader.loaded:
            loader.cast_the_rest()
        for path in later:
            if any(param.is_meta for param in layers[path].parameters()):
                loader.left_dense["transformers did not load them onto a device"].append(path)
            else:
                loader.quantize_layer(path, sources[path], _assembled)
        loader.report()
        return info, loader.index

    return load
