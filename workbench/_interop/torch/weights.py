"""Which of a module's own tensors an operation's numbers are."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn.utils import parametrize

from workbench._interop.channels_first import BUFFERS
from workbench._interop.importing.views import Unsupported
from workbench._interop.torch.catalog import recognise
from workbench._interop.torch.trace import Wrapper, is_shape_query, user_path


class Weights:
    """For the origin of a layer with numbers of its own. `paths` has an attribute's path for each of its arrays."""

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
        """None for an array that is computed from constants."""
        if self._module is not None:
            return f"{self._origin.target}.{key}"
        if value.op == "get_attr":
            return str(value.target)
        if not (parameters := parameters_behind(self._root, value)):
            return None
        if value.target is operator.mul and all(it.op == "get_attr" for it in value.all_input_nodes):
            others = [self._tensor(str(it.target)) for it in value.all_input_nodes if it.target not in parameters]
            if len(others) == 1 and ((others[0] == 0) | (others[0] == 1)).all():
                return parameters[0]
        raise Unsupported("it computes weights from a parameter; only a mask of 0 and 1 may be multiplied in", value)

    def _tensor(self, path: str) -> torch.Tensor:
        tensor: torch.Tensor = operator.attrgetter(path)(self._root)
        return tensor

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Those that no other layer may use too."""
        if self._module is not None:
            return [*self._module.parameters(), *self._module.buffers()]
        return [it for path in self.paths.values() if path and isinstance(it := self._tensor(path), torch.nn.Parameter)]

    @property
    def name(self) -> str:
        """A module's path; for a function, its weight's, if that is a parameter."""
        if self._module is not None:
            return user_path(str(self._origin.target))
        parameters = [it for it in self.paths.values() if it and isinstance(self._tensor(it), torch.nn.Parameter)]
        return user_path(next(iter(parameters), "").removesuffix(".weight"))

    @property
    def is_frozen(self) -> bool:
        """Whether its weights do not train. They decide for the layer, since its bias cannot go another way here."""
        return "weight" in self.paths and not self._trains("weight")

    def _trains(self, key: str) -> bool:
        if self._module is None:
            return (path := self.paths[key]) is not None and self._tensor(path).requires_grad
        parameters = self._module.named_parameters()  # A parametrization holds the weights under other names.
        return any(it.requires_grad for name, it in parameters if (name == "bias") == (key == "bias"))

    @property
    def cautions(self) -> list[str]:
        """How it will train differently here."""
        module = self._module
        is_norm = "running_mean" in self.paths
        cautions = {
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
        return [caution for caution, applies in cautions.items() if applies]


def parameters_behind(root: Wrapper, node: fx.Node) -> list[str]:
    """The paths of the parameters that a constant is computed from."""
    known = dict(root.named_parameters(remove_duplicate=False))
    found = []
    waiting = [node]
    seen = set()
    while waiting:
        if (node := waiting.pop()) not in seen and not is_shape_query(node):
            seen.add(node)
            found += [str(node.target)] if node.op == "get_attr" and node.target in known else []
            waiting += node.all_input_nodes
    return found
