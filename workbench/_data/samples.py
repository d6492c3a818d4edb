"""One split of a data set, as the engine reads it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of `source`, named by index so that splitting a memory-mapped array copies nothing.

    `targets` is aligned with `rows`: int32 class indices (n,), or float32 values (n, outputs).
    """

    source: NDArray[Any]
    rows: NDArray[np.int64]
    targets: NDArray[Any]

    def __len__(self) -> int:
        return len(self.rows)
