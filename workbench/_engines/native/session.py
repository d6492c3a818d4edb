"""Runs training steps on packed weights. What to train, when to cut and when to pause is its caller's business."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from workbench._data.part import Samples
from workbench._engines.native.cuts import CutGroups, Cuts
from workbench._engines.native.inference import Evaluator, batch_for
from workbench._engines.native.objective import Objective, checked_targets, is_classification
from workbench._engines.native.packed import Floats
from workbench._engines.native.parameters import Key, Parameters
from workbench._engines.native.passes import Probe, Prober
from workbench._engines.native.plan import Plan, check_size
from workbench._engines.native.tiles import Feed
from workbench._engines.native.updates import Updates
from workbench._engines.protocol import State, UpdateRule
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._kernels.program import Phase, Program

Integers = NDArray[np.int64]


class _Programs:
    """Everything that points into the packed weights, and so is rebuilt when a layer's layout changes."""

    def __init__(self, parameters: Parameters, train: Samples, batch: int, rule: UpdateRule, groups: CutGroups) -> None:
        self._parameters, self._train = parameters, train
        self.feed = Feed(parameters.graph.input_shape, batch)
        plan = Plan(parameters, self.feed, training=True)
        self.objective = Objective(plan, is_classification(train.targets))
        plan.backward(self.objective.grad)
        self.updates = Updates(plan, rule)
        self.cuts = Cuts(parameters.matrices, groups, self.feed.capacity)
        self.step = Program([*self.cuts.phases(), *(Phase(calls, self.cuts.training) for calls in plan.phases)])
        self._evaluators: dict[int, Evaluator] = {}

    @cached_property
    def repack(self) -> Program:
        return Program([Phase(self.cuts.repacks())])

    @cached_property
    def prober(self) -> Prober:
        return Prober(self._parameters, self._train, self.feed.batch)

    def evaluator(self, samples: int) -> Evaluator:
        batch = batch_for(self._parameters.graph, samples)
        if batch not in self._evaluators:
            self._evaluators[batch] = Evaluator(self._parameters, batch, is_classification(self._train.targets))
        return self._evaluators[batch]


class Trainer:
    """No bit of the result depends on how the steps are divided among calls, or among trainers through `export`."""

    def __init__(
        self,
        graph: Graph,
        state: State,
        train: Samples,
        *,
        batch_size: int,
        rule: UpdateRule,
        seed: int,
        cut_groups: CutGroups = (),
    ) -> None:
        check_size(graph, batch_size, training=True)
        self._train = replace(train, targets=checked_targets(train.targets, graph.output_shape))
        self._batch, self._rule, self._seed, self._groups = batch_size, rule, seed, cut_groups
        self._parameters = Parameters(graph, state)
        self._programs = self._build()

    def _build(self) -> _Programs:
        return _Programs(self._parameters, self._train, self._batch, self._rule, self._groups)

    def _adapt_layouts(self) -> None:
        if outgrown := self._parameters.outgrown():
            del self._programs  # Frees the old buffers for the new ones.
            for name in outgrown:
                self._parameters.lay_out_anew(name)
            self._programs = self._build()

    def _checked_picks(self, batches: Integers) -> Integers:
        if batches.shape[-1] != self._batch or batches.min() < 0 or batches.max() >= len(self._train):
            raise IndexError(f"a batch must be {self._batch} positions among the {len(self._train)} samples")
        return batches.ravel()

    def train(
        self, first_step: int, batches: Integers, rates: NDArray[np.float64], alive_targets: Integers | None = None
    ) -> tuple[NDArray[np.float64], Integers]:
        """Train a step for each row of positions in `batches`; return their losses, and the weights alive by layer.

        `alive_targets[step, group]` is the number of weights that a cut just before the step leaves, or -1.
        """
        losses = np.empty(len(batches))
        alive = np.empty((len(batches), len(self._parameters.matrices)), np.int64)
        done = 0
        while done < len(batches):
            piece = slice(done, done + self._programs.feed.steps_at_once(self._train.source))
            targets = None if alive_targets is None else alive_targets[piece]
            steps = self._run(first_step + done, self._checked_picks(batches[piece]), rates[piece], targets)
            with np.errstate(invalid="ignore"):
                losses[done : done + steps] = self._programs.objective.sums[:steps, :, 0].sum(axis=1) / self._batch
            alive[done : done + steps] = self._programs.cuts.alive(steps)
            # A step that was cut and not trained comes round again, and its cut then finds nothing to do.
            self._adapt_layouts()
            done += steps
        return losses, alive

    def _run(self, first_step: int, picks: Integers, rates: NDArray[np.float64], targets: Integers | None) -> int:
        programs = self._programs
        steps = programs.feed.load(self._train.source, self._train.rows[picks])
        programs.feed.set_keys(self._seed, first_step, steps)
        programs.objective.load(self._train.targets, picks)
        programs.updates.load(first_step, rates)
        programs.cuts.load(steps, targets)
        programs.step.run(steps)
        return int(np.count_nonzero(programs.cuts.training[:steps]))

    def cut(self, alive_targets: Integers) -> None:
        """The compiled cut, with no step after it."""
        self._programs.cuts.load(1, alive_targets.reshape(1, -1), train=False)
        self._programs.step.run()
        self._adapt_layouts()

    def apply_cut(self, masks: Mapping[str, NDArray[np.bool_]], cleared: Mapping[Key, NDArray[np.bool_]]) -> None:
        """Prune what `masks` leave out, and zero the biases and norms that `cleared` marks, with their moments."""
        for name, mask in masks.items():
            matrix = self._parameters.matrices[name]
            matrix.mask &= mask
            matrix.counts[1] = np.count_nonzero(matrix.mask)
        for key, marked in cleared.items():
            packed, places = self._parameters.all()[key], np.flatnonzero(marked)
            packed.values[places] = packed.moments[:, places] = 0
        self._programs.repack.run()
        self._adapt_layouts()

    def probe(self, step: int, batch: Integers) -> dict[str, Probe]:
        """The gradients and inputs that this step would see at each Dense and Conv. Changes no state."""
        return self._programs.prober(self._seed, step, self._checked_picks(batch))

    def evaluate(self, samples: Samples) -> tuple[float, float]:
        return self._programs.evaluator(len(samples))(samples)

    def alive(self) -> Integers:
        return np.array([matrix.alive for matrix in self._parameters.matrices.values()], np.int64)

    def weights(self) -> dict[str, tuple[Floats, NDArray[np.bool_]]]:
        return {name: (m.unpack(m.values), m.mask.copy()) for name, m in self._parameters.matrices.items()}

    def export(self) -> State:
        return self._parameters.export(self._rule.moments)
