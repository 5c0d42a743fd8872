"""Compiles the runs of small operators that lie between a model's products.

Every layer has the same few runs, so this takes a fraction of the time of compiling the model.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from kbit._graph.trace import aten, is_view

_FUSIBLE = {aten.to, aten._to_copy, aten.type_as, aten.cat, aten.mean, aten.sum, aten.rms_norm}
# Rounding between the fused operators keeps the results those of the eager ones.
_OPTIONS = {"emulate_precision_casts": True, "compile_threads": 1}
_compiled: dict[str, Callable[..., Any]] = {}


def compile_region(module: fx.GraphModule) -> Callable[..., Any]:
    return torch.compile(module, dynamic=False, fullgraph=True, options=_OPTIONS)


def _is_fusible(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or node.meta["writes"] or not node.meta["value"]:
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _FUSIBLE or is_view(node)


class _Region:
    def __init__(self, nodes: list[fx.Node]) -> None:
        self.nodes = nodes
        sources = (source for node in nodes for source in node.all_input_nodes)
        self.inputs = list(dict.fromkeys(source for source in sources if source not in nodes))
        self.outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
        number = {node: index for index, node in enumerate(self.inputs + nodes)}
        self.signature = repr(
            [source.meta["value"] for source in self.inputs]
            + [(n.target, map_arg((n.args, n.kwargs), lambda n: [number[n]])) for n in nodes]
            + [number[node] for node in self.outputs]
        )

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"x{index}") for index, node in enumerate(self.inputs)}
        for node in self.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(node.target, args, kwargs)
        graph.output(tuple(copies[node] for node in self.outputs))
        return fx.GraphModule({}, graph)

    def compiled(self) -> Callable[..., Any]:
        """Compiles now, so that a failure leaves the graph as it was."""
        if self.signature not in _compiled:
            function = compile_region(self.module())
            values = [source.meta["value"] for source in self.inputs]
            with torch.inference_mode(), torch._C._DisableAutocast():
                function(*(torch.empty_strided(*v[:2], dtype=v[2], device=v[3]) for v in values))
            _compiled[self.signature] = function
        return _compiled[self.signature]


def _regions(graph: fx.Graph) -> Iterator[_Region]:
    calls = (node for node in graph.nodes if node.op != "placeholder")
    for fusible, group in itertools.groupby(calls, _is_fusible):
        nodes: list[fx.Node] = []
        for node in group if fusible else ():
            # A view of an input stays outside, so that its users need not wait for the region.
            if not is_view(node) or node.args[0] in nodes:
                nodes.append(node)
        if sum(not is_view(node) for node in nodes) > 1:
            yield _Region(nodes)


def _call(function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    # Parameters and their subclasses would each be compiled for.
    return function(*(each.detach() for each in inputs))


def fuse(graph: fx.Graph) -> None:
    """Leaves the meta out of date. A region that occurs once is not worth its compilation."""
    regions = list(_regions(graph))
    counts = collections.Counter(region.signature for region in regions)
    chosen = [(region, region.compiled()) for region in regions if counts[region.signature] > 1]
    replaced: dict[fx.Node, fx.Node] = {}
    for region, function in chosen:
        with graph.inserting_before(region.nodes[-1]):
            inputs = (replaced.get(source, source) for source in region.inputs)
            results = graph.call_function(_call, (function, *inputs))
            for index, node in enumerate(region.outputs):
                replaced[node] = graph.call_function(operator.getitem, (results, index))
                node.replace_all_uses_with(replaced[node])
        for node in reversed(region.nodes):
            graph.erase_node(node)
