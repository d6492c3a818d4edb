"""What is known of a user's module. None of it needs PyTorch, so that a saved run can be read without it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from workbench._graph.outline import Outline
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats, Params

Head = Literal["logits", "softmax", "sigmoid"]
RngUse = Literal["none", "private", "global"]
"""Which generator a module needs: none, a private one, or PyTorch's global one."""


@dataclass(frozen=True, eq=False)
class ModuleInfo:
    """A user's module as a `TorchModel` has captured it."""

    module: Any
    """A private copy that is never run, and whose weights are ignored. None for a run loaded without its model."""
    outline: Outline
    start: Params
    """The weights that the module had when it was captured."""
    code_digest: str
    channels_first: bool
    input_dtype: str
    device: str = "cpu"
    embeddings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ModuleTraits:
    """What a dry run on a few samples showed. Each dict is keyed by whether the module is in training mode."""

    output_shape: Shape | None = None
    """The shape of one sample's output, as the module gives it."""
    heads: dict[bool, Head] = field(default_factory=dict)
    returns_log: dict[bool, bool] = field(default_factory=dict)
    """Whether the module returns the logarithms of its head's values, as one that ends in a log-sigmoid does."""
    rng_use: dict[bool, RngUse] = field(default_factory=dict)
    channels_last: bool = False
    """Whether the module gives the same outputs in that memory format, in which a CPU convolves far quicker."""
    calls_compiled_code: bool = False
    """Compiled code is bypassed, as it would draw other random numbers and compile again for each kind of batch."""
    sample_outputs: Floats | None = None
    """Some outputs of the initial weights, by which the module is recognised. None if they are random."""


def same_outputs(one: Floats | None, other: Floats | None) -> bool:
    """Whether two sets of outputs both exist, and are equal to within rounding."""
    if one is None or other is None or one.shape != other.shape:
        return False
    return bool(np.allclose(one, other, rtol=0, atol=1e-4 * np.abs(np.nan_to_num(one)).max(), equal_nan=True))
