"""Makes a network from a PyTorch module."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch
from torch import fx
from torch.nn.utils import parametrize

from workbench import nn
from workbench._graph.graph import Graph
from workbench._graph.node import stem_of
from workbench._graph.parameters import initial_params
from workbench._graph.shapes import Shape, checked_shape
from workbench._graph.store import Buffer, Params
from workbench._interop.channels_first import FeatureOrders, channels_first, from_channels_first
from workbench._interop.torch.flow import Chain, Step, walk
from workbench._interop.torch.reader import read_chain, refusal
from workbench._interop.torch.trace import Wrapper, private_copy, trace, user_path
from workbench._memory import check_fits
from workbench._notices import free_name
from workbench._ops.containers import lay_out
from workbench._training.network import Network


def import_module(module: torch.nn.Module, input_shape: Sequence[int]) -> Network:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not a state dict or a path; got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("module must be an ordinary torch.nn.Module; TorchScript modules cannot be traced")
    shape = checked_shape("input_shape", input_shape)
    check_fits(12 * math.prod(shape), f"three samples of input_shape {shape}")
    root = private_copy(module)
    # Training mode shows the dropouts; a second look, at another batch size too, shows that the rest holds in general.
    chain = _chain(root, shape, batch_size=2, training=True)
    if not chain:
        raise ValueError("cannot import the module: forward returns its input unchanged")
    assembly = Assembly(root)
    graph = lay_out(nn.Sequential(assembly.layers(chain)), shape)
    _check_same(root, chain, _chain(root, shape, batch_size=3, training=False))
    params = _filled_params(root, graph, assembly.steps)
    for message in _cautions(graph, params, assembly.steps):
        warnings.warn(message, UserWarning, stacklevel=3)
    return Network(graph, params)


def _chain(root: Wrapper, input_shape: Shape, *, batch_size: int, training: bool) -> Chain:
    batch_shape = (batch_size, *channels_first(input_shape))
    return read_chain(root, trace(root, batch_shape, training=training), batch_shape)


def _check_same(root: Wrapper, training: Chain, inference: Chain) -> None:
    first, second = (
        [step for step in walk(chain) if not isinstance(step.layer, nn.Dropout)] for chain in (training, inference)
    )
    for one, other in zip_longest(first, second):
        if not (one and other and (one.layer, one.origin.meta["place"]) == (other.layer, other.origin.meta["place"])):
            raise refusal((one or other).origin, root, "here forward depends on self.training or on the batch size")


def _filled_params(root: Wrapper, graph: Graph, steps: dict[str, Step]) -> Params:
    orders = FeatureOrders(graph, {name for name, step in steps.items() if step.channels_last})
    if orders.conflicts:
        raise refusal(
            steps[min(orders.conflicts)].origin,
            root,
            "its features reach the output, or a sum with features in another order, with no Linear between to absorb "
            "the change from PyTorch's channel-by-channel order to the channels-last order used here. Import the "
            "module without this flatten, or move the channels last first: x.movedim(1, -1).flatten(1)",
        )
    params = initial_params(graph, seed=0)
    for node in graph.nodes:
        store = params[node.name]
        arrays = {key: tensor.detach().numpy() for key, tensor in steps[node.name].tensors.items()}
        for buffer, array in from_channels_first(node, arrays, orders).items():
            store[buffer][...] = array + 0.0  # A mask leaves -0.0 in place of a negative weight.
        if Buffer.MASK in store:
            store[Buffer.MASK][...] = store[Buffer.WEIGHTS] != 0
    return params


def _cautions(graph: Graph, params: Params, steps: dict[str, Step]) -> Iterator[str]:
    for name, step in steps.items():
        yield from (f"layer {name!r} {caution}" for caution in step.cautions)
    for node in graph.weighted:
        if not params[node.name][Buffer.MASK].any():
            yield f"every weight of layer {node.name!r} is 0, so all are masked and will stay 0 in training"


class Assembly:
    """Names the steps of a chain and nests them as layers. `steps` gives the step behind each layer."""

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
