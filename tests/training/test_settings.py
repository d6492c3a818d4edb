import dataclasses
import math

import numpy as np
import pytest

import workbench as wb
from workbench import optim
from workbench._training.optimizers import rates
from workbench._training.steps import Shuffle

VALUES = [
    wb.Steps(3),
    wb.Steps(np.int64(3), batch_size=7, batches_per_superbatch=2),
    optim.SGD(0.1, momentum=0.9, weight_decay=1e-4),
    optim.AdamW(),
    optim.AdamW(optim.Cosine(np.float64(3e-3), final=1e-5, warmup_steps=4), betas=[0.8, 0.9], eps=1e-6),
    optim.RMSProp(optim.StepDecay(0.1, np.array([5, 9]), factor=0.5)),
    optim.AdaGrad(1),
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_a_value_is_frozen_and_its_repr_rebuilds_it(value):
    rebuilt = eval(repr(value), {"Steps": wb.Steps} | vars(optim))
    assert rebuilt == value
    assert hash(rebuilt) == hash(value)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, 1)


def test_optimizers_of_different_kinds_differ():
    assert optim.RMSProp(0.1) != optim.AdaGrad(0.1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: wb.Steps(0), ValueError, r"superbatches \(0\) must be at least 1"),
        (lambda: wb.Steps(2.5), TypeError, r"superbatches \(2.5\)"),
        (lambda: wb.Steps(1, batch_size=0), ValueError, r"batch_size \(0\)"),
        (lambda: wb.Steps(1, batches_per_superbatch=0), ValueError, r"batches_per_superbatch \(0\)"),
        (lambda: optim.SGD(-0.1), ValueError, r"lr \(-0.1\)"),
        (lambda: optim.SGD(math.nan), ValueError, r"lr \(nan\)"),
        (lambda: optim.SGD("0.1"), TypeError, r"lr \('0.1'\) must be a number, an optim.Cosine"),
        (lambda: optim.SGD(0.1, momentum=1), ValueError, r"momentum \(1\)"),
        (lambda: optim.AdamW(betas=0.9), TypeError, r"betas \(0.9\) must be a pair"),
        (lambda: optim.AdamW(betas=(0.9, 1.0)), ValueError, r"betas\[1\] \(1.0\)"),
        (lambda: optim.AdamW(eps=0), ValueError, r"eps \(0\)"),
        (lambda: optim.AdamW(weight_decay=-1), ValueError, r"weight_decay \(-1\)"),
        (lambda: optim.Cosine(0.1, final=0.2), ValueError, r"final \(0.2\) must be at most 0.1"),
        (lambda: optim.Cosine(0.1, warmup_steps=-1), ValueError, r"warmup_steps \(-1\)"),
        (lambda: optim.StepDecay(0.1, 5), TypeError, r"at_steps \(5\) must be a list"),
        (lambda: optim.StepDecay(0.1, [0.5]), TypeError, r"at_steps\[0\] \(0.5\)"),
        (lambda: optim.StepDecay(0.1, [5], factor=0), ValueError, r"factor \(0\)"),
    ],
)
def test_bad_settings_are_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_cosine_warms_up_then_falls_to_its_final_rate():
    found = rates(optim.Cosine(1.0, final=0.2, warmup_steps=2), np.arange(7), total_steps=6)
    half_root = 0.4 * math.sqrt(0.5)
    assert found == pytest.approx([0.5, 1, 1, 0.6 + half_root, 0.6, 0.6 - half_root, 0.2])


def test_step_decay_changes_on_its_steps():
    assert rates(optim.StepDecay(1, [4, 2], factor=0.5), np.arange(6), 6).tolist() == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert rates(optim.StepDecay(1, []), np.arange(2), 6).tolist() == [1, 1]


def test_a_rate_does_not_depend_on_the_steps_asked_for_with_it():
    cosine = optim.Cosine(3e-3)
    alone = [rates(cosine, np.array([step]), 999)[0] for step in range(999)]
    assert rates(cosine, np.arange(999), 999).tolist() == alone


@pytest.mark.parametrize(("samples", "batch_size"), [(50, 8), (5000, 700), (64, 64)])
def test_each_pass_is_a_new_shuffle_without_repeats(samples, batch_size):
    per_pass = samples // batch_size
    passes = Shuffle(samples, batch_size, seed=1).batches(0, 200 * per_pass).reshape(200, -1)
    assert all(len(set(rows)) == per_pass * batch_size for rows in passes.tolist())
    assert len({rows.tobytes() for rows in passes}) == 200
    assert set(passes.ravel().tolist()) == set(range(samples))


def test_a_batch_follows_from_the_seed_and_the_step_alone():
    whole = Shuffle(1000, 300, seed=1).batches(0, 40)
    shuffle = Shuffle(1000, 300, seed=1)
    for first, stop in [(30, 40), (0, 1), (11, 26)]:
        assert np.array_equal(shuffle.batches(first, stop), whole[first:stop])
    assert not np.array_equal(Shuffle(1000, 300, seed=2).batches(0, 40), whole)
