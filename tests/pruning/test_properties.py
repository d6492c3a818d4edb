"""Random models, masks and settings: what every combination promises."""

import math

import numpy as np
import pytest

import workbench as wb
from tests.pruning.helpers import Bench, random_model
from workbench._graph.channels import trace_channels
from workbench._pruning.policy import first_difference

PATTERNS = ["unstructured", "channel", wb.Block(2, 3), wb.Block(1, 2), wb.NM(2, 4), wb.NM(1, 3)]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_schedule(rng):
    final = pick(rng, 0.5, 1.0, rng.random(), rng.random())
    return pick(
        rng,
        wb.Cubic(1, 12, final),
        wb.Linear(0, 12, final, initial_sparsity=final / 3, frequency=5),
        wb.OneShot(3, final),
        wb.Iterative(1, 12, final, rounds=3),
        wb.Piecewise({1: final / 2, 4: final / 2, 6: final, 9: final}),
    )


def random_case(seed, pattern):
    rng = np.random.default_rng(seed)
    bench = Bench(*random_model(rng), seed)
    names = list(bench.masks)
    if rng.random() < 0.25:
        for mask in bench.masks.values():
            mask &= rng.random(mask.shape) < pick(rng, 0.0, 0.3, 0.9, 1.0)
    elif rng.random() < 0.2:
        bench.prune(0.2, pattern=pattern)
    allocations = ["global", "uniform", *([] if isinstance(pattern, wb.NM) else ["erk", {names[0]: 2.5}])]
    pruning = wb.Pruning(
        random_schedule(rng),
        criterion=pick(rng, "magnitude", "lamp", "taylor", "wanda", "random", lambda layer: -layer.weights.round(1)),
        allocation=pick(rng, *allocations),
        pattern=pattern,
        exclude=pick(rng, [], [], names[-1:] if len(names) > 4 else []),
        min_density=pick(rng, 0, 0, 0.2, 0.45),
    )
    return bench, pruning


def groups(mask, rows, columns):
    matrix = mask.reshape(len(mask), -1)
    return [
        matrix[r : r + rows, c : c + columns]
        for r in range(0, len(matrix), rows)
        for c in range(0, matrix.shape[1], columns)
    ]


def unit_masks(bench):
    """For each removable unit, the weights that make or read it."""
    channels = trace_channels(bench.graph)
    for unit in np.flatnonzero(~channels.fixed):
        touched = {}
        for node in bench.graph.weighted:
            touched[node.name] = np.zeros(bench.masks[node.name].shape, bool)
            touched[node.name][channels.outputs[node.name] == unit] = True
            if (columns := channels.columns(node)) is not None:
                touched[node.name][..., columns == unit] = True
        yield touched


def check_pattern(bench, start, pattern):
    if isinstance(pattern, wb.Block):
        for name, mask in bench.masks.items():
            size = pattern.rows, pattern.cols
            for now, before in zip(groups(mask, *size), groups(start[name], *size), strict=True):
                assert not now.any() or (now == before).all()
    elif isinstance(pattern, wb.NM):
        for name, mask in bench.masks.items():
            for now, before in zip(groups(mask, 1, pattern.of), groups(start[name], 1, pattern.of), strict=True):
                assert now.sum() >= min(pattern.keep, before.sum())
    elif pattern == "channel":
        gone = [unit for unit in unit_masks(bench) if not any(bench.masks[name][unit[name]].any() for name in unit)]
        for name, mask in bench.masks.items():
            assert (mask == start[name] & ~sum((unit[name] for unit in gone), np.zeros_like(mask))).all()


def removable_groups(bench, pruning):
    """The live weights, by layer, of each group that the pattern would let go."""
    pattern = pruning.pattern
    if pattern == "channel":
        for unit in unit_masks(bench):
            if not any(unit[name].any() for name in pruning.exclude):
                yield {name: bench.masks[name][unit[name]].sum() for name in unit}
        return
    for name, mask in bench.masks.items():
        if name in pruning.exclude:
            continue
        if isinstance(pattern, wb.Block):
            yield from ({name: block.sum()} for block in groups(mask, pattern.rows, pattern.cols))
        elif pattern == "unstructured" or any(group.sum() > pattern.keep for group in groups(mask, 1, pattern.of)):
            yield {name: int(mask.any())}


@pytest.mark.slow
@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
@pytest.mark.parametrize("seed", range(40))
def test_counts_floors_patterns_and_the_preview_hold(seed, pattern):
    bench, pruning = random_case(seed, pattern)
    start, start_alive = {name: mask.copy() for name, mask in bench.masks.items()}, bench.alive
    pruner = bench.pruner(pruning)
    preview = pruner.preview()
    sizes = {name: start[name].size for name in start if name not in pruning.exclude}
    floors = {name: max(1, math.ceil(pruning.min_density * size - 1e-9)) for name, size in sizes.items()}
    totals = []
    for step in pruner.steps.tolist():
        before = {name: mask.copy() for name, mask in bench.masks.items()}
        bench.shake()
        bench.cut(pruner, step)
        alive, sparsity = bench.alive, pruning.schedule.sparsity_at_step(step)
        assert all((bench.masks[name] <= before[name]).all() for name in before)
        assert all(alive[name] >= min(floors[name], start_alive[name]) for name in sizes)
        assert all(alive[name] == start_alive[name] for name in pruning.exclude)
        if pruning.allocation == "uniform":
            target = sum(min(size - round(sparsity * size), start_alive[name]) for name, size in sizes.items())
        else:
            target = min(sum(sizes.values()) - round(sparsity * sum(sizes.values())), sum(map(start_alive.get, sizes)))
        totals.append(sum(map(alive.get, sizes)))
        assert totals[-1] >= target
        if pattern == "unstructured":
            assert totals[-1] == max(target, sum(min(floors[name], start_alive[name]) for name in sizes))

    check_pattern(bench, start, pattern)
    sizes_left = [
        sum(group.values())
        for group in removable_groups(bench, pruning)
        if any(group.values()) and all(alive[name] - count >= floors[name] for name, count in group.items() if count)
    ]
    if not (isinstance(pattern, wb.Block) and pruning.allocation == "uniform"):  # there each layer rounds for itself
        # Channels stop at the first that does not fit; other patterns go on until none does.
        assert totals[-1] - target < (max if pattern == "channel" else min)(sizes_left, default=math.inf)
    assert not bench.cut(pruner, step).masks, "the same cut made twice changes nothing"

    estimated = any("estimates" in warning for warning in preview.warnings)
    assert estimated or preview.cuts["alive"].tolist() == totals
    assert not estimated or pattern == "channel" or isinstance(pattern, wb.Block)
    named = {warning.split("'")[1] for warning in preview.warnings if "held at its floor" in warning}
    assert estimated or named <= {warning.split("'")[1] for warning in pruner.floor_warnings(alive)}


@pytest.mark.parametrize("pattern", PATTERNS[:4], ids=repr)
@pytest.mark.parametrize("seed", range(15))
def test_masks_are_equal_before_the_first_difference(seed, pattern):
    (one, pruning), (other, _) = random_case(seed, pattern), random_case(seed, pattern)
    pruning = pruning.replace(criterion="magnitude", schedule=wb.Piecewise({0: 0.0, 2: 0.4, 5: 0.63, 8: 0.8}))
    changed = pruning.replace(
        schedule=pick(one.rng, wb.Piecewise({2: 0.4, 5: 0.63}), wb.Piecewise({2: 0.4, 3: 0.4, 6: 0.7}))
    )
    pruners = one.pruner(pruning), other.pruner(changed)
    difference = first_difference(*pruners)
    for step in range(10 if difference is None else difference):
        for bench, pruner in zip((one, other), pruners, strict=True):
            if step in pruner.steps:
                bench.cut(pruner, step)
        assert one.lists() == other.lists()
