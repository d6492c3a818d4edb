"""Checks that a model, a data set and a batch size fit together, before any kernel sees them."""

import math

import numpy as np

from workbench._data.dataset import Dataset
from workbench._graph.graph import Graph
from workbench._graph.store import Buffer
from workbench._training.network import Network


def check_fit(graph: Graph, data: Dataset, batch_size: int) -> None:
    samples = data._train_samples
    if graph.input_shape != tuple(data.input_shape):
        raise ValueError(f"model takes samples of shape {graph.input_shape}, but data has shape {data.input_shape}")
    if not graph.weighted:
        raise ValueError("model must have at least one Dense or Conv layer to train")
    if batch_size > len(samples):
        raise ValueError(f"batch_size ({batch_size}) must be at most the number of training samples ({len(samples)})")
    if len(graph.output_shape) != 1:
        raise ValueError(
            f"model must end in a flat vector, but its output has shape {graph.output_shape}; end it with Flatten "
            "and Dense"
        )
    (width,) = graph.output_shape
    if data.classes is not None and width < len(data.classes):
        raise ValueError(
            f"model must have an output for each of the data's {len(data.classes)} classes, "
            f"but its last layer's width is {width}"
        )
    if data.classes is None and width != samples.targets.shape[1]:
        raise ValueError(
            f"model must have as many outputs as the regression has targets ({samples.targets.shape[1]}), "
            f"but its last layer's width is {width}"
        )
    for node in graph.nodes:
        if Buffer.RUNNING_VAR in node.parameter_shapes and batch_size * math.prod(node.input_shape[:-1]) < 2:
            raise ValueError(f"batch_size ({batch_size}) must be at least 2 for the statistics of layer {node.name!r}")


def check_finite(network: Network) -> None:
    for node in network._graph.nodes:
        for key in node.parameter_shapes:
            if not np.isfinite(network.params[node.name][key]).all():
                raise ValueError(f"model must be finite, but {key.name} of layer {node.name!r} holds NaN or infinity")


def relabelling_warnings(network: Network, data: Dataset) -> list[str]:
    if network.classes is None or data.classes is None or list(network.classes) == list(data.classes):
        return []
    before, now = (f"{np.asarray(classes).tolist()!r:.80}" for classes in (network.classes, data.classes))
    return [f"the network was trained on the classes {before}, and its outputs will now stand for {now}"]
