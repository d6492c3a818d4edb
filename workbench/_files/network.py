"""A network as a file, and the description of one with which a run's file begins too."""

from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from workbench._checks import as_unicode
from workbench._data.tables.encoder import Encoder, encoder_from_json, encoder_to_json
from workbench._data.targets import classes_from_json, classes_to_json
from workbench._files import container
from workbench._files.arrays import params_from_arrays, params_to_arrays
from workbench._files.atomic import PathLike
from workbench._files.values import from_json, to_json
from workbench._graph.graph import Graph
from workbench._graph.layer import Layer
from workbench._graph.node import Node, Op
from workbench._graph.parameters import checked_parameters
from workbench._graph.store import Buffer, Params
from workbench._memory import check_fits
from workbench._ops.containers import Sequential, lay_out, written_down
from workbench._values import stock_class

_OPS_OF_VERSION_1 = {
    *("Dense", "Conv", "BatchNorm", "Dropout", "Flatten", "Add"),
    *("ReLU", "LeakyReLU", "Sigmoid", "Tanh", "MaxPool", "AvgPool", "AdaptiveAvgPool"),
}


class Description(NamedTuple):
    """All of a network but its numbers."""

    graph: Graph
    classes: NDArray[Any] | None
    encoder: Encoder | None

    @property
    def version(self) -> int:
        """The oldest version of the format that can hold it."""
        ops = {stock_class(node.op).__name__ for node in self.graph.nodes}
        return 1 if ops <= _OPS_OF_VERSION_1 and _source(self.graph) else 2

    def to_json(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"model": to_json(_source(self.graph))}
        if saved["model"] is None:
            saved["nodes"] = [[it.name, to_json(it.op), [x.name for x in it.inputs]] for it in self.graph.nodes]
        saved["input_shape"] = list(self.graph.input_shape)
        return saved | {"classes": classes_to_json(self.classes), "encoder": encoder_to_json(self.encoder)}

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        encoder, graph, classes = (
            encoder_from_json(saved["encoder"]),
            _graph(saved),
            classes_from_json(saved["classes"]),
        )
        if classes is not None and len(classes) > graph.output_shape[-1]:
            raise ValueError(f"it lists {len(classes)} classes for {graph.output_shape[-1]} outputs")
        check_fits(5 * graph.parameter_count + 8 * graph.output_count, "the model that it describes")
        return cls(graph, classes, encoder)


def _source(graph: Graph) -> Layer | None:
    return graph.source or written_down(graph).source


def _graph(saved: Any) -> Graph:
    if saved["model"] is not None:
        return lay_out(from_json(saved["model"], Sequential), tuple(saved["input_shape"]))
    first, nodes = Node.input(tuple(saved["input_shape"])), []
    by_name = {first.name: first}
    for name, op, inputs in saved["nodes"]:
        nodes.append(Node(as_unicode(name), from_json(op, Op), [by_name[earlier] for earlier in inputs]))
        by_name[name] = nodes[-1]
    return Graph(first, nodes)


def network_to_bytes(description: Description, params: Params) -> bytes:
    graph = description.graph
    arrays = params_to_arrays(graph, checked_parameters(graph, params), "params")
    for node in graph.nodes:
        for key, array in params[node.name].items():
            if isinstance(key, Buffer):
                continue
            if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
                raise TypeError(f"buffer {key} of layer {node.name!r} must hold real numbers, not {array.dtype}")
            arrays[f"user/{node.name}/{key}"] = array.astype(array.dtype.newbyteorder("="))
    return container.serialized("network", description.to_json(), arrays, version=description.version)


def read_network(path: PathLike) -> tuple[Description, Params]:
    contents, arrays = container.read(path, "network")
    with container.blaming_file(path):
        description = Description.from_json(contents)
        params = params_from_arrays(description.graph, arrays, "params")
        for name, array in arrays.items():
            if name.startswith("user/"):
                layer, _, key = name.removeprefix("user/").rpartition("/")
                if int(key) < len(Buffer):
                    raise ValueError(f"array {name!r} is not a user's buffer")
                params[layer][int(key)] = array.copy()
        return description, params
