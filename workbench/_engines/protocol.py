"""All that the loop, runs, studies and widgets know of an engine."""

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
        """How many numbers it remembers for each parameter."""
        return 2 if self.kind == "adamw" else 1


@dataclass
class State:
    """What training carries from one step to the next, as plain dense arrays."""

    params: Params
    moments: dict[Key, Floats] = field(default_factory=dict)
    """(rule.moments, *shape) for a layer's WEIGHTS or BIAS. A missing key means zeros."""

    def apply(self, edit: Edit) -> None:
        """What an edit means, for any engine that has no quicker way. Pruned weights must be 0 beforehand."""
        for (name, key), values in edit.values.items():
            self.params[name][key] = np.array(values, np.float32)
        for name, mask in edit.masks.items():
            self.params[name][Buffer.MASK] = mask.copy()
        pruned = {(name, Buffer.WEIGHTS): ~it[Buffer.MASK] for name, it in self.params.items() if Buffer.MASK in it}
        for (name, key), marked in (*pruned.items(), *edit.cleared.items()):
            np.copyto(self.params[name][key], 0, where=marked)
            if (name, key) in self.moments:
                np.copyto(self.moments[name, key], 0, where=marked)

    @property
    def nbytes(self) -> int:
        stored = sum(array.nbytes for store in self.params.values() for array in store.values())
        return stored + sum(moments.nbytes for moments in self.moments.values())


class Assignment(NamedTuple):
    """What a session is to train, and how. `seed` is for dropout: the caller chooses the batches."""

    graph: Graph
    samples: Samples
    batch_size: int
    rule: UpdateRule
    seed: int
    magnitude_cuts: MagnitudeCuts | None = None
    """Given if the run's policy comes to these, in case the engine can make them."""
    frozen: Collection[str] = ()
    """Layers whose numbers must not change, running statistics included."""
    loss: LossRule = LossRule()


class Evaluation(NamedTuple):
    """Of some samples in inference mode."""

    loss: float
    """The mean, with the class weights and nothing else. It is 0 if none of the samples has any weight."""
    outputs: NDArray[Any] | None
    """As the model gives them, if they were asked for."""


class Session(Observable, Protocol):
    """An engine at work on a model. No bit may depend on how the steps are divided among calls, or among sessions."""

    edits_itself: bool
    """Whether `train` makes the edits that are due before its steps. If not, the caller pauses to `apply` them."""

    def train(self, first_step: int, batches: Ints, rates: Doubles) -> tuple[Doubles, Ints]:
        """Train a step for each row of positions in `batches`; return their losses, and the weights alive by layer."""

    def apply(self, edit: Edit) -> None: ...

    def evaluate(self, samples: Samples, *, with_outputs: bool) -> Evaluation: ...

    def export(self) -> State:
        """A copy of where it stands, from which a new session can go on."""


class Engine(Protocol):
    def check(self, graph: Graph, batch_size: int) -> None:
        """Refuse, by cause, a model that it could not train."""

    def open(self, assignment: Assignment, state: State) -> Session:
        """Start from `state`, which it must leave as it is."""

    def evaluate(self, graph: Graph, params: Params, samples: Samples, loss: LossRule) -> Evaluation:
        """`Session.evaluate` without a session, and with the outputs."""

    def on_compile(self, tell: Callable[[], object]) -> AbstractContextManager[None]:
        """Within it, `tell` is called before each long wait for a compiler in this thread."""
