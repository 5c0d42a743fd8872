"""Deals a graph's launches out to streams, so that those which share no memory can overlap.

In a decode step these are q, k and v, gate and up, and each adapter beside its base layer.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from kbit._graph.trace import call, is_view, reads, run


class Launch(NamedTuple):
    stream: int
    waits: list[fx.Node]
    """Launches on other streams that this one must follow."""
    clock: tuple[int, ...]
    """For each stream, the number of the last launch that has ended when this one ends."""

    @property
    def number(self) -> int:
        return self.clock[self.stream]

    def follows(self, other: "Launch") -> bool:
        return self.clock[other.stream] >= other.number


def _dependencies(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    writer: dict[object, fx.Node] = {}
    readers: dict[object, list[fx.Node]] = collections.defaultdict(list)
    found = {}
    for node in graph.nodes:
        if not is_view(node):
            used = reads(node)
            found[node] = {writer[memory] for memory in used if memory in writer}
            for memory in node.meta["writes"] | (node.meta["memory"] - used):
                found[node].update(readers.pop(memory, ()))
                writer[memory] = node
            for memory in used:
                readers[memory].append(node)
    return found


def schedule(graph: fx.Graph, count: int) -> dict[fx.Node, Launch]:
    """A launch continues the stream of its latest input, or takes the longest idle one."""
    launches: dict[fx.Node, Launch] = {}
    clocks = [(0,) * count] * count
    for number, (node, needed) in enumerate(_dependencies(graph).items(), 1):
        earlier = sorted(needed, key=lambda each: -launches[each].number)
        stream = min(range(count), key=lambda each: clocks[each][each])
        if earlier and (latest := launches[earlier[0]]).clock == clocks[latest.stream]:
            stream = latest.stream
        clock, waits = list(clocks[stream]), []
        for each in earlier:
            if clock[launches[each].stream] < launches[each].number:
                waits.append(each)
                clock = list(map(max, clock, launches[each].clock))
        clock[stream] = number
        clocks[stream] = tuple(clock)
        launches[node] = Launch(stream, waits, clocks[stream])
    return launches


def run_on(graph: fx.Graph, launches: dict[fx.Node, Launch], streams: Sequence[Any]) -> None:
    """Begins and ends on the first stream, which is the current one."""
    awaited = {each for launch in launches.values() for each in launch.waits}
    events: dict[fx.Node, Any] = {}
    owners: dict[object, int] = {}
    # A stream reuses freed memory at once, so it must first have followed the readers on others.
    lent: list[list[tuple[Launch, Any]]] = [[] for _ in streams]

    def execute(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        launch = launches.get(node)
        if launch is None:
            return call(node, values)
        stream = streams[launch.stream]
        torch.cuda.set_stream(stream)
        for each in launch.waits:
            stream.wait_event(events[each])
        lent[launch.stream] = [loan for loan in lent[launch.stream] if not launch.follows(loan[0])]
        result = call(node, values)
        if node in awaited:
            events[node] = stream.record_event()
        for source in node.all_input_nodes:
            for owner in {owners.get(memory) for memory in source.meta["memory"]}:
                if owner is not None and owner != launch.stream:
                    lent[owner].append((launch, values[source]))
        owners.update(dict.fromkeys(node.meta["memory"] - reads(node), launch.stream))
        return result

    first, *others = streams
    for stream in others:
        stream.wait_stream(first)
    try:
        run(graph, execute)
    finally:
        torch.cuda.set_stream(first)
        for stream in others:
            first.wait_stream(stream)
