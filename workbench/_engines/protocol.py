"""What training carries from one step to the next, as plain dense arrays."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Buffer, Params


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
    params: Params
    moments: dict[tuple[str, Buffer], NDArray[np.float32]] = field(default_factory=dict)
    """(rule.moments, *shape) for a layer's WEIGHTS or BIAS. A missing key means zeros."""

    def copy(self) -> "State":
        return State(
            {name: store.copy() for name, store in self.params.items()},
            {key: moments.copy() for key, moments in self.moments.items()},
        )

    @property
    def nbytes(self) -> int:
        stored = sum(array.nbytes for store in self.params.values() for array in store.values())
        return stored + sum(moments.nbytes for moments in self.moments.values())
