"""`multiple_of`, and channels that concatenations keep apart and gates tie."""

import numpy as np
import pytest

import workbench as wb
from tests.models import ds_cnn, lenet, resnet8
from tests.pruning.helpers import Bench
from workbench import nn
from workbench._views.tuner.model.settings import Settings, describe

GATE = nn.Gate([nn.AdaptiveAvgPool(1), nn.Conv(24, 1, name="squeeze"), nn.ReLU(), nn.Conv(64, 1, name="excite")])
BRANCHES = nn.Concat([[nn.Conv(24, 1, name="left")], [nn.Conv(40, 3, padding=1, name="right")]])
MODELS = {
    "lenet": lenet(),
    "ds_cnn": ds_cnn(),
    "resnet8": resnet8(),
    "branches": (
        nn.Sequential([nn.Conv(36, 3), BRANCHES, GATE, nn.Conv(48, 1, groups=4), nn.Flatten(), nn.Dense(3)]),
        (6, 2),
    ),
}


def living(bench):
    return {name: mask.reshape(len(mask), -1).any(axis=1) for name, mask in bench.masks.items()}


@pytest.mark.parametrize("allocation", ["global", "uniform", "erk"])
@pytest.mark.parametrize("multiple", [4, 8])
@pytest.mark.parametrize("name", MODELS)
def test_every_cut_leaves_multiples_and_the_preview_knows_how_many(name, multiple, allocation):
    bench = Bench(*MODELS[name])
    pruner = bench.pruner(
        wb.Pruning(wb.Linear(0, 4, 0.8), pattern="channel", multiple_of=multiple, allocation=allocation)
    )
    preview = pruner.preview()
    for step, alive in zip(pruner.steps, preview.cuts["alive"], strict=True):
        bench.shake()
        bench.cut(pruner, step)
        assert all(rows.all() or (rows.any() and rows.sum() % multiple == 0) for rows in living(bench).values())
        assert sum(bench.alive.values()) == alive
    assert 0.7 < preview.final_sparsity <= 0.8
    assert all(rows.sum() % multiple == 0 for rows in list(living(bench).values())[:-1])


def test_no_layer_goes_below_one_multiple_and_the_warning_says_why():
    bench = Bench(nn.Sequential([nn.Dense(20), nn.Dense(6), nn.Dense(2)]), (30,))
    pruning = wb.Pruning(wb.OneShot(0, 0.95), pattern="channel", multiple_of=8)
    (warning,) = bench.pruner(pruning).preview().warnings
    assert "unreachable with pattern 'channel' at multiple_of=8" in warning
    bench.prune(0.95, pattern="channel", multiple_of=8)
    assert [rows.sum() for rows in living(bench).values()] == [8, 6, 2]


def test_a_gate_goes_with_the_channels_that_it_scales_and_branches_go_by_their_own_scores():
    model = nn.Sequential([BRANCHES, GATE, nn.Flatten(), nn.Dense(3)])
    bench = Bench(model, (6, 8))
    bench.weights["left"][::2] *= 0.01
    bench.weights["excite"][...] = 1
    rows = living(bench.prune(0.6, pattern="channel"))
    assert np.array_equal(rows["excite"], np.concatenate([rows["left"], rows["right"]]))
    assert 12 <= rows["left"].sum() < 24
    assert rows["left"][1::2].all()
    assert rows["right"].sum() < 40


def test_it_has_no_meaning_for_other_patterns_and_the_tuner_carries_it_past_them():
    with pytest.raises(ValueError, match=r"multiple_of \(8\) has no meaning with pattern 'unstructured'"):
        wb.Pruning(wb.OneShot(0, 0.5), multiple_of=8)
    pruning = wb.Pruning(wb.OneShot(0, 0.5), pattern="channel", multiple_of=8)
    assert describe(pruning).endswith("channel, multiples of 8")
    other = Settings.suggested(100).matching(pruning).with_changes(pattern="unstructured")
    assert other.matching(other.pruning()).with_changes(pattern="channel").pruning() == pruning
