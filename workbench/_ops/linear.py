"""Finds the values inside a network that no longer depend on its input."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workbench._graph.graph import Graph, Node, Params
from workbench._graph.node import BatchNorm, Conv, Dropout, Flatten, LeakyReLU, ReLU, Sigmoid, Tanh, Weighted
from workbench._graph.store import Buffer, ParamStore
from workbench._ops.pool import Averaging, MaxPool

Known = NDArray[np.float64]
"""One sample's values in inference mode, NaN wherever the input has a say."""

_ROUNDING = 1e-6  # the averages of one constant over windows of different sizes differ by this much


def grouped_weights(node: Node, store: ParamStore) -> NDArray[np.float32]:
    """The live weights as (groups, outputs of a group, kernel positions, inputs of a group)."""
    weights = np.where(store[Buffer.MASK], store[Buffer.WEIGHTS], np.float32(0))
    groups = node.layer.groups if isinstance(node.layer, Conv) else 1
    return weights.reshape(groups, len(weights) // groups, -1, weights.shape[-1])


def bias_from(weights: NDArray[np.float32], constants: Known) -> Known:
    """What the input channels that are not NaN in `constants` add to each output."""
    values = np.nan_to_num(constants).reshape(len(weights), -1)
    bias: Known = np.einsum("goki,gi->go", weights, values).ravel()
    return bias


def _reads_padding(node: Node) -> bool:
    if not isinstance(node.layer, Conv):
        return False
    return any(
        axis.before > 0 or (axis.outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation >= axis.size
        for axis in node.layer._axes(node.input_shape)
    )


def _foldable(node: Node, known: Known) -> Known:
    """For each input channel, the constant that a bias can stand in for; NaN if there is none.

    Beside zero padding, a constant other than 0 adds less at the border than in the middle, and no bias does that.
    """
    positions = known.reshape(-1, known.shape[-1])
    first = positions[0]
    level = np.isfinite(first) & np.isclose(positions, first, rtol=_ROUNDING, atol=0).all(axis=0)
    return np.where(level & (first == 0) if _reads_padding(node) else level, first, np.nan)


def _through_weights(node: Node, store: ParamStore, constants: Known) -> Known:
    weights = grouped_weights(node, store)
    varying = np.isnan(constants).reshape(len(weights), 1, -1)
    varies = (weights.any(axis=2) & varying).any(axis=2).ravel()
    outputs = bias_from(weights, constants) + (store[Buffer.BIAS] if Buffer.BIAS in node.parameter_shapes else 0)
    return np.broadcast_to(np.where(varies, np.nan, outputs), node.output_shape)


def _through_other(node: Node, store: ParamStore, known: Known) -> Known:
    match node.layer:
        case Flatten() | Dropout():
            return known.reshape(node.output_shape)
        case ReLU():
            return np.maximum(known, 0)
        case LeakyReLU(slope=slope):
            return np.where(known > 0, known, slope * known)
        case Sigmoid():
            return np.asarray((1 + np.tanh(known / 2)) / 2)
        case Tanh():
            return np.tanh(known)
        case BatchNorm(eps=eps):
            scale = store[Buffer.WEIGHTS] / np.sqrt(store[Buffer.RUNNING_VAR].astype(np.float64) + eps)
            return np.asarray(
                np.where(scale == 0, 0, (known - store[Buffer.RUNNING_MEAN]) * scale) + store[Buffer.BIAS]
            )
        case MaxPool() | Averaging() as pool if not np.isnan(known).all():
            return np.asarray(pool.forward(known[None].astype(np.float32))[0], np.float64)
    return np.full(node.output_shape, np.nan)


def constant_inputs(graph: Graph, params: Params) -> dict[str, Known]:
    """For each Dense and Conv, the input channels that could be folded into its bias exactly; NaN for the others."""
    constants = {}

    def follow(nodes: Sequence[Node], known: Known) -> Known:
        for node in nodes:
            if node.branches:
                main, shortcut = node.branches
                known = follow(main, known) + follow(shortcut, known)
            elif isinstance(node.layer, Weighted):
                constants[node.name] = _foldable(node, known)
                known = _through_weights(node, params[node.name], constants[node.name])
            else:
                known = _through_other(node, params[node.name], known)
        return known

    with np.errstate(all="ignore"):
        follow(graph.nodes, np.full(graph.input_shape, np.nan))
    return constants
