"""The setup of an experiment whose model is a user's PyTorch module."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._data.dataset import Dataset, samples_of, with_spec
from workbench._data.part import Samples, unlabelled
from workbench._data.task_spec import Scaling
from workbench._engines.loss_rule import LossRule
from workbench._engines.protocol import Evaluation, Session, State
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.source_traits import SourceTraits
from workbench._graph.store import Buffer, Floats, Key, Marks, Params, ParamStore
from workbench._network.network import Network, answering, for_data
from workbench._network.predictions import OutputHead, head_of
from workbench._network.target_units import predicts_in_own_units, some_samples
from workbench._notices import quoted, warn
from workbench._ops.feature_order import FeatureOrders, with_their_flattens
from workbench._pruning.on_modules import channel_refusal, module_pruner, unpruned_warnings
from workbench._pruning.policy import MagnitudeCuts
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning
from workbench._pruning.refit import Model
from workbench._training import scoring
from workbench._training.module_trials import (
    LAST_LAYER,
    ending_of,
    found,
    last_layer,
    module_traits_of,
    with_rescaled_layer,
)
from workbench._training.optimizers import update_rule
from workbench._training.setup import Costs, Setup
from workbench._training.torch_model import TorchModel, findings_of, module_info_of

_FAR_LARGER = 20


class _Import(NamedTuple):
    graph: Graph
    params: Params
    weight_paths: dict[str, str]


class ModuleSetup(Setup):
    model: TorchModel

    @property
    def held(self) -> ModuleInfo:
        return module_info_of(self.model)

    def _loaded(self, purpose: str) -> ModuleInfo:
        if self.held.module is None:
            raise ValueError(
                f"a run's file holds the tensors of its {self.held.outline.class_name}, but not the code; "
                f"to {purpose}, open it with load_run(path, data, model=wb.interop.TorchModel(module))"
            )
        return self.held

    def module_traits(self, samples: Samples | None = None) -> ModuleTraits:
        """On the training data, or on other samples where that is not loaded."""
        from workbench._engines.torch.trial import try_out

        if samples is not None and not self.has_data:
            return try_out(self.held, samples, self.spec, None)
        return module_traits_of(self.model, self.data, min(2, self.steps.batch_size))

    @property
    def first_answers(self) -> Floats | None:
        """Some outputs of the untrained module, by which another with the same tensors can be told from it."""
        can_run = self.has_data and self.held.module is not None
        return self.module_traits().answers if can_run else findings_of(self.model).get("saved answers")

    def ending(self, samples: Samples | None = None) -> OutputHead:
        self._loaded("evaluate it")
        return ending_of(self.model, self.module_traits(samples), self.spec)

    @property
    def last_layer(self) -> str | None:
        """With standardised targets: the layer that takes their scale, in a module for the user."""
        if (scaling := self.spec.scaling) is None:
            return None
        if not self.has_data or self.held.module is None:
            return str(findings_of(self.model)[LAST_LAYER])
        if (layer := last_layer(self.model, self.data, self.module_traits(), shifts=any(scaling.mean))) is None:
            raise ValueError(
                f"with scale_targets=True, {self.held.outline.class_name} must end in a linear or convolution layer "
                "with a bias, through which run.module gives the targets their units; end it so, or scale the targets "
                "yourself"
            )
        return layer

    def _own_data(self) -> Dataset:
        """Where nobody asked for scaled targets, they get as much of the scaling as the module's end can undo."""
        spec = self.spec
        scaling = self.spec.scaling
        if scaling is None or not spec.scales_by_default or self.held.module is None:
            return self.data
        module_traits = self.module_traits()
        if last_layer(self.model, self.data, module_traits, shifts=True) is not None:
            return self.data
        if (
            last_layer(self.model, self.data, module_traits, shifts=False) is not None
        ):  # as before a ReLU, or with no bias
            sizes = np.hypot(scaling.mean, scaling.scale).astype(np.float32)
            factors = Scaling((0.0,) * len(sizes), tuple(sizes.tolist()))
            return with_spec(self.data, replace(spec, scaling=factors, scales_by_default=False))
        return with_spec(self.data, replace(spec, scaling=None, scales_by_default=False))

    def _check_model(self) -> None:
        outline = self.held.outline
        for name in self.frozen:
            if not outline.under([name]):
                known = dict.fromkeys(slot.paths[0].rpartition(".")[0] or slot.paths[0] for slot in outline.slots)
                raise ValueError(
                    f"frozen names {name!r}, which is no layer of the module that learns; those are {quoted(known, 50)}"
                )
        if not outline.layers:
            raise ValueError(
                "model must have a linear, convolution, attention, recurrent or embedding layer with plain weights "
                f"that require gradients, and {outline.class_name} has none"
            )
        if {slot for slot in outline.slots if slot.learns} <= set(outline.under(self.frozen)):
            raise ValueError(f"frozen ({quoted(self.frozen)}) must leave a layer to train")
        if self.has_data and self.held.module is not None:
            self._check_ending("have forward pool it, or take its last step")
            _ = self.last_layer  # It must have one.

    def check_trainable(self) -> None:
        super().check_trainable()
        self._loaded("train it")

    def _reading(self, params: Params) -> Any:
        from workbench._engines.torch.modes import without_autocast
        from workbench._interop.torch.importer import Reading

        held = self.held
        with without_autocast():
            reading = Reading(self._restored(params), self.input_shape, channels_first=held.channels_first)
        if held.input_dtype != "float32":
            raise ValueError(f"cannot import the module, as a network takes floats and it takes {held.input_dtype}")
        return reading

    @property
    def _import(self) -> _Import | str:
        """The untrained module as a graph, or why it is none."""

        def read() -> _Import | str:
            try:
                reading = self._reading(self.held.start)
            except Exception as error:  # Nobody asked for an import, so not even a fault of the importer may show.
                return str(error)
            return _Import(reading.imported.graph, reading.imported.params, reading.weight_paths)

        return found(self.model, ("import", self.input_shape), read)

    @property
    def channel_graph(self) -> Graph | None:
        """What pruning by channel goes by: a graph whose weights lie as the module's do."""
        if self.pruning is None or self.pruning.pattern != "channel":
            return None

        def find() -> Graph:
            self._loaded("prune it by channel")
            if isinstance(read := self._import, str):
                raise channel_refusal(read)
            return with_their_flattens(read.graph)

        return found(self.model, ("channel graph", self.input_shape), find)

    def _make_pruner(self, pruning: Pruning) -> Pruner:
        outline = self.held.outline
        graph = self.channel_graph
        masks = self.start_masks()
        return module_pruner(
            pruning,
            outline,
            graph,
            masks,
            total_steps=self.total_steps,
            seed=self.seed,
            frozen=self.frozen,
            embeddings=self.held.embeddings,
        )

    @cached_property
    def layer_sizes(self) -> dict[str, int]:
        return {slot.name: slot.size for slot in self.held.outline.layers}

    def start_masks(self) -> dict[str, Marks]:
        return {name: self.held.start[name][Buffer.MASK] for name in self.layer_sizes}

    def initial_state(self) -> State:
        held = self.held
        scaling = self.spec.scaling
        if scaling is None or not self.has_data or held.module is None:
            return State(held.start)
        samples = some_samples(self.data)
        if not predicts_in_own_units(self._first_outputs(samples), samples, scaling):
            return State(held.start)
        return State(with_rescaled_layer(held.outline, held.start, str(self.last_layer), *scaling.backward))

    def start_warnings(self) -> list[str]:
        unpruned = unpruned_warnings(self.held.outline) if self.pruning else []
        return super().start_warnings() + unpruned + self._scale_warnings()

    def _scale_warnings(self) -> list[str]:
        """For targets that could not be scaled, if the module does not see to their size itself."""
        if (
            self.spec.classes is not None
            or self.spec.scaling is not None
            or not self.has_data
            or self.held.module is None
        ):
            return []
        if last_layer(self.model, self.data, self.module_traits(), shifts=False) is not None:
            return []
        samples = some_samples(self.data)
        given, wanted = (float(np.abs(it).mean()) for it in (self._first_outputs(samples), samples.targets))
        if wanted <= _FAR_LARGER * max(given, 1):
            return []
        return [
            f"The targets are about {wanted:.3g} in size and the module's outputs {given:.3g}, so it will learn "
            "slowly. End it in a linear or convolution layer, which can take the targets' scale, or scale its outputs."
        ]

    def _first_outputs(self, samples: Samples) -> Floats:
        from workbench._engines.torch.runner import Runner

        runner = Runner(self.held, self.held.start, self.module_traits())
        return np.concatenate([runner.predict(piece) for piece in scoring.pieces(samples, self.piece_size)])

    def open_session(self, state: State, cuts: MagnitudeCuts | None) -> Session:
        from workbench._engines.torch.session import TorchSession

        samples = samples_of(self.data)[0]
        rule = update_rule(self.optimizer)
        module_traits = self.module_traits()
        loss = self.training_rule()
        return TorchSession(
            self.held, module_traits, state, samples=samples, rule=rule, seed=self.seed, frozen=self.frozen, loss=loss
        )

    @property
    def piece_size(self) -> int:
        """Without gradients, two batches need no more memory than one that trains."""
        return 2 * self.steps.batch_size

    def _evaluator(self, params: Params, samples: Samples, rule: LossRule) -> Callable[[Samples], Evaluation]:
        from workbench._engines.torch.runner import Runner

        runner = Runner(self.held, params, self.module_traits(samples))
        return lambda piece: runner.evaluate(piece, rule, with_outputs=True)

    def parts(self, x: NDArray[Any]) -> Model:
        from workbench._engines.torch.parts import ModuleParts

        return ModuleParts(self._loaded("prune it"), self.module_traits(unlabelled(x)), x)

    def stored_at(self, key: Key) -> Key | None:
        slot = self.held.outline.slot_of(key)
        return (slot.name, Buffer.WEIGHTS) if slot and slot.learns else None

    def diverged_layer(self, params: Params) -> str | None:
        """Of the rest, an attention mask for one may well hold infinities."""
        names = (slot.name for slot in self.held.outline.slots if slot.learns)
        return next((name for name in names if not np.isfinite(params[name][Buffer.WEIGHTS]).all()), None)

    def module(self, params: Params) -> Any:
        if (scaling := self.spec.scaling) is not None:
            params = with_rescaled_layer(self.held.outline, params, str(self.last_layer), *scaling.forward)
        return self._restored(params)

    def _restored(self, params: Params) -> Any:
        held = self._loaded("get the module or a network")
        from workbench._engines.torch.runner import restored

        return restored(held, params).eval()

    def network(self, params: Params) -> Network:
        self._loaded("get the module or a network")
        try:
            reading = self._reading(params)
            self._check_same_head(reading.imported.graph)
        except ValueError as error:
            error.add_note("This run has no Network, but run.module is the pruned PyTorch module.")
            raise
        for message in reading.cautions():
            warn(message)
        traits = SourceTraits(reading.frozen, reading.imported.head)
        return answering(for_data(reading.imported.graph, reading.imported.params, self.data, traits), self.spec)

    def _check_same_head(self, graph: Graph) -> None:
        """A network tells probabilities from logits by its last layers, and so knows fewer ways to make them."""
        ending = self.ending(unlabelled(np.ones((1, *self.input_shape), np.float32)))
        if ending.head != "sigmoid" or head_of(graph, self.spec) == "sigmoid":
            return
        cause = "the module's probabilities do not come straight from a sigmoid, so a network would see them as logits"
        if self.spec.is_binary(ending.shape[-1]):
            raise ValueError(f"{cause} and give wrong labels; end the module in a sigmoid, or in logits")
        warn(f"The network has the module's outputs and labels, but not its loss: {cause}.")

    def prepare_costs(self) -> None:
        _ = self._import  # Tracing changes the warning filters of the whole process.

    def costs(self, params: Params) -> Costs | None:
        """They follow from the weights and masks alone, so the module is read only once."""
        if self.held.module is None or isinstance(read := self._import, str):
            return None
        stores = dict(read.params)
        orders = FeatureOrders(read.graph)
        names = {}
        for node in read.graph.weighted:
            slot = self.held.outline.slot_of((read.weight_paths[node.name], Buffer.WEIGHTS))
            if slot is None or (slot.learns and not slot.is_layer):
                return None
            names[node.name] = slot.name
            if slot.is_layer:
                shape = node.parameter_shapes[Buffer.MASK]
                own = params[slot.name]
                stores[node.name] = store = ParamStore()
                store.update(read.params[node.name])
                for key in (Buffer.WEIGHTS, Buffer.MASK):
                    store[key] = orders.ours(node, own[key].reshape(shape))
        costs = Costs.of(for_data(read.graph, stores, self.data))
        return costs._replace(multiplies={names[name]: count for name, count in costs.multiplies.items()})
