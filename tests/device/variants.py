"""Networks whose C has more than layers: a softmax, scales for channels and targets, or a table's encoder."""

from dataclasses import replace

import numpy as np
import pandas as pd

from workbench import Buffer, Dataset, Network, nn
from workbench._data.task_spec import Scaling, TaskSpec
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.parameters import initial_params
from workbench._graph.store import ParamStore
from workbench._network.network import network_for_data
from workbench._network.quantized import QuantizedNetwork
from workbench._ops.containers import build_graph
from workbench._ops.softmax import Softmax
from workbench._quant.formats import ChannelScales
from workbench._quant.reference import interpret_integers


def by_reference(quantized, x):
    """What `predict` must give, by the NumPy reference of each op's integer rule."""
    model = quantized._model
    scale, zero_point = model.input_params
    x = np.asarray(x, np.float32)
    steps = x / np.float32(scale) if model.input_scales is None else model.input_scales.steps(x)
    integers = np.clip(np.rint(steps) + zero_point, -128, 127).astype(np.int8)
    return model.real_outputs(interpret_integers(model, integers).astype(np.float32))


def network_for(data):
    graph = build_graph(nn.Sequential([nn.Dense(len(data.classes))]), data.input_shape)
    return network_for_data(graph, initial_params(graph, 0), data)


def mixed_frame(seed=0, columns=50):
    """Mostly numbers of all sizes, and some timestamps and texts."""
    rng, frame = np.random.default_rng(seed), {}
    for n in range(columns):
        size = 10 ** rng.uniform(-8, 8)
        numbers = [rng.normal(size * rng.uniform(-9, 9), size, 200)] * 10 + [rng.normal(1.7e9, 30, 200)]
        texts = rng.choice([f"{'word' * k} {n}" for k in range(1, rng.integers(3, 8))], 200)
        frame[f"c{n}"] = [*numbers, texts][rng.integers(12)]
    return pd.DataFrame(frame).assign(y=rng.choice(["a", "longer name", "other"], 200))


def table_network(seed=0, columns=50, used=1):
    """It reads that share of its inputs."""
    network = network_for(data := Dataset.from_frame(mixed_frame(seed, columns), "y"))
    network.params["dense_1"][Buffer.MASK][...] = np.random.default_rng(seed).random(data.input_shape) < used
    return network, data


def with_softmax(network, *, log):
    graph = network._graph
    node = Node("softmax", Softmax(log=log), [graph.output])
    return Network(Graph(graph.input, [*graph.nodes, node]), network.params | {"softmax": ParamStore()})


def with_tables(quantized, *, inputs=False, outputs=False, targets=False, seed=0):
    """With made-up scales."""
    rng, model = np.random.default_rng(seed), quantized._model
    widths = model.graph.input_shape[-1], model.graph.output_shape[-1]

    def table(width, scale):
        scales = scale * 10 ** rng.uniform(-1, 1, width)
        return ChannelScales(*np.float32([scales, scales * rng.normal(size=width) * 10 ** rng.uniform(0, 3, width)]))

    model = replace(
        model,
        input_scales=table(widths[0], 0.03) if inputs else None,
        output_scales=table(widths[1], 1e-3) if outputs else None,
        reserved=(widths[0] * inputs, widths[1] * outputs),
    )
    scale, mean = table(widths[1], 50)
    spec = TaskSpec(scaling=Scaling(tuple(mean.tolist()), tuple(scale.tolist())) if targets else None)
    return QuantizedNetwork(quantized._contents._replace(model=model, spec=spec))
