"""The digests that name runs in users' folders. THESE RECIPES ARE FROZEN: a change would orphan every saved run.

Each is the SHA-256 of a file that is never written, with the format version that it had when the recipe was made.
"""

import hashlib
from dataclasses import replace

from workbench._data.task_spec import TaskSpec
from workbench._files import container
from workbench._files.container import Arrays
from workbench._files.migrations import LATER_LAYER_FIELDS, Contents, abridged
from workbench._files.network import Description, network_to_saved
from workbench._graph.graph import Graph
from workbench._graph.node import Op
from workbench._graph.store import Params
from workbench._values import stock_class

_OPS_OF_VERSION_1 = {
    *("Dense", "Conv", "BatchNorm", "Dropout", "Flatten", "Add"),
    *("ReLU", "LeakyReLU", "Sigmoid", "Tanh", "MaxPool", "AvgPool", "AdaptiveAvgPool"),
}


def experiment_digest(contents: Contents, arrays: Arrays) -> str:
    """The key of an experiment, from what a run's file holds of it."""
    return _digest("experiment", abridged(contents), arrays, version=1)


def network_digest(graph: Graph, spec: TaskSpec, params: Params) -> str:
    """The digest of a network as a teacher. It has the oldest format version that could hold the network."""
    spec = replace(spec.without_observed, columns=None)
    contents, arrays = network_to_saved(Description(graph, spec, None), params)
    has_old_ops = all(_is_in_version_1(node.op) for node in graph.nodes)
    has_old_spec = list(spec.to_json()) == ["classes"] and not spec.is_binary(graph.output_shape[-1])
    is_nested = contents["model"] is not None
    version = 1 if has_old_ops and has_old_spec and is_nested else 2
    return _digest("network", abridged(contents), arrays, version=version)


def module_digest(contents: Contents, arrays: Arrays) -> str:
    """The digest of a PyTorch module as a teacher, from its description and its tensors."""
    return _digest("teacher", contents, arrays, version=2)


def _is_in_version_1(op: Op) -> bool:
    name = stock_class(op).__name__
    later_fields = LATER_LAYER_FIELDS.get(name, {})
    return name in _OPS_OF_VERSION_1 and all(getattr(op, key) == default for key, default in later_fields.items())


def _digest(kind: str, contents: Contents, arrays: Arrays, *, version: int) -> str:
    return hashlib.sha256(container.serialized(kind, contents, arrays, version=version)).hexdigest()
