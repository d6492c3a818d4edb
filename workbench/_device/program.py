"""The compiler's chain of passes, from a model in integers to the `Program` that the C and the footprint come from."""

from typing import NamedTuple

from workbench._device.arena import Arena, plan_arena
from workbench._device.calls import FunctionCall, Step
from workbench._device.fusion import fuse
from workbench._device.selection import choose_kernels
from workbench._device.target import Target
from workbench._quant.integers import IntegerModel


class Program(NamedTuple):
    """A model compiled for a target: each node's step by name, and where its memory lies."""

    model: IntegerModel
    target: Target
    steps: dict[str, Step]
    arena: Arena

    @property
    def calls(self) -> list[FunctionCall]:
        return [call for node in self.model.graph.nodes for call in self.steps[node.name].calls]


def compile_model(model: IntegerModel, target: Target) -> Program:
    layers = fuse(model)
    steps = choose_kernels(layers, target)
    arena = plan_arena(model.graph, steps)
    return Program(model, target, steps, arena)
