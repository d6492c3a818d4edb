"""What is known of a user's module. None of it needs PyTorch, so that a saved run can be read without it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from workbench._graph.outline import Outline
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats, Params

Head = Literal["logits", "softmax", "sigmoid"]
Chance = Literal["none", "private", "global"]
"""Where its random numbers must come from: it draws none, they can be a private generator's, or they cannot."""


@dataclass(frozen=True, eq=False)
class ModuleInfo:
    module: Any
    """A private copy that is never run, and whose numbers do not count. None for a run loaded without its model."""
    outline: Outline
    start: Params
    code_digest: str
    channels_first: bool
    input_dtype: str
    device: str = "cpu"
    embeddings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ModuleTraits:
    """What a trial on a few samples showed. The dicts are by whether the module is in training mode."""

    output_shape: Shape | None = None
    """Of one sample, as the module gives it."""
    heads: dict[bool, Head] = field(default_factory=dict)
    takes_log: dict[bool, bool] = field(default_factory=dict)
    """Whether it gives the logarithms of what its head stands for, as one that ends in a log-sigmoid does."""
    chances: dict[bool, Chance] = field(default_factory=dict)
    channels_last: bool = False
    """Whether it gives the same with its images in that layout, in which a CPU convolves far quicker."""
    calls_compiled_code: bool = False
    """Such code is bypassed, as it would draw other random numbers and compile again for each kind of batch."""
    answers: Floats | None = None
    """Some of its first outputs, unless chance has a part in them."""


def same_answers(one: Floats | None, other: Floats | None) -> bool:
    """To within rounding."""
    if one is None or other is None or one.shape != other.shape:
        return False
    return bool(np.allclose(one, other, rtol=0, atol=1e-4 * np.abs(np.nan_to_num(one)).max(), equal_nan=True))
