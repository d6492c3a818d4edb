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
from workbench._engines.torch.modes import without_autocast
from workbench._graph.node import Op, stem_of
from workbench._graph.shapes import Shape, checked_shape
from workbench._graph.source_traits import SourceTraits
from workbench._interop.channels_first import channels_first
from workbench._interop.importing.finishing import Imported, difference_from, finished
from workbench._interop.importing.views import Unsupported
from workbench._interop.torch.reader import Reader, refusal
from workbench._interop.torch.trace import WithoutDropout, Wrapper, evaluated, private_copy, trace, user_path
from workbench._interop.torch.weights import Weights, parameters_behind
from workbench._memory import check_fits
from workbench._network.network import Network
from workbench._notices import free_name, quoted, warn
from workbench._ops.linear import Weighted
from workbench._ops.reshape import Move


def import_module(module: torch.nn.Module, input_shape: Sequence[int]) -> Network:
    reading = Reading(checked_module("module", module), checked_shape("input_shape", input_shape))
    for message in reading.cautions():
        warn(message)
    imported = reading.imported
    return Network(imported.graph, imported.params, _traits=SourceTraits(reading.frozen, imported.head))


class Reading:
    """A module's graph, checked against the module. `weights` says where each layer's numbers are in it."""

    @without_autocast()
    def __init__(self, module: torch.nn.Module, input_shape: Shape, *, channels_first: bool = True) -> None:
        check_fits(12 * math.prod(input_shape), f"three samples of input_shape {input_shape}")
        self._root = root = private_copy(module, channels_first=channels_first)
        # Training mode shows the dropouts. A second look, at another batch size too, shows that the rest is general.
        training, self.weights = self._read(input_shape, batch=2, training=True)
        inference, _ = self._read(input_shape, batch=3, training=False)
        self._check_same(training, inference)
        self.imported = dataclasses.replace(training, head=inference.head)
        self._dropouts = WithoutDropout()
        if difference := difference_from(partial(evaluated, root, mode=self._dropouts), self.imported):
            raise ValueError(
                f"cannot import the module, as it does not compute what its trace shows: {difference}. Its forward may "
                "test the type of its input, draw random numbers, keep a state, or use batch statistics in evaluation"
            )

    def _read(self, input_shape: Shape, *, batch: int, training: bool) -> tuple[Imported, dict[str, Weights]]:
        root = self._root
        reader = Reader(root, trace(root, (batch, *channels_first(input_shape)), training=training), input_shape, batch)
        names = _Names(root)
        try:
            reader.on_zeros()
            y = reader.returned
            if not training and y.node is reader.build.input:  # It is a lone dropout.
                y = reader.build.by_value(y, nn.Dropout(0))
            return finished(reader.build, y, names.give), names.weights
        except Unsupported as error:
            raise refusal(error.culprit or reader.build.origin, root, error.reason) from None

    def _check_same(self, training: Imported, inference: Imported) -> None:
        first, second = (
            [
                (dataclasses.replace(node.op, name=None), it.origins[node.name])
                for node in it.graph.nodes
                if not isinstance(node.op, nn.Dropout | Move)
            ]
            for it in (training, inference)
        )
        for one, other in zip_longest(first, second):
            if one and other and (one[0], one[1].meta["place"]) == (other[0], other[1].meta["place"]):
                continue
            reason = "here forward depends on self.training or on the batch size; make it the same for all"
            raise refusal((one or other)[1], self._root, reason)

    @property
    def weight_paths(self) -> dict[str, str]:
        """By layer, where its weights are in the module; empty where they are computed."""
        return {name: user_path(weights.paths.get("weight") or "") for name, weights in self.weights.items()}

    @property
    def frozen(self) -> tuple[str, ...]:
        """The layers that PyTorch would not train. A module with no others has only been set up for inference."""
        frozen = tuple(name for name, weights in self.weights.items() if weights.is_frozen)
        return frozen if len(frozen) < len(self.weights) else ()

    def cautions(self) -> Iterator[str]:
        for name, weights in self.weights.items():
            yield from (f"layer {name!r} {caution}" for caution in weights.cautions)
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
        trained = {id(tensor) for weights in self.weights.values() for tensor in weights.tensors}
        output = next(iter(self.imported.origins.values())).graph.find_nodes(op="output")[0]
        parameters = {path: self._root.get_parameter(path) for path in parameters_behind(self._root, output)}
        return sorted(user_path(path) for path, it in parameters.items() if it.requires_grad and id(it) not in trained)


class _Names:
    """A layer has its module's path, or its weight's; failing both, its kind under the path of the caller."""

    def __init__(self, root: Wrapper) -> None:
        self.weights: dict[str, Weights] = {}
        self._root = root
        self._given = set[str]()
        self._module_names = {user_path(path) for path, _ in root.named_modules()}
        self._owners: dict[int, str] = {}

    def give(self, origin: fx.Node, op: Op) -> str:
        weights = Weights(self._root, origin) if isinstance(op, Weighted | nn.BatchNorm | nn.PReLU) else None
        own = weights.name if weights else self._own_name(origin)
        wanted = own or f"{origin.meta['place'].module}.{stem_of(op)}".lstrip(".")
        name = free_name(wanted, lambda it: it in self._given or (it != own and it in self._module_names))
        self._given.add(name)
        if weights:
            self.weights[name] = weights
            for tensor in weights.tensors:
                if (owner := self._owners.setdefault(id(tensor), name)) != name:
                    raise Unsupported(f"its weights are used twice, first as {owner!r}; give each use its own", origin)
        return name

    def _own_name(self, origin: fx.Node) -> str:
        """A module with numbers keeps its name for the layer that has them."""
        if origin.op != "call_module" or self._root.get_submodule(str(origin.target)).state_dict():
            return ""
        return user_path(str(origin.target))
