"""The best model that fits: that it fits as compiled, that its rival is fair, and that it stops and resumes."""

import functools
import itertools
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import workbench as wb
from tests.device.building import measured, taken
from tests.training import cases, tasks
from tests.views.tuner.helpers import until
from workbench import Buffer, nn, optim
from workbench._cli import main
from workbench._data.variants import with_test_from_validation
from workbench._kernels.runtime.program import Program
from workbench._network.predicting import remembered_target
from workbench._studies.shrink.recipes import variant_for
from workbench._studies.shrink.result import results_of
from workbench._studies.shrink.widths import Widths
from workbench._studies.wording import score_title

pytest.importorskip("optuna")
QUICK = {"trials": 4, "seeds": 1, "progress": False}
WIDE = nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(32), nn.ReLU(), nn.Dense(3)])
CONVOLUTIONS = nn.Sequential(
    [
        nn.Conv(32, 3, padding=1),
        nn.ReLU(),
        nn.Residual([nn.Conv(24, 3, padding=1), nn.BatchNorm(), nn.ReLU(), nn.Conv(32, 1)]),
        nn.Flatten(),
        nn.Dense(3),
    ]
)
SMALL = wb.Budget(flash_bytes=1500)


pytestmark = pytest.mark.slow


def wide(task="classes", **changes):
    return tasks.experiment(task, **{"model": WIDE, "optimizer": optim.AdamW(optim.Cosine(0.01))} | changes)


@functools.cache
def shrunk_mlp():
    model = nn.Sequential([nn.Flatten(), nn.Dense(128), nn.ReLU(), nn.Dense(64), nn.ReLU(), nn.Dense(10)])
    whole = wb.Experiment(
        model, wb.datasets.fashion_mnist(), steps=wb.Steps(12), optimizer=optim.AdamW(optim.Cosine(3e-3))
    )
    return wb.shrink(whole, wb.Budget(flash_bytes=8000), trials=6, seeds=2, progress=False)


def test_the_mlp_in_8_kb_beats_a_fair_narrow_rival_and_fits_as_compiled(tmp_path):
    found = shrunk_mlp()
    data, means = found.best.data, found.confirmation.summary(metric="accuracy")["mean"]
    assert list(means.index) == ["original", "narrow", "best"]
    assert means["best"] > max(0.85, means["narrow"])
    assert means["narrow"] > 0.835
    assert found.narrow.pruning is None
    # The rival must fill the budget, and beat the widest evenly narrowed 4-bit model that fits, trained from scratch.
    assert found.narrow.run(progress=False).network.footprint()["flash_bytes"] > 0.95 * 8000
    evens = (
        nn.Sequential([nn.Flatten(), nn.Dense(it), nn.ReLU(), nn.Dense(-(-it // 2)), nn.ReLU(), nn.Dense(10)])
        for it in range(20, 1, -1)
    )
    even = next(it for it in evens if it.build(data.input_shape).footprint(bits=4)["flash_bytes"] <= 8000)
    plain = found.confirmation.runs["original", 2].experiment.replace(model=even).run(progress=False).network
    validation = with_test_from_validation(data).validation
    assert means["narrow"] > plain.quantize(data, bits=4).evaluate(*validation)["accuracy"]
    assert 7000 < taken(found.quantized, tmp_path)[0] <= 8000
    assert found.network.summary().equals(found.network.compact().summary())


def test_trials_fill_the_budget_and_the_winners_are_scored_as_deployed():
    found = shrunk_mlp()
    table, data = found.table, with_test_from_validation(found.best.data)
    assert (table["pattern"] == "dense").tolist()[:6] == [True, False, False] * 2
    assert (table["status"] == "stopped early").sum() == 2
    assert table["flash_bytes"].between(6400, 8800).all()
    assert table["fits"].equals((table["flash_bytes"] <= 8000).astype(bool))
    assert table["bits"].str.startswith("4").all()
    rows = found.confirmation.table.set_index(["label", "seed"])
    assert rows.loc["original"].index.tolist() == [2, 3]
    assert rows.loc["best"].index.tolist()[:4] == rows.loc["narrow"].index.tolist()[:4] == [2, 3, 4, 5]
    network = found.best.run(progress=False).network.compact()
    assert network.params == found.network.params
    np.testing.assert_array_equal(network.quantize(data).predict(data.test[0]), found.quantized.predict(data.test[0]))
    bits = found.quantized.summary().query("bits > 0")["bits"].to_dict()
    network = found.confirmation.runs["best", 3].network.compact()
    scores = network.quantize(data, bits=bits).evaluate(*data.validation)
    assert rows.loc[("best", 3), ["val_loss", "val_accuracy"]].tolist() == scores.tolist()


def test_it_says_and_draws_what_it_found():
    found = shrunk_mlp()
    data = with_test_from_validation(found.best.data)
    means = found.confirmation.summary(metric="test_accuracy", baseline="narrow")
    headline, titles, original, rival, best, budget, *models, winner, pruning = repr(found).splitlines()
    assert max(map(len, [titles, original, rival, best, budget, *models])) <= 72
    assert headline == "Shrink, finished: 6 of 6 trials"
    assert titles.split() == ["accuracy", "flash", "bytes", "RAM", "bytes", "cycles"]
    true = f"{found.network.quantize(data).evaluate(*data.test)['accuracy']:.1%}"
    costs = [f"{it:,}" for it in found.network.footprint()[["flash_bytes", "ram_bytes", "cycles"]]]
    assert best.split() == ["best", true, *costs]
    assert models[2].startswith("The best is sparse ")
    assert original.split()[:2] == ["original", f"{means['mean']['original']:.1%}"]
    assert models[0] == "The original is dense 128-64, int8, 109,184 weights."
    assert rival.startswith("dense rival")
    assert budget.split() == ["budget", "8,000"]
    assert len(budget) == titles.index("  RAM") == best.index(costs[0]) + len(costs[0])
    assert f"its accuracy is {true} on {len(data.test[1]):,} held-out" in winner
    lead, low, high = 100 * means.loc["best", ["difference", "difference_low", "difference_high"]]
    assert pruning.startswith("Pruning pays")
    assert pruning.endswith(f"{lead:.2f} points ahead of the dense one (95% interval {low:+.2f} to {high:+.2f}).")
    (axes,) = found.plot().axes
    lines = {line.get_label(): line for line in axes.lines}
    assert (axes.get_xlabel(), list(lines["budget"].get_xdata())) == ("bytes of flash", [8000, 8000])
    assert list(lines["dense"].get_ydata()) == found.table.query("pattern == 'dense'")["val_accuracy"].tolist()
    assert {"sparse", "best", "dense rival"} <= lines.keys()


def test_progress_comes_before_any_kernel_keeps_its_total_and_leaves_the_verdict_to_print(capsys, monkeypatch):
    trained = wide(model=wide().run(progress=False).network, metrics=["roc_auc"])
    printed = []
    run = Program.run

    def note_first_kernel(*arguments, **options):
        if not printed:
            printed.append(capsys.readouterr().out)
        return run(*arguments, **options)

    monkeypatch.setattr(Program, "run", note_first_kernel)
    wb.shrink(trained, SMALL, **QUICK | {"progress": True})
    assert printed[0].startswith("Shrink: 0/19 runs")
    *lines, last = capsys.readouterr().out.splitlines()
    assert all(re.match(r"Shrink: \d+/19 runs|Compiling", line) for line in lines)
    assert last.startswith("Shrink finished: 19/19 runs")


@pytest.mark.parametrize(
    "budget",
    [
        wb.Budget(instructions=22_000),
        wb.Budget(ram_bytes=600),
        wb.Budget(multiplies=2000, flash_bytes=4000),
        wb.Budget(cycles=60_000, target=wb.Target("cortex-m0plus")),
    ],
    ids=repr,
)
def test_each_kind_of_limit_is_met_as_compiled(budget, tmp_path):
    found = wb.shrink(cases.experiment(CONVOLUTIONS), budget, **QUICK | {"trials": 3})
    compiled = measured(found.quantized, tmp_path, target=remembered_target(found.quantized))
    assert budget.fits(found.network)
    assert not budget.fits(CONVOLUTIONS.build((8, 2)))
    input_and_output = 8 * 2 + 2 * 3
    assert compiled.arena_bytes + compiled.stack_bytes + input_and_output <= (budget.ram_bytes or np.inf)
    assert compiled.flash_bytes <= (budget.flash_bytes or np.inf)
    assert compiled.instructions <= (budget.instructions or np.inf)
    assert compiled.cycles <= (budget.cycles or np.inf)
    assert set(found.table["pattern"]) == {"dense", "channel" if budget.ram_bytes else "unstructured"}
    if budget.instructions:
        assert found.table["instructions"].median() > 0.8 * budget.instructions


def test_under_a_limit_on_ram_channel_trials_end_as_wide_and_as_good_as_dense_ones():
    convolutions = [nn.Conv(32, 3), nn.ReLU(), nn.Conv(32, 3), nn.ReLU()]
    model = nn.Sequential([*convolutions, nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(9)])
    data = wb.datasets.japanese_vowels()
    whole = wb.Experiment(model, data, steps=wb.Steps(40, batch_size=32), optimizer=optim.AdamW(optim.Cosine(5e-3)))
    table = wb.shrink(whole, wb.Budget(ram_bytes=1000), **QUICK | {"trials": 3}).table
    assert table["pattern"].tolist() == ["dense", "channel", "channel"]
    assert table["multiplies"].nunique() == 1
    assert table["val_accuracy"].min() > 0.9


def test_a_dense_rival_that_is_far_behind_also_trains_from_scratch():
    blocks = [layer for _ in range(2) for layer in (nn.Conv(32, 3), nn.BatchNorm(), nn.ReLU())]
    model = nn.Sequential([*blocks, nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(9)])
    data = wb.datasets.japanese_vowels()
    whole = wb.Experiment(model, data, steps=wb.Steps(60, batch_size=32), optimizer=optim.AdamW(optim.Cosine(5e-3)))
    found = wb.shrink(whole, wb.Budget(multiplies=3300), **QUICK | {"trials": 2})
    cut, scratch = (it for it in results_of(found).finalists if not it.candidate.is_pruned)
    assert isinstance(cut.variant.model, wb.Network)
    assert isinstance(scratch.variant.model, nn.Sequential)
    assert scratch.variant.steps == whole.steps
    assert results_of(found).winner("narrow") is min(cut, scratch, key=lambda it: it.rank)


def test_a_search_whose_pruned_models_are_poor_or_fail_draws_no_conclusion(monkeypatch):
    def sentence(spoil):
        def spoilt(candidate, *arguments, **options):
            variant = variant_for(candidate, *arguments, **options)
            return spoil(variant) if candidate.is_pruned else variant

        monkeypatch.setattr("workbench._studies.shrink.search.variant_for", spoilt)
        with warnings.catch_warnings(action="ignore"):
            found = wb.shrink(wide(), wb.Budget(multiplies=200), **QUICK | {"seeds": 2})
        assert found.best.pruning is None
        return next(line for line in repr(found).splitlines() if "would pay" in line)

    untrained = sentence(lambda it: it._replace(optimizer=optim.SGD(0), pruning=it.pruning.replace(criterion="random")))
    assert untrained.startswith("The search found no good pruned model, so it cannot say")
    assert sentence(lambda it: it._replace(optimizer=optim.SGD(1e30))).startswith("The search found no pruned model")


@pytest.mark.filterwarnings("ignore:For the (best|dense) model")
def test_a_budget_in_which_nothing_learns_draws_no_conclusion():
    x = np.random.default_rng(0).normal(size=(1000, 4))
    model = nn.Sequential([nn.Dense(32), nn.ReLU(), nn.Dense(2)])
    data = wb.Dataset(x, x[:, :3].prod(axis=1) > 0)
    whole = wb.Experiment(model, data, steps=wb.Steps(30, batch_size=32), optimizer=optim.AdamW(optim.Cosine(0.02)))
    assert "this search says nothing about pruning" in repr(wb.shrink(whole, wb.Budget(multiplies=6), **QUICK))


def test_bits_go_where_they_save_flash_and_cost_little_time_unless_the_user_sets_them(tmp_path):
    model = nn.Sequential([nn.Conv(8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Dense(96), nn.ReLU(), nn.Dense(3)])
    whole = cases.experiment(model)
    size = model.build((8, 2)).footprint()

    def bits(budget, **options):
        found = wb.shrink(whole, budget, **QUICK | {"trials": 2} | options)
        found.network.save(tmp_path / "network")
        for network in (wb.load_network(tmp_path / "network"), found.best.run(progress=False).network):
            assert budget.fits(network.quantize(whole.data))
        return found.table["bits"].tolist()

    flash = wb.Budget(flash_bytes=size["flash_bytes"] // 3)
    assert {it.split("-")[1] for it in bits(flash)} == {"4"}
    # In this much, 4 bits in the largest layer are enough, and pruning is the other way to fit.
    assert bits(wb.Budget(flash_bytes=size["flash_bytes"] // 2))[:2] == ["8-4-8", "8-8-8"]
    assert set(bits(wb.Budget(flash_bytes=100_000, cycles=size["cycles"] // 2))) == {"8-8-8"}
    assert set(bits(flash, bits=8)) == {"8-8-8"}
    assert set(bits(flash, bits={"dense_1": 4})) == {"8-4-8"}
    assert bits(wb.Budget(flash_bytes=100_000), bits=4) == ["4-4-4"]


def test_a_model_that_4_bits_harm_gets_8():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 60))
    data = wb.Dataset(x, x @ rng.normal(size=60) / 8)
    model = nn.Sequential([nn.Dense(64), nn.Dense(1)])  # One unit is enough, so rounding makes all of the error.
    whole = wb.Experiment(model, data, steps=wb.Steps(40), optimizer=optim.AdamW(optim.Cosine(0.01)))
    budget = wb.Budget(flash_bytes=2200)
    free, bound = (wb.shrink(whole, budget, **QUICK, bits=bits) for bits in (None, 4))
    assert "4" in free.table["bits"][0]
    assert free.quantized.evaluate(*data.validation)["loss"] < 0.7 * bound.quantized.evaluate(*data.validation)["loss"]


@pytest.mark.usefixtures("cut_from_the_original")
def test_the_dense_model_is_the_answer_where_pruning_cannot_beat_it():
    found = wb.shrink(wide(metrics={"same": lambda y, outputs: 1.0}), SMALL, **QUICK)
    assert found.best.pruning is None
    assert found.best.model.params == found.narrow.model.params
    assert "Pruning shows no clear gain" in repr(found)
    narrow, best = (
        rows.drop(columns="label").reset_index(drop=True)
        for _, rows in list(found.confirmation.table.groupby("label", sort=False))[1:]
    )
    assert narrow.equals(best)


def test_an_original_that_fits_is_trained_and_nothing_is_searched():
    found = wb.shrink(wide(), wb.Budget(flash_bytes=100_000), progress=(reports := []).append)
    assert "The original fits already, so nothing was searched." in repr(found)
    assert found.best.model == found.narrow.model == WIDE
    assert (len(found.table), reports[-1].runs_done, reports[-1].runs) == (1, 3, 3)
    assert found.network.evaluate(*found.best.data.validation)["accuracy"] > 0.9


@pytest.mark.filterwarnings("ignore:For the (best|dense) model")
def test_what_cannot_be_done_is_refused_before_training(monkeypatch):
    monkeypatch.setattr("workbench._studies.worker.train_quietly", None)
    with pytest.raises(
        ValueError, match=r"no model of these layers can meet the budget: .* takes ([\d,]+) of 300 bytes"
    ) as caught:
        wb.shrink(wide(), wb.Budget(flash_bytes=300))
    for arguments, options, error, message in (
        ((wide(), 8000), {}, TypeError, "must be a Budget"),
        ((wide(), SMALL), {"trials": 1}, ValueError, "must be at least 2"),
        ((wide(), SMALL), {"metric": "roc_auc"}, ValueError, "name it in the experiment's metrics"),
        ((wide(), SMALL), {"bits": 3}, ValueError, r"bits \(3\) must be 4, 8"),
        ((wide(), SMALL), {"bits": {"conv_1": 4}}, ValueError, "bits names 'conv_1'"),
        ((wide(), SMALL), {"executor": "processes"}, TypeError, "executor"),
    ):
        with pytest.raises(error, match=message):
            wb.shrink(*arguments, **options)
    monkeypatch.undo()
    least = int(str(caught.value).partition("takes ")[2].partition(" ")[0].replace(",", ""))
    assert wb.Budget(flash_bytes=least).fits(wb.shrink(wide(), wb.Budget(flash_bytes=least), **QUICK).network)


def test_a_module_is_sent_to_the_importer():
    with pytest.raises(ValueError, match=r"wb\.interop\.from_torch makes a Network"):
        wb.shrink(tasks.experiment("classes", "torch"), SMALL)


def test_trained_weights_are_kept_and_teach_but_untrained_ones_do_not():
    trained = wide().run(progress=False).network
    found = wb.shrink(
        wide(model=trained, steps=wb.Steps(1, batch_size=64), optimizer=optim.AdamW(1e-3)), SMALL, **QUICK
    )
    assert found.table["teacher"].any()
    rows = trained.params["dense_1"][Buffer.WEIGHTS]
    kept = found.narrow.model.params["dense_1"][Buffer.WEIGHTS]
    strongest = np.sort(np.argsort(-np.abs(rows).mean(axis=1))[: len(kept)])
    np.testing.assert_array_equal(kept, rows[strongest])
    assert not wb.shrink(wide(model=WIDE.build((6,))), SMALL, **QUICK).table["teacher"].any()


@pytest.mark.usefixtures("cut_from_the_original")
def test_frozen_and_excluded_layers_and_the_users_criterion_are_respected():
    model = nn.Sequential([nn.Dense(5), nn.ReLU(), *WIDE.layers])
    pruning = wb.Pruning(wb.OneShot(0, 0.1), criterion="lamp", exclude=["dense_4"])
    found = wb.shrink(wide(model=model, frozen=["dense_1"], pruning=pruning), wb.Budget(flash_bytes=1900), **QUICK)
    assert found.narrow.model.summary()["output_shape"]["dense_1"] == (5,)
    prunings = [trial.variant.pruning for trial in results_of(found).trials if trial.candidate.is_pruned]
    assert prunings
    assert all(it.criterion == "lamp" and "dense_4" in it.exclude for it in prunings)


@pytest.mark.parametrize(
    ("task", "options", "metric"),
    [
        ("scaled", {"metrics": ["mae"]}, "val_mae"),
        ("multilabel", {"loss": wb.Loss(class_weight="balanced")}, "val_loss"),
        ("two", {"loss": wb.Loss(class_weight="balanced")}, "val_loss"),
    ],
)
def test_it_chooses_by_the_tasks_own_score(task, options, metric):
    model = nn.Sequential([*WIDE.layers[:-1], nn.Dense(tasks.WIDTHS[task])])
    found = wb.shrink(wide(task, model=model, **options), wb.Budget(flash_bytes=2200), **QUICK)
    fitting = found.table.query("fits and status == 'finished'")
    assert results_of(found).winner("narrow").number == fitting.query("pattern == 'dense'")[metric].idxmin()
    assert score_title(metric.replace("val_", "test_")) in repr(found.confirmation)
    in_int8 = found.confirmation.table.query("label == 'original'")[metric]
    choosing = with_test_from_validation(found.best.data).validation
    in_floats = [found.confirmation.runs["original", seed].evaluate(*choosing)[metric[4:]] for seed in (1, 2)]
    np.testing.assert_allclose(in_int8, in_floats, rtol=0.1)


def test_it_stops_with_the_best_so_far_and_goes_on_from_its_directory(tmp_path):
    holder = []

    def stop_early(report):
        if report.runs_done == 5:
            until(lambda: holder)
            holder[0].stop()

    options = QUICK | {"trials": 8, "directory": tmp_path}
    holder.append(wb.shrink(wide(), SMALL, **options | {"progress": stop_early, "background": True}))
    stopped = holder[0].wait()
    assert 3 <= len(stopped.table) <= 4
    assert SMALL.fits(stopped.network)
    assert stopped.confirmation is None
    assert "Shrink, stopped" in repr(stopped)
    assert "not confirmed on fresh seeds" in repr(stopped)
    assert stopped.plot().axes
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    resumed, whole = wb.shrink(wide(), SMALL, **options), wb.shrink(wide(), SMALL, **options | {"directory": None})
    assert resumed.table.equals(whole.table)
    assert repr(resumed) == repr(whole)
    assert len(saved) >= 5
    assert all(path.stat().st_mtime_ns == then for path, then in saved.items())


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_other_executors_find_the_same(kind):
    whole = wide(model=wide().run(progress=False).network)
    if kind == "dask":
        executor = pytest.importorskip("distributed").Client(processes=False, n_workers=1, dashboard_address=None)
    else:
        executor = ProcessPoolExecutor(1, mp_context=get_context("spawn"))
    with executor:
        found = wb.shrink(whole, SMALL, executor=executor, **QUICK)
    assert found.table.equals(wb.shrink(whole, SMALL, **QUICK).table)


def test_every_width_gives_a_model_of_the_same_kind():
    branches = nn.Concat([[nn.Conv(6, 1)], [nn.Conv(8, 3, padding=1, groups=8), nn.Conv(4, 1, groups=2)], []])
    gate = nn.Gate([nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(5, name="squeeze"), nn.Dense(18), nn.Sigmoid()])
    model = nn.Sequential(
        [nn.Sequential([nn.Conv(8, 3), nn.ReLU()]), branches, gate, nn.Flatten(), nn.Dense(3)], name="m"
    )
    layers, network = (Widths(it, (8, 2), ()) for it in (model, model.build((8, 2))))
    assert layers.full == (4, 6, 2, 5)
    for widths in itertools.product(*((1, it - 1) for it in layers.full)):
        built, narrowed = layers.model(widths).build((8, 2)), network.model(widths)
        assert built.summary().equals(narrowed.summary())
        assert built.summary()["output_shape"]["squeeze"] == widths[-1:]
        assert layers.model(widths).name == "m"


def test_what_it_finds_keeps_its_target_and_so_fits_wherever_it_goes(tmp_path):
    board = wb.Target("cortex-m0plus", mhz=48)
    budget = wb.Budget(flash_bytes=3000, milliseconds=0.15, target=board)
    found = wb.shrink(wide(), budget, **QUICK)
    data = found.best.data
    found.network.save(tmp_path / "network")
    found.best.run(progress=False).save(tmp_path / "run")
    footprint = found.network.footprint()
    assert re.search(rf"\nbest .* {footprint['milliseconds']:.3g}\nbudget +3,000 +0.15\n", repr(found))
    assert "fits a Cortex-M0+ at 48 MHz" in repr(found)
    for network in (found.quantized, wb.load_network(tmp_path / "network"), wb.load_run(tmp_path / "run").network):
        assert budget.fits(network)
        assert network.footprint().name == footprint.name
    source = found.quantized.to_c(tmp_path / "scored")[1].read_text()
    for target in (None, board):
        assert found.network.quantize(data).to_c(tmp_path / "again", target=target)[1].read_text() == source
    assert found.table["milliseconds"].max() > 0.8 * 0.15
    assert (found.confirmation.table.query("label == 'original'")["milliseconds"] > 0.15).all()
    table = wb.sweep(wide(), {"best": found.best}, seeds=[found.best.seed], progress=False).table
    assert table.iloc[0, -5:].to_dict() == footprint.drop("arena_bytes").to_dict()


def test_the_command_exports_a_found_network_with_its_bits_and_kernels(tmp_path):
    found = wb.shrink(wide(), wb.Budget(flash_bytes=2400), **QUICK | {"trials": 2}, bits=4)
    found.network.save(tmp_path / "found.safetensors")
    np.save(tmp_path / "samples.npy", found.best.data.train[0])
    options = ["--samples", str(tmp_path / "samples.npy"), "--flash-bytes", "2400"]
    assert main(["export", str(tmp_path / "found.safetensors"), "-o", str(tmp_path / "c"), *options]) == 0
    assert f"{found.quantized.footprint()['flash_bytes']:,}" in (tmp_path / "c" / "model.h").read_text()


def test_compact_kernels_are_chosen_where_they_make_room_and_for_the_dense_rival_too():
    def table(prefer=None, **limits):
        return wb.shrink(wide(), wb.Budget(**limits, target=wb.Target(prefer=prefer)), **QUICK, bits=8).table

    def weights(table):
        return table.query("pattern == 'dense'")["multiplies"].max()

    free = table(flash_bytes=2200)
    bound = table("speed", flash_bytes=2200)
    assert set(free.query("prefer == 'size'")["pattern"]) >= {"dense", "unstructured"}
    assert set(bound["prefer"]) == set(table(cycles=3000)["prefer"]) == {"speed"}
    assert weights(free) > 1.1 * weights(bound)
    quick, compact = (WIDE.build((6,)).footprint(target=wb.Target(prefer=it)) for it in ("speed", "size"))
    assert table(flash_bytes=quick["flash_bytes"])["prefer"].tolist() == ["speed"]
    assert table(flash_bytes=compact["flash_bytes"])["prefer"].tolist() == ["size"]


@pytest.mark.parametrize("target", [None, wb.Target("cortex-m0plus", mhz=48)], ids=repr)
def test_a_sweeps_table_ends_in_the_footprint(target):
    result = wb.frontier(wide(pruning=wb.Pruning(wb.Cubic(5, 50, 0.5))), [0.8], seeds=1, target=target, progress=False)
    footprint = result.runs["80%", 0].network.footprint(target=target).drop("arena_bytes")
    assert result.table.iloc[1, -len(footprint) :].to_dict() == footprint.to_dict()
    assert result.plot(x="flash_bytes").axes[0].get_xlabel() == "bytes of flash"
    if target is None:
        with pytest.raises(ValueError, match="needs a clock rate: give the sweep a target"):
            result.plot(x="milliseconds")
    else:
        assert result.plot(x="milliseconds").axes[0].get_xlabel() == "milliseconds on a Cortex-M0+ at 48 MHz"


@pytest.mark.slow
@pytest.mark.parametrize(("passes", "kind"), [(5, nn.Sequential), (200, wb.Network)])
def test_only_runs_that_take_some_time_start_from_the_trained_original(passes, kind):
    model = nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(32), nn.ReLU(), nn.Dense(2)])
    experiment = wb.Experiment(model, wb.datasets.breast_cancer(), steps=wb.Steps(passes, batch_size=64))
    found = wb.shrink(experiment, wb.Budget(multiplies=1000), trials=2, seeds=1, progress=False)
    assert isinstance(found.narrow.model, kind)
