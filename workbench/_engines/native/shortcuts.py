"""Which convolutions are trained by kernels that multiply less. The choice follows from the shapes alone.

The costs are in cycles, and were measured with AVX2.
"""

import math

import numpy as np

from workbench._engines.native.geometry import geometry_of
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, round_up
from workbench._kernels.matmul import relu_backward, relu_forward, winograd
from workbench._kernels.matmul.slots import SLOT
from workbench._kernels.runtime.processor import HAS_AVX2, HAS_AVX512
from workbench._ops.activations import ReLU, ReLU6
from workbench._ops.norm import BatchNorm
from workbench._values import stock_class

_TRANSPOSES = HAS_AVX2
"""The kernels whose vectors run along the channels were measured only with AVX2 and AVX-512."""
_NEEDS_NORM = HAS_AVX512
"""With wider vectors they pay only where they also do a batch norm's work."""
_FEWEST_SKIPPED = 48
"""The fewest multiplies that skipping one input must save, and the fewest inputs that repay a transposition."""
_FEWEST_SLOT_COLUMNS = 24
_LEAST_FILL = 0.8
"""The share of a vector along the output channels that must be in use."""

_MOST_WINOGRAD_WEIGHTS = 2**18
"""Their transforms take four times the space, and every patch reads them all, so they must stay in a cache."""
_PER_MULTIPLY = 0.6
_PER_OUTPUT = 5
_PER_SOURCE_TRANSFORM = 280
_PER_TARGET_TRANSFORM = 220


def _link_count(node: Node) -> int:
    """The taps of all windows that do not fall on the padding."""
    return int(np.count_nonzero(geometry_of(node).forward.positions != OUTSIDE))


def _reads_relu(node: Node) -> bool:
    relu = node.inputs[0]
    if not (_TRANSPOSES and stock_class(relu.op) in (ReLU, ReLU6) and node.groups == 1 and node.positions > 1):
        return False
    return isinstance(relu.inputs[0].op, BatchNorm) or not _NEEDS_NORM


def suits_relu_forward(node: Node) -> bool:
    geometry = geometry_of(node)
    is_full = geometry.rows % 4 == 0 and geometry.rows >= _LEAST_FILL * round_up(geometry.rows, relu_forward.OUTPUTS)
    has_enough_inputs = _FEWEST_SKIPPED <= geometry.channels <= relu_forward.MOST_CHANNELS
    return _reads_relu(node) and is_full and has_enough_inputs and geometry.is_pointwise


def suits_relu_backward(node: Node) -> bool:
    geometry = geometry_of(node)
    slots = math.ceil(geometry.rows / SLOT)
    is_full = geometry.rows >= _LEAST_FILL * slots * SLOT
    if not (_reads_relu(node) and is_full and slots * geometry.taps <= relu_backward.MOST_SLOTS):
        return False
    return geometry.channels >= 8 and geometry.rows * _link_count(node) >= _FEWEST_SKIPPED * geometry.input_positions


def suits_slot_gradient(node: Node) -> bool:
    """Whether a convolution before a batch norm, whose input needs no gradient, does better to read slots."""
    geometry = geometry_of(node)
    return _TRANSPOSES and node.groups == 1 and geometry.rows % SLOT == 0 and geometry.columns >= _FEWEST_SLOT_COLUMNS


def winograd_cost(node: Node, *, backward: bool) -> float:
    """The estimated time of Winograd's method, relative to that of the dense products."""
    if not geometry_of(node).is_three_by_three or node.weight_count > _MOST_WINOGRAD_WEIGHTS:
        return math.inf
    (*_, sources), (*grid, targets) = (node.input_shape, node.output_shape)[:: -1 if backward else 1]
    multiplies = sources * round_up(targets, winograd.BLOCK)
    transforms = _PER_SOURCE_TRANSFORM * sources + _PER_TARGET_TRANSFORM * targets
    if backward:
        multiplies += round_up(sources, winograd.BLOCK) * round_up(targets, winograd.WIDTH)
        transforms += _PER_TARGET_TRANSFORM * round_up(targets, winograd.WIDTH)
    patches = math.prod(math.ceil(size / winograd.SIDE) for size in grid)
    direct = _PER_MULTIPLY * _link_count(node) * sources * targets * (1 + backward)
    direct += _PER_OUTPUT * math.prod(grid) * targets
    return patches * (_PER_MULTIPLY * winograd.POINTS * multiplies + transforms) / direct
