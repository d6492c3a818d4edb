"""Names the steps of an imported chain and nests them as layers."""

import dataclasses

import torch
from torch import fx
from torch.nn.utils import parametrize

from workbench import nn
from workbench._graph.layer import stem_of
from workbench._interop.names import free_name
from workbench._interop.torch.flow import Chain, Step
from workbench._interop.torch.reader import refusal
from workbench._interop.torch.trace import Wrapper, user_path


class Assembly:
    """`steps` gives the step behind each layer that `layers` has made."""

    def __init__(self, root: Wrapper) -> None:
        self.steps: dict[str, Step] = {}
        self._root = root
        self._module_names = {user_path(path) for path, _ in root.named_modules()}
        self._parameters = dict(root.named_parameters(remove_duplicate=False))
        self._owners: dict[int, str] = {}

    def layers(self, chain: Chain) -> list[nn.Layer]:
        return [self._layer(step) for step in chain]

    def _layer(self, step: Step) -> nn.Layer:
        if step.layer is None:
            main, shortcut = map(self.layers, step.branches)
            layer: nn.Layer = nn.Residual(main, shortcut=shortcut)
        else:
            layer = step.layer
        if (step.tensors or isinstance(layer, nn.Dropout)) and step in self.steps.values():
            raise refusal(
                step.origin, self._root, "skip connections cross here; residuals must nest or follow each other"
            )
        name = self._name(step, layer)
        for tensor in self._learnt_tensors(step):
            if (owner := self._owners.setdefault(id(tensor), name)) != name:
                raise refusal(step.origin, self._root, f"its weights are used twice, first as {owner!r}")
        if self._is_parametrized(step.origin):
            caution = "has a parametrization; its present weights are imported, and train as plain weights"
            step = dataclasses.replace(step, cautions=(*step.cautions, caution))
        self.steps[name] = step
        return dataclasses.replace(layer, name=name)

    def _name(self, step: Step, layer: nn.Layer) -> str:
        """A module's path; for a function, its weight's; failing both, the kind of layer under the caller's path."""
        if step.origin.op == "call_module":
            own = user_path(str(step.origin.target))
        else:
            path = next(iter(self._parameter_paths(step.origin)), "") if step.tensors else ""
            own = user_path(path.removesuffix(".weight"))
        wanted = own or f"{step.origin.meta['place'].module}.{stem_of(layer)}".lstrip(".")
        return free_name(wanted, lambda name: name in self.steps or (name != own and name in self._module_names))

    def _parameter_paths(self, node: fx.Node) -> list[str]:
        """The parameters that a function call reads, directly or times a mask."""
        arguments = node.all_input_nodes[1:]
        sources = [source for argument in arguments for source in (argument, *argument.all_input_nodes)]
        return [
            str(source.target) for source in sources if source.op == "get_attr" and source.target in self._parameters
        ]

    def _learnt_tensors(self, step: Step) -> list[torch.Tensor]:
        if step.origin.op == "call_module":
            module = self._root.get_submodule(str(step.origin.target))
            return [*module.parameters(), *module.buffers()]
        return [self._parameters[path] for path in self._parameter_paths(step.origin)] if step.tensors else []

    def _is_parametrized(self, node: fx.Node) -> bool:
        return node.op == "call_module" and parametrize.is_parametrized(self._root.get_submodule(str(node.target)))
