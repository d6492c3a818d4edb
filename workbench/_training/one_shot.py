"""`prune`: a cut and its repair, with no training."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import flag, fraction
from workbench._data.dataset import Dataset, samples_of, spec_of
from workbench._data.inputs import as_array, engine_ready
from workbench._data.mapped import MappedRows
from workbench._extras import pd
from workbench._graph.store import Bools, Floats, Key, Params
from workbench._network.input_encoding import data_as_read_by
from workbench._network.network import Network, with_head_for
from workbench._network.predicting import graph_of, model_inputs, spec_of_network
from workbench._notices import counted, quoted, warn
from workbench._pruning import surgeon
from workbench._pruning.pruning import NM, Block, Pruning
from workbench._pruning.refit import MAX_FAN_IN, Linear, Model, is_too_wide, output_errors, refitted
from workbench._pruning.schedules import Iterative, OneShot
from workbench._training.frozen_session import PROBED_SAMPLES, FrozenSession, checked_model, setup_without_data
from workbench._training.setup import Setup
from workbench._training.torch_model import TorchModel

_MAX_SAMPLES = 4608
_HOLD_OUT_ONE_IN = 9  # The samples that are held out show whether the repair helps.
_MIN_SAMPLES = 16
_KEPT_PER_ROUND = 0.6


def prune(
    network: Network | TorchModel,
    sparsity: float,
    *,
    data: Any = None,
    repair: bool = True,
    criterion: str | Callable[..., Any] = "magnitude",
    allocation: str | Mapping[str, float] = "global",
    pattern: str | Block | NM = "unstructured",
    exclude: Sequence[str] = (),
    min_density: float = 0.0,
    multiple_of: int = 1,
) -> Any:
    """Prune a trained model without training it, and repair it from some samples.

    The cut is the one that a run would make with the same options. The repair then goes through the layers in running
    order. It fits each output's live weights and bias by least squares, from what the layer reads now to what it gave
    before. So a layer also makes up for the layers before it, and takes over what it can of removed channels. The fit
    leans towards the old weights, and does so more when there are few samples. A batch norm's statistics are moved so
    that its outputs have the mean and the spread that they had. Excluded layers stay as they are.

    In these cases there is a `UserWarning`, and you get the cut without the repair:

    - There are fewer than 16 distinct samples.
    - The repaired model is further from the original than the plain cut is, on the one sample in nine that is held out
      to check this.
    - A layer has over 4,608 inputs to an output, or in a PyTorch module it is an embedding, or its weight is tied or
      used twice. Only that layer is left without repair.

    The time grows with the cube of an output's live weights, so a layer near that limit takes minutes at 50% sparsity.
    It grows linearly with the depth. For that, a `Network` keeps up to 128 MiB of a layer's outputs for the next layer,
    and a `TorchModel` pauses its forward passes before each layer, with up to 256 MiB of inputs. Samples beyond those
    sizes run again from the model's input for each layer. All samples do so if a module has compiled parts, or draws
    random numbers in eval mode.

    Args:
        network: The trained `Network` or `TorchModel`. It is not changed.
        sparsity: The share of the weights to prune, from 0 to 1. Weights that are pruned already count.
        data: A `Dataset`, whose training samples are used, or samples as `predict` takes them. At most 4,608 are drawn,
            and a convolution uses a few positions of each, so memory does not grow with their number. With None there
            is no repair.
        repair: Whether to repair the model, if there is `data`.
        criterion: A criterion of `Pruning`, or "obs". That is the Optimal Brain Surgeon (Hassibi and Stork, 1993)
            within each layer: a weight's score is the error that remains if it goes and the others are refitted. It
            cuts in rounds, so it takes several times as long. "wanda" and "obs" need `data`, and a criterion that reads
            gradients needs the labels of a `Dataset`.
        allocation: How much each layer keeps, as for `Pruning`.
        pattern: The groups in which weights go, as for `Pruning`. For a `TorchModel`, "channel" needs `data`.
        exclude: The names of the layers to leave as they are.
        min_density: The share of each layer's weights that must survive.
        multiple_of: With the pattern "channel", a layer that loses channels is left with a multiple of this many.

    Returns:
        A pruned copy of the `Network`. For a `TorchModel`, it is a pruned copy of your module.

    Raises:
        TypeError: If `network` is neither of the two kinds, `data` is an `(x, y)` pair, or an option has the wrong
            type.
        ValueError: If `Pruning` refuses the options, the samples have the wrong shape, an option needs data that is not
            given, or "obs" comes with `repair=False`.

    Example:
        >>> from workbench import nn
        >>> network = nn.Sequential([nn.Dense(10), nn.ReLU(), nn.Dense(2)]).build((8,))
        >>> prune(network, 0.75).sparsity
        0.75
    """
    model = checked_model(network)
    sparsity = fraction("sparsity", sparsity)
    repair = flag("repair", repair)
    is_surgeon = isinstance(criterion, str) and criterion == surgeon.NAME
    pruning = Pruning(
        OneShot(0, sparsity),
        criterion="magnitude" if is_surgeon else criterion,
        allocation=allocation,
        pattern=pattern,
        exclude=exclude,
        min_density=min_density,
        multiple_of=multiple_of,
    )
    if isinstance(model, Network) and isinstance(data, Dataset):
        model = with_head_for(model, spec_of(data))
        data = data_as_read_by(model, data)
    x = None if data is None else _calibration_samples(model, data)
    if x is None and (criterion in ("wanda", surgeon.NAME) or (isinstance(model, TorchModel) and pattern == "channel")):
        argument = (
            f"pattern ({pattern!r}) on a TorchModel" if criterion == "magnitude" else f"criterion ({criterion!r})"
        )
        raise ValueError(f"{argument} needs data")
    if is_surgeon and not repair:
        raise ValueError(f"criterion ({criterion!r}) counts on the refit, and so needs repair=True")
    setup = setup_without_data(model, () if x is None else x.shape[1:], pruning)
    original = setup.backend.initial_state().params
    parts = None if x is None else setup.backend.refit_model(x)
    if is_surgeon and parts is not None and x is not None:
        rounds = math.ceil(math.log(max(1 - sparsity, 1e-4), _KEPT_PER_ROUND))
        if rounds > 1 and sparsity < 1:
            pruning = pruning.replace(schedule=Iterative(0, rounds - 1, sparsity, rounds=rounds))
        setup = replace(setup, pruning=pruning.replace(criterion=surgeon.Surgeon(parts, original, x)))
    params, cleared = _cut(setup, original, parts, x, data if isinstance(data, Dataset) else None)
    if repair and parts is not None and x is not None:
        params = _repaired(setup, parts, original, params, x, cleared)
    return setup.backend.network(params) if isinstance(model, Network) else setup.backend.module(params)


def _calibration_samples(model: Network | TorchModel, data: Any) -> NDArray[Any]:
    """A random draw of distinct samples, shuffled by their digests. Only those that are drawn are read."""

    def drawn_rows(count: int) -> NDArray[np.int64]:
        return np.sort(np.random.default_rng(0).choice(count, min(count, _MAX_SAMPLES), replace=False))

    encoder = None
    byte_inputs = None
    if isinstance(model, Network) and not isinstance(data, Dataset):
        encoder = model.encoder
        byte_inputs = spec_of_network(model).byte_inputs
    if isinstance(data, Dataset):
        samples = samples_of(data)[0]
        data = samples.source[samples.rows[drawn_rows(len(samples))]]
    elif isinstance(data, pd.DataFrame):
        data = data.iloc[drawn_rows(len(data))]
    elif isinstance(data, tuple) and len(data) == 2 and np.ndim(data[0]) > np.ndim(data[1]):
        raise TypeError("data must be a Dataset or an array of samples, not an (x, y) pair; pass x alone")
    elif isinstance(data, MappedRows):
        data = data[drawn_rows(len(data))]
    else:
        data = as_array(data, "data")
        if data.ndim:
            data = data[drawn_rows(len(data))]
    x = engine_ready(model_inputs(data, encoder, byte_inputs, "data"))
    shape = graph_of(model).input_shape if isinstance(model, Network) else x.shape[1:]
    if not len(x) or x.ndim < 2 or x.shape[1:] != shape:
        raise ValueError(
            f"data must hold at least one sample of shape {shape}, but its samples have shape {x.shape[1:]}"
        )
    by_digest = {hashlib.sha256(sample).digest(): index for index, sample in enumerate(x)}
    return x[[by_digest[digest] for digest in sorted(by_digest)]]


def _cut(
    setup: Setup, original: Params, parts: Model | None, x: NDArray[Any] | None, labelled: Dataset | None
) -> tuple[Params, dict[Key, Bools]]:
    """The parameters after the cut, and the entries of biases that it has cleared for good."""

    def inputs(name: str) -> Floats:
        assert parts is not None
        assert x is not None
        return parts.inputs(original, name, x, slice(0, min(len(x), PROBED_SAMPLES)))

    pruner = setup.pruner
    params = original
    cleared = dict[Key, Bools]()
    assert pruner is not None
    for step in pruner.steps.tolist():
        session = FrozenSession(setup, params, None if parts is None else inputs, labelled)
        edit = pruner.edit(session, step, np.empty(0, np.int64))
        params = setup.edited(params, edit)
        for key, marks in edit.cleared.items():
            if stored := setup.backend.storage_key(key):
                cleared[stored] = marks | cleared.get(stored, False)
    for message in setup.start_warnings() + pruner.floor_warnings(setup.alive(params)):
        warn(message)
    return params, cleared


def _repaired(
    setup: Setup, parts: Model, original: Params, cut: Params, x: NDArray[Any], cleared: dict[Key, Bools]
) -> Params:
    """The cut parameters refitted to the original's outputs; or as they are, if a refit does not help."""
    assert setup.pruner is not None
    layers = setup.pruner.layers
    before = setup.alive(original)
    after = setup.alive(cut)
    if before == after:
        return cut
    if len(x) < _MIN_SAMPLES:
        warn(f"The cut is not repaired: data has {counted(len(x), 'distinct sample')}, and that takes {_MIN_SAMPLES}.")
        return cut
    fitted = {part.name: part for part in parts.parts if isinstance(part, Linear)}
    if wide := [name for name in layers if name in fitted and is_too_wide(fitted[name], cut)]:
        warn(f"Cut without repair, for having over {MAX_FAN_IN:,} inputs to an output: {quoted(wide)}.")
    if others := [name for name in layers if name not in fitted and before[name] != after[name]]:
        warn(f"Cut without repair, for being no plain product that is used once: {quoted(others)}.")
    held_out = max(_MIN_SAMPLES // 4, len(x) // _HOLD_OUT_ONE_IN)
    with np.errstate(all="ignore"):  # A refit that overflows loses the comparison.
        repaired = refitted(parts, original, cut, x[held_out:], layers, cleared)
        cut_error, repaired_error = output_errors(parts, original, [cut, repaired], x[:held_out])
    if repaired_error <= cut_error:
        return repaired
    warn(f"The cut is not repaired: on samples held out from the {len(x):,}, a refit did worse. Give more samples.")
    return cut
