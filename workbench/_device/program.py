"""A model's steps in order, with a place in the arena for every output."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from workbench._device.calls import Scratch, Step
from workbench._device.rules import C
from workbench._graph.node import Node
from workbench._graph.shapes import round_up
from workbench._quant.integers import IntegerModel

_ALIGNMENT = 8


@dataclass(eq=False)
class _Block:
    """Bytes that are in use from one step to another."""

    size: int
    first: int
    last: int
    offset: int = 0


class Program:
    """For callers that have only floats, the arena has room for the input and the output while they are in use."""

    def __init__(self, model: IntegerModel) -> None:
        self.model = model
        graph = model.graph
        self.steps: dict[str, Step] = {}
        for node in graph.nodes:
            is_fused = node.inputs[0].name in self.steps and self.steps[node.inputs[0].name].fused is node
            self.steps[node.name] = Step([]) if is_fused else C.apply(node, model)
        self._owners = graph.propagate(
            graph.input, lambda node, inputs: node if self.steps[node.name].calls else inputs[0]
        )
        self._blocks = {graph.input.name: _Block(math.prod(graph.input_shape), 0, 0)}
        self._scratches: dict[str, _Block] = {}
        self._find_lifetimes()
        self._all = list(dict.fromkeys([*self._blocks.values(), *self._scratches.values()]))
        self.arena_bytes = _place(self._all)

    def owner(self, name: str) -> Node:
        """The node whose step writes that node's output."""
        return self._owners[name]

    def offset(self, name: str) -> int:
        return self._blocks[self.owner(name).name].offset

    def scratch_offset(self, name: str) -> int:
        return self._scratches[name].offset

    def sample_and_answers(self) -> str:
        """C that declares the places of the input and the output in the arena."""
        graph = self.model.graph
        return (
            f"int8_t *sample = (int8_t *)arena + {self.offset(graph.input.name)};\n"
            f"    int16_t *answers = (int16_t *)(void *)((int8_t *)arena + {self.offset(graph.output.name)});"
        )

    @property
    def place_count(self) -> int:
        """How many different addresses in the arena its blocks have."""
        return len({block.offset for block in self._all})

    def bytes_in_use(self, position: int) -> int:
        return sum(block.size for block in self._all if block.first <= position <= block.last)

    def _find_lifetimes(self) -> None:
        graph = self.model.graph
        last_reads = {self.owner(earlier.name): n for n, node in enumerate(graph.nodes) for earlier in node.inputs}
        last_reads[last := self.owner(graph.output.name)] = len(graph.nodes)
        self._blocks[graph.input.name].last = last_reads[graph.input]
        for position, node in enumerate(graph.nodes):
            if not (step := self.steps[node.name]).calls:
                continue
            size = max(step.room, math.prod((step.fused or node).output_shape) * (2 if node is last else 1))
            spent = [
                self._blocks[owner.name]
                for earlier in node.inputs
                if last_reads[owner := self.owner(earlier.name)] == position and owner is not graph.input
                if math.prod(earlier.output_shape) >= math.prod(node.output_shape)
            ]
            block = spent[0] if spent and step.in_place and node is not last else _Block(0, position, 0)
            block.size = max(block.size, size)
            block.last = last_reads[node]
            self._blocks[node.name] = block
            if sizes := [it.size for call in step.calls for it in call.arguments if isinstance(it, Scratch)]:
                self._scratches[node.name] = _Block(max(sizes), position, position)


def _place(blocks: list[_Block]) -> int:
    """Try a few orders, until one takes no more than is ever in use at once."""
    in_use = Counter[int]()
    for block in blocks:
        in_use.update(dict.fromkeys(range(block.first, block.last + 1), round_up(block.size, _ALIGNMENT)))
    least = max(in_use.values())
    best = []
    busiest = {block: max(in_use[it] for it in range(block.first, block.last + 1)) for block in blocks}
    keys: list[Callable[[_Block], tuple[int, ...]]] = [
        lambda it: (-it.size,),
        lambda it: (-busiest[it], -it.size),
        lambda it: (it.first, -it.last, -it.size),
        lambda it: (-it.last, it.first, -it.size),
    ]
    for ceiling, key in product((0, least), keys):
        best.append(_offsets(sorted(blocks, key=key), ceiling))
        if _extent(best[-1]) == least:
            break
    for block, offset in (offsets := min(best, key=_extent)).items():
        block.offset = offset
    return _extent(offsets)


def _extent(offsets: dict[_Block, int]) -> int:
    return round_up(max(offset + block.size for block, offset in offsets.items()), _ALIGNMENT)


def _offsets(blocks: list[_Block], ceiling: int) -> dict[_Block, int]:
    """Each in the lowest gap among those in use beside it; but if that is not the floor, at the ceiling if it can."""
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
