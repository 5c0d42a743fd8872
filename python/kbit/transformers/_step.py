"""One decode step of a model as a graph, with the cache and the buffers that the graph works on."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from transformers.cache_utils import Cache, CacheLayerMixin

from kbit._graph import capture, trace
from kbit._graph.fuse import fuse
from kbit._graph.rewrite import rewrite
from kbit.transformers._fingerprint import Fingerprint

_log = logging.getLogger("kbit")
# A replay runs the same kernels. Only those that sum with atomics can differ.
_REPLAY_ERROR = 1e-2


class _Layer(CacheLayerMixin):
    """A static layer whose position, once the prompt is in, is one tensor for all the layers.

    A sliding one keeps every token too, and leaves the window to the mask.
    """

    is_compileable = True

    def __init__(self, length: int, is_sliding: bool) -> None:
        super().__init__()
        self.max_cache_len, self.is_sliding = length, is_sliding
        self.position: Tensor | None = None
        self.filled = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.keys, self.values = (
            states.new_zeros(*states.shape[:2], self.max_cache_len, states.shape[3])
            for states in (key_states, value_states)
        )
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.keys is None:
            self.lazy_initialization(key_states, value_states)
        if self.position is not None:
            self.keys.index_copy_(2, self.position, key_states)
            self.values.index_copy_(2, self.position, value_states)
            return self.keys, self.values
        start, self.filled = self.filled, self.filled + key_states.shape[2]
        self.keys[:, :, start : self.filled] = key_states
        self.values[:, :, start : self.filled] = value_states
        return self.keys[:, :, : self.filled], self.values[:, :, : self.filled]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.filled + query_length if self.position is None else self.max_cache_len, 0

    def get_seq_length(self) -> Any:
        return self.filled if self.position is None else self.position[0]

    def get_max_length(self) -> int:
        return self.max_cache_len


class Step:
    """It does not hold the model, so that deleting or moving a model frees its weights."""

    def __init__(self, sliding: list[bool], batch: int, length: int, device: torch.device) -> None:
        self.length, self.device = length, device
        self.cache = Cache(layers=[_Layer(length, each) for each in sliding])
        self.tokens = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self.position_ids = torch.zeros_like(self.tokens)
        self.position = self.tokens.new_zeros(1)
        # The causal mask hides what is still to come, so this holds only the prompt's padding.
        self.mask = self.tokens.new_ones(batch, length, dtype=torch.bool)
        self.logits: Any = None
        self.replay: Callable[[], None]
        self.kept: list[Tensor] = []

    def _forward(self, model: Any, options: dict[str, Any]) -> None:
        inputs = model.prepare_inputs_for_generation(
            self.tokens,
            next_sequence_length=1,
            past_key_values=self.cache,
            attention_mask=self.mask,
            position_ids=self.position_ids,
            **options,
        )
        logits = model(**inputs, return_dict=True).logits[:, -1]
        if self.logits is None:
            self.logits = torch.empty_like(logits, dtype=torch.float32)
        self.logits.copy_(logits)
        self.position.add_(1)
        self.position_ids.add_(1)

    def _try(self, work: Callable[[], Any], position: int) -> Any:
        """Runs a step on made-up inputs, which differ from one position to another."""
        for buffer in (self.tokens, self.position, self.position_ids):
            buffer.fill_(position)
        return work()

    def warm_up(self, model: Any, options: dict[str, Any]) -> None:
        """Allocates the cache, and lets the model's layers set themselves up."""
        for layer in self.cache.layers:
            layer.position = self.position
        self._try(functools.partial(self._forward, model, options), 0)

    def traced(self, model: Any, options: dict[str, Any]) -> fx.Graph:
        forward = functools.partial(self._forward, model, options)
        graph = self._try(lambda: trace.trace(forward, self.device), 1)
        # A kernel that is no PyTorch operator leaves no trace, and neither does a step's Python.
        self._try(lambda: trace.run(graph, trace.call_poisoning), 2)
        replayed = self.logits.clone()
        self._try(lambda: trace.run_as_traced(forward), 2)
        error = (replayed - self.logits).nan_to_num().norm() / self.logits.nan_to_num(
            0, 0, 0
        ).norm()
        if error > _REPLAY_ERROR or not torch.equal(replayed.isnan(), self.logits.isnan()):
            raise trace.Uncapturable("its PyTorch operators alone do not give its logits")
        return graph

    def record(self, graph: fx.Graph, fingerprint: Fingerprint, compiles: bool) -> None:
        rewrite(graph)
        self._try(lambda: trace.describe_all(graph), 2)
        if compiles:
            try:
                fuse(graph)
            except torch._dynamo.exc.TorchDynamoException as failure:
                _log.warning("kbit: decoding without compiled kernels: %s", failure)
            self._try(lambda: trace.describe_all(graph), 2)
        self.replay = self._try(lambda: capture.capture(graph, self.device), 2)
        self.kept = fingerprint.not_held(trace.fixed_tensors(graph))
        trace.release(graph)

    def empty_cache(self) -> Cache:
        """For a prompt. A NaN from an earlier call would come through the mask."""
        layers = self.cache.layers
        for layer in layers:
            layer.position, layer.filled = None, 0
        used = [layer for layer in layers if layer.keys is not None]
        torch._foreach_zero_([states for layer in used for states in (layer.keys, layer.values)])
        return self.cache

    def follow(self, attention_mask: Tensor, position_ids: Tensor) -> None:
        """Sets the graph to continue the prompt that the cache now holds."""
        filled = attention_mask.shape[1]
        self.position.fill_(filled)
        self.position_ids.copy_(position_ids[:, -1:] + 1)
        self.mask[:, :filled] = attention_mask
        self.mask[:, filled:] = True

    def copy_cache(self, target: Cache, length: int) -> Cache:
        """Fills a cache that the caller may keep."""
        for layer, copy in zip(self.cache.layers, target.layers, strict=True):
            if layer.keys is not None:
                copy.update(layer.keys[:, :, :length], layer.values[:, :, :length])
        return target
