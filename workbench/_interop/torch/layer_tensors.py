"""Finds which of a module's own tensors are the parameters of an operation."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn.utils import parametrize

from workbench._interop.channels_first import BUFFERS
from workbench._interop.importing.views import Unsupported
from workbench._interop.torch.catalog import recognise
from workbench._interop.torch.trace import Wrapper, is_shape_query, user_path


class LayerTensors:
    """The module's tensors behind one imported layer. `paths` has an attribute's path for each of its arrays."""

    def __init__(self, root: Wrapper, origin: fx.Node) -> None:
        operation = recognise(origin, root)
        assert operation is not None
        self._root = root
        self._origin = origin
        self.options = operation.options
        given = {key: self.options[key] for key in BUFFERS if self.options.get(key) is not None}
        self._module = root.get_submodule(str(origin.target)) if origin.op == "call_module" else None
        self.paths = {key: self._path(key, value) for key, value in given.items()}

    def _path(self, key: str, value: Any) -> str | None:
        """The path of the tensor behind an argument, or None if it is computed from constants."""
        if self._module is not None:
            return f"{self._origin.target}.{key}"
        if value.op == "get_attr":
            return str(value.target)
        if not (parameters := source_parameters(self._root, value)):
            return None
        if value.target is operator.mul and all(source.op == "get_attr" for source in value.all_input_nodes):
            others = [
                self._tensor(str(source.target)) for source in value.all_input_nodes if source.target not in parameters
            ]
            if len(others) == 1 and ((others[0] == 0) | (others[0] == 1)).all():
                return parameters[0]
        raise Unsupported("it computes weights from a parameter; only a mask of 0 and 1 may be multiplied in", value)

    def _tensor(self, path: str) -> torch.Tensor:
        tensor: torch.Tensor = operator.attrgetter(path)(self._root)
        return tensor

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The tensors that no other layer may use too."""
        if self._module is not None:
            return [*self._module.parameters(), *self._module.buffers()]
        tensors = [self._tensor(path) for path in self.paths.values() if path]
        return [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]

    @property
    def name(self) -> str:
        """The layer's name: its module's path or, for a function, that of its weight if that is a parameter."""
        if self._module is not None:
            return user_path(str(self._origin.target))
        parameters = [
            path for path in self.paths.values() if path and isinstance(self._tensor(path), torch.nn.Parameter)
        ]
        return user_path(next(iter(parameters), "").removesuffix(".weight"))

    @property
    def is_frozen(self) -> bool:
        """Whether the weights do not train. They decide for the layer, since here its bias does as they do."""
        return "weight" in self.paths and not self._trains("weight")

    def _trains(self, key: str) -> bool:
        if self._module is None:
            return (path := self.paths[key]) is not None and self._tensor(path).requires_grad
        parameters = self._module.named_parameters()  # A parametrization holds the weights under other names.
        return any(parameter.requires_grad for name, parameter in parameters if (name == "bias") == (key == "bias"))

    @property
    def differences(self) -> list[str]:
        """The ways in which the layer will train differently here."""
        module = self._module
        is_norm = "running_mean" in self.paths
        differences = {
            "has no scale or shift of its own (affine=False); here it learns both, from 1 and 0": (
                is_norm and "weight" not in self.paths
            ),
            "averages all batches alike (momentum=None); here it trains with momentum 0.1": (
                is_norm and self.options["momentum"] is None
            ),
            f"has only its {'weights' if self.is_frozen else 'bias'} frozen; here the bias does as the weights do": (
                {"weight", "bias"} <= self.paths.keys() and self._trains("weight") != self._trains("bias")
            ),
            "has a parametrization; its present weights are imported, and train as plain weights": (
                module is not None and (parametrize.is_parametrized(module) or module in self._root.weight_normed)
            ),
        }
        return [difference for difference, applies in differences.items() if applies]


def source_parameters(root: Wrapper, node: fx.Node) -> list[str]:
    """The paths of the parameters that a constant is computed from."""
    known = dict(root.named_parameters(remove_duplicate=False))
    found = []
    pending = [node]
    seen = set()
    while pending:
        if (node := pending.pop()) not in seen and not is_shape_query(node):
            seen.add(node)
            found += [str(node.target)] if node.op == "get_attr" and node.target in known else []
            pending += node.all_input_nodes
    return found
