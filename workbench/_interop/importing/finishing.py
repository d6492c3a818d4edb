"""From the nodes that a reader has made to a graph: ordered, tidied, named, and checked against the original."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from workbench import nn
from workbench._graph.graph import Graph
from workbench._graph.interpreter import interpret
from workbench._graph.node import Node, Op
from workbench._graph.store import Floats, Params
from workbench._interop.importing.advice import INNER_SOFTMAX
from workbench._interop.importing.assembly import Assembly, padding_of
from workbench._interop.importing.views import Unsupported, View
from workbench._ops.activations import SigmoidHead, sigmoid_head
from workbench._ops.containers import written_down
from workbench._ops.feature_order import with_own_order, with_plain_flattens
from workbench._ops.linear import Weighted
from workbench._ops.merge import Add
from workbench._ops.norm import Scale, followed_by_scale
from workbench._ops.reshape import Rearrange, sources_of

_TOLERANCE = 3e-4
_NUDGE = 1e-6


@dataclass(frozen=True)
class Imported:
    graph: Graph
    params: Params
    origins: dict[str, Any]
    head: str | None
    """The softmax that was left out."""
    output_axis: int
    """Where the original's output has its channels."""


Namer = Callable[[Any, Op], str]
"""Given a node's origin and op, in running order, a name that it has not given before."""


def finished(build: Assembly, y: View, name: Namer, *, output_axis: int = 1, fold_scales: bool = False) -> Imported:
    head = build.notes[y.node].head if y.node in build.notes else None
    if head:
        classes = y.node.output_shape[-1]
        y = y.onto(y.node.inputs[0])
    if len(y.node.output_shape) == 1 and sum(size > 1 for size in y.shape[1:]) <= 1 and y.shape[:1] == (y.batch,):
        y = y.moved(y.positions.reshape(y.batch, -1))
    output = build.node_of(y, output_axis if y.ndim > 2 else 1)
    nodes = _running_order(output)
    if not nodes:
        raise ValueError("the model returns its input unchanged")
    for node in nodes:
        if refusal := build.notes[node].refusal:
            raise Unsupported(refusal, build.notes[node].origin)
    if head and output.output_shape[-1] != classes:
        raise Unsupported(INNER_SOFTMAX, y.origin)
    graph, params, origins = _named(build, nodes, name, fold_scales)
    graph, params = with_plain_flattens(with_own_order(graph), params)
    return Imported(written_down(_with_sigmoid_head(graph)), params, origins, head, output_axis)


def _running_order(output: Node) -> dict[Node, list[Node]]:
    """The nodes that lead to the output, with their inputs. Of a sum's branches the longer comes first.

    That is the order in which a `Residual` is laid out, and default names and dropout go by it.
    """
    fork: dict[Node, Node] = {}
    depth: Counter[Node] = Counter()
    for node in _depth_first(output, lambda node: list(node.inputs)):
        paths = set(node.inputs)
        while len(paths) > 1:
            paths.remove(deepest := max(paths, key=depth.__getitem__))
            paths.add(fork[deepest])
        fork[node] = paths.pop()
        depth[node] = depth[fork[node]] + 1

    def inputs_of(node: Node) -> list[Node]:
        return sorted(node.inputs, key=lambda it: -depth[it]) if isinstance(node.op, Add) else list(node.inputs)

    return {node: inputs_of(node) for node in _depth_first(output, inputs_of)}


def _depth_first(output: Node, inputs_of: Callable[[Node], list[Node]]) -> list[Node]:
    done: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        if earlier := [it for it in inputs_of(waiting[-1]) if it not in done]:
            waiting.append(earlier[0])
        else:
            done[waiting.pop()] = None
    return [node for node in done if node.inputs]


def _named(
    build: Assembly, nodes: dict[Node, list[Node]], name: Namer, fold_scales: bool
) -> tuple[Graph, Params, dict[str, Any]]:
    """A crop, or perhaps a scale, that alone reads a layer becomes part of that layer."""
    readers: dict[Node, list[Node]] = {}
    for node, inputs in nodes.items():
        for earlier in inputs:
            readers.setdefault(earlier, []).append(node)
    made = {build.input: build.input}
    params = {}
    origins = {}
    for node, inputs in nodes.items():
        if node in made:
            continue
        op = node.op
        note = build.notes[node]
        absorbed = [node]
        store = note.store
        if node.weight_count and len(readers.get(node, ())) == 1:
            (after,) = readers[node]
            if isinstance(after.op, Rearrange) and (cropped := _cropped(node, after)):
                op = cropped
                absorbed = [node, after]
            elif fold_scales and isinstance(after.op, Scale) and isinstance(op, Weighted):
                op = replace(op, bias=True)
                store = followed_by_scale(store, build.notes[after].store)
                absorbed = [node, after]
        own = name(note.origin, op)
        named = Node(own, replace(op, name=own), [made[earlier] for earlier in inputs])
        made |= dict.fromkeys(absorbed, named)
        params[own] = store
        origins[own] = note.origin
    return Graph(build.input, list(dict.fromkeys(made.values()))[1:]), params, origins


def _cropped(layer: Node, crop: Node) -> Op | None:
    """The convolution with less padding, if that gives just what the crop leaves of it."""
    sources = sources_of(crop)
    shape = layer.output_shape
    if not isinstance(layer.op, nn.Conv) or sources.ndim != len(shape) or sources.min() < 0:
        return None
    starts = [int(it) for it in np.unravel_index(sources.flat[0], shape)]
    box = tuple(slice(start, start + size) for start, size in zip(starts, sources.shape, strict=True))
    pairs = tuple(
        (axis.before - kept.start * axis.stride, axis.after - (axis.outputs - kept.stop) * axis.stride)
        for axis, kept in zip(layer.axes, box, strict=False)
    )
    is_box = sources.shape[-1] == shape[-1] and np.array_equal(sources, np.arange(math.prod(shape)).reshape(shape)[box])
    return replace(layer.op, padding=padding_of(pairs)) if is_box and np.min(pairs) >= 0 else None


def _with_sigmoid_head(graph: Graph) -> Graph:
    last = sigmoid_head(graph, True) if len(graph.output_shape) == 1 else None
    return graph.with_ops({} if last is None else {last.name: SigmoidHead(name=last.name)})


def difference_from(original: Callable[[Floats], NDArray[Any]], imported: Imported) -> str | None:
    """How the two differ on a few samples, if by more than rounding. `original` takes a channels-last batch."""
    graph = imported.graph
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, *graph.input_shape), np.float32)
    x[1], x[2], x[3] = rng.random(graph.input_shape), 5 * x[2], 0.2 * x[3]
    with np.errstate(all="ignore"):
        ours = np.concatenate([interpret(graph, imported.params, sample[None]) for sample in x])
        if imported.head:
            ours = getattr(special, imported.head)(ours, axis=-1)
        theirs, nudged = (original(it) for it in (x, (x * (1 + _NUDGE * rng.standard_normal(x.shape))).astype(x.dtype)))
        if theirs.size != ours.size:
            return f"for {len(x)} samples its output has shape {theirs.shape}, and the network's {ours.shape}"
        if ours.ndim > 2:
            ours = np.moveaxis(ours, -1, imported.output_axis)
        ours, theirs, nudged = (it.reshape(len(x), -1) for it in (ours, theirs, nudged))
        finite = np.isfinite(theirs) & np.isfinite(nudged)
        error, size, noise = (
            np.where(finite, abs(it), 0).max(axis=1) for it in (ours - theirs, theirs, nudged - theirs)
        )
    if not finite.any():
        return "its output on sample inputs is NaN or infinite"
    if (error <= _TOLERANCE * size + 20 * noise + 1e-7).all():
        return None
    return f"on sample inputs their outputs differ by up to {error.max():.3g}, where the largest is {size.max():.3g}"
