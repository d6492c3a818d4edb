"""The third pass: gives every output and all scratch memory a place in the arena."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product

from workbench._device.calls import Step
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.shapes import round_up

_ALIGNMENT = 8


@dataclass(eq=False)
class _Block:
    """Bytes that are in use from one step to another."""

    size: int
    first: int
    last: int
    offset: int = 0


@dataclass(frozen=True)
class Arena:
    """Where everything lies. For callers that have only floats, that includes the model's input and output."""

    size: int
    writers: dict[str, Node]
    """For each node, the node whose step writes its output."""
    offsets: dict[str, int]
    """Where each node's output begins."""
    scratch_offsets: dict[str, int]
    bytes_in_use: dict[str, int]
    """What is in use while each node runs."""

    @property
    def address_count(self) -> int:
        """How many different addresses its blocks have."""
        return len({*self.offsets.values(), *self.scratch_offsets.values()})


def plan_arena(graph: Graph, steps: Mapping[str, Step]) -> Arena:
    writers = graph.propagate(graph.input, lambda node, inputs: node if steps[node.name].calls else inputs[0])
    outputs = _output_blocks(graph, steps, writers)
    scratches = {
        node.name: _Block(size, position, position)
        for position, node in enumerate(graph.nodes)
        if (size := steps[node.name].scratch_bytes)
    }
    blocks = list(dict.fromkeys([*outputs.values(), *scratches.values()]))
    size = _place(blocks)
    in_use = [0] * (len(graph.nodes) + 1)
    for block in blocks:
        for position in range(block.first, block.last + 1):
            in_use[position] += block.size
    return Arena(
        size,
        writers,
        offsets={name: outputs[writer].offset for name, writer in writers.items()},
        scratch_offsets={name: block.offset for name, block in scratches.items()},
        bytes_in_use={node.name: in_use[position] for position, node in enumerate(graph.nodes)},
    )


def _output_blocks(graph: Graph, steps: Mapping[str, Step], writers: Mapping[str, Node]) -> dict[Node, _Block]:
    """The block that each writer writes, with its lifetime. A step that works in place shares its input's block."""
    last = writers[graph.output.name]
    last_reads = {writers[it.name]: position for position, node in enumerate(graph.nodes) for it in node.inputs}
    last_reads[last] = len(graph.nodes)
    blocks = {graph.input: _Block(math.prod(graph.input_shape), 0, last_reads[graph.input])}
    for position, node in enumerate(graph.nodes):
        step = steps[node.name]
        if not step.calls:
            continue
        reusable = [
            blocks[writer]
            for earlier in node.inputs
            if last_reads[writer := writers[earlier.name]] == position and writer is not graph.input
            if math.prod(earlier.output_shape) >= math.prod(node.output_shape)
        ]
        block = reusable[0] if reusable and step.in_place and node is not last else _Block(0, position, 0)
        block.size = max(block.size, step.output_bytes(node, 2 if node is last else 1))
        block.last = last_reads[node]
        blocks[node] = block
    return blocks


def _place(blocks: list[_Block]) -> int:
    """Give each block its offset, and return the size. It tries a few orders, until one wastes nothing."""
    in_use = Counter[int]()
    for block in blocks:
        in_use.update(dict.fromkeys(range(block.first, block.last + 1), round_up(block.size, _ALIGNMENT)))
    least = max(in_use.values())
    placements = []
    busiest = {block: max(in_use[it] for it in range(block.first, block.last + 1)) for block in blocks}
    keys: list[Callable[[_Block], tuple[int, ...]]] = [
        lambda it: (-it.size,),
        lambda it: (-busiest[it], -it.size),
        lambda it: (it.first, -it.last, -it.size),
        lambda it: (-it.last, it.first, -it.size),
    ]
    for ceiling, key in product((0, least), keys):
        placements.append(_offsets(sorted(blocks, key=key), ceiling))
        if _extent(placements[-1]) == least:
            break
    offsets = min(placements, key=_extent)
    for block, offset in offsets.items():
        block.offset = offset
    return _extent(offsets)


def _extent(offsets: dict[_Block, int]) -> int:
    return round_up(max(offset + block.size for block, offset in offsets.items()), _ALIGNMENT)


def _offsets(blocks: list[_Block], ceiling: int) -> dict[_Block, int]:
    """Put each block in the lowest gap among those in use with it; if that is not at 0, at the ceiling if it fits."""
    offsets: dict[_Block, int] = {}
    for block in blocks:
        beside = [(at, at + it.size) for it, at in offsets.items() if it.first <= block.last and block.first <= it.last]
        lowest = 0
        top = ceiling - round_up(block.size, _ALIGNMENT)
        for start, end in sorted(beside):
            if lowest + block.size > start:
                lowest = max(lowest, round_up(end, _ALIGNMENT))
        offsets[block] = top if lowest and all(end <= top for _, end in beside) else lowest
    return offsets
