"""Regrowth against a plain PyTorch loop, and across stops, files and branches."""

import math

import numpy as np
import pytest

import workbench as wb
from tests.training import cases, tasks
from tests.training.tasks import ENGINES, data_of, experiment, outcome, trained
from tests.views.tuner import helpers
from workbench import Buffer, nn, optim
from workbench._engines.native.parameters import Parameters
from workbench._engines.native.session import NativeSession
from workbench._runs.experiment import record_of
from workbench._training.steps import Shuffle

WAYS = ["gradient", "random"]
MOMENTUM = optim.SGD(0.1, momentum=0.9)


def regrowing(by="gradient", schedule=None, **options):
    regrow = wb.Regrow(**{"every": 7, "by": by} | options)
    return wb.Pruning(schedule or wb.OneShot(2, 0.6), allocation="uniform", regrow=regrow)


def plain_rigl(torch, module, steps, until_step):
    """Cut to 40% at step 2, then an update every 7 steps."""
    (x, y), weights = data_of("classes").train, [module[0].weight, module[2].weight]
    x, y = torch.tensor(x), torch.tensor(np.searchsorted(["a", "b", "c"], y))
    optimizer, masks = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9), [torch.ones_like(it) for it in weights]
    for step, rows in enumerate(Shuffle(len(x), 16, 0).batches(0, steps)):
        if step >= 2 and step % 7 == 2 and step < until_step:
            grads = torch.autograd.grad(torch.nn.functional.cross_entropy(module(x[rows]), y[rows]), weights)
            share = 0.15 * (1 + math.cos(math.pi * (step - 2) / (until_step - 2)))
            for weight, grad, mask in zip(weights, grads, masks, strict=True):
                count = round(0.6 * mask.numel()) if step == 2 else round(share * int(mask.sum()))
                revived = torch.where(mask > 0, -1, grad.abs()).ravel().topk(count * (step > 2)).indices
                dropped = torch.where(mask > 0, weight.abs(), math.inf).ravel().topk(count, largest=False).indices
                mask.view(-1)[dropped], mask.view(-1)[revived] = 0, 1
                optimizer.state[weight]["momentum_buffer"].view(-1)[revived] = 0
                weight.data *= mask
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
        optimizer.step()
        for weight, mask in zip(weights, masks, strict=True):
            weight.data *= mask
    return module


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_regrowth_by_gradient_is_rigl_as_a_plain_loop_does_it(engine):
    torch = pytest.importorskip("torch")
    run = trained("classes", model=tasks.on_engine(engine, tasks.module(3)), pruning=regrowing(), optimizer=MOMENTUM)
    expected = plain_rigl(torch, tasks.module(3), 80, 60)
    torch.testing.assert_close(list(run.module.parameters()), list(expected.parameters()), rtol=1e-3, atol=1e-4)


def masks_and_state(run):
    state = record_of(run).latest.state
    stores = {name: state.params[name] for name in record_of(run).setup.layer_sizes}
    return {
        name: (it[Buffer.MASK], it[Buffer.WEIGHTS], state.moments[name, Buffer.WEIGHTS]) for name, it in stores.items()
    }


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("by", WAYS)
def test_an_update_swaps_the_smallest_weights_for_new_ones_that_start_at_0(engine, by):
    whole = experiment(
        "classes",
        engine,
        pruning=regrowing(by, share=0.5),
        optimizer=optim.SGD(optim.StepDecay(0.1, [9], factor=1e-30), momentum=0.9),
    )
    run = whole.run(progress=False, until_step=9)
    before, after = masks_and_state(run), masks_and_state(run.resume(progress=False, until_step=10))
    for (old, weights, _), (new, values, _) in zip(before.values(), after.values(), strict=True):
        count = round(0.25 * (1 + math.cos(math.pi * 7 / 58)) * old.sum())
        assert (old & ~new).sum() == (new & ~old).sum() == count
        assert np.abs(weights[old & ~new]).max() < np.abs(weights[old & new]).min()
        assert np.abs(values[~old]).max() < 1e-25
        np.testing.assert_array_equal(values[old & new], weights[old & new])


@pytest.mark.parametrize("by", WAYS)
@pytest.mark.parametrize("allocation", ["global", "erk"])
def test_counts_are_the_schedules_at_every_step_and_excluded_layers_stay(by, allocation):
    pruning = wb.Pruning(wb.Cubic(3, 50, 0.7, frequency=4), allocation=allocation, exclude=["dense_2"])
    fixed, moving = (
        trained("classes", pruning=pruning.replace(regrow=it)) for it in (None, wb.Regrow(every=2, share=1, by=by))
    )
    assert moving.trace["sparsity"].equals(fixed.trace["sparsity"])
    assert moving.layer_history.equals(fixed.layer_history)
    assert outcome(moving) != outcome(fixed)


@pytest.mark.slow
@pytest.mark.parametrize("sparsity", [0.2, 0.7, 0.95])
def test_moving_packed_weights_in_place_gives_the_bits_of_packing_anew(sparsity, monkeypatch):
    layers = [nn.Conv(12, 3, stride=2), nn.BatchNorm(), nn.ReLU(), nn.Conv(12, 2, groups=4), nn.Flatten()]
    model = nn.Sequential([*layers, nn.Dense(40), nn.Dropout(0.1), nn.Dense(3)])
    pruning = regrowing(schedule=wb.Cubic(0, 12, sparsity, frequency=2), every=3)
    whole, moves, move = cases.experiment(model, pruning=pruning), [], Parameters.move

    def bits():
        run = whole.run(progress=False)
        return run.trace.to_numpy().tobytes(), run.network.predict(whole.data.validation[0]).tobytes()

    monkeypatch.setattr(Parameters, "move", lambda *given: moves.append(move(*given)) or moves[-1])
    in_place = bits()
    assert sum(moves) > 5
    monkeypatch.setattr(Parameters, "move", lambda *_: False)
    assert bits() == in_place


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("by", WAYS)
def test_stops_and_files_change_no_bit(engine, by, tmp_path):
    whole = experiment("classes", engine, pruning=regrowing(by, wb.Linear(2, 30, 0.7, frequency=7)))
    model, run = whole.model if engine == "torch" else None, whole.run(progress=False, until_step=0)
    for step in (9, 10, 37, 44, 80):
        run.save(tmp_path / "run")
        run = wb.load_run(tmp_path / "run", whole.data, model=model).resume(progress=False, until_step=step)
    assert run.experiment.pruning == whole.pruning
    assert outcome(run) == outcome(whole.run(progress=False))


def test_a_branch_reuses_only_the_steps_before_the_masks_can_differ():
    late = {"schedule": wb.OneShot(2, 0.6), "every": 23}
    prunings = [regrowing(**late).replace(regrow=None), regrowing(**late), regrowing("random", **late)]
    prunings += [regrowing(**late, share=0.2), regrowing(**late, until_step=80), regrowing(every=43)]
    runs = [trained("classes", pruning=it) for it in prunings]
    assert len(set(map(outcome, runs))) == len(runs)
    for parent in runs[:3]:
        branches = [parent.branch(it, progress=False) for it in prunings]
        assert list(map(outcome, branches)) == list(map(outcome, runs))
    assert [runs[0].branch(it, progress=False).reused_steps for it in prunings] == [80, 20, 20, 20, 20, 40]


@pytest.mark.parametrize(("by", "steps"), [("gradient", [22, 42]), ("random", [])])
def test_the_dense_gradient_is_computed_only_for_updates(by, steps, monkeypatch):
    asked, compute = [], NativeSession.dense_gradients
    monkeypatch.setattr(NativeSession, "dense_gradients", lambda *given: asked.append(given[1]) or compute(*given))
    trained("classes", pruning=regrowing(by, wb.Linear(2, 50, 0.5), every=20))
    assert asked == steps


@pytest.mark.slow
def test_regrowth_beats_a_fixed_random_mask():
    model = nn.Sequential([nn.Flatten(), nn.Dense(100), nn.ReLU(), nn.Dense(10)])
    whole = wb.Experiment(
        model, wb.datasets.fashion_mnist(), steps=wb.Steps(15), optimizer=optim.AdamW(optim.Cosine(1e-2))
    )
    fixed = wb.Pruning(wb.OneShot(0, 0.99), criterion="random", allocation="erk")
    runs = (
        whole.replace(pruning=fixed.replace(regrow=it)).run(progress=False)
        for it in (None, *(wb.Regrow(every=40, by=by) for by in WAYS))
    )
    plain, *moving = (run.history["val_accuracy"].iloc[-1] for run in runs)
    assert min(moving) > plain + 0.015


@pytest.mark.parametrize("pattern", ["channel", wb.Block(2, 2), wb.NM()], ids=str)
def test_patterns_that_cannot_regrow_are_refused(pattern):
    with pytest.raises(ValueError, match="moves single weights, which would break pattern"):
        regrowing().replace(pattern=pattern)


@pytest.mark.parametrize("options", [{"every": 0}, {"share": 0}, {"share": 30}, {"until_step": 0}, {"by": "rigl"}])
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        wb.Regrow(**options)


def test_the_preview_and_the_inspector_tell_of_the_updates():
    whole = experiment("classes", pruning=regrowing(every=29))
    assert "Regrowth by gradient: 1 update, at step 31 (15.0%)" in repr(whole.preview())
    assert whole.preview().cuts.equals(whole.replace(pruning=whole.pruning.replace(regrow=None)).preview().cuts)
    inspector = wb.Inspector(experiment("classes", pruning=regrowing("random")).run(progress=False, until_step=20))
    assert "Regrowth at random: 2 updates, from step 9 (28.9%) to step 16 (25.9%)" in helpers.text(inspector._facts)
    with pytest.warns(UserWarning, match="Nothing will regrow: the first update would come at step 102"):
        trained("classes", pruning=regrowing(every=100))


def test_the_tuners_controls_and_code_have_it():
    tuner = wb.Tuner(helpers.small_experiment(pruning=regrowing(share=0.25, until_step=70)))
    assert [tuner.controls[name].value for name in ("regrow", "regrow_every", "regrow_share")] == ["gradient", 7, 0.25]
    entry = helpers.train(tuner, regrow="random", regrow_every=9)
    assert entry.pruning.regrow == wb.Regrow(every=9, share=0.25, until_step=70, by="random")
    assert "regrows 25% at random every 9" in helpers.text(helpers.row(tuner, entry.label).cells)
    names = {"data": helpers.blobs()}
    exec(tuner.code().replace("experiment.run()", "experiment.run(progress=False)"), names)
    helpers.assert_same_bits(names["run"], entry.run)
    helpers.set_controls(tuner, pattern=wb.Block(1, 4))
    assert tuner.experiment.pruning.regrow is None
    helpers.set_controls(tuner, pattern="unstructured")
    assert tuner.experiment.pruning == entry.pruning
    helpers.set_controls(tuner, regrow="off")
    assert tuner.experiment.pruning.regrow is None


@pytest.mark.parametrize("by", WAYS)
def test_in_a_users_own_loop_revived_weights_lose_their_momentum(by):
    torch = pytest.importorskip("torch")
    module, hooks = tasks.module(3), torch.optim.Optimizer.step.__globals__["_global_optimizer_post_hooks"]
    with pytest.raises(ValueError, match="regrow must have an until_step in your own loop"):
        wb.interop.TorchPruner(module, regrowing(by))
    pruner, weight = wb.interop.TorchPruner(module, regrowing(by, until_step=30)), module[0].weight
    optimizer, moved = torch.optim.AdamW(module.parameters()), {}
    for step in range(1, 35):
        before = pruner.masks["0.weight"]
        module(torch.tensor(tasks.X[step : step + 8])).square().mean().backward()
        optimizer.step()
        gradient = weight.grad.abs()
        optimizer.zero_grad()
        pruner.step()
        if (revived := pruner.masks["0.weight"] & ~before).any():
            moved[step] = int(revived.sum())
            assert not torch.cat([weight[revived], optimizer.state[weight]["exp_avg"][revived]]).any()
            assert (gradient[revived].min() > gradient[~before & ~revived].max()) == (by == "gradient")
        assert pruner.masks["0.weight"].sum() == (96 if step < 2 else 38)
    assert moved == {9: 10, 16: 6, 23: 2}
    assert not hooks
