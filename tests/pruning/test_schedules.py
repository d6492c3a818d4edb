import copy
import dataclasses
import pickle

import numpy as np
import pytest

import workbench as wb

SCHEDULES = [
    wb.Cubic(3, 40, 0.9),
    wb.Linear(0, 25, 1.0, initial_sparsity=0.1, frequency=10),
    wb.Polynomial(5, 35, 0.7, initial_sparsity=0.2, frequency=10, power=0.5),
    wb.OneShot(7, 0.8),
    wb.Iterative(2, 33, 0.95, rounds=5),
    wb.Piecewise({30: 0.9, 4: 0.2, 11: 0.2}),
]


def cuts(schedule):
    return [step for step in range(schedule.end_step + 200) if schedule.should_prune_at_step(step)]


def test_cubic_known_values():
    schedule = wb.Cubic(0, 100, 0.5)
    values = [schedule.sparsity_at_step(step) for step in (10, 20, 50, 90)]
    assert values == pytest.approx([0.1355, 0.244, 0.4375, 0.4995], abs=1e-12)
    assert schedule.num_pruning_steps() == 101
    assert schedule.is_complete(101)
    assert not schedule.is_complete(100)


def test_the_last_cut_is_on_the_end_step_whatever_the_frequency():
    schedule = wb.Cubic(0, 250, 0.9, frequency=100)
    assert cuts(schedule) == [0, 100, 200, 250]
    assert schedule.sparsity_at_step(250) == 0.9
    assert schedule.sparsity_at_step(125) == pytest.approx(0.9 * 0.875)
    assert cuts(schedule.replace(frequency=10**30)) == schedule.replace(frequency=10**30)._cut_steps(999).tolist()


@pytest.mark.parametrize(("kind", "power"), [(wb.Linear, 1), (wb.Cubic, 3)])
def test_ramps_follow_the_polynomial_formula(kind, power):
    for step in range(10, 31):
        expected = 0.8 + (0.1 - 0.8) * (1 - (step - 10) / 20) ** power
        assert kind(10, 30, 0.8, initial_sparsity=0.1).sparsity_at_step(step) == pytest.approx(expected)
        general = wb.Polynomial(10, 30, 0.8, initial_sparsity=0.1, power=power)
        assert general.sparsity_at_step(step) == pytest.approx(expected)


def test_iterative_takes_the_same_share_of_the_survivors_at_even_spacing():
    schedule = wb.Iterative(10, 20, 0.99, rounds=4)
    assert cuts(schedule) == [10, 13, 17, 20]
    densities = np.array([1 - schedule.sparsity_at_step(step) for step in (9, 10, 13, 17, 20)])
    assert densities[1:] / densities[:-1] == pytest.approx([0.01**0.25] * 4)
    assert cuts(wb.Iterative(0, 6, 0.5, rounds=7)) == list(range(7))


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_what_all_schedules_promise(schedule):
    values = [schedule.sparsity_at_step(step) for step in range(60)]
    assert isinstance(schedule, wb.Schedule)
    assert values == sorted(values)
    assert not any(values[: schedule.start_step])
    assert set(values[schedule.end_step :]) == {schedule.final_sparsity, schedule.sparsity_at_step(10**30)}
    steps = cuts(schedule)
    assert (steps[0], steps[-1], len(steps)) == (schedule.start_step, schedule.end_step, schedule.num_pruning_steps())
    for last in range(45):
        assert schedule._cut_steps(last).tolist() == [step for step in steps if step <= last]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_schedules_are_frozen_values(schedule):
    rebuilt = eval(repr(schedule), {type(schedule).__name__: type(schedule)})
    assert (
        len({schedule, rebuilt, schedule.replace(), copy.deepcopy(schedule), pickle.loads(pickle.dumps(schedule))}) == 1
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.final_sparsity = 0.1


def test_piecewise_keeps_its_own_copy():
    points = {1: 0.5}
    schedule = wb.Piecewise(points)
    points[2] = 0.9
    assert schedule.end_step == 1


def test_numpy_numbers_become_plain_ones():
    assert repr(wb.Cubic(np.int64(0), np.int32(9), np.float32(0.5))) == "Cubic(0, 9, 0.5)"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: wb.Cubic(5, 5, 0.5), ValueError, r"^end_step \(5\) must be greater than start_step \(5\)$"),
        (lambda: wb.Cubic(0, 5, 1.5), ValueError, r"^final_sparsity \(1.5\) must be between 0.0 and 1.0$"),
        (lambda: wb.Cubic(0, 5, float("nan")), ValueError, r"final_sparsity \(nan\) must be between"),
        (lambda: wb.OneShot(0, 90), ValueError, "write 0.9"),
        (lambda: wb.Cubic(-1, 5, 0.5), ValueError, r"start_step \(-1\)"),
        (lambda: wb.Cubic(0, 5.5, 0.5), TypeError, r"end_step \(5.5\) must be an integer"),
        (lambda: wb.Cubic(0, 10**30, 0.5), ValueError, "end_step .* must be at most"),
        (lambda: wb.Linear(0, 5, 0.5, frequency=0), ValueError, r"frequency \(0\)"),
        (lambda: wb.Linear(0, 5, 0.5, initial_sparsity=0.6), ValueError, "at most final_sparsity"),
        (lambda: wb.Polynomial(0, 5, 0.5, power=0), ValueError, r"power \(0\)"),
        (lambda: wb.Iterative(0, 5, 0.5, rounds=1), ValueError, r"rounds \(1\) must be at least 2"),
        (lambda: wb.Iterative(0, 5, 0.5, rounds=7), ValueError, "at most the 6 steps"),
        (lambda: wb.Piecewise({}), ValueError, "at least one step"),
        (lambda: wb.Piecewise([(1, 0.5)]), TypeError, "must be a dict"),
        (lambda: wb.Piecewise({1: 0.5, 2: 0.4}), ValueError, "never decreases"),
        (lambda: wb.Cubic(0, 5, 0.5).replace(end_step=0), ValueError, "must be greater"),
        (lambda: wb.Cubic(0, 5, 0.5).replace(power=2), TypeError, "no argument 'power'; it has start_step"),
        (lambda: wb.Cubic(0, 5, 0.5).sparsity_at_step(-1), ValueError, r"step \(-1\)"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
