"""Makes a network from a PyTorch module."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import fx

from workbench import nn
from workbench._engines.torch.copies import checked_module
from workbench._engines.torch.modes import with_cpu_as_default, without_autocast
from workbench._graph.node import Op, stem_of
from workbench._graph.shapes import Shape, checked_shape
from workbench._graph.source_traits import SourceTraits
from workbench._interop.channels_first import channels_first
from workbench._interop.importing.advice import NO_LAYER, NO_SEQUENCE_LAYER, ONLY_IN_PYTORCH
from workbench._interop.importing.finalize import Imported, finalize
from workbench._interop.importing.verification import difference_from
from workbench._interop.importing.views import Unsupported
from workbench._interop.torch.layer_tensors import LayerTensors, source_parameters
from workbench._interop.torch.reader import Reader, refusal
from workbench._interop.torch.trace import WithoutDropout, Wrapper, evaluate_module, private_copy, trace, user_path
from workbench._memory import check_fits
from workbench._network.network import Network
from workbench._notices import free_name, quoted, warn
from workbench._ops.linear import Weighted
from workbench._ops.reshape import Move


def import_module(module: torch.nn.Module, input_shape: Sequence[int]) -> Network:
    try:
        module_import = ModuleImport(checked_module("module", module), checked_shape("input_shape", input_shape))
    except ValueError as error:
        if NO_LAYER in str(error) or NO_SEQUENCE_LAYER in str(error):
            raise ValueError(f"{error}. {ONLY_IN_PYTORCH}") from None
        raise
    for message in module_import.warning_messages():
        warn(message)
    imported = module_import.imported
    return Network(imported.graph, imported.params, _traits=SourceTraits(module_import.frozen, imported.head))


class ModuleImport:
    """A module's graph, checked against the module. `weights` says where each layer's parameters are in it."""

    @without_autocast()
    @with_cpu_as_default()
    def __init__(self, module: torch.nn.Module, input_shape: Shape, *, channels_first: bool = True) -> None:
        check_fits(12 * math.prod(input_shape), f"three samples of input_shape {input_shape}")
        self._root = private_copy(module, channels_first=channels_first)
        # Training mode shows the dropouts. A second trace, at another batch size too, shows that the rest is general.
        training, self.weights = self._read(input_shape, batch=2, training=True)
        inference, _ = self._read(input_shape, batch=3, training=False)
        self._check_same(training, inference)
        self.imported = dataclasses.replace(training, head=inference.head)
        self._dropouts = WithoutDropout()
        if difference := difference_from(partial(evaluate_module, self._root, mode=self._dropouts), self.imported):
            raise ValueError(
                f"cannot import the module, as it does not compute what its trace shows: {difference}. Its forward may "
                "test the type of its input, draw random numbers, keep a state, or use batch statistics in evaluation"
            )

    def _read(self, input_shape: Shape, *, batch: int, training: bool) -> tuple[Imported, dict[str, LayerTensors]]:
        root = self._root
        reader = Reader(root, trace(root, (batch, *channels_first(input_shape)), training=training), input_shape, batch)
        namer = _LayerNamer(root)
        try:
            reader.run_on_zeros()
            y = reader.returned
            if not training and y.node is reader.builder.input:  # It is a lone dropout.
                y = reader.builder.elementwise(y, nn.Dropout(0))
            return finalize(reader.builder, y, namer.name_for), namer.weights
        except Unsupported as error:
            raise refusal(error.culprit or reader.builder.origin, root, error.reason) from None

    def _check_same(self, training: Imported, inference: Imported) -> None:
        """Refuse a module whose two traces differ in more than dropouts and moves."""
        for one, other in zip_longest(_computing_ops(training), _computing_ops(inference)):
            if one and other and (one[0], one[1].meta["location"]) == (other[0], other[1].meta["location"]):
                continue
            reason = "here forward depends on self.training or on the batch size; make it the same for all"
            raise refusal((one or other)[1], self._root, reason)

    @property
    def weight_paths(self) -> dict[str, str]:
        """The path of each layer's weights in the module. It is empty where they are computed."""
        return {name: user_path(weights.paths.get("weight") or "") for name, weights in self.weights.items()}

    @property
    def frozen(self) -> tuple[str, ...]:
        """The layers that PyTorch would not train. A module with no others has only been set up for inference."""
        frozen = tuple(name for name, weights in self.weights.items() if weights.is_frozen)
        return frozen if len(frozen) < len(self.weights) else ()

    def warning_messages(self) -> Iterator[str]:
        for name, weights in self.weights.items():
            yield from (f"layer {name!r} {difference}" for difference in weights.differences)
        if self.weights and all(weights.is_frozen for weights in self.weights.values()):
            yield "every layer of the module is frozen, as for inference, so here they all train and can be pruned"
        for line in self._dropouts.left_on:
            yield (
                f"a dropout{f' ({line})' if line else ''} stays on in eval mode, so the module's answers are random. "
                "Here it acts only in training. For the same in PyTorch, call it with training=self.training"
            )
        if fixed := self._fixed_parameters():
            yield f"the parameters {quoted(fixed)} come in as fixed numbers, which training leaves alone"

    def _fixed_parameters(self) -> list[str]:
        """The paths of the module's trainable parameters that have become constants."""
        trained = {id(tensor) for weights in self.weights.values() for tensor in weights.tensors}
        output = next(iter(self.imported.origins.values())).graph.find_nodes(op="output")[0]
        parameters = {path: self._root.get_parameter(path) for path in source_parameters(self._root, output)}
        return sorted(
            user_path(path)
            for path, parameter in parameters.items()
            if parameter.requires_grad and id(parameter) not in trained
        )


def _computing_ops(imported: Imported) -> list[tuple[Op, fx.Node]]:
    """Each op that is neither a dropout nor a move, without its name and with its origin."""
    return [
        (dataclasses.replace(node.op, name=None), imported.origins[node.name])
        for node in imported.graph.nodes
        if not isinstance(node.op, nn.Dropout | Move)
    ]


class _LayerNamer:
    """Names a layer by its module's path, or its weight's; failing both, by its kind under the caller's path."""

    def __init__(self, root: Wrapper) -> None:
        self.weights: dict[str, LayerTensors] = {}
        self._root = root
        self._taken = set[str]()
        self._module_names = {user_path(path) for path, _ in root.named_modules()}
        self._owners: dict[int, str] = {}

    def name_for(self, origin: fx.Node, op: Op) -> str:
        weights = LayerTensors(self._root, origin) if isinstance(op, Weighted | nn.BatchNorm | nn.PReLU) else None
        own = weights.name if weights else self._own_name(origin)
        wanted = own or f"{origin.meta['location'].module}.{stem_of(op)}".lstrip(".")
        name = free_name(wanted, lambda name: name in self._taken or (name != own and name in self._module_names))
        self._taken.add(name)
        if weights:
            self.weights[name] = weights
            for tensor in weights.tensors:
                if (owner := self._owners.setdefault(id(tensor), name)) != name:
                    raise Unsupported(f"its weights are used twice, first as {owner!r}; give each use its own", origin)
        return name

    def _own_name(self, origin: fx.Node) -> str:
        """The path of a module without parameters. One that has some keeps its path for the layer that has them."""
        if origin.op != "call_module" or self._root.get_submodule(str(origin.target)).state_dict():
            return ""
        return user_path(str(origin.target))
