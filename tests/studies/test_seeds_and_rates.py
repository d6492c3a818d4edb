"""Variants that are functions of the seed, searches of the learning rate, and plots inside a user's figure."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import workbench as wb
from tests.training.tasks import data_of, experiment, outcome, trained
from workbench import optim

PRUNING = wb.Pruning(wb.Cubic(10, 50, 0.5))


pytestmark = pytest.mark.slow


def test_each_seed_prunes_its_own_pretrained_network(tmp_path):
    networks, asked = {seed: trained("classes", seed=seed).network for seed in (3, 5)}, []

    def further(pruning):
        return lambda seed: asked.append(seed) or experiment("classes", model=networks[seed], pruning=pruning)

    variants = {"dense": further(None), "pruned": further(PRUNING), "new": PRUNING}
    result = wb.sweep(experiment("classes"), variants, seeds=[3, 5], directory=tmp_path, progress=False)
    assert asked == [3, 5, 3, 5]
    for seed, network in networks.items():
        assert outcome(result.runs["pruned", seed]) == outcome(
            trained("classes", model=network, pruning=PRUNING, seed=seed)
        )
    assert wb.sweep(experiment("classes"), variants, seeds=[3, 5], directory=tmp_path, progress=False).table.equals(
        result.table
    )
    assert len(result.plot().legends[0].texts) == 3
    with pytest.raises(TypeError, match=r"variants\['a'\] must return an Experiment, but for seed 0 returns Pruning"):
        wb.sweep(experiment("classes"), {"a": lambda seed: PRUNING})


@pytest.mark.parametrize(
    "lr", [1e-3, optim.Cosine(1e-3, final=1e-4, warmup_steps=3), optim.StepDecay(1e-3, [60])], ids=str
)
def test_a_search_mends_a_learning_rate_that_is_too_low(lr):
    pytest.importorskip("optuna")
    whole = experiment("classes", pruning=PRUNING, optimizer=optim.AdamW(lr, weight_decay=0.05))
    found, alone = (wb.search(whole, trials=8, seeds=1, tune_lr=it, progress=False) for it in (True, False))
    winner = found.table.loc[found.table["val_loss"].idxmin()]
    assert found.table["lr"][0] == 1e-3
    assert found.table["lr"].between(1e-4, 1e-2).all()
    assert "lr" not in alone.table
    assert winner["val_loss"] < 0.7 * alone.table["val_loss"].min()
    best = found.best.run(progress=False).history
    assert best["val_loss"].iloc[-1] == winner["val_loss"]
    np.testing.assert_allclose(best["lr"], whole.run(progress=False).history["lr"] * winner["lr"] / 1e-3, rtol=1e-2)
    assert found.best.optimizer.weight_decay == 0.05
    assert found.confirmation.runs["best", 1].experiment.optimizer == found.best.optimizer
    assert f"lr={found.best.optimizer.lr!r}" in repr(found)


@pytest.mark.parametrize("layout", ["constrained", None])
def test_every_plot_fits_into_a_users_figure(layout, tmp_path):
    pytest.importorskip("optuna")
    run, data = trained("classes", pruning=PRUNING), data_of("classes")
    paper = Figure(figsize=(20, 16), layout=layout)
    *parts, last = paper.subfigures(3, 2).flat[:5]
    left, right = last.subplots(1, 2)
    assert run.plot(figure=parts[0]) is parts[0]
    wb.plot_runs({"run": run}, figure=parts[1])
    wb.search(run.experiment, trials=2, seeds=1, progress=False).plot(figure=parts[2])
    wb.compare({"a": run.network, "b": run.network}, *data.validation).plot(figure=parts[3])
    wb.frontier(run.experiment, [0.5], seeds=2, progress=False).plot(ax=left)
    wb.sensitivity(run.network, data, progress=False).plot(ax=right)
    assert [len(part.axes) for part in (*parts, last)] == [4, 4, 3, 2, 2]
    assert (len(left.get_legend().texts), len(right.images), paper.legends, last.legends) == (2, 1, [], [])
    paper.savefig(tmp_path / "paper.png", dpi=20)
    with pytest.raises(TypeError, match="must be a matplotlib Figure or SubFigure: this plot has several panels"):
        run.plot(figure=left)
