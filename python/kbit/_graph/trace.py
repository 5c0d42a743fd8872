"""The operators that a function runs, as an FX graph without inputs or outputs.

The function works by writing to tensors that outlive it, which become placeholders. Each node's
meta has its "value" (a Value for a tensor), the "memory" that its results lie in, and the memory
that it "writes" in place. make_fx would take seconds on a large model, and fakes or lifts tensors.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

aten = torch.ops.aten
_CAN_SET_DATA = aten._has_compatible_shallow_copy_type.default
_plain_methods = torch._C.DisableTorchFunctionSubclass


class Uncapturable(Exception):
    """A replay would not do what the function does."""


class Value(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def value_of(tensor: Tensor) -> Value:
    return Value(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def tensors_in(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, tuple | list) else (result,)
    return [part for part in parts if isinstance(part, Tensor)]


def arguments(node: fx.Node) -> dict[str, Any]:
    """All of an operator's arguments by name, defaults included."""
    named = {each.name: each.default_value for each in node.target._schema.arguments}
    return {**named, **dict(zip(named, node.args, strict=False)), **node.kwargs}


def reads(node: fx.Node) -> set[object]:
    return set().union(*(source.meta["memory"] for source in node.all_input_nodes))


def is_view(node: fx.Node) -> bool:
    """Whether the node launches nothing."""
    return node.op == "placeholder" or (
        not node.meta["writes"] and node.meta["memory"] <= reads(node)
    )


def _written(node: fx.Node) -> Iterator[fx.Node]:
    schema = getattr(node.target, "_schema", None)
    if schema is not None and schema.is_mutable:
        given = arguments(node)
        for each in schema.arguments:
            if each.alias_info is not None and each.alias_info.is_write:
                value = given[each.name]
                yield from filter(None, value if isinstance(value, list | tuple) else [value])


def describe(node: fx.Node, result: Any, inputs: dict[fx.Node, Any]) -> None:
    """Sets the node's meta. Its memory has no address, as the allocator gives those out again."""
    known: dict[int, object] = {}
    for source, value in inputs.items():
        known.update(zip(map(address, tensors_in(value)), source.meta["parts"], strict=True))
    parts = [known.setdefault(address(part), object()) for part in tensors_in(result)]
    _describe(node, result, parts)
    node.meta["writes"] = set().union(*(target.meta["memory"] for target in _written(node)))


def _describe(node: fx.Node, result: Any, parts: list[object]) -> None:
    value = value_of(result) if isinstance(result, Tensor) else None
    node.meta.update(value=value, parts=parts, memory=set(parts), writes=set())


def _check(node: fx.Node, result: Any, device: torch.device, may_draw: bool) -> None:
    op, results = node.target, tensors_in(result)
    values = [source.meta["value"] for source in node.all_input_nodes]
    if op is aten.index.Tensor:
        has_dynamic_shape = any(value.dtype is torch.bool for value in values[1:])
    else:
        has_dynamic_shape = torch.Tag.dynamic_output_shape in op.tags
    if has_dynamic_shape or (result is not None and not results):
        raise Uncapturable(f"{op} waits for the device")
    # Arithmetic on the host's scalars is done once, and launches nothing.
    on_host = all(each.device != device and not each.shape for each in (*values, *results))
    # Attention also returns its seed, as a scalar on the host.
    strays = [each for each in (*values, *results) if each.shape] + results[:1]
    if not on_host and any(each.device != device for each in strays):
        raise Uncapturable(f"{op} uses another device than {device}")
    if torch.Tag.nondeterministic_seeded in op.tags and not may_draw:
        given = arguments(node)
        if given.get("train", True) and given.get("dropout_p", given.get("p", 1)):
            raise Uncapturable(f"{op} draws random numbers")


class _Tracer(TorchDispatchMode):
    def __init__(self, device: torch.device, may_draw: bool) -> None:
        super().__init__()
        self.device, self.may_draw = device, may_draw
        self.graph = fx.Graph()
        self.nodes = WeakTensorKeyDictionary()

    def node_of(self, tensor: Tensor) -> fx.Node:
        node = self.nodes.get(tensor)
        if node is None:
            node = self.nodes[tensor] = self.graph.placeholder("fixed")
            _describe(node, tensor, [address(tensor)])
            node.meta["tensor"] = tensor
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = {}

        def name(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            node = self.node_of(value)
            inputs[node] = value
            return node

        # A literal is made anew by each call, which may then write to it.
        op = aten.clone.default if op is aten.lift_fresh.default else op
        kwargs = kwargs or {}
        with _plain_methods():
            named = map_aggregate((args, kwargs), name)
            result = op(*args, **kwargs)
            # Assigning to `data` asks the second, and an int8 layer does so in each call.
            if (args and result is args[0] and not op._schema.is_mutable) or op is _CAN_SET_DATA:
                return result
            node = self.graph.create_node("call_function", op, *named, name="op")
            _check(node, result, self.device, self.may_draw)
            describe(node, result, inputs)
            if isinstance(result, Tensor):
                self.nodes[result] = node
            for index, part in enumerate(result if isinstance(result, tuple | list) else ()):
                if isinstance(part, Tensor):
                    self.nodes[part] = self.graph.call_function(operator.getitem, (node, index))
                    describe(self.nodes[part], part, {node: result})
        return result


class _Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def _run_under(mode: TorchDispatchMode, function: Callable[[], object], trains: bool) -> None:
    was_caching = torch.is_autocast_cache_enabled()
    # A cast from autocast's cache would pass for a fixed tensor, and miss updates of its source.
    torch.set_autocast_cache_enabled(False)
    # Inference mode keeps composite operators, such as attention, whole.
    kind = torch.autograd.set_multithreading_enabled(False) if trains else torch.inference_mode()
    try:
        with kind, mode:
            function()
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def trace(function: Callable[[], object], device: torch.device, trains: bool = False) -> fx.Graph:
    """Runs the function once. One that trains may use autograd and draw random numbers."""
    tracer = _Tracer(device, trains)
    _run_under(tracer, function, trains)
    return tracer.graph


def run_as_traced(function: Callable[[], object], trains: bool = False) -> None:
    """Code may take a shortcut that rounds otherwise when no dispatch mode watches."""
    _run_under(_Watcher(), function, trains)


def fixed_tensors(graph: fx.Graph) -> list[Tensor]:
    return [node.meta["tensor"] for node in graph.nodes if node.op == "placeholder"]


def release(graph: fx.Graph) -> None:
    """The nodes form cycles, which would hold the weights until the next collection."""
    for node in graph.nodes:
        node.meta.clear()


def call(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if node.op == "placeholder":
        return node.meta["tensor"]
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def call_poisoning(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """New memory may by chance still hold what a kernel that left no trace would have written."""
    result = call(node, values)
    if "empty" in str(node.target):
        result.fill_(torch.nan if result.is_floating_point() else 0)
    return result


def run(graph: fx.Graph, execute: Callable[[fx.Node, dict[fx.Node, Any]], Any] = call) -> None:
    """Runs each node, and frees its result after the last use."""
    last_user = {source: node for node in graph.nodes for source in (node, *node.all_input_nodes)}
    values: dict[fx.Node, Any] = {}
    # Autocast's casts are nodes already.
    with torch.inference_mode(), torch._C._DisableAutocast(), _plain_methods():
        for node in graph.nodes:
            values[node] = execute(node, values)
            for source in (node, *node.all_input_nodes):
                if last_user[source] is node:
                    del values[source]


def describe_all(graph: fx.Graph) -> None:
    """Runs a changed graph, to bring its meta up to date."""

    def execute(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        result = call(node, values)
        if node.op != "placeholder":
            describe(node, result, {source: values[source] for source in node.all_input_nodes})
        return result

    run(graph, execute)
