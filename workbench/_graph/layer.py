"""What users write models with. A layer is an op, or a container of layers; it holds no numbers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from workbench._checks import as_unicode
from workbench._graph.shapes import Shape, checked_shape
from workbench._values import Value


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Put the layer in front of what is wrong with its input."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{culprit}: {error}") from None


@dataclass(frozen=True, repr=False)
class Layer(Value):
    """The base of all layers. Without a `name`, a layer is called `dense_1`, `dense_2`, `conv_1`... in its model."""

    name: str | None = field(default=None, kw_only=True)

    _stem: ClassVar[str] = "layer"

    def __post_init__(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name ({self.name!r}) must be a string")
        if self.name == "":
            raise ValueError("name ('') must not be empty")
        if self.name is not None and as_unicode(self.name) != self.name:
            raise ValueError(
                f"name ({self.name!r}) must be valid Unicode, but holds a lone surrogate, "
                "as a file name in another encoding does"
            )
        self._check()

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """The shape of one sample's output, given that of its input. Both leave out the batch."""
        shape = checked_shape("input_shape", input_shape)
        with blaming(self):
            return self._output_shape(shape)

    def _check(self) -> None:
        pass

    def _output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def stem_of(layer: Layer) -> str:
    """What the layer's default names begin with."""
    return layer._stem
