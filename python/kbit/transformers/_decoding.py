"""generate(cache_implementation="static") on a quantized model replays a graph for each token.

transformers prepares the call as always, and this takes the place of its sampling loop.
`custom_generate` could do that too, but only for a caller who passes it.
"""

import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin

from kbit._graph import capture
from kbit._graph.trace import Uncapturable
from kbit.bnb.guards import find, require, uses_only, wrap
from kbit.transformers._fingerprint import LIBRARIES, Fingerprint
from kbit.transformers._step import Step

_log = logging.getLogger("kbit")

_PARAMETERS = (
    "self input_ids logits_processor stopping_criteria generation_config synced_gpus streamer "
    "model_kwargs"
)
# What transformers' loop may use, if this one is to give its results.
_KNOWN_IN_SAMPLE = """
    ALL_CACHE_NAMES DeferredStopCheck GenerateDecoderOnlyOutput GenerateEncoderDecoderOutput
    StopCheck __call__ _has_unfinished_sequences _optimize_model_for_decode _pad_token_tensor
    _prefill _undo_generation_steps _update_model_kwargs_for_generation _valid_auto_compile_criteria
    any argmax attentions cat compile_config config cross_attentions decoder_attentions
    decoder_hidden_states device do_sample end finish float32 functional get get_compiled_call
    getattr hasattr hidden_states is_assistant is_encoder_decoder is_supported logits long
    max_length multinomial next nn ones output_attentions output_hidden_states output_logits
    output_scores prepare_inputs_for_generation return_dict_in_generate shape softmax squeeze to
    torch
"""
_STEP_INPUTS = {"past_key_values", "attention_mask", "position_ids"}
_PROMPT_INPUTS = {"inputs_embeds", "pixel_values"}
# Calls whose lengths round up to the same multiple of this share a graph.
_LENGTH_GRAIN = 256


class _Recorded(NamedTuple):
    conditions: tuple[Any, ...]
    step: Step | None
    """None if the capture was refused, so that it is not tried for each call."""
    watch: object


# By model. A call takes the entry out while it runs, so no two calls share a cache.
_recorded: weakref.WeakKeyDictionary[Any, _Recorded] = weakref.WeakKeyDictionary()


def _is_quantized(model: Any) -> bool:
    kinds = {type(module) for module in model.modules()}
    return any(base.__module__.startswith(LIBRARIES) for kind in kinds for base in kind.__mro__)


def _check_call(model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> None:
    cache, owner = inputs["past_key_values"], model.prepare_inputs_for_generation
    adapter = getattr(getattr(owner, "__self__", None), "active_peft_config", None)
    update = getattr(model._update_model_kwargs_for_generation, "__func__", None)
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    tensors = {name for name, value in inputs.items() if not _is_plain(value)} - _PROMPT_INPUTS
    refusals = {
        "it has an encoder": model.config.is_encoder_decoder,
        # Others take the mask's length for the sequence's.
        "its attention is neither sdpa nor eager": attention not in ("sdpa", "eager"),
        "it is an assistant": config.is_assistant,
        "it is asked for attentions or hidden states": config.output_attentions
        or config.output_hidden_states,
        "its prompt comes in chunks": config.prefill_chunk_size is not None,
        "its cache is offloaded or has layers of another kind": cache.offloading
        or {type(layer) for layer in cache.layers} - {StaticLayer, StaticSlidingWindowLayer},
        "its adapter learns a prompt": getattr(adapter, "is_prompt_learning", False),
        "it trains with checkpointing": model.training and model.is_gradient_checkpointing,
        "it updates its inputs in its own way": update
        is not GenerationMixin._update_model_kwargs_for_generation,
        f"its steps take {sorted(tensors)}": tensors != _STEP_INPUTS
        or inputs["position_ids"].dim() != 2,
        "it is not on the device of its input": input_ids.device != model.device
        or len(set(getattr(model, "hf_device_map", {}).values())) > 1,
    }
    for reason, applies in refusals.items():
        if applies:
            raise Uncapturable(reason)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | str)


def _forget(model: weakref.ref[Any]) -> Callable[[object], None]:
    def forget(_: object) -> None:
        if (alive := model()) is not None:
            _recorded.pop(alive, None)

    return forget


def _record(model: Any, step: Step, options: dict[str, Any], compiles: bool) -> None:
    with model._optimize_model_for_decode():
        step.warm_up(model, options)
        before = Fingerprint(model)
        graph = step.traced(model, options)
        if Fingerprint(model).items != before.items:
            raise Uncapturable("its forward changes its attributes")
    step.record(graph, before, compiles)


def _take_step(model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> _Recorded:
    """The model's last graph if that still fits, or else a new one."""
    device, batch = input_ids.device, input_ids.shape[0]
    needed = inputs["attention_mask"].shape[1] + config.max_length - input_ids.shape[1]
    length = -(-max(needed, config.max_cache_len or 0) // _LENGTH_GRAIN) * _LENGTH_GRAIN
    options = {name: value for name, value in inputs.items() if _is_plain(value)}
    compiles = config.compile_config is not None and not config.disable_compile
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    call = device, batch, options, compiles, autocast, precision

    conditions = call, Fingerprint(model).items
    last = _recorded.pop(model, None)
    fits = last and (last.step is None or length <= last.step.length <= 2 * length)
    if last and fits and last.conditions == conditions:
        return last
    del last
    step: Step | None
    # A later call may be outside inference mode, and must be able to write the buffers.
    with torch.inference_mode(False), torch.no_grad():
        step = Step(inputs["past_key_values"].is_sliding, batch, length, device)
        try:
            _record(model, step, options, compiles)
        except Exception as reason:
            # If the fault is the model's own, transformers' loop raises it again.
            _log.warning("kbit: transformers' own loop decodes this model, as %s", reason)
            step = None
    # Moving the model frees its storage, and then the cache too.
    watch = weakref.ref(next(model.parameters()).untyped_storage(), _forget(weakref.ref(model)))
    return _Recorded((call, Fingerprint(model).items), step, watch)


class _Outbox:
    """Brings a step's tokens to the host without waiting for the work that is queued behind it."""

    def __init__(self, batch: int, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.rows = torch.empty(
            2, batch, dtype=torch.long, device="cpu", pin_memory=bool(self.stream)
        )
        self.sent: Any = None

    def send(self, tokens: Tensor, unfinished: Tensor) -> None:
        self.rows.copy_(torch.stack((tokens, unfinished)), non_blocking=True)
        self.sent = self.stream and self.stream.record_event()

    def receive(self) -> tuple[Tensor, bool]:
        """The tokens, and whether any sequence goes on."""
        if self.sent:
            self.sent.synchronize()
        return self.rows[0].clone(), any(self.rows[1].tolist())


def _decode(
    model: Any,
    step: Step,
    sequences: Tensor,
    processor: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    inputs: dict[str, Any],
) -> Any:
    (batch, start), device = sequences.shape, sequences.device
    detailed = config.return_dict_in_generate
    scores: Any = () if detailed and config.output_scores else None
    raw: Any = () if detailed and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = config._pad_token_tensor.to(device) if pads else None
    unfinished = torch.ones(batch, dtype=torch.long, device=device)
    outbox = _Outbox(batch, device)

    prompt = {**inputs, "past_key_values": step.empty_cache()}
    logits = model._prefill(sequences, config, prompt).logits[:, -1]
    step.follow(inputs["attention_mask"], inputs["position_ids"])
    goes_on = True
    while goes_on:
        logits = logits.to(torch.float32, copy=True)
        processed = processor(sequences, logits)
        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        if config.do_sample:
            tokens = torch.multinomial(processed.softmax(-1), 1)[:, 0]
        else:
            tokens = processed.argmax(-1)
        if pads:
            tokens = torch.where(unfinished.bool(), tokens, pad)
        sequences = torch.cat((sequences, tokens[:, None]), -1)
        unfinished = unfinished & ~criteria(sequences, scores)
        outbox.send(tokens, unfinished)
        # The next step starts before the host knows that it is wanted, so the device never idles.
        has_room = sequences.shape[1] < config.max_length
        if has_room:
            step.tokens.copy_(tokens[:, None])
            step.replay()
            logits = step.logits
        tokens, goes_on = outbox.receive()
        goes_on = goes_on and has_room
        if streamer is not None:
            streamer.put(tokens)
    if streamer is not None:
        streamer.end()
    cache = None
    if detailed:
        cached = inputs["attention_mask"].shape[1] + sequences.shape[1] - start - 1
        cache = step.copy_cache(inputs["past_key_values"], cached)
    # The next call may use the buffers from another stream.
    if outbox.stream:
        outbox.stream.synchronize()
    if not detailed:
        return sequences
    return GenerateDecoderOnlyOutput(sequences, scores, raw, past_key_values=cache)


def _wrap_sample(original: Callable[..., Any]) -> Callable[..., Any]:
    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config, recorded = generation_config, None
        call = input_ids, logits_processor, stopping_criteria, config
        if (
            config.cache_implementation is not None
            and type(model_kwargs.get("past_key_values")) is StaticCache
            and input_ids.device.type in capture.DEVICE_TYPES
            and stopping_criteria.max_length == config.max_length
            and not synced_gpus
            and _is_quantized(self)
        ):
            try:
                _check_call(self, input_ids, config, model_kwargs)
                recorded = _take_step(self, input_ids, config, model_kwargs)
            except Uncapturable as reason:
                _log.info("kbit: transformers' own loop takes this call, as %s", reason)
        if recorded and recorded.step:
            result = _decode(self, recorded.step, *call, streamer, model_kwargs)
        else:
            result = original(self, *call, synced_gpus, streamer, **model_kwargs)
        if recorded:
            _recorded[self] = recorded
        return result

    return _sample


def apply() -> None:
    require(GenerationMixin, "_optimize_model_for_decode _update_model_kwargs_for_generation")
    find(
        GenerationMixin,
        "_prefill",
        "self input_ids generation_config model_kwargs is_first_iteration",
    )
    uses_only(find(GenerationMixin, "_sample", _PARAMETERS), _KNOWN_IN_SAMPLE)
    wrap(_wrap_sample, "_sample", _PARAMETERS, GenerationMixin)
