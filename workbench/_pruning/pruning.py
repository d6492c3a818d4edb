"""`Pruning`, which holds a run's pruning options, and the patterns, which lie on weights as (outputs, the rest)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from numpy.typing import ArrayLike

from workbench._checks import checked_layer_names, fraction, real_number, whole_number
from workbench._pruning.criteria import CRITERIA, ScoredLayer
from workbench._pruning.regrowth import Regrow
from workbench._pruning.schedules import SCHEDULES, Schedule, resolve_subclass
from workbench._values import FrozenMapping, Replaceable, Value

ALLOCATIONS = ("global", "uniform", "erk")
PATTERNS = ("unstructured", "channel")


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


def _check_option(name: str, value: object, options: Iterable[str], otherwise: str) -> None:
    if not isinstance(value, str) or value not in options:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} ({value!r}) must be one of {', '.join(map(repr, options))}, or {otherwise}")


@dataclass(frozen=True, repr=False)
class Pruning(Replaceable):
    """When to prune, by which score, how much from each layer, and in which groups.

    Args:
        schedule: the cuts, and the share pruned after each among the weights of the layers not excluded.
        criterion: "magnitude", "lamp", "taylor", "wanda", "random", or `f(layer) -> scores` shaped like the
            weights. Higher survives. `layer` has `name`, `step`, `weights`, `mask`, `gradients`, `inputs` and `rng`.
        allocation: "global", "uniform", "erk", or `{layer name: relative density}` (1 if unnamed).
        pattern: "unstructured", "channel", a `Block` or an `NM`.
        exclude: names of layers to leave as they are.
        min_density: the share of each layer that survives. At least one weight, block or channel always does.
        multiple_of: with pattern "channel", a layer that loses channels is left with a multiple of this many.
        regrow: a `Regrow`, to let pruned weights come back in place of weak ones.

    >>> from workbench import Cubic
    >>> Pruning(Cubic(0, 100, 0.9), exclude=["dense_3"]).replace(allocation="erk")
    Pruning(Cubic(0, 100, 0.9), allocation='erk', exclude=('dense_3',))
    """

    schedule: Schedule
    _: KW_ONLY
    criterion: str | Callable[[ScoredLayer], ArrayLike] = "magnitude"
    allocation: str | Mapping[str, float] = "global"
    pattern: str | Block | NM = "unstructured"
    exclude: Sequence[str] = ()
    min_density: float = 0.0
    multiple_of: int = 1
    regrow: Regrow | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.schedule, Schedule):
            raise TypeError(f"schedule ({self.schedule!r}) must be a Schedule: {', '.join(SCHEDULES)}")
        if not callable(self.criterion):
            _check_option("criterion", self.criterion, CRITERIA, "a function of the layer")
        if not isinstance(self.pattern, Block | NM):
            _check_option("pattern", self.pattern, PATTERNS, "a Block(rows, cols) or NM(keep, of)")
        self._set(schedule=resolve_subclass(self.schedule))
        self._set(
            exclude=checked_layer_names("exclude", self.exclude), min_density=fraction("min_density", self.min_density)
        )
        self._set(multiple_of=whole_number("multiple_of", self.multiple_of, minimum=1))
        if self.multiple_of > 1 and self.pattern != "channel":
            raise ValueError(
                f"multiple_of ({self.multiple_of}) has no meaning with pattern {self.pattern!r}, which leaves every "
                "layer as wide as it was; use pattern='channel'"
            )
        if not isinstance(self.regrow, Regrow | None):
            raise TypeError(f"regrow ({self.regrow!r}) must be a Regrow, such as Regrow(by='random'), or None")
        if self.regrow is not None and self.pattern != "unstructured":
            raise ValueError(
                f"regrow ({self.regrow!r}) moves single weights, which would break pattern {self.pattern!r}; "
                "use pattern='unstructured'"
            )
        if isinstance(self.allocation, Mapping):
            self._set(allocation=self._checked_densities(self.allocation))
        else:
            _check_option("allocation", self.allocation, ALLOCATIONS, "a dict of {layer name: relative density}")
        if isinstance(self.pattern, NM) and self.allocation not in ("global", "uniform"):
            raise ValueError(
                f"allocation ({self.allocation!r}) has no meaning with pattern {self.pattern!r}, which takes every "
                "layer to the same density; use 'global' or 'uniform', and exclude= for layers to leave dense"
            )

    def _checked_densities(self, densities: Mapping[str, float]) -> FrozenMapping[str]:
        checked = {}
        for name in checked_layer_names("allocation", densities):
            checked[name] = real_number(f"allocation[{name!r}]", densities[name], above=0)
            if name in self.exclude:
                raise ValueError(f"allocation gives a density to layer {name!r}, which exclude leaves unpruned")
        return FrozenMapping(checked)
