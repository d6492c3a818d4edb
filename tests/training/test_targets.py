"""Multi-label data, one output for two classes, maps and scaled targets: from training to every export."""

import json

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.device.building import on_host
from tests.graphs import ROUTES, through_onnx
from tests.training import tasks
from tests.training.tasks import ENGINES, LABELS, X, data_of, experiment, outcome, trained
from workbench import nn, optim

SPREAD = LABELS["scaled"].std(axis=0)


def assert_near(given, wanted, share=1e-4):
    """For each of the scaled targets, by its own size."""
    np.testing.assert_allclose((given - wanted) / SPREAD, 0, atol=share)


@pytest.mark.parametrize("engine", ENGINES)
def test_multilabel_data_is_learnt_label_by_label(engine):
    run, (x, y) = trained("multilabel", engine), data_of("multilabel").validation
    network = run.network
    np.testing.assert_allclose(network.predict_proba(x), 1 / (1 + np.exp(-network.predict(x))), atol=1e-6)
    np.testing.assert_array_equal(network.predict_labels(x), network.predict(x) > 0)
    assert run.history["val_accuracy"].iloc[-1] == (network.predict_labels(x) == y).mean() > 0.95


@pytest.mark.parametrize("ending", [(), (nn.Sigmoid(),)], ids=["logit", "sigmoid"])
def test_one_output_tells_two_classes_apart(ending):
    run, (x, y) = trained("two", model=tasks.layers(1, *ending)), data_of("two").validation
    network = run.network
    assert run.history["val_accuracy"].iloc[-1] == (network.predict_labels(x) == y).mean() > 0.95
    assert outcome(run)[1:] == outcome(trained("two"))[1:]
    chance = network.predict(x) if ending else 1 / (1 + np.exp(-network.predict(x)))
    np.testing.assert_allclose(network.predict_proba(x), np.hstack([1 - chance, chance]), atol=1e-6)


@pytest.mark.parametrize(
    ("task", "ending", "meaning"),
    [
        ("two", (), "The logit of the second of classes"),
        ("multilabel", (), "The logit of each of classes: every one that is over 0 applies."),
        ("multilabel", (nn.Sigmoid(),), "The probability of each of classes: every one that is over 0.5 applies."),
    ],
)
def test_every_copy_of_a_classifier_knows_what_its_outputs_mean(task, ending, meaning, tmp_path):
    onnx = pytest.importorskip("onnx")
    run = trained(task, model=tasks.layers(tasks.WIDTHS[task], *ending))
    network, quantized = run.network, run.network.quantize(X)
    for name, saved in {"network": network, "quantized": quantized, "run": run}.items():
        saved.save(tmp_path / name)
    wb.interop.to_onnx(network, tmp_path / "model.onnx")
    copies = [network.copy(), network.compact(), wb.load_network(tmp_path / "network")]
    copies += [wb.load_run(tmp_path / "run").network, wb.interop.from_onnx(tmp_path / "model.onnx")]
    for copy in copies:
        np.testing.assert_array_equal(copy.predict_labels(X), network.predict_labels(X))
    assert (wb.load_network(tmp_path / "quantized").predict_labels(X) == network.predict_labels(X)).mean() > 0.98
    assert meaning in quantized.to_c(tmp_path)[0].read_text()
    assert any(meaning in entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props)


@pytest.mark.parametrize("engine", ENGINES)
def test_outputs_that_do_not_fit_the_task_are_refused(engine):
    with pytest.raises(ValueError, match="an output for each of the data's 3 labels, but its last layer's width is 4"):
        experiment("multilabel", model=tasks.on_engine(engine, tasks.module(4)))
    with pytest.raises(ValueError, match="an output for each of the data's 3 classes, but its last layer's width is 1"):
        experiment("classes", model=tasks.on_engine(engine, tasks.module(1)))


def test_a_softmax_cannot_answer_for_several_labels():
    with pytest.raises(ValueError, match="must not end in a softmax"):
        experiment("multilabel", model=tasks.on_engine("torch", tasks.module(3, "Softmax")))


@pytest.mark.parametrize("engine", ENGINES)
def test_scaled_targets_train_as_standardised_ones_and_predict_in_their_own_units(engine):
    (x, y), validation = data_of("scaled").train, data_of("scaled").validation
    mean, spread = y.mean(axis=0), y.std(axis=0)
    by_hand = wb.Dataset(x, (y - mean) / spread, validation=(validation[0], (validation[1] - mean) / spread))
    run, plain = trained("scaled", engine, metrics=["r2"]), trained("scaled", engine, data=by_hand)
    np.testing.assert_allclose(run.history[["loss", "val_loss"]], plain.history[["loss", "val_loss"]], rtol=2e-3)
    assert_near(run.network.predict(X), plain.network.predict(X) * spread + mean, 1e-3)
    unscaled = trained("scaled", engine, data=wb.Dataset(X, LABELS["scaled"], scale_targets=False), metrics=["r2"])
    assert unscaled.history["val_r2"].iloc[-1] < 0 < 0.95 < run.history["val_r2"].iloc[-1]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ending", [(), (nn.LeakyReLU(0.9),)], ids=["dense", "activation"])
def test_every_export_is_in_the_targets_units(route, ending, tmp_path):
    network = trained("scaled", model=tasks.layers(2, *ending)).network
    assert_near(network.predict(X), LABELS["scaled"], 1.0)
    assert_near(ROUTES[route](network, X, tmp_path), network.predict(X))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_users_own_module_takes_the_scale_into_its_last_layer(engine, tmp_path):
    torch = pytest.importorskip("torch")
    model = tasks.on_engine(engine, tasks.module(2))
    run = trained("scaled", model=model, pruning=wb.Pruning(wb.OneShot(20, 0.5)))
    run.save(tmp_path / "run")
    loaded = wb.load_run(tmp_path / "run", model=model if engine == "torch" else None)
    by_state = tasks.module(2)
    by_state.load_state_dict(run.module.state_dict())
    for module in (run.module, loaded.module, by_state, wb.interop.to_torch(run.network, into=tasks.module(2))):
        assert_near(module(torch.tensor(X)).detach().numpy(), run.network.predict(X))
        assert sum(int((it == 0).sum()) for it in module.parameters()) == 64


def test_a_module_that_cannot_take_the_scale_is_refused():
    with pytest.raises(ValueError, match="must end in a linear or convolution layer with a bias"):
        experiment("scaled", model=tasks.on_engine("torch", tasks.module(2, "Tanh")))


def test_int8_keeps_each_targets_precision_in_python_c_and_onnx(tmp_path):
    frame = pd.DataFrame(np.hstack([X, LABELS["scaled"]]), columns=[*"abcdef", "cost */", "gap"])
    data = wb.Dataset.from_frame(frame, ["cost */", "gap"], scale_targets=True)
    network, x = trained("scaled", data=data).network, data.validation[0]
    network.quantize(data).save(tmp_path / "quantized")
    quantized = wb.load_network(tmp_path / "quantized")
    assert_near(quantized.predict(x), network.predict(x), 0.15)
    assert quantized.footprint().equals(network.footprint())
    assert quantized.evaluate(*data.validation)["loss"] < 0.05
    np.testing.assert_array_equal(on_host(quantized, x, tmp_path), quantized.predict(x))
    assert '"cost \\052/", "gap"' in (tmp_path / "model.h").read_text()
    assert_near(through_onnx(quantized, x, tmp_path), quantized.predict(x), 0.05)
    metadata = {it.key: it.value for it in pytest.importorskip("onnx").load(tmp_path / "network.onnx").metadata_props}
    assert json.loads(metadata["targets"]) == ["cost */", "gap"]


def starts():
    """Each way in which a model that has learnt the targets comes back."""
    return {
        "network": lambda: trained("scaled").network,
        "activation": lambda: trained("scaled", model=tasks.layers(2, nn.LeakyReLU(0.9))).network,
        "imported": lambda: wb.interop.from_torch(trained("scaled", "torch").module, (6,)),
        "module": lambda: wb.interop.TorchModel(trained("scaled", "torch").module),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", starts())
@pytest.mark.parametrize("seed", [0, 1], ids=["same data", "another split"])
def test_a_trained_model_goes_on_from_its_predictions(name, seed, tmp_path):
    pytest.importorskip("torch")
    model, data = starts()[name](), wb.Dataset(X, LABELS["scaled"], scale_targets=True, seed=seed)
    whole = experiment("scaled", model=model, data=data, optimizer=optim.AdamW(1e-3))
    run = whole.run(progress=False, until_step=0)
    assert run.evaluate(*data.validation)["loss"] < 0.05
    if name != "module":
        assert_near(run.network.predict(X), model.predict(X))
    run.resume(progress=False, until_step=30, checkpoint=tmp_path / "run")
    loaded = wb.load_run(tmp_path / "run", data, model=model if name == "module" else None)
    assert outcome(loaded.resume(progress=False)) == outcome(loaded.experiment.run(progress=False))
    assert outcome(loaded) == outcome(whole.run(progress=False))
    assert loaded.history["val_loss"].max() < 0.05


def test_a_new_network_starts_as_its_layers_would_and_one_for_other_targets_starts_near_them():
    assert outcome(trained("scaled", model=tasks.layers(2).build((6,)))) == outcome(trained("scaled"))
    other = wb.Dataset(X, LABELS["scaled"][:, ::-1], scale_targets=True)
    assert trained("scaled", model=trained("scaled").network, data=other).history["val_loss"].iloc[-1] < 0.05


def test_a_run_knows_its_targets_from_a_multiple_of_them(tmp_path):
    trained("scaled").save(tmp_path / "run")
    with pytest.raises(ValueError, match="its values, their order or the validation split have changed"):
        wb.load_run(tmp_path / "run", wb.Dataset(X, 2 * LABELS["scaled"], scale_targets=True))


@pytest.mark.parametrize("engine", ENGINES)
def test_maps_of_bytes_are_scaled_by_channel(engine, tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 5, 4, 3))
    y = np.clip(np.stack([128 + 40 * x[..., 0], 20 + 5 * x[..., 1]], axis=-1), 0, 255).astype(np.uint8)
    model = nn.Sequential([nn.Conv(8, 1), nn.ReLU(), nn.Conv(2, 1)])
    if engine == "torch":
        pytest.importorskip("torch")
        model = wb.interop.TorchModel(wb.interop.to_torch(model.build(x.shape[1:])))
    run = trained(
        "scaled",
        model=model,
        data=wb.Dataset(x, y, scale_targets=True),
        metrics=["r2"],
        steps=wb.Steps(12, batch_size=16),
    )
    assert run.history["val_r2"].iloc[-1] > 0.97
    quantized = run.network.quantize(x)
    assert quantized.evaluate(x, y, metrics=["r2"])["r2"] > 0.97
    np.testing.assert_allclose(through_onnx(quantized, x.astype(np.float32), tmp_path), quantized.predict(x), atol=2)
