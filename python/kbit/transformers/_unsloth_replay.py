"""A block's last product, which is spared when unsloth recomputes the block for its backward pass.

The product's result is only added to the block's output, and a recomputation drops that. unsloth
compiles one graph for all passes with gradients, so the choice is made inside an operator.
"""

import inspect
import sys
from typing import Any

from torch import Tensor, nn

from kbit._frameworks.pytorch import place_of
from kbit.bnb.guards import uses_only
from kbit.torch import _term_op

_CHECKPOINTS = "unsloth_zoo.gradient_checkpointing"
# The forward of Llama's, Mistral's and Qwen's blocks. Others may normalize the MLP's result.
_BLOCK = "unsloth.models.llama", "LlamaDecoderLayer_fast_forward"
_KNOWN_IN_BLOCK = """
    fast_rms_layernorm fast_rms_layernorm_inference fast_swiglu_inference hasattr input_layernorm
    mlp post_attention_layernorm self_attn
"""
_MLP = "unsloth.kernels.fast_lora", "apply_lora_mlp_swiglu"


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _ends_with_mlp(block: nn.Module) -> bool:
    forward = inspect.unwrap(type(block).forward)
    if forward is not _loaded(*_BLOCK) or "forward" in vars(block):
        return False
    try:
        uses_only(forward, _KNOWN_IN_BLOCK)
    except TypeError:
        return False
    runs = getattr(block.mlp.forward, "__func__", block.mlp)
    return runs is _loaded(*_MLP) and not block.mlp._forward_hooks


def _is_unread(codes: Tensor) -> bool:
    # It names the block only if that is all of the checkpoint, and no hook sees its output.
    replayed = _loaded(_CHECKPOINTS, "gradient_checkpoint_replay_module")
    block = replayed and replayed()
    return (
        block is not None
        and _ends_with_mlp(block)
        and block.mlp.down_proj.weight.data_ptr() == codes.data_ptr()
        # A graph may be replayed for a pass whose output counts.
        and not place_of(codes.device).is_capturing()
    )


def _multiply(x: Tensor, low: Tensor, factor: Tensor, backward: bool, *parts: Any) -> Tensor:
    if _is_unread(parts[0]):
        return _term_op.empty_result(x, low, factor, backward, *parts).zero_()
    return _term_op.multiply(x, low, factor, backward, *parts)


last_product = _term_op.define("_last_matmul4_with_term", _multiply)
