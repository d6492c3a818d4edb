import pytest

import workbench as wb
from tests.models import lenet, small_cnn
from tests.pruning.helpers import Bench
from workbench import nn
from workbench._pruning.policy import first_difference


def pruner(schedule, total_steps=500, model=lenet, **options):
    return Bench(*model()).pruner(wb.Pruning(schedule, **options), total_steps)


def square():
    return nn.Sequential([nn.Dense(8)]), (8,)


def test_a_sound_plan_lists_every_cut_and_warns_of_nothing():
    preview = pruner(wb.Cubic(0, 250, 0.9, frequency=100)).preview()
    assert list(preview.cuts.columns) == ["step", "sparsity", "alive"]
    assert preview.cuts["step"].tolist() == [0, 100, 200, 250]
    assert preview.cuts["alive"].tolist() == [266200, 78369, 28537, 26620]
    assert (preview.final_sparsity, preview.warnings) == (0.9, [])
    assert repr(preview).startswith("Preview: 4 cuts, final sparsity 90.00%")


@pytest.mark.parametrize(("start", "reached"), [(0, 0.7875), (600, 0.0)])
def test_a_run_that_ends_before_the_schedule(start, reached):
    short = pruner(wb.Cubic(start, 1000, 0.9))
    [warning] = short.start_warnings()
    assert f"will reach {reached:.2%}, not 90.00%" in warning
    assert short.preview().warnings[0] == warning
    assert short.preview().final_sparsity == pytest.approx(reached, abs=1e-5)


def test_only_the_cuts_within_the_run_are_worked_out():
    assert len(pruner(wb.Cubic(0, 10**15, 0.9)).preview().cuts) == 501


def test_no_steps_left_to_recover():
    late = pruner(wb.OneShot(500, 0.9))
    [warning] = late.preview().warnings
    assert "no steps are left to recover" in warning
    assert late.start_warnings() == []


@pytest.mark.parametrize(
    ("options", "reached", "cause"),
    [
        ({"pattern": wb.NM()}, 0.5, "pattern NM(keep=2, of=4)"),
        ({"pattern": wb.Block(4, 4)}, 0.75, "pattern Block(4, 4)"),
        ({"min_density": 0.25}, 0.75, "min_density=0.25"),
    ],
)
def test_an_unreachable_target_shows_what_will_be_reached(options, reached, cause):
    plan = pruner(wb.Cubic(0, 100, 0.9), model=square, **options)
    assert plan.preview().final_sparsity == reached
    [warning] = plan.start_warnings()
    assert "unreachable" in warning
    assert cause in warning
    assert f"{reached:.2%}" in warning


def test_a_small_miss_is_left_to_the_preview():
    plan = pruner(wb.OneShot(0, 0.5), model=lambda: (nn.Sequential([nn.Dense(8)]), (402,)), pattern=wb.NM())
    assert plan.start_warnings() == []
    assert "will reach 49.75%, with 8 more weights" in plan.preview().warnings[0]
    assert pruner(wb.OneShot(0, 0.5), model=small_cnn, pattern=wb.NM()).preview().warnings == []  # It reaches 50.00%.


def test_blocks_that_miss_the_target_by_a_few_weights_do_not_call_it_unreachable():
    plan = pruner(wb.OneShot(0, 0.9), pattern=wb.Block(4, 4), exclude=["dense_3"])
    assert plan.preview().cuts["alive"].tolist() == [26_528]  # The target is 26,520.
    assert plan.preview().warnings == []
    coarse = pruner(wb.OneShot(0, 0.9), pattern=wb.Block(50, 2), exclude=["dense_3"])
    assert coarse.preview().warnings == [
        "Sparsity will reach 89.97%, a little under the target of 90.00%, since only whole blocks go."
    ]


def test_a_warning_never_sets_a_figure_against_itself():
    [early] = pruner(wb.Cubic(0, 515, 0.9)).start_warnings()
    assert early.endswith("sparsity will reach 89.998%, not 90.000%.")
    assert pruner(wb.Cubic(0, 501, 0.9)).start_warnings() == [
        "The run ends at step 500, before the schedule does (step 501)."
    ]
    floors = pruner(wb.OneShot(0, 0.99994), min_density=0.0001).preview().warnings[0]
    assert floors.startswith("The target of 99.994% is unreachable")
    assert "will reach 99.989%" in floors


def test_a_floor_is_foreseen_where_the_allocation_decides_it():
    [warning] = pruner(wb.OneShot(0, 0.9), allocation={"dense_2": 0.01}, min_density=0.05).preview().warnings
    assert warning == "Layer 'dense_2' will be held at its floor, min_density=0.05."
    assert pruner(wb.OneShot(0, 0.9), min_density=0.05).preview().warnings == []


@pytest.mark.parametrize(
    ("options", "known"),
    [
        ({"pattern": "channel"}, True),
        ({"pattern": "channel", "allocation": "uniform"}, True),
        ({"pattern": "channel", "exclude": ["dense_3"]}, True),
        ({"pattern": wb.Block(4, 4)}, False),
        ({"pattern": wb.Block(4, 4), "exclude": ["dense_3"]}, True),
    ],
)
def test_it_says_when_counts_cannot_be_known(options, known):
    warnings = pruner(wb.Cubic(0, 100, 0.8), **options).preview().warnings
    assert any("cannot be known" in warning for warning in warnings) != known


def test_an_nm_pattern_left_incomplete_by_earlier_masks():
    bench = Bench(*square())
    bench.masks["dense_1"][0] = False
    [warning] = bench.pruner(wb.Pruning(wb.OneShot(0, 0.5), pattern=wb.NM())).preview().warnings
    assert "will not reach NM(keep=2, of=4)" in warning


def test_first_difference():
    cubic = wb.Cubic(100, 300, 0.9, frequency=10)
    assert first_difference(None, None) is None
    assert first_difference(pruner(cubic), pruner(wb.Polynomial(100, 300, 0.9, frequency=10))) is None
    assert first_difference(pruner(cubic), None) == 110  # the cut at 100 is to sparsity 0
    assert first_difference(pruner(cubic), pruner(cubic, criterion="lamp")) == 110
    assert first_difference(pruner(wb.OneShot(5, 0.5)), pruner(wb.Piecewise({5: 0.5, 9: 0.6}))) == 9
    assert first_difference(None, pruner(wb.OneShot(501, 0.5))) is None
