"""Chooses among ways to put a model in integers, by what each does to its outputs on samples.

The first way is from each node's minimum to its maximum. Any other must do clearly better, and for no group of samples
worse: a rare large value may be a fault, or the very thing that the model is to find.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._graph.interpreter import evaluate_node
from workbench._graph.store import Buffer, Doubles, Floats
from workbench._quant.equalizing import Affine, equalized, equalizing_maps, freedom_of
from workbench._quant.folding import Folded, with_bias
from workbench._quant.integers import ChannelScales, Grid, IntegerModel, check_sums
from workbench._quant.ranges import Observer, Ranges
from workbench._quant.rounding import float_params, integer_model
from workbench._quant.sampling import without_outliers

_MOST_CENTRING_SAMPLES = 512
_GOOD_ENOUGH = 0.01
"""An error below which nothing costly is tried."""
_CLEAR_GAIN = 0.9
_GAIN_FOR_CHANNEL_SCALES = 0.7
"""What a choice must bring the error down to, as a share. Scales by channel change the header, so they must do more."""
_NOISE = 0.002
_MOST_SINGLE_CLIPS = 6
_NEAR = 0.02


class Instruments(NamedTuple):
    """What calibration needs of an engine, of the device, and of the task."""

    observe: Observer
    observe_integers: Callable[[IntegerModel, NDArray[Any]], Iterable[dict[str, Floats]]]
    """Gives every node's integers less its zero point."""
    costs: Callable[[IntegerModel], NDArray[Any]]
    """Gives the figures of the footprint."""
    outputs: Callable[[IntegerModel], Floats]
    """Gives the real outputs for the samples."""
    errors: Callable[[Floats], Doubles]
    """Gives the error of such outputs, from 0 to about 1, for each group of samples."""


@dataclass(frozen=True)
class Choice:
    """One way to put a model in integers."""

    ranges: Ranges
    folded: Folded
    """With `maps`, it is equalized."""
    grids: dict[str, Grid]
    maps: dict[str, Affine] | None = None
    entries: tuple[int, int] = (0, 0)
    """The lengths of the input's and the output's `ChannelScales`."""

    def stored(self, name: str, values: NDArray[Any]) -> Doubles:
        """A node's real output, as `folded` has it."""
        if self.maps is None:
            return values.astype(np.float64)
        return np.asarray((values - self.maps[name].offset) / self.maps[name].gain)

    def real(self, name: str, values: Doubles) -> Doubles:
        return values if self.maps is None else values * self.maps[name].gain + self.maps[name].offset


class Calibration:
    """`model` is the best found, with its `choice` and its `outputs`. It is never larger than `allowed`."""

    def __init__(self, folded: Folded, allowed: IntegerModel, x: NDArray[Any], instruments: Instruments) -> None:
        self._folded = folded
        self._allowed = allowed
        self._instruments = instruments
        self._most_costs = instruments.costs(allowed)
        everything = Ranges(folded, x, instruments.observe)
        self.choice = Choice(everything, folded, everything.whole_grids(folded, None))
        self.model = self._built(self.choice)
        check_sums(self.model)
        self.outputs = instruments.outputs(self.model)
        self._errors = self._plain_errors = instruments.errors(self.outputs)

        fewer = [Ranges(folded, samples, instruments.observe) for samples in without_outliers(x)]
        for ranges in fewer:
            self._try(Choice(ranges, folded, ranges.whole_grids(folded, None)), _CLEAR_GAIN)
        inputs, outputs = allowed.reserved
        for output, input in product(sorted({0, outputs}), sorted({0, 0 if x.dtype == np.uint8 else inputs})):
            self._try_equalizing((input, output), [everything, *fewer])
        self._try_clipping()
        self._try_centring()

    def _built(self, choice: Choice) -> IntegerModel:
        model = integer_model(choice.folded, choice.grids)
        model = replace(model, reserved=self._allowed.reserved)
        costs = self._instruments.costs(model)
        # Where a few weights are all the difference, the footprint stays just what the network said it would be.
        is_near = (costs != self._most_costs).any() and np.allclose(costs, self._most_costs, rtol=_NEAR)
        if is_near or (costs > self._most_costs).any():
            model = integer_model(choice.folded, choice.grids, like=self._allowed)
        ends = (model.graph.input.name, model.graph.output.name)
        input, output = (_channel_scales(choice, model, *it) for it in zip(ends, choice.entries, strict=True))
        return replace(model, input_scales=input, output_scales=output)

    def _try(self, choice: Choice, share: float) -> bool:
        """Take it if it brings the error down to that share."""
        try:
            check_sums(model := self._built(choice))
        except ValueError:  # Its weights are past a limit of the device's that those of the first way are within.
            return False
        errors = self._instruments.errors(outputs := self._instruments.outputs(model))
        slack = _NOISE + 0.1 * (self._plain_errors - errors).mean()
        is_better = errors.mean() < share * self._errors.mean() and (errors <= self._plain_errors + slack).all()
        if not is_better or (self._instruments.costs(model) > self._most_costs).any():
            return False
        self.choice = choice
        self.model = model
        self.outputs = outputs
        self._errors = errors
        return True

    def _try_equalizing(self, entries: tuple[int, int], candidates: list[Ranges]) -> None:
        if self._errors.max() < _GOOD_ENOUGH * (2.5 if any(entries) else 1):
            return
        freedom = freedom_of(self._folded.graph, self._folded.bounds, entries)
        share = _GAIN_FOR_CHANNEL_SCALES if any(entries) else _CLEAR_GAIN
        for ranges in candidates:
            maps = equalizing_maps(self._folded, freedom, ranges.extents())
            folded = equalized(self._folded, maps)
            if self._try(Choice(ranges, folded, ranges.whole_grids(folded, maps), maps, entries), share):
                share = _CLEAR_GAIN

    def _try_clipping(self) -> None:
        """Clip all nodes at once, and if the outputs do not bear that, those with most to gain one by one."""
        choice = self.choice
        clipped = choice.ranges.clipped_grids(choice.folded, choice.maps)
        if self._try(replace(choice, grids=choice.grids | clipped), _CLEAR_GAIN):
            return
        gains = {name: choice.grids[name].scale / grid.scale for name, grid in clipped.items()}
        for name in sorted(gains, key=gains.__getitem__, reverse=True)[:_MOST_SINGLE_CLIPS]:
            if gains[name] > 2 and self._errors.max() > _GOOD_ENOUGH:
                self._try(replace(self.choice, grids=self.choice.grids | {name: clipped[name]}), _CLEAR_GAIN)

    def _try_centring(self) -> None:
        """Rounding errors do not average out over a plain background, so the last bias takes back their mean."""
        choice = self.choice
        folded = choice.folded
        if not folded.graph.weighted:
            return
        node = folded.graph.weighted[-1]
        source = node.inputs[0].name
        samples = choice.ranges.samples[:_MOST_CENTRING_SAMPLES]

        def mean(batches: Iterable[dict[str, Floats]], name: str) -> Doubles:
            return np.asarray(sum(it[name].sum(0, np.float64, keepdims=True) for it in batches) / len(samples))

        exact = choice.stored(
            source, mean(self._instruments.observe(*folded.original, samples), folded.same_as[source])
        )
        rounded = mean(self._instruments.observe_integers(self.model, samples), source) * self.model.grids[source].scale
        error = evaluate_node(node, float_params(self.model), [rounded]) - evaluate_node(node, folded.params, [exact])
        store = folded.params[node.name]
        store = with_bias(store, store[Buffer.BIAS] - error.reshape(-1, error.shape[-1]).mean(axis=0))
        self._try(replace(choice, folded=replace(folded, params=folded.params | {node.name: store})), 1)


def _channel_scales(choice: Choice, model: IntegerModel, name: str, entries: int) -> ChannelScales | None:
    if choice.maps is None or not entries:
        return None
    gain, offset = (it[:entries] for it in choice.maps[name])
    return ChannelScales((gain * model.grids[name].scale).astype(np.float32), offset.astype(np.float32))
