"""A `TorchModel` in files, studies and widgets."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import workbench as wb
from tests.engines.torch import modules
from tests.engines.torch.modules import CUBIC, Calling, Convolving, Sequences, nn, seeded, torch, trained
from tests.optional import DEVICE
from tests.training import cases

SAVED = cases.ROOT / "tests" / "files" / "fixtures" / "module-run-v2.safetensors"
VARIANTS = {"dense": None, "pruned": wb.Pruning(CUBIC)}
SHORT = wb.Steps(1, batch_size=40, batches_per_superbatch=12)


@pytest.mark.slow
def test_a_saved_run_is_tensors_that_can_be_read_and_saved_again_without_pytorch(tmp_path):
    run = modules.experiment(seeded(Convolving), pruning=modules.CHANNELS).run(progress=False)
    run.save(tmp_path / "run")
    assert safetensors.numpy.load_file(tmp_path / "run")["params/norm.num_batches_tracked/weights"] == 15
    script = """
import sys
sys.modules["torch"] = None
from workbench.interop import *
import workbench as wb
run = wb.load_run(sys.argv[1])
run.save(sys.argv[2])
print(run.experiment.model, run.experiment.preview().final_sparsity)
"""
    printed = cases.output_of(script, str(tmp_path / "run"), str(tmp_path / "again"))
    assert printed.strip() == f"<TorchModel of Convolving, 548 weights, not loaded> {run.history['sparsity'].iloc[-1]}"
    assert (tmp_path / "again").read_bytes() == (tmp_path / "run").read_bytes()


def test_without_its_model_a_run_can_be_looked_at_and_says_what_else_needs(tmp_path):
    run, (x, y) = modules.experiment(seeded(Sequences)).run(progress=False, until_step=11), modules.signals().validation
    run.save(tmp_path / "run")
    loaded = wb.load_run(tmp_path / "run", modules.signals())
    assert loaded.history.equals(run.history)
    assert loaded.plot().axes
    assert "weights alive" in wb.Inspector(loaded)._facts.value
    uses = [lambda: loaded.module, lambda: loaded.network, lambda: loaded.evaluate(x, y), loaded.resume]
    for use in (*uses, lambda: wb.Tuner(loaded.experiment), lambda: loaded.branch(modules.CHANNELS)):
        with pytest.raises(ValueError, match=r"tensors of its Sequences, but not the code; .* model=wb.interop"):
            use()
    without_data = wb.load_run(tmp_path / "run", model=modules.model_of(Sequences()))
    assert without_data.evaluate(x, y).equals(run.evaluate(x, y))
    assert modules.result(pickle.loads(pickle.dumps(run))) == modules.result(without_data)


class Rectified(Convolving):
    def forward(self, x):
        return super().forward(x.relu())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: modules.model_of(Convolving(hidden=9)), r"'hidden.weight' has shape \(9, 36\), and had \(12, 36\)"),
        (lambda: modules.model_of(Calling(abs)), "it lacks 'conv.weight', .* and also has 'layer.weight'"),
        (lambda: modules.model_of(Convolving().requires_grad_(False)), "has requires_grad False, and had True"),
        (lambda: modules.model_of(Convolving(), channels_first=False), "channels_first is False, and was True"),
        (lambda: modules.model_of(Rectified()), "with the same tensors, its forward gives other outputs"),
    ],
)
def test_another_model_is_named_as_such(model, message):
    with pytest.raises(ValueError, match=f"model must be the Convolving that the run trained, but .*{message}"):
        wb.load_run(SAVED, modules.signals(), model=model())


def test_only_the_run_of_a_torch_model_takes_a_model(tmp_path):
    with pytest.raises(TypeError, match=r"must be a wb.interop.TorchModel\(module\)"):
        wb.load_run(SAVED, model=Convolving())
    cases.experiment().run(progress=False, until_step=0).save(tmp_path / "run")
    with pytest.raises(ValueError, match="must be left out: the run is not of a TorchModel"):
        wb.load_run(tmp_path / "run", model=modules.model_of(Convolving()))


def test_a_run_saved_by_an_earlier_release_goes_on_as_a_new_one_would():
    """The file is step 8 of `modules.experiment` on `Convolving`, pruned by channel."""
    run = wb.load_run(SAVED, modules.signals(), model=modules.model_of(Convolving()))
    assert run.step == 8
    resumed, afresh = run.resume(progress=False), run.experiment.run(progress=False)
    np.testing.assert_allclose(resumed.trace, afresh.trace, rtol=1e-4)


def test_buffers_of_every_type_come_back(tmp_path):
    def build():
        module = Calling(nn.Identity()).double()
        for name, dtype in {"turns": torch.complex64, "flags": torch.bool, "counts": torch.int16}.items():
            module.register_buffer(
                name,
                torch.randn(2, 3, dtype=torch.complex64).to(dtype)
                if name == "turns"
                else torch.randint(2, (4,)).to(dtype),
            )
        module.scale = nn.Parameter(torch.rand(()))
        return module

    run = modules.experiment(seeded(build)).run(progress=False, until_step=6, checkpoint=tmp_path / "run")
    loaded = wb.load_run(tmp_path / "run", modules.signals(), model=modules.model_of(seeded(build, seed=1)))
    assert modules.result(loaded.resume(progress=False)) == modules.result(run.resume(progress=False))
    assert torch.equal(loaded.module.turns, seeded(build).turns)


@pytest.mark.slow
def test_a_sweep_gives_the_runs_themselves_and_no_figure_that_it_cannot_know(tmp_path):
    experiment = modules.experiment(seeded(Sequences), steps=SHORT)
    sweep = wb.sweep(experiment, VARIANTS, seeds=1, directory=tmp_path, progress=False)
    assert modules.result(sweep.runs["pruned", 0]) == modules.result(experiment.run(progress=False))
    assert sweep.table[["multiplies", "file_bytes"]].isna().all(axis=None)
    assert sweep.plot().axes
    with pytest.raises(ValueError, match=r"x \('multiplies'\) is not known for a TorchModel that from_torch cannot"):
        sweep.plot(x="multiplies")
    with pytest.raises(ValueError, match=r"cannot import .* at 'block'"):
        _ = sweep.runs["pruned", 0].network

    again = wb.sweep(
        modules.experiment(seeded(Sequences), steps=SHORT), VARIANTS, seeds=1, directory=tmp_path, progress=False
    )
    assert again.table.equals(sweep.table)  # Even the seconds.
    assert type(again.runs["dense", 0].module) is Sequences


@pytest.mark.slow
def test_a_folder_takes_no_module_for_another_with_the_same_weights(tmp_path):
    def losses(module):
        experiment = modules.experiment(module, steps=SHORT)
        return wb.sweep(experiment, {"a": None}, seeds=1, directory=tmp_path, progress=False).table["val_loss"][0]

    found = [losses(it) for it in (seeded(Convolving), seeded(Convolving, 0.5), seeded(Rectified))]
    assert len(set(found)) == len(list(tmp_path.iterdir())) == 3
    scales = [1]
    module = seeded(Calling, lambda y: y * scales[0])
    before, scales[0] = losses(module), 2
    with pytest.warns(UserWarning, match="its forward gives other outputs.*trained again"):
        assert losses(module) != before


def test_a_module_that_can_be_imported_has_its_networks_figures(tmp_path):
    sweep = wb.sweep(modules.experiment(seeded(Convolving), steps=SHORT), VARIANTS, seeds=1, progress=False)
    run = sweep.runs["pruned", 0]
    alive = {
        name: int(layer.weight.count_nonzero()) for name, layer in run.module.named_children() if name != "dropout"
    }
    assert sweep.table["multiplies"][1] == 8 * alive["conv"] + 8 * alive["up"] + alive["hidden"] + alive["head"]
    assert f"{8 * alive['conv']} multiplies a sample" in wb.Inspector(run)._facts.value
    run.network.save(tmp_path / "network")
    assert sweep.table["file_bytes"][1] == (tmp_path / "network").stat().st_size


def test_looking_for_a_modules_figures_draws_nothing_from_pytorchs_generator():
    module, generator = seeded(Calling, lambda y: y + torch.randn(3)), torch.get_rng_state()
    sweep = wb.sweep(modules.experiment(module, steps=SHORT), {"dense": None}, seeds=1, progress=False)
    assert sweep.table["status"].tolist() == ["finished"]
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_sweeps_on_executors_take_along_a_class_that_cannot_be_imported(kind):
    class Local(Sequences):
        pass

    experiment = modules.experiment(seeded(Local), steps=SHORT)
    here = wb.sweep(experiment, VARIANTS, seeds=1, progress=False)
    if kind == "dask":
        client = pytest.importorskip("distributed").Client
        executor = client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None)
    else:
        method = "fork" if "fork" in multiprocessing.get_all_start_methods() and DEVICE == "cpu" else "spawn"
        executor = ProcessPoolExecutor(1, multiprocessing.get_context(method))
    with executor:
        there = wb.sweep(experiment, VARIANTS, seeds=1, executor=executor, progress=False)
    np.testing.assert_allclose(there.table["val_loss"], here.table["val_loss"], rtol=1e-4)
    assert type(there.runs["pruned", 0].module) is Local


def test_a_search_finds_a_schedule_that_trains_as_it_says():
    pytest.importorskip("optuna")
    found = wb.search(modules.experiment(seeded(Calling, nn.Softsign())), trials=3, progress=False)
    assert found.best.run(progress=False).history["sparsity"].iloc[-1] == pytest.approx(0.7, abs=0.01)
    assert found.plot().axes


@pytest.mark.slow
def test_the_tuner_trains_keeps_and_writes_down_runs_of_a_module(tmp_path):
    module = seeded(Sequences)
    tuner = wb.Tuner(modules.experiment(module), directory=tmp_path)
    tuner.controls["pattern"].value = "channel"
    with pytest.raises(ValueError, match="needs a module that from_torch can read"):
        tuner.train()
    tuner.controls["pattern"].value = wb.NM(1, 4)
    tuner.train()
    tuner.wait()
    tuner.close()
    assert list(tuner.runs) == ["dense", "run 1"]
    names = {"module": module, "data": modules.signals()}
    exec(tuner.code().replace("run()", "run(progress=False)"), names)
    assert modules.result(names["run"]) == modules.result(tuner.runs["run 1"])

    later = wb.Tuner(modules.experiment(module), directory=tmp_path)
    assert modules.result(later.runs["run 1"]) == modules.result(tuner.runs["run 1"])
    assert not {"multiplies", "flash_bytes"} & set(later.table)
    assert later._panel.buttons["export"].layout.display == "none"
    with pytest.raises(ValueError, match=r"budget .* cannot be checked .* from_torch cannot read"):
        wb.Tuner(modules.experiment(module), budget=wb.Budget(flash_bytes=9000))
    later.close()
    inspector = wb.Inspector(trained(module))
    assert "multiplies" not in inspector._facts.value
    assert "Share of the live weights" in inspector._shares.value
