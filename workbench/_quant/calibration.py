"""Calibration: chooses among ways to quantize a model, by what each does to its outputs on samples.

The first way is from each node's minimum to its maximum. Any other must do clearly better, and for no group of samples
worse: a rare large value may be a fault, or the very thing that the model is to find.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._graph.interpreter import evaluate_node
from workbench._graph.store import Buffer, Doubles, Floats
from workbench._quant.equalizing import Affine, equalized, equalizing_maps, scale_groups
from workbench._quant.folding import Folded, with_bias
from workbench._quant.formats import LARGEST_PAIRED_ROW, ChannelScales, QuantParams, largest_row_norm
from workbench._quant.integers import IntegerModel, check_sums
from workbench._quant.ranges import Observer, Ranges
from workbench._quant.repair.grids import with_room
from workbench._quant.repair.layers import Observers, repaired
from workbench._quant.rounding import float_params, integer_model
from workbench._quant.sampling import without_outliers
from workbench._quant.upper_bound import with_four_bits

_MOST_BIAS_SAMPLES = 512
_GOOD_ENOUGH = 0.01
"""An error below which nothing costly is tried."""
_CLEAR_GAIN = 0.9
_GAIN_FOR_CHANNEL_SCALES = 0.7
"""The share of the error that a candidate must get under. Scales by channel change the header, so must gain more."""
_NO_CLEAR_LOSS = 1.25
"""The same for equalizing before 4 bits, which suffer from uneven channels long before int8 shows it."""
_NOISE = 0.002
_MOST_SINGLE_CLIPS = 6
_NEAR = 0.02


class Probes(NamedTuple):
    """What calibration needs of an engine, of the device, and of the task."""

    observe: Observer
    observe_integers: Callable[[IntegerModel, NDArray[Any], Collection[str]], Iterable[dict[str, Floats]]]
    """Gives the named nodes' integers less their zero points."""
    costs: Callable[[IntegerModel], NDArray[Any]]
    """Gives the figures of the footprint."""
    outputs: Callable[[IntegerModel], Floats]
    """Gives the real outputs for the samples."""
    errors: Callable[[Floats], Doubles]
    """Gives the error of such outputs, from 0 to about 1, for each group of samples."""


@dataclass(frozen=True)
class Candidate:
    """One way to quantize a model."""

    ranges: Ranges
    folded: Folded
    """The float model, which is equalized if there are `maps`."""
    quant_params: dict[str, QuantParams]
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


class Calibrated(NamedTuple):
    """The best integer model that was found, how it was made, and its real outputs for the samples."""

    model: IntegerModel
    candidate: Candidate
    outputs: Floats


def calibrate(
    folded: Folded, upper_bound: IntegerModel, x: NDArray[Any], probes: Probes, four_bit: Collection[str] = ()
) -> Calibrated:
    """Quantize the folded graph for those samples, with 4-bit weights in the named layers.

    The footprint is never larger than that of the int8 `upper_bound` with those layers in 4 bits.
    """
    bound = with_four_bits(upper_bound, four_bit)
    everything = Ranges(folded, x, probes.observe)
    search: _Search
    if bound.four_bit:
        search = _FourBitSearch(folded, upper_bound, everything, probes, bound)
    else:
        search = _Int8Search(folded, upper_bound, everything, probes)
    fewer = [Ranges(folded, samples, probes.observe) for samples in without_outliers(x)]
    for ranges in fewer:
        search.try_candidate(Candidate(ranges, folded, ranges.min_max_params(folded, None)), _CLEAR_GAIN)
    inputs, outputs = upper_bound.reserved
    for output, input in product(sorted({0, outputs}), sorted({0, 0 if x.dtype == np.uint8 else inputs})):
        search.try_equalizing((input, output), [everything, *fewer])
    search.try_clipping()
    return search.finish()


class _Search(ABC):
    """Holds the best candidate so far, starting from each node's minimum and maximum. It judges them in int8."""

    def __init__(self, folded: Folded, upper_bound: IntegerModel, everything: Ranges, probes: Probes) -> None:
        self._folded = folded
        self._upper_bound = upper_bound
        self._probes = probes
        self.candidate = Candidate(everything, folded, everything.min_max_params(folded, None))
        self.model = self._rounded(self.candidate)
        check_sums(self.model)
        self.outputs = probes.outputs(self.model)
        self._min_max_errors = probes.errors(self.outputs)
        self._errors = self._min_max_errors

    @abstractmethod
    def finish(self) -> Calibrated:
        """Take the last step from the best candidate, and give the result."""

    def _integer_model(self, candidate: Candidate) -> IntegerModel:
        """The candidate's integers, with the zeros of the upper bound."""
        return integer_model(candidate.folded, candidate.quant_params, like=self._upper_bound)

    def _is_within_bound(self, model: IntegerModel) -> bool:
        return True

    def _rounded(self, candidate: Candidate) -> IntegerModel:
        model = self._integer_model(candidate)
        ends = (model.graph.input.name, model.graph.output.name)
        input, output = (_channel_scales(candidate, model, *it) for it in zip(ends, candidate.entries, strict=True))
        return replace(model, input_scales=input, output_scales=output)

    def try_candidate(self, candidate: Candidate, share: float) -> bool:
        """Take the candidate if it brings the error down to that share."""
        try:
            model = self._rounded(candidate)
            check_sums(model)
        except ValueError:  # Its weights are past a limit of the device's that those of the first way are within.
            return False
        outputs = self._probes.outputs(model)
        errors = self._probes.errors(outputs)
        slack = _NOISE + 0.1 * (self._min_max_errors - errors).mean()
        is_better = errors.mean() < share * self._errors.mean() and (errors <= self._min_max_errors + slack).all()
        if not is_better or not self._is_within_bound(model):
            return False
        self.candidate = candidate
        self.model = model
        self.outputs = outputs
        self._errors = errors
        return True

    def _share_for_equalizing(self, entries: tuple[int, int]) -> float | None:
        """The share of the error that equalizing must get under, or None if it is not worth trying."""
        if self._errors.max() < _GOOD_ENOUGH * (2.5 if any(entries) else 1):
            return None
        return _GAIN_FOR_CHANNEL_SCALES if any(entries) else _CLEAR_GAIN

    def try_equalizing(self, entries: tuple[int, int], all_ranges: list[Ranges]) -> None:
        if (share := self._share_for_equalizing(entries)) is None:
            return
        scaling = scale_groups(self._folded.graph, self._folded.bounds, entries)
        for ranges in all_ranges:
            maps = equalizing_maps(self._folded, scaling, ranges.extents())
            folded = equalized(self._folded, maps)
            if self.try_candidate(Candidate(ranges, folded, ranges.min_max_params(folded, maps), maps, entries), share):
                share = _CLEAR_GAIN

    def try_clipping(self) -> None:
        """Clip all nodes at once, and if the outputs do not bear that, those with most to gain one by one."""
        candidate = self.candidate
        clipped = candidate.ranges.clipped_params(candidate.folded, candidate.maps)
        if self.try_candidate(replace(candidate, quant_params=candidate.quant_params | clipped), _CLEAR_GAIN):
            return
        gains = {name: candidate.quant_params[name].scale / params.scale for name, params in clipped.items()}
        for name in sorted(gains, key=gains.__getitem__, reverse=True)[:_MOST_SINGLE_CLIPS]:
            if gains[name] > 2 and self._errors.max() > _GOOD_ENOUGH:
                self.try_candidate(
                    replace(self.candidate, quant_params=self.candidate.quant_params | {name: clipped[name]}),
                    _CLEAR_GAIN,
                )


class _Int8Search(_Search):
    """The search for an int8 model, which may drop more weights than the upper bound does if that costs no more."""

    def __init__(self, folded: Folded, upper_bound: IntegerModel, everything: Ranges, probes: Probes) -> None:
        self._upper_bound_traits = _footprint_traits(upper_bound)
        self._known_costs: dict[object, NDArray[Any]] = {}
        super().__init__(folded, upper_bound, everything, probes)

    def _costs(self, model: IntegerModel) -> NDArray[Any]:
        """The model's footprints. Most candidates differ only in their scales, and so share them."""
        key = _footprint_traits(model), model.unpaired
        if key not in self._known_costs:
            self._known_costs[key] = self._probes.costs(model)
        return self._known_costs[key]

    def _is_like_upper_bound(self, model: IntegerModel) -> bool:
        return _footprint_traits(model) == self._upper_bound_traits

    def _is_within_bound(self, model: IntegerModel) -> bool:
        return self._is_like_upper_bound(model) or bool((self._costs(model) <= self._costs(self._upper_bound)).all())

    def _may_keep_its_own_zeros(self, model: IntegerModel) -> bool:
        """Whether its footprint is just what the network said it would be, or else clearly less."""
        if self._is_like_upper_bound(model):
            return True
        costs = self._costs(model)
        most = self._costs(self._upper_bound)
        is_near = (costs != most).any() and np.allclose(costs, most, rtol=_NEAR)
        return not is_near and bool((costs <= most).all())

    def _integer_model(self, candidate: Candidate) -> IntegerModel:
        model = integer_model(candidate.folded, candidate.quant_params)
        model = replace(model, reserved=self._upper_bound.reserved)
        return model if self._may_keep_its_own_zeros(model) else super()._integer_model(candidate)

    def finish(self) -> Calibrated:
        self._try_bias_correction()
        return Calibrated(self.model, self.candidate, self.outputs)

    def _try_bias_correction(self) -> None:
        """Take the mean rounding error off the last bias. Over a plain background, it does not average out."""
        candidate = self.candidate
        folded = candidate.folded
        if not folded.graph.weighted:
            return
        node = folded.graph.weighted[-1]
        source = node.inputs[0].name
        samples = candidate.ranges.samples[:_MOST_BIAS_SAMPLES]

        def mean(batches: Iterable[dict[str, Floats]], name: str) -> Doubles:
            return np.asarray(sum(it[name].sum(0, np.float64, keepdims=True) for it in batches) / len(samples))

        original = folded.original_names[source]
        exact = candidate.stored(source, mean(self._probes.observe(*folded.original, samples, [original]), original))
        rounded = (
            mean(self._probes.observe_integers(self.model, samples, [source]), source)
            * self.model.quant_params[source].scale
        )
        error = evaluate_node(node, float_params(self.model), [rounded]) - evaluate_node(node, folded.params, [exact])
        store = folded.params[node.name]
        store = with_bias(store, store[Buffer.BIAS] - error.reshape(-1, error.shape[-1]).mean(axis=0))
        self.try_candidate(replace(candidate, folded=replace(folded, params=folded.params | {node.name: store})), 1)


class _FourBitSearch(_Search):
    """The search for a model whose layers are rounded anew at the end, to 4 bits where `four_bit_bound` has them."""

    def __init__(
        self,
        folded: Folded,
        upper_bound: IntegerModel,
        everything: Ranges,
        probes: Probes,
        four_bit_bound: IntegerModel,
    ) -> None:
        super().__init__(folded, upper_bound, everything, probes)
        self._four_bit_bound = four_bit_bound

    def _share_for_equalizing(self, entries: tuple[int, int]) -> float | None:
        return super()._share_for_equalizing(entries) if any(entries) else _NO_CLEAR_LOSS

    def finish(self) -> Calibrated:
        bound = self._four_bit_bound
        folded = self.candidate.folded
        quant_params = with_room(folded, self.model.quant_params, bound.four_bit)
        candidate = replace(self.candidate, quant_params=quant_params)
        x = candidate.ranges.samples

        def floats(names: list[str], rows: slice) -> Iterable[dict[str, Doubles]]:
            for batch in self._probes.observe(*folded.original, x[rows], [folded.original_names[it] for it in names]):
                yield {name: candidate.stored(name, batch[folded.original_names[name]]) for name in names}

        def integers(model: IntegerModel, name: str, rows: slice) -> Iterable[Floats]:
            return (batch[name] for batch in self._probes.observe_integers(model, x[rows], [name]))

        model = repaired(self._rounded(candidate), folded, bound, len(x), Observers(floats, integers))
        check_sums(model)
        return Calibrated(model, self.candidate, self._probes.outputs(model))


def _footprint_traits(model: IntegerModel) -> tuple[tuple[bytes, bool], ...]:
    """All in a graph's weights that any target's footprint depends on: their zeros, and whether rows can pair."""
    layers = (model.constants[node.name].weights for node in model.graph.nodes if node.parameter_shapes)
    return tuple((np.packbits(it != 0).tobytes(), largest_row_norm(it) <= LARGEST_PAIRED_ROW) for it in layers)


def _channel_scales(candidate: Candidate, model: IntegerModel, name: str, entries: int) -> ChannelScales | None:
    if candidate.maps is None or not entries:
        return None
    gain, offset = (it[:entries] for it in candidate.maps[name])
    return ChannelScales((gain * model.quant_params[name].scale).astype(np.float32), offset.astype(np.float32))
