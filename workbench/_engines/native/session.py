"""Runs training steps on packed weights. What to train, when to cut and when to pause is its caller's business."""

from dataclasses import replace

import numpy as np

from workbench._data.part import Samples
from workbench._engines.native.inference import Evaluator, batch_for, evaluate
from workbench._engines.native.objective import Objective, checked_targets, head_before_loss
from workbench._engines.native.parameters import Parameters
from workbench._engines.native.passes import Probe, Prober
from workbench._engines.native.plan import BatchPlan, check_size
from workbench._engines.native.tiles import BatchLoader
from workbench._engines.native.updates import Cuts, Updates
from workbench._engines.protocol import Evaluation, SessionConfig, State
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.store import Buffer, Doubles, Floats, Ints
from workbench._kernels.runtime.jit import on_compile
from workbench._kernels.runtime.program import Phase, Program
from workbench._pruning.policy import Edit, Weights


class _Programs:
    """Everything that points into the packed weights, and so is rebuilt when a layer's layout changes."""

    def __init__(self, parameters: Parameters, assignment: SessionConfig, hints: Ints) -> None:
        self._parameters = parameters
        self._train = assignment.samples
        self._assignment = assignment
        head = head_before_loss(parameters.graph, self._train.targets)
        self.loader = BatchLoader(parameters.graph.input_shape, assignment.batch_size)
        plan = BatchPlan(parameters, self.loader, training=True, head=head, frozen=assignment.frozen)
        self.objective = Objective(plan, self._train.targets, assignment.loss)
        plan.backward(self.objective.grad)
        self.updates = Updates(plan, assignment.rule)
        self.cuts = Cuts(parameters.matrices, assignment.magnitude_cuts, self.loader.capacity, hints)
        training = [replace(phase, when=self.cuts.training) for phase in plan.take_phases()]
        self.step = Program([*self.cuts.phases(), *training])
        self._evaluators: dict[tuple[int, bool], Evaluator] = {}

    @cached_property
    def repack(self) -> Program:
        return Program([Phase(self.cuts.repacks())])

    @cached_property
    def prober(self) -> Prober:
        return Prober(self._parameters, self._assignment)

    def evaluator(self, samples: int, with_outputs: bool) -> Evaluator:
        key = batch_for(self._parameters.graph, samples), with_outputs
        if key not in self._evaluators:
            self._evaluators[key] = Evaluator(self._parameters, self._train.targets, self._assignment.loss, *key)
        return self._evaluators[key]


class NativeSession:
    """The `Session` of the native engine."""

    def __init__(self, assignment: SessionConfig, state: State) -> None:
        graph = assignment.graph
        samples = assignment.samples
        self._batch = assignment.batch_size
        check_size(graph, self._batch, training=True)
        self._train = replace(samples, targets=checked_targets(samples.targets, graph))
        self._assignment = assignment._replace(samples=self._train)
        self.applies_edits = assignment.magnitude_cuts is not None
        self._unmasked: tuple[Parameters, Prober] | None = None
        self._hints = np.zeros((len(assignment.magnitude_cuts.groups) if assignment.magnitude_cuts else 0, 2), np.int64)
        self._pack(state)

    def _pack(self, state: State) -> None:
        self._parameters = Parameters(self._assignment.graph, state)
        self._programs = _Programs(self._parameters, self._assignment, self._hints)

    def _adapt_layouts(self) -> None:
        if needing_layout := self._parameters.needing_layout():
            del self._programs  # Frees the old buffers for the new ones.
            for name in needing_layout:
                self._parameters.change_layout(name)
            self._programs = _Programs(self._parameters, self._assignment, self._hints)

    def _checked_picks(self, batches: Ints) -> Ints:
        if batches.shape[-1] != self._batch or batches.min() < 0 or batches.max() >= len(self._train):
            raise IndexError(f"a batch must be {self._batch} positions among the {len(self._train)} samples")
        return batches.ravel()

    def train(self, first_step: int, batches: Ints, rates: Doubles) -> tuple[Doubles, Ints]:
        losses = np.empty(len(batches))
        alive = np.empty((len(batches), len(self._parameters.matrices)), np.int64)
        done = 0
        while done < len(batches):
            chunk = slice(done, done + self._programs.loader.steps_at_once(self._train.source))
            steps = self._run(first_step + done, self._checked_picks(batches[chunk]), rates[chunk])
            with np.errstate(invalid="ignore"):
                losses[done : done + steps] = self._programs.objective.sums[:steps].sum(axis=1) / self._batch
            alive[done : done + steps] = self._programs.cuts.alive(steps)
            # A step that was cut but not trained is repeated, and its cut then finds nothing to do.
            self._adapt_layouts()
            done += steps
        return losses, alive

    def _run(self, first_step: int, picks: Ints, rates: Doubles) -> int:
        programs = self._programs
        steps = programs.loader.load(self._train.source, self._train.rows.take(picks))
        programs.loader.set_keys(self._assignment.seed, first_step, steps)
        programs.objective.load(self._train.targets, picks)
        programs.updates.load(first_step, rates)
        programs.cuts.load(first_step, steps)
        programs.step.run(steps)
        return int(np.count_nonzero(programs.cuts.training[:steps]))

    def apply(self, edit: Edit) -> None:
        matrices = self._parameters.matrices
        if edit.values or any((mask > matrices[name].mask).any() for name, mask in edit.masks.items()):
            if edit.values or edit.cleared or not self._parameters.move(edit.masks):
                state = self.export()
                state.apply(edit)
                self._pack(state)
        elif edit.masks or edit.cleared:
            for name, mask in edit.masks.items():
                matrices[name].mask[...] = mask
                matrices[name].counts[1] = np.count_nonzero(mask)
            for key, marked in edit.cleared.items():
                packed = self._parameters.all()[key]
                indices = np.flatnonzero(marked)
                packed.values[indices] = packed.moments[:, indices] = 0
            self._programs.repack.run()
            self._adapt_layouts()

    def probe(self, step: int, batch: Ints) -> dict[str, Probe]:
        return self._programs.prober(self._assignment.seed, step, self._checked_picks(batch))

    def dense_gradients(self, step: int, batch: Ints) -> dict[str, Floats]:
        """The gradients of all weights, from a second copy of the network in which pruned weights are live zeros."""
        if self._unmasked is None:
            state = State(self.export().params)
            for name in self._parameters.matrices:
                state.params[name][Buffer.MASK][...] = True
            parameters = Parameters(self._assignment.graph, state)
            self._unmasked = parameters, Prober(parameters, self._assignment)
        parameters, prober = self._unmasked
        for copy, original in zip(parameters.all().values(), self._parameters.all().values(), strict=True):
            copy.load(original.unpack(original.values))
        probes = prober(self._assignment.seed, step, self._checked_picks(batch))
        return {name: probe.gradients for name, probe in probes.items() if name not in self._assignment.frozen}

    def evaluate(self, samples: Samples, *, with_outputs: bool) -> Evaluation:
        return self._programs.evaluator(len(samples), with_outputs)(samples)

    def weights(self) -> Weights:
        return {
            name: (matrix.unpack(matrix.values), matrix.mask.copy())
            for name, matrix in self._parameters.matrices.items()
        }

    def export(self) -> State:
        return self._parameters.export(self._assignment.rule.moments)


class NativeEngine:
    """The `Engine` that trains and evaluates on the compiled kernels."""

    open = NativeSession
    evaluate = staticmethod(evaluate)
    on_compile = staticmethod(on_compile)

    def check(self, graph: Graph, batch_size: int) -> None:
        check_size(graph, batch_size, training=True)
