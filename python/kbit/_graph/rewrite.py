"""Fewer launches for the patterns of a decode step, with PyTorch's own kernels.

A rewrite rounds where the original does, but may sum in another order.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

import kbit.torch._ops  # noqa: F401 (it defines the operator)
from kbit._frameworks.call import constant_weights
from kbit._graph.join import join
from kbit._graph.trace import arguments, aten
from kbit.torch._stored import PACKED_SCALES

_CASTS = (aten.to.dtype, aten.type_as.default, aten._to_copy.default)
_CUDNN = SDPBackend.CUDNN_ATTENTION.value
_HAS_WIDE_BMM = "dtype" in aten.bmm.overloads()
_CONVERTED = (torch.float16, torch.bfloat16, torch.float64)


def _source(node: Any, *ops: Any) -> Any:
    """The first argument, if one of `ops` made the node."""
    return node.args[0] if isinstance(node, fx.Node) and node.target in ops else None


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """The query heads that share a key head become the rows of one product."""
    rows, columns = q.reshape(len(q) * k.shape[1], -1, q.shape[3]), k.flatten(0, 1).mT
    wide = {} if q.dtype is torch.float32 else {"out_dtype": torch.float32}
    scores = torch.bmm(rows, columns, **wide).unflatten(0, k.shape[:2])
    weights = torch.add(bias, scores, alpha=scale).softmax(-1).to(q.dtype)
    return (weights @ v).view(*q.shape[:3], -1)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Attention of one query, with no copy of the keys for each head that shares them."""
    if torch._fused_sdp_choice(q, k, v, bias, scale=scale, enable_gqa=True) == _CUDNN:
        return scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    # PyTorch's own kernel gives each head one thread block, which is slow on a long cache.
    if q.dtype is torch.float32 or (q.is_cuda and not torch.version.hip and _HAS_WIDE_BMM):
        return attend_by_products(q, k, v, bias, scale)
    rows = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    return scaled_dot_product_attention(rows, k, v, bias, scale=scale).reshape(*q.shape[:3], -1)


def with_constant_weights(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = constant_weights.set(True)
    try:
        return op(*args, **kwargs)
    finally:
        constant_weights.reset(token)


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.written = set().union(*(node.meta["writes"] for node in graph.nodes))
        fixed = (node.meta["memory"] for node in graph.nodes if node.op == "placeholder")
        self.constant = set().union(*fixed) - self.written
        self.joinable: dict[fx.Node, dict[str, Any]] = {}
        self.biases: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}

    def is_stable(self, *nodes: fx.Node) -> bool:
        """Whether the values are the same whenever they are read."""
        return not any(node.meta["memory"] & self.written for node in nodes)

    def replace(self, node: fx.Node, target: Callable[..., Any], *args: Any) -> None:
        node.target, node.args, node.kwargs = target, args, {}

    def clone(self, node: fx.Node) -> None:
        source = node.args[0]
        if self.is_stable(node, source) and node.meta["value"] == source.meta["value"]:
            node.replace_all_uses_with(source)

    def rms_norm(self, node: fx.Node) -> None:
        """x * rsqrt(mean(x²) + eps) in f32, with the casts round it."""
        x, factor = node.args
        total = _source(factor, aten.rsqrt.default)
        mean = _source(total, aten.add.Tensor)
        square = _source(mean, aten.mean.dim)
        if not (
            _source(square, aten.pow.Tensor_Scalar) is x
            and square.args[1] == 2
            and (list(mean.args[1] or ()), *mean.args[2:]) == ([-1], True)
            and isinstance(total.args[1], float)
            and not (total.kwargs or mean.kwargs)
            and x.meta["value"].dtype is torch.float32
            and self.is_stable(x, square, mean, total, factor, node)
        ):
            return
        narrow, user = _source(x, *_CASTS), next(iter(node.users), node)
        if (
            narrow is not None
            and _source(user, *_CASTS) is node
            and user.meta["value"] == narrow.meta["value"]
            and self.is_stable(narrow)
        ):
            x, node = narrow, user
        self.replace(
            node, aten.rms_norm.default, x, x.meta["value"].shape[-1:], None, total.args[1]
        )

    def unrepeated(self, node: fx.Node) -> fx.Node:
        """The keys or values before transformers' repeat_kv."""
        expanded = _source(node, aten.reshape.default)
        heads = _source(_source(expanded, aten.expand.default), aten.unsqueeze.default)
        if heads is None or expanded.args[0].args[1] != 2 or len(heads.meta["value"].shape) != 4:
            return node
        batch, count, length, size = heads.meta["value"].shape
        repeated = batch, count * expanded.meta["value"].shape[2], length, size
        return heads if node.meta["value"].shape == repeated else node

    def attention(self, node: fx.Node) -> None:
        given = arguments(node)
        query, mask = given["query"], given["attn_mask"]
        shape, _, dtype, _ = query.meta["value"]
        key, value = self.unrepeated(given["key"]), self.unrepeated(given["value"])
        if not (
            len(shape) == 4
            and shape[2] == 1
            and mask is not None
            and mask.meta["value"].shape[1:-1] == (1, 1)
            and key.meta["value"].shape[:2] == value.meta["value"].shape[:2]
            and self.is_stable(mask)
            and not given["is_causal"]
        ):
            return
        if mask.meta["value"].dtype is torch.bool:
            if (mask, dtype) not in self.biases:
                with self.graph.inserting_after(mask):
                    self.biases[mask, dtype] = self.graph.call_function(_additive, (mask, dtype))
                self.biases[mask, dtype].meta.update(writes=set(), memory={object()})
            mask = self.biases[mask, dtype]
        self.replace(node, attend, query, key, value, mask, given["scale"] or shape[3] ** -0.5)

    def product(self, node: fx.Node) -> None:
        given = arguments(node)
        parts = (given[name] for name in given.keys() - {"x", "bias", "offsets"})
        # bitsandbytes' scales of another type are converted just before the product.
        names = () if given["type"] in PACKED_SCALES else ("absmax", "nested_offset")
        scales = (given[name] for name in names if given[name])
        if all(each.meta["value"].dtype not in _CONVERTED for each in scales) and all(
            part.meta["memory"] <= self.constant for part in parts if isinstance(part, fx.Node)
        ):
            node.target, node.args = with_constant_weights, (node.target, *node.args)
            bias = given["bias"]
            if self.is_stable(given["x"]) and (not bias or bias.meta["memory"] <= self.constant):
                self.joinable[node] = given

    def drop_unused(self) -> None:
        for node in reversed(self.graph.nodes):
            if not (node.users or node.meta["writes"]):
                self.graph.erase_node(node)


def rewrite(graph: fx.Graph) -> None:
    """Leaves the meta out of date."""
    rewriter = _Rewriter(graph)
    rules = {
        aten.clone.default: rewriter.clone,
        aten.mul.Tensor: rewriter.rms_norm,
        aten.scaled_dot_product_attention.default: rewriter.attention,
        torch.ops.kbit.matmul4.default: rewriter.product,
    }
    for node in list(graph.nodes):
        if node.target in rules:
            rules[node.target](node)
    rewriter.drop_unused()
    used = {node: given for node, given in rewriter.joinable.items() if node.users}
    join(graph, used, with_constant_weights)
