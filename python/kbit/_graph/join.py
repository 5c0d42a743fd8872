"""Products of one input, such as q, k and v, as one launch where the device has such a kernel."""

import collections
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

import kbit
from kbit._graph.trace import call
from kbit._matmul import MOST_PRODUCTS, Multi
from kbit.torch._routes import FEW_ROWS
from kbit.torch._stored import stored_weight


def _multi(x: Tensor, products: Sequence[Sequence[Any]]) -> Multi:
    """Each product is its bias, and then the arguments of stored_weight."""
    weights = [stored_weight(*parts) for _, *parts in products]
    return Multi(x, weights, [bias for bias, *_ in products])


def multiply_together(x: Tensor, products: Sequence[Sequence[Any]]) -> tuple[Tensor, ...]:
    return _multi(x, products).run()


def _evaluated(node: fx.Node) -> Any:
    return call(node, {source: _evaluated(source) for source in node.all_input_nodes})


def _is_one_launch(x: fx.Node, products: list[list[Any]]) -> bool:
    shape, strides, dtype, device = x.meta["value"]
    with torch.inference_mode(), torch._C.DisableTorchFunctionSubclass():
        rows = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        try:
            return _multi(rows, map_arg(products, _evaluated)).is_native()
        except kbit.Error:
            return False


def _hoist(node: fx.Node, before: fx.Node) -> fx.Node:
    """For a view of a constant."""
    if node > before:
        for source in node.all_input_nodes:
            _hoist(source, before)
        before.prepend(node)
    return node


def join(graph: fx.Graph, candidates: dict[fx.Node, dict[str, Any]], runner: Any) -> None:
    """`candidates` has the arguments of products whose weights and biases are constant."""
    by_input = collections.defaultdict(list)
    for node, given in candidates.items():
        is_plain = not (given["backward"] or given["offsets"] or given["order"])
        if is_plain and prod(given["x"].meta["value"].shape[:-1]) <= FEW_ROWS:
            by_input[given["x"]].append(node)
    for x, sharing in by_input.items():
        nodes, products = sharing[:MOST_PRODUCTS], []
        for node in nodes:
            _, bias, _, _, *parts, _ = candidates[node].values()
            products.append([bias, *parts])
        if len(nodes) < 2 or not _is_one_launch(x, products):
            continue
        map_arg(products, lambda part, first=nodes[0]: _hoist(part, first))
        with graph.inserting_before(nodes[0]):
            results = graph.call_function(runner, (multiply_together, x, products))
        for index, node in enumerate(nodes):
            node.target, node.args, node.kwargs = operator.getitem, (results, index), {}
