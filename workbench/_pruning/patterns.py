"""The groups in which weights are pruned. Both lie on a layer's (out, all the rest) matrix."""

from dataclasses import dataclass

from workbench._checks import whole_number
from workbench._values import Value


@dataclass(frozen=True, repr=False)
class Block(Value):
    """Prune whole blocks of `rows` outputs by `cols` inputs. A ragged last block is a smaller block.

    >>> Block(4, 1)
    Block(4, 1)
    """

    rows: int
    cols: int

    def __post_init__(self) -> None:
        self._set(rows=whole_number("rows", self.rows, minimum=1), cols=whole_number("cols", self.cols, minimum=1))


@dataclass(frozen=True, repr=False)
class NM(Value):
    """Keep `keep` of every `of` consecutive weights of an output. A ragged last group keeps up to `keep`.

    The masks ramp with the schedule until every group is at the pattern, so sparsity stops at `1 - keep / of`.

    >>> NM()
    NM(keep=2, of=4)
    """

    keep: int = 2
    of: int = 4

    def __post_init__(self) -> None:
        self._set(keep=whole_number("keep", self.keep, minimum=1), of=whole_number("of", self.of, minimum=1))
        if self.keep >= self.of:
            raise ValueError(f"keep ({self.keep}) must be less than of ({self.of}), or nothing could be pruned")

    def __repr__(self) -> str:
        return f"NM(keep={self.keep}, of={self.of})"
