"""The interface of an engine, which is all that the loop, runs, studies and widgets know of one."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from workbench._data.part import Samples
from workbench._engines.loss_rule import LossRule
from workbench._graph.graph import Graph
from workbench._graph.store import Buffer, Doubles, Floats, Ints, Key, Params
from workbench._pruning.policy import Edit, MagnitudeCuts, Observable


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer without its learning rate. `beta1` is SGD's momentum too, and `beta2` RMSProp's alpha."""

    kind: Literal["sgd", "adamw", "rmsprop", "adagrad"]
    weight_decay: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0

    @property
    def moments(self) -> int:
        """The number of values that the optimizer keeps for each parameter."""
        return 2 if self.kind == "adamw" else 1


@dataclass
class State:
    """What training carries from one step to the next, as plain dense arrays."""

    params: Params
    moments: dict[Key, Floats] = field(default_factory=dict)
    """The optimizer's state for a layer's WEIGHTS or BIAS, shaped (rule.moments, *shape). A missing key means zeros."""

    def apply(self, edit: Edit) -> None:
        """Apply an edit, for any engine that has no quicker way. Pruned weights must be 0 beforehand."""
        for (name, key), values in edit.values.items():
            self.params[name][key] = np.array(values, np.float32)
        for name, mask in edit.masks.items():
            self.params[name][Buffer.MASK] = mask.copy()
        pruned = {
            (name, Buffer.WEIGHTS): ~store[Buffer.MASK] for name, store in self.params.items() if Buffer.MASK in store
        }
        for (name, key), marked in (*pruned.items(), *edit.cleared.items()):
            np.copyto(self.params[name][key], 0, where=marked)
            if (name, key) in self.moments:
                np.copyto(self.moments[name, key], 0, where=marked)

    @property
    def nbytes(self) -> int:
        stored = sum(array.nbytes for store in self.params.values() for array in store.values())
        return stored + sum(moments.nbytes for moments in self.moments.values())


class SessionConfig(NamedTuple):
    """What a session is to train, and how. `seed` is only for dropout, since the caller chooses the batches."""

    graph: Graph
    samples: Samples
    batch_size: int
    rule: UpdateRule
    seed: int
    magnitude_cuts: MagnitudeCuts | None = None
    """The run's policy as plain magnitude cuts, if it amounts to that. The engine may make them itself."""
    frozen: Collection[str] = ()
    """The layers whose parameters must not change, running statistics included."""
    loss: LossRule = LossRule()


class Evaluation(NamedTuple):
    """The result of running some samples in inference mode."""

    loss: float
    """The mean loss, with class weights but no smoothing or teacher. It is 0 if no sample has any weight."""
    outputs: NDArray[Any] | None
    """The model's raw outputs, if they were asked for."""


class Session(Observable, Protocol):
    """An engine's training of one model.

    No bit of the result may depend on how the steps are divided among calls, or among sessions.
    """

    applies_edits: bool
    """Whether `train` makes the edits that are due before its steps. If not, the caller pauses to `apply` them."""

    def train(self, first_step: int, batches: Ints, rates: Doubles) -> tuple[Doubles, Ints]:
        """Train a step for each row of positions in `batches`; return their losses, and the weights alive by layer."""

    def apply(self, edit: Edit) -> None: ...

    def evaluate(self, samples: Samples, *, with_outputs: bool) -> Evaluation: ...

    def export(self) -> State:
        """A copy of the present state, from which a new session can resume."""


class Engine(Protocol):
    def check(self, graph: Graph, batch_size: int) -> None:
        """Raise an error that names the cause, if the engine cannot train the model."""

    def open(self, assignment: SessionConfig, state: State) -> Session:
        """Start a session from `state`, which must be left unchanged."""

    def evaluate(self, graph: Graph, params: Params, samples: Samples, loss: LossRule) -> Evaluation:
        """Evaluate as `Session.evaluate` does, but without a session and always with the outputs."""

    def on_compile(self, callback: Callable[[], object], /) -> AbstractContextManager[None]:
        """A context in which `callback` is called before each long wait for a compiler in this thread."""
