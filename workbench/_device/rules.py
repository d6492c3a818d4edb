"""The C back end's table: the step that each op comes to."""

import math

import numpy as np

from workbench._device.calls import Argument, Call, Constant, Output, Scratch, Step, Work, integer_rows, outputs_of
from workbench._device.linear import weighted_step
from workbench._graph.graph import Rules
from workbench._graph.node import Node, Op
from workbench._graph.shapes import OUTSIDE, AdaptiveAxis, SlidingAxis
from workbench._graph.store import Doubles
from workbench._ops import activations
from workbench._ops.linear import Conv, ConvTranspose, Dense
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply, with_rank
from workbench._ops.norm import Scale
from workbench._ops.pool import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool,
    Interpolate,
    Maximizing,
    MaxPool,
    Pool,
    counts_padding,
    windows_of,
)
from workbench._ops.reshape import Flatten, Move, Rearrange, keeps_order, sources_of
from workbench._ops.softmax import Softmax
from workbench._quant.integers import IntegerModel, fixed_places
from workbench._values import final_classes

C = Rules[Step]("C")
"""A rule takes (op, node, model). Batch norms and dropouts have been folded away by then."""

ZEROS = -(2**31)
_LONGEST_MERGED_LOOP = 32

C.register(Dense, Conv, ConvTranspose)(weighted_step)


@C.register(*(it for it in final_classes(Op).values() if issubclass(it, activations.Activation)))
def _activation(op: Op, node: Node, model: IntegerModel) -> Step:
    wide = model.limit(node) > 127
    count = math.prod(node.output_shape)
    kernel = "look_up_wide" if wide else "look_up"
    table = model.numbers[node.name].weights
    arguments: list[Argument] = [Constant("table", "int16_t" if wide else "int8_t", table), *outputs_of(node), count]
    return Step([Call(kernel, arguments, {kernel: (1, count)})], in_place=True)


def _by_channel(kernel: str, node: Node, numbers: Constant, *more: int) -> Step:
    channels = node.output_shape[-1]
    pixels = node.positions
    call = Call(kernel, [numbers, *outputs_of(node), channels, pixels, *more], {kernel: (1, pixels, pixels * channels)})
    return Step([call], in_place=True)


@C.register(Softmax)
def _softmax(op: Softmax, node: Node, model: IntegerModel) -> Step:
    weights, (step,), (multiplier,) = model.numbers[node.name]
    powers = Constant("powers", "uint16_t", weights)
    if op.log:
        return _by_channel("log_softmax", node, powers, int(step), int(multiplier))
    return _by_channel("softmax", node, powers)


@C.register(Scale)
def _scale(op: Scale, node: Node, model: IntegerModel) -> Step:
    weights, bias, multiplier = model.numbers[node.name]
    (grid,) = model.input_grids(node)
    gains = integer_rows(weights, bias - grid.zero * weights, multiplier)
    return _by_channel("scale_channels", node, Constant("gains", "Gain", gains, "{%d, {%d, %d}}"))


@C.register(activations.PReLU)
def _prelu(op: Op, node: Node, model: IntegerModel) -> Step:
    weights, bias, multiplier = model.numbers[node.name]
    (grid,) = model.input_grids(node)
    slopes = Constant("slopes", "Slopes", integer_rows(*weights, bias, multiplier), "{%d, %d, {%d, %d}}")
    return _by_channel("leak", node, slopes, grid.zero)


def _single_numbers(model: IntegerModel, node: Node) -> tuple[list[int], int, int, list[int]]:
    """The weights, the one bias and multiplier, and the inputs' zero points."""
    weights, (bias,), (multiplier,) = (array.tolist() for array in model.numbers[node.name])
    return weights, bias, multiplier, [grid.zero for grid in model.input_grids(node)]


@C.register(Join)
def _join(op: Join, node: Node, model: IntegerModel) -> Step:
    weights, bias, multiplier, zeros = _single_numbers(model, node)
    calls = []
    start = 0
    for earlier, weight, zero in zip(node.inputs, weights, zeros, strict=True):
        gain = Constant("gain", "Gain", [weight, [bias - zero * weight, multiplier]])
        channels = earlier.output_shape[-1]
        sizes = [channels, node.positions, node.output_shape[-1]]
        work: Work = {"join": (1, node.positions, node.positions * channels)}
        calls.append(Call("join", [gain, Output(earlier.name), Output(node.name, start), *sizes], work))
        start += channels
    return Step(calls)


def _spans(node: Node) -> list[list[int]]:
    """From the innermost axis: its length and each input's step. Neighbours along which both just go on are one."""
    shapes = [with_rank(earlier.output_shape, len(node.output_shape)) for earlier in node.inputs]
    spans: list[list[int]] = []
    for axis, size in reversed(list(enumerate(node.output_shape))):
        steps = [math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for shape in shapes]
        if spans and steps == [spans[-1][0] * step for step in spans[-1][1:]]:
            spans[-1][0] *= size
        elif size > 1:
            spans.append([size, *steps])
    return spans or [[1, 0, 0]]


@C.register(Add, BroadcastAdd, Multiply)
def _merge(op: Op, node: Node, model: IntegerModel) -> Step:
    weights, bias, multiplier, zeros = _single_numbers(model, node)
    spans = _spans(node)
    lines = math.prod(node.output_shape) // spans[0][0]
    if isinstance(op, Multiply):
        kernel = "multiply"
        terms = [*zeros, [bias, multiplier]]
        last = weights
    else:
        kernel = "add"
        terms = [*weights, [bias - int(np.dot(weights, zeros)), multiplier]]
        last = []
    constants = [Constant("merge", "Merge", [lines, len(spans), *terms]), Constant("spans", "Span", np.array(spans))]
    work: Work = {kernel: (1, lines, lines * (len(spans) - 1), lines * spans[0][0])}
    return Step([Call(kernel, [*constants, *outputs_of(node), *last], work)], in_place=True)


@C.register(MaxPool, AdaptiveMaxPool, AvgPool, AdaptiveAvgPool)
def _pool(op: Pool, node: Node, model: IntegerModel) -> Step:
    windows = windows_of(op, node.input_shape)
    channels = node.output_shape[-1]
    pixels = node.positions
    axes = [[1, 1, 1, 1, 1, 0]] * (3 - len(windows)) + [
        [
            it.size,
            it.outputs,
            *([it.reach, it.stride, it.dilation, it.before] if isinstance(it, SlidingAxis) else [0, 0, 1, 0]),
        ]
        for it in windows
    ]
    shape = Constant("shape", "Pool", [channels, pixels, int(counts_padding(op)), int(model.limit(node) > 127), axes])
    sizes = [1.0] * (3 - len(windows)) + [(it.members() != OUTSIDE).sum(axis=1).mean() for it in windows]
    planes, lines, members = (pixels * np.cumprod(sizes)).tolist()
    counts = (1, pixels, planes, lines, members, pixels * channels, members * channels)
    work: Work = {"find_window": (pixels, pixels * sum(isinstance(it, AdaptiveAxis) for it in windows))}
    if isinstance(op, Maximizing):
        return Step([Call("max_pool", [shape, *outputs_of(node)], work | {"max_pool": counts})])
    (weight,), bias, multiplier, (zero,) = _single_numbers(model, node)
    gain = Constant("gain", "Gain", [weight, [bias, multiplier]])
    sums = Scratch(4 * channels, "int32_t")
    return Step([Call("average_pool", [shape, gain, *outputs_of(node), zero, sums], work | {"average_pool": counts})])


@C.register(Interpolate)
def _interpolate(op: Interpolate, node: Node, model: IntegerModel) -> Step:
    bits, places = fixed_places(node)
    _, bias, multiplier, (zero,) = _single_numbers(model, node)
    rank = len(places)
    channels = node.output_shape[-1]
    pixels = node.positions
    sizes = [[1] * (3 - rank) + list(shape[:-1]) for shape in (node.input_shape, node.output_shape)]
    constants = [
        Constant("shape", "Resizing", [channels, pixels, rank, bits, *sizes]),
        Constant("places", "int32_t", np.concatenate(places[::-1])),
        Constant("rescale", "Rescale", [bias - zero * 2 ** (bits * rank), multiplier]),
    ]
    corners = pixels * 2**rank
    used = math.prod(len(it) + int(np.count_nonzero(it % 2**bits)) for it in places)
    work: Work = {"interpolate": (1, pixels, corners, corners * rank, used, pixels * channels, used * channels)}
    return Step([Call("interpolate", [*constants, *outputs_of(node), Scratch(4 * channels, "int32_t")], work)])


def _loops(move: Rearrange) -> tuple[int, list[Doubles]]:
    """How many values lie side by side on both ends, and the loops around them from the innermost; NaN for zeros."""
    run = 1
    loops = [np.array(loop, np.float64) for loop in move.offsets[::-1]]
    while loops and np.array_equal(loops[0], loops[0][0] + run * np.arange(len(loops[0]))):
        first, *loops = loops
        run = run * len(first)
        loops = [first[0] + loops[0], *loops[1:]] if loops else []
        if not loops:
            return run, [first[:1]]
    merged = loops[:1]
    for loop in loops[1:]:
        if len(loop) * len(merged[-1]) <= _LONGEST_MERGED_LOOP:
            merged[-1] = np.add.outer(loop, merged[-1]).ravel()
        else:
            merged.append(loop)
    return run, merged


@C.register(Flatten, Rearrange)
def _move(op: Move, node: Node, model: IntegerModel) -> Step:
    if keeps_order(node):
        return Step([])
    run, loops = _loops(op if isinstance(op, Rearrange) else Rearrange.of(sources_of(node)))
    size = math.prod(node.output_shape)
    lines = math.prod(map(len, loops[1:]))
    lists = np.nan_to_num(np.concatenate([[len(loop), *loop] for loop in loops]), nan=ZEROS).astype(np.int64)
    constants = [
        Constant("shape", "Move", [lines, len(loops), run]),
        Constant("offsets", "int32_t", lists, np.array([1 + len(loop) for loop in loops])),
    ]
    copied = run * math.prod(int(np.isfinite(loop).sum()) for loop in loops)
    work: Work = {
        "rearrange": (1, lines, lines * (len(loops) - 1), copied / run, (size - copied) / run, copied, size - copied)
    }
    return Step([Call("rearrange", [*constants, *outputs_of(node), model.grids[node.name].zero], work)])
