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
    """A pattern that prunes whole blocks of weights.

    The blocks tile a layer's weights, seen as a matrix with a row for each output. A block at the edge may be smaller.
    They are still blocks in the weights that are exported.

    A block's score is the mean score of its live weights, and the weakest blocks go first. A cut never prunes more than
    its target, so it stops at the first block that does not fit. Only the last cut goes on to smaller blocks, to end as
    near the target as it can. With the allocation "uniform", each layer rounds to whole blocks by itself.

    Args:
        rows: The number of outputs in a block.
        cols: The number of consecutive weights of each output in a block.

    Raises:
        TypeError: If an argument is not a whole number.
        ValueError: If an argument is less than 1.

    Example:
        >>> Block(4, 1)
        Block(4, 1)
    """

    rows: int
    cols: int

    def __post_init__(self) -> None:
        self._set(rows=whole_number("rows", self.rows, minimum=1), cols=whole_number("cols", self.cols, minimum=1))


@dataclass(frozen=True, repr=False)
class NM(Value):
    """The N:M pattern, which keeps `keep` of every `of` consecutive weights of an output.

    Single weights go as the schedule says, until every group has only `keep` left. So the sparsity stops at `1 - keep /
    of`, even if the schedule asks for more. A shorter last group keeps up to `keep` weights. The pattern still holds in
    the weights that are exported.

    Args:
        keep: The number of weights that survive in each group, at least 1.
        of: The number of weights in a group.

    Raises:
        TypeError: If an argument is not a whole number.
        ValueError: If `keep` is less than 1, or is not less than `of`.

    Example:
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

    Sparsity is the share that is pruned among the n weights of the `Dense` and `Conv` layers that are neither excluded
    nor frozen. Biases and norms never count, and weights that were pruned before the run do. A cut aims at
    `round(sparsity * n)` pruned weights, or at that share of each layer for "uniform". Existing masks take precedence
    over this aim, then the layers' floors, and then the pattern. What one layer cannot give comes from the others, so
    unstructured pruning is exact. A pruned weight is exactly 0 after every step.

    The criterion scores each weight, and higher scores survive. Of equal scores, the one in the earlier layer and then
    the one with the lower flat index survives.

    - "magnitude" is the weight's absolute value.
    - "lamp" is the weight's square, divided by the sum of the squares of that weight and all larger ones in its layer
      (Lee et al., 2021). It balances the layers in a global ranking. Within a layer, it ranks single weights as
      "magnitude" does.
    - "taylor" is the absolute value of the weight times its gradient.
    - "wanda" is the weight's absolute value times the L2 norm of the input that it reads (Sun et al., 2024). The norm
      is taken over the batch and, in a `Conv`, over all positions of that channel. Norms differ between layers, so it
      suits an allocation other than "global".
    - "random" is seeded noise.

    Gradients and inputs come from an extra pass over the batch that is about to train, which changes no state.

    The allocation divides the surviving weights among the layers.

    - "global" ranks the weights of all layers together. For channels it balances the widths instead: the next channel
      comes from the layer with the largest product of its squared width and its weights, counting those that make its
      channels and those that read them.
    - "uniform" gives every layer the same density.
    - "erk" (Erdős-Rényi kernel) gives a layer a density in proportion to the sum of its weights' dimensions over their
      product, up to 1. So small layers stay denser.
    - A dict such as `{"dense_1": 0.5}` gives a layer a density in proportion to its number, up to 1. A layer that is
      not named has the number 1.

    The pattern "channel" removes whole neurons and filters, with their bias, their batch norm's scale and shift, and
    the weights that read them. A channel's score is the mean over the live weights that make it. With an allocation
    other than "global", the next channel comes from the layer that is furthest above its share. Some channels are tied,
    and only go together:

    - those that a `Residual` adds or a `Gate` multiplies;
    - an input of a depthwise convolution and its outputs;
    - in other grouped convolutions, those at the same place in each group.

    A `Concat` keeps the channels of its branches apart, and slices and shuffles are followed channel by channel. The
    model's inputs and outputs always stay, as does every channel that an excluded or frozen layer makes or reads.

    A `Pruning` cannot be changed, and `replace` gives a changed copy.

    Args:
        schedule: The steps of the cuts and the sparsity after each, such as `Cubic(100, 1000, 0.9)`.
        criterion: One of the names above, or a function that takes a `ScoredLayer` and returns scores in the shape of
            its weights. If the function raises an error, returns another shape or gives NaN to a live weight, the run
            fails with a `ValueError` that names the step and the layer, and keeps its state from before that cut. The
            function is not saved with a run, and runs that used it are never reused from disk.
        allocation: "global", "uniform", "erk", or `{layer name: relative density}`.
        pattern: "unstructured" for single weights, "channel", a `Block` or an `NM`.
        exclude: The names of the layers to leave as they are.
        min_density: The share of each layer's weights that must survive, which is called its floor. At least one
            weight, block or channel always survives. A layer that reaches its floor gets a `UserWarning`.
        multiple_of: With the pattern "channel", a layer that loses any channels is left with a multiple of this many,
            and at least this many. Layers whose width is not a multiple give up channels first.
        regrow: A `Regrow`, to let pruned weights come back in place of weak ones. With None, they never do.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a name is unknown, a number is out of its range, or the options contradict each other. `NM` takes
            every layer to the same density, so it refuses "erk" and a dict. `multiple_of` needs the pattern "channel",
            `regrow` needs "unstructured", and a dict may not name an excluded layer. An `Experiment` also refuses a
            layer name that the model lacks, a dict that names a frozen layer or one with no channel to give, and
            options that leave nothing to prune.

    Example:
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
