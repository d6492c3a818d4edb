"""Single training-mode passes whose every output and gradient can be read: by users, and by pruning criteria."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.objective import Objective, head_before_loss
from workbench._engines.native.parameters import Parameters
from workbench._engines.native.plan import BatchPlan, check_size
from workbench._engines.native.tiles import BatchLoader, Tiles
from workbench._engines.protocol import SessionConfig, State
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import GRADIENT_OF, Buffer, Floats, Params, ParamStore
from workbench._kernels.runtime.program import Program

_RUNNING = (Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR)


def _fill(store: ParamStore, key: Buffer, values: Floats) -> None:
    """Put values in a store, in place where possible, so that whoever holds the array sees them."""
    existing = store.get(key)
    if (
        existing is not None
        and existing.shape == values.shape
        and existing.dtype == values.dtype
        and existing.flags.writeable
    ):
        existing[...] = values
    else:
        store[key] = values


class Pass:
    """One pass over x. Creating it runs forward and fills the stores' outputs; `backward` fills their gradients."""

    def __init__(self, graph: Graph, params: Params, x: NDArray[Any], step: int) -> None:
        check_size(graph, len(x), training=True)
        self._graph = graph
        self.batch = len(x)
        parameters = Parameters(graph, State(params))
        loader = BatchLoader(graph.input_shape, len(x))
        self._plan = plan = BatchPlan(parameters, loader, training=True, inspect=True)
        forward_phases = plan.take_phases()
        self._output_grad = Tiles(plan.buffer(graph.output_shape))
        plan.backward(self._output_grad, to_input=True)
        self._backward_phases = plan.take_phases()

        loader.set_keys(0, step, 1)
        Program(forward_phases).run(loader.load(x, np.arange(len(x), dtype=np.int64)))
        loader.release()
        for node in graph.nodes:
            params[node.name].fit_to_batch_size(len(x))
            _fill(params[node.name], Buffer.OUTPUT, plan.outputs[node.name].read(len(x), node.output_shape))
        for (name, key), packed in parameters.all().items():
            if key in _RUNNING:
                _fill(params[name], key, packed.unpack(packed.values))

    @cached_property
    def _backward_program(self) -> Program:
        return Program(self._backward_phases)

    def output(self) -> Floats:
        return self._plan.output.read(self.batch, self._graph.output_shape)

    def backward(self, params: Params, grad: Floats) -> Floats:
        plan = self._plan
        self._output_grad.write(grad)
        self._backward_program.run()
        for node in self._graph.nodes:
            _fill(params[node.name], Buffer.NEURON_GRAD, plan.grads[node.name].read(self.batch, node.output_shape))
        for name, key in plan.parameter_grads:
            _fill(params[name], GRADIENT_OF[key], plan.unpacked_gradient((name, key)))
        return plan.grads[self._graph.input.name].read(self.batch, self._graph.input_shape)


class EmptyPass:
    """A pass over no samples: nothing comes out, and every gradient is 0."""

    batch = 0

    def __init__(self, graph: Graph, params: Params) -> None:
        self._graph = graph
        for store in params.values():
            store.fit_to_batch_size(0)

    def output(self) -> Floats:
        return np.empty((0, *self._graph.output_shape), np.float32)

    def backward(self, params: Params, grad: Floats) -> Floats:
        for node in self._graph.nodes:
            for key in GRADIENT_OF.keys() & node.parameter_shapes.keys():
                _fill(params[node.name], GRADIENT_OF[key], np.zeros(node.parameter_shapes[key], np.float32))
        return np.empty((0, *self._graph.input_shape), np.float32)


class Probe:
    """A layer's inputs and weight gradients on one batch. Read them before the session does anything else."""

    def __init__(self, plan: BatchPlan, node: Node) -> None:
        self._plan = plan
        self._node = node

    @cached_property
    def gradients(self) -> Floats:
        return self._plan.unpacked_gradient((self._node.name, Buffer.WEIGHTS))

    @cached_property
    def inputs(self) -> Floats:
        return self._plan.outputs[self._node.inputs[0].name].read(self._plan.batch, self._node.input_shape)


class Prober:
    """Runs one batch forward and backward, and leaves the weights and running statistics as they were."""

    def __init__(self, parameters: Parameters, assignment: SessionConfig) -> None:
        self._samples = assignment.samples
        self._loader = BatchLoader(parameters.graph.input_shape, assignment.batch_size)
        head = head_before_loss(parameters.graph, self._samples.targets)
        frozen = assignment.frozen
        self._plan = plan = BatchPlan(parameters, self._loader, training=True, inspect=True, head=head, frozen=frozen)
        self._objective = Objective(plan, self._samples.targets, assignment.loss)
        plan.backward(self._objective.grad)
        self._program = Program(plan.take_phases())
        self._statistics = [packed.values for (_, key), packed in parameters.all().items() if key in _RUNNING]

    def __call__(self, seed: int, step: int, picks: NDArray[np.int64]) -> dict[str, Probe]:
        saved = [values.copy() for values in self._statistics]
        self._loader.set_keys(seed, step, 1)
        self._objective.load(self._samples.targets, picks)
        try:
            self._program.run(self._loader.load(self._samples.source, self._samples.rows[picks]))
        finally:
            for values, before in zip(self._statistics, saved, strict=True):
                values[:] = before
        return {node.name: Probe(self._plan, node) for node in self._plan.graph.weighted}
