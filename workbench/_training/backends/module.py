"""The backend for a user's PyTorch module, which trains on PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._data.dataset import Dataset, samples_of
from workbench._data.part import Samples, unlabelled
from workbench._data.task_spec import Scaling
from workbench._data.variants import with_spec
from workbench._engines.loss_rule import LossRule
from workbench._engines.protocol import Evaluation, Session, State, UpdateRule
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.source_traits import SourceTraits
from workbench._graph.store import Bools, Buffer, Floats, Key, Params, ParamStore
from workbench._network.input_encoding import spaced_samples
from workbench._network.network import Network, network_for_data, with_head_for
from workbench._network.predictions import OutputHead, head_of
from workbench._network.target_scaling import predicts_in_own_units
from workbench._notices import quoted, warn
from workbench._ops.feature_order import FeatureOrders, with_channels_first_flattens
from workbench._pruning.on_modules import channel_refusal, module_pruner, unpruned_warnings
from workbench._pruning.policy import MagnitudeCuts
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning
from workbench._pruning.refit import Model
from workbench._training.backends.base import Backend, Costs
from workbench._training.backends.module_trials import (
    CHANNEL_GRAPH,
    INITIAL_OUTPUTS,
    LAST_LAYER,
    last_layer,
    memoized,
    module_traits_of,
    output_head_of,
    with_rescaled_layer,
)
from workbench._training.pieces import pieces
from workbench._training.torch_model import TorchModel, findings_of, module_info_of

_LARGE_TARGET_RATIO = 20


class _ImportedGraph(NamedTuple):
    graph: Graph
    params: Params
    weight_paths: dict[str, str]


class ModuleBackend(Backend):
    model: TorchModel

    @property
    def info(self) -> ModuleInfo:
        return module_info_of(self.model)

    @property
    def _can_run(self) -> bool:
        return self.has_data and self.info.module is not None

    def _info_with_code(self, purpose: str) -> ModuleInfo:
        """The module's info. It raises, naming `purpose`, if the run was loaded without the module."""
        if self.info.module is None:
            raise ValueError(
                f"a run's file holds the tensors of its {self.info.outline.class_name}, but not the code; "
                f"to {purpose}, open it with load_run(path, data, model=wb.interop.TorchModel(module))"
            )
        return self.info

    def module_traits(self, samples: Samples | None = None) -> ModuleTraits:
        """The traits that the module shows on the training data, or on `samples` where that is not loaded."""
        from workbench._engines.torch.inspection.dry_run import detect_traits

        if samples is not None and not self.has_data:
            return detect_traits(self.info, samples, self.spec, None)
        return module_traits_of(self.model, self.data, min(2, self.batch_size))

    @property
    def initial_outputs(self) -> Floats | None:
        """Some outputs of the untrained module, by which another with the same tensors can be told from it."""
        return self.module_traits().sample_outputs if self._can_run else findings_of(self.model).get(INITIAL_OUTPUTS)

    def output_head(self, samples: Samples | None = None) -> OutputHead:
        self._info_with_code("evaluate it")
        return output_head_of(self.model, self.module_traits(samples), self.spec)

    @property
    def last_layer(self) -> str | None:
        """The layer that gives standardised targets their units in `run.module`; None if they are not scaled."""
        if (scaling := self.spec.scaling) is None:
            return None
        if not self._can_run:
            return str(findings_of(self.model)[LAST_LAYER])
        if (layer := last_layer(self.model, self.data, self.module_traits(), shifts=any(scaling.mean))) is None:
            raise ValueError(
                f"with scale_targets=True, {self.info.outline.class_name} must end in a linear or convolution layer "
                "with a bias, through which run.module gives the targets their units; end it so, or scale the targets "
                "yourself"
            )
        return layer

    def adapted_data(self) -> Dataset:
        """The data with as much of the default scaling of its targets as the module's last layer can undo."""
        spec = self.spec
        scaling = spec.scaling
        if scaling is None or not spec.scales_by_default or self.info.module is None:
            return self.data
        module_traits = self.module_traits()
        if last_layer(self.model, self.data, module_traits, shifts=True) is not None:
            return self.data
        if last_layer(self.model, self.data, module_traits, shifts=False) is not None:
            # A layer before a ReLU, or one with no bias, can undo a factor but no shift.
            sizes = np.hypot(scaling.mean, scaling.scale).astype(np.float32)
            factors = Scaling((0.0,) * len(sizes), tuple(sizes.tolist()))
            return with_spec(self.data, replace(spec, scaling=factors, scales_by_default=False))
        return with_spec(self.data, replace(spec, scaling=None, scales_by_default=False))

    def check(self, check_outputs: Callable[[str], None]) -> None:
        outline = self.info.outline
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
        if self._can_run:
            check_outputs("have forward pool it, or take its last step")
            _ = self.last_layer  # Raises if scaled targets have no such layer.

    def check_trainable(self) -> None:
        super().check_trainable()
        self._info_with_code("train it")

    def _import_module(self, params: Params) -> Any:
        from workbench._engines.torch.modes import without_autocast
        from workbench._interop.torch.importer import ModuleImport

        info = self.info
        with without_autocast():
            reading = ModuleImport(self._module_with(params), self.input_shape, channels_first=info.channels_first)
        if info.input_dtype != "float32":
            raise ValueError(f"cannot import the module, as a network takes floats and it takes {info.input_dtype}")
        return reading

    @property
    def _imported_graph(self) -> _ImportedGraph | str:
        """The untrained module as a graph, or the reason why it cannot be imported."""

        def read() -> _ImportedGraph | str:
            try:
                reading = self._import_module(self.info.start)
            except Exception as error:  # Nobody asked for an import, so not even a fault of the importer may show.
                return str(error)
            return _ImportedGraph(reading.imported.graph, reading.imported.params, reading.weight_paths)

        return memoized(self.model, ("import", self.input_shape), read)

    @property
    def channel_graph(self) -> Graph | None:
        """For pruning by channel, a graph whose weights are in the order of the module's."""
        if self.pattern != "channel":
            return None

        def find() -> Graph:
            self._info_with_code("prune it by channel")
            if isinstance(imported := self._imported_graph, str):
                raise channel_refusal(imported)
            return with_channels_first_flattens(imported.graph)

        return memoized(self.model, (CHANNEL_GRAPH, self.input_shape), find)

    def make_pruner(self, pruning: Pruning, total_steps: int) -> Pruner:
        outline = self.info.outline
        graph = self.channel_graph
        masks = self.start_masks()
        return module_pruner(
            pruning,
            outline,
            graph,
            masks,
            total_steps=total_steps,
            seed=self.seed,
            frozen=self.frozen,
            embeddings=self.info.embeddings,
        )

    @cached_property
    def layer_sizes(self) -> dict[str, int]:
        return {slot.name: slot.size for slot in self.info.outline.layers}

    def start_masks(self) -> dict[str, Bools]:
        return {name: self.info.start[name][Buffer.MASK] for name in self.layer_sizes}

    def initial_state(self) -> State:
        info = self.info
        scaling = self.spec.scaling
        if scaling is None or not self._can_run:
            return State(info.start)
        samples = spaced_samples(self.data)
        if not predicts_in_own_units(self._initial_predictions(samples), samples, scaling):
            return State(info.start)
        return State(with_rescaled_layer(info.outline, info.start, str(self.last_layer), *scaling.backward))

    def start_warnings(self) -> list[str]:
        unpruned = unpruned_warnings(self.info.outline) if self.pattern is not None else []
        return unpruned + self._scale_warnings()

    def _scale_warnings(self) -> list[str]:
        """A warning if the targets could not be scaled, and are far larger than the module's outputs."""
        if self.spec.classes is not None or self.spec.scaling is not None or not self._can_run:
            return []
        if last_layer(self.model, self.data, self.module_traits(), shifts=False) is not None:
            return []
        samples = spaced_samples(self.data)
        output_size = float(np.abs(self._initial_predictions(samples)).mean())
        target_size = float(np.abs(samples.targets).mean())
        if target_size <= _LARGE_TARGET_RATIO * max(output_size, 1):
            return []
        return [
            f"The targets are about {target_size:.3g} in size and the module's outputs {output_size:.3g}, so it will "
            "learn slowly. End it in a linear or convolution layer, which can take the targets' scale, or scale its "
            "outputs."
        ]

    def _initial_predictions(self, samples: Samples) -> Floats:
        from workbench._engines.torch.runner import Runner

        runner = Runner(self.info, self.info.start, self.module_traits())
        return np.concatenate([runner.predict(piece) for piece in pieces(samples, self.piece_size)])

    def open_session(self, state: State, update: UpdateRule, loss: LossRule, cuts: MagnitudeCuts | None) -> Session:
        from workbench._engines.torch.session import TorchSession

        samples = samples_of(self.data)[0]
        module_traits = self.module_traits()
        return TorchSession(
            self.info, module_traits, state, samples=samples, rule=update, seed=self.seed, frozen=self.frozen, loss=loss
        )

    @property
    def piece_size(self) -> int:
        """Two batches, which without gradients need no more memory than one that trains."""
        return 2 * self.batch_size

    def evaluator(self, params: Params, samples: Samples, loss: LossRule) -> Callable[[Samples], Evaluation]:
        from workbench._engines.torch.runner import Runner

        runner = Runner(self.info, params, self.module_traits(samples))
        return lambda piece: runner.evaluate(piece, loss, with_outputs=True)

    def refit_model(self, x: NDArray[Any]) -> Model:
        from workbench._engines.torch.refit.parts import ModuleParts

        return ModuleParts(self._info_with_code("prune it"), self.module_traits(unlabelled(x)), x)

    def storage_key(self, key: Key) -> Key | None:
        slot = self.info.outline.slot_of(key)
        return (slot.name, Buffer.WEIGHTS) if slot and slot.learns else None

    def diverged_layer(self, params: Params) -> str | None:
        """The first tensor that learns and is not finite. Others, such as an attention mask, may hold infinities."""
        names = (slot.name for slot in self.info.outline.slots if slot.learns)
        return next((name for name in names if not np.isfinite(params[name][Buffer.WEIGHTS]).all()), None)

    def module(self, params: Params) -> Any:
        if (scaling := self.spec.scaling) is not None:
            params = with_rescaled_layer(self.info.outline, params, str(self.last_layer), *scaling.forward)
        return self._module_with(params)

    def _module_with(self, params: Params) -> Any:
        info = self._info_with_code("get the module or a network")
        from workbench._engines.torch.runner import restore_module

        return restore_module(info, params).eval()

    def network(self, params: Params) -> Network:
        self._info_with_code("get the module or a network")
        try:
            reading = self._import_module(params)
            self._check_same_head(reading.imported.graph)
        except ValueError as error:
            error.add_note("This run has no Network, but run.module is the pruned PyTorch module.")
            raise
        for message in reading.warning_messages():
            warn(message)
        traits = SourceTraits(reading.frozen, reading.imported.head)
        return with_head_for(
            network_for_data(reading.imported.graph, reading.imported.params, self.data, traits), self.spec
        )

    def _check_same_head(self, graph: Graph) -> None:
        """Raise or warn if the network, which judges by its last layers, would take probabilities for logits."""
        output = self.output_head(unlabelled(np.ones((1, *self.input_shape), np.float32)))
        if output.head != "sigmoid" or head_of(graph, self.spec) == "sigmoid":
            return
        cause = "the module's probabilities do not come straight from a sigmoid, so a network would see them as logits"
        if self.spec.is_binary(output.shape[-1]):
            raise ValueError(f"{cause} and give wrong labels; end the module in a sigmoid, or in logits")
        warn(f"The network has the module's outputs and labels, but not its loss: {cause}.")

    def prepare_costs(self) -> None:
        _ = self._imported_graph  # Tracing changes the warning filters of the whole process.

    def costs(self, params: Params) -> Costs | None:
        """The costs follow from the weights and masks alone, so the module is imported only once."""
        if self.info.module is None or isinstance(imported := self._imported_graph, str):
            return None
        stores = dict(imported.params)
        orders = FeatureOrders(imported.graph)
        names = {}
        for node in imported.graph.weighted:
            slot = self.info.outline.slot_of((imported.weight_paths[node.name], Buffer.WEIGHTS))
            if slot is None or (slot.learns and not slot.is_layer):
                return None
            names[node.name] = slot.name
            if slot.is_layer:
                shape = node.parameter_shapes[Buffer.MASK]
                stores[node.name] = store = ParamStore()
                store.update(imported.params[node.name])
                for key in (Buffer.WEIGHTS, Buffer.MASK):
                    store[key] = orders.to_channels_last(node, params[slot.name][key].reshape(shape))
        costs = Costs.of(network_for_data(imported.graph, stores, self.data))
        return costs._replace(multiplies={names[name]: count for name, count in costs.multiplies.items()})
