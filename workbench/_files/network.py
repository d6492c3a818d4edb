"""Saving and loading a network."""

from typing import Any

from numpy.typing import NDArray

from workbench._data.tables.encoder import encoder_from_json, encoder_to_json
from workbench._data.targets import classes_from_json, classes_to_json
from workbench._files import container
from workbench._files.arrays import params_from_arrays, params_to_arrays
from workbench._files.atomic import PathLike, write_atomically
from workbench._files.values import graph_from_json, graph_to_json
from workbench._graph.graph import Graph
from workbench._graph.parameters import checked_parameters
from workbench._graph.store import Buffer
from workbench._memory import check_fits
from workbench._training.network import Network


def description_to_json(graph: Graph, classes: NDArray[Any] | None, encoder: Any) -> dict[str, Any]:
    """All of a network but its numbers."""
    saved_encoder = None if encoder is None else encoder_to_json(encoder)
    return graph_to_json(graph) | {"classes": classes_to_json(classes), "encoder": saved_encoder}


def description_from_json(saved: Any) -> tuple[Graph, NDArray[Any] | None, Any]:
    encoder = None if saved["encoder"] is None else encoder_from_json(saved["encoder"])
    graph, classes = graph_from_json(saved), classes_from_json(saved["classes"])
    if classes is not None and len(classes) > graph.output_shape[-1]:
        raise ValueError(f"it lists {len(classes)} classes for {graph.output_shape[-1]} outputs")
    check_fits(5 * graph.parameter_count + 8 * graph.output_count, "the model that it describes")
    return graph, classes, encoder


def _serialized(network: Network) -> bytes:
    graph = network._graph
    arrays = params_to_arrays(graph, checked_parameters(graph, network.params), "params")
    for node in graph.nodes:
        for key, array in network.params[node.name].items():
            if isinstance(key, Buffer):
                continue
            if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
                raise TypeError(f"buffer {key} of layer {node.name!r} must hold real numbers, not {array.dtype}")
            arrays[f"user/{node.name}/{key}"] = array.astype(array.dtype.newbyteorder("="))
    return container.serialized("network", description_to_json(graph, network.classes, network.encoder), arrays)


def save_network(network: Network, path: PathLike) -> None:
    write_atomically(path, _serialized(network))


def network_bytes(network: Network) -> int:
    """The size of the file that `save_network` writes."""
    return len(_serialized(network))


def load_network(path: PathLike) -> Network:
    """Open a file written by `Network.save`, by this release or an earlier one. No code in a file is ever run.

    Raises ValueError, saying which, if the file is truncated, corrupted, another program's or from a newer release.
    """
    contents, arrays = container.read(path, "network")
    with container.blaming_file(path):
        graph, classes, encoder = description_from_json(contents)
        params = params_from_arrays(graph, arrays, "params")
        for name, array in arrays.items():
            if name.startswith("user/"):
                layer, _, key = name.removeprefix("user/").rpartition("/")
                if int(key) < len(Buffer):
                    raise ValueError(f"array {name!r} is not a user's buffer")
                params[layer][int(key)] = array.copy()
        return Network(graph, params, classes=classes, encoder=encoder)
