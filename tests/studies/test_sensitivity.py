"""Cutting one layer at a time, and the allocation that follows."""

import numpy as np
import pytest

import workbench as wb
from tests.training import tasks
from tests.training.tasks import data_of, trained
from workbench import Buffer, nn, optim

LEVELS = [0.25, 0.5, 0.75]


def with_zeros(network, layer, chosen):
    cut = network.copy()
    cut.params[layer][Buffer.WEIGHTS][chosen] = 0
    return cut


@pytest.mark.parametrize("engine", tasks.ENGINES)
def test_each_row_is_the_model_with_that_layers_smallest_weights_at_0(engine):
    run, reports = trained("classes", engine), []
    model = wb.interop.TorchModel(run.module) if engine == "torch" else run.network
    found = wb.sensitivity(
        model, data_of("classes"), sparsities=LEVELS[::-1], metric="f1_macro", progress=reports.append
    )
    assert list(found.table) == ["layer", "sparsity", "val_loss", "val_accuracy", "val_f1_macro"]
    assert found.table["sparsity"].tolist() == 2 * LEVELS
    assert [(it.runs_done, it.runs) for it in reports] == [(done, 6) for done in range(1, 7)]
    for layer, sparsity, *scores in found.table.itertuples(index=False):
        sizes = np.abs(run.network.params[layer][Buffer.WEIGHTS])
        cut = with_zeros(run.network, layer, sizes < np.quantile(sizes, sparsity))
        np.testing.assert_allclose(
            scores, cut.evaluate(*data_of("classes").validation, metrics=["f1_macro"]), rtol=1e-4
        )


def test_by_channel_it_is_the_layers_weakest_channels_and_the_output_has_none_to_give():
    network, data = trained("values").network, data_of("values")
    found = wb.sensitivity(network, data, sparsities=[0.25], pattern="channel", progress=False)
    weakest = np.argsort(np.abs(network.params["dense_1"][Buffer.WEIGHTS]).mean(axis=1))[:4]
    assert found.table["layer"].tolist() == ["dense_1"]
    expected = with_zeros(network, "dense_2", (slice(None), weakest)).evaluate(*data.validation)["loss"]
    assert found.table["val_loss"].item() == pytest.approx(expected, rel=1e-5)
    assert wb.prune(network, 0.5, pattern="channel", allocation=found.allocation(0.5)).sparsity == 0.5


def test_n_of_m_stops_at_its_own_sparsity_and_has_no_allocation():
    found = wb.sensitivity(trained("classes").network, data_of("classes"), pattern=wb.NM(1, 4), progress=False)
    assert found.table["sparsity"].tolist() == 2 * [0.5, 0.7, 0.75]
    with pytest.raises(ValueError, match="takes every layer to the same density"):
        found.allocation(0.5)


@pytest.mark.slow
def test_the_allocation_spares_the_fragile_layer_and_beats_even_and_erk_cuts():
    layers = [nn.Conv(8, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Dense(32), nn.ReLU(), nn.Dense(10)]
    data = wb.datasets.fashion_mnist()
    whole = wb.Experiment(nn.Sequential(layers), data, steps=wb.Steps(4), optimizer=optim.AdamW(optim.Cosine(5e-3)))
    network = whole.run(progress=False).network
    found = wb.sensitivity(network, data, progress=False)
    sizes = network.summary()["weights"]
    for sparsity in (0, 0.5, 0.85, 0.99):
        densities = found.allocation(sparsity)
        assert sum(sizes[name] * it for name, it in densities.items()) == pytest.approx((1 - sparsity) * sizes.sum())
        assert densities["conv_1"] >= densities["dense_1"]
    ours, *others = (
        wb.prune(network, 0.85, allocation=it).evaluate(*data.validation)["loss"]
        for it in (found.allocation(0.85), "uniform", "erk")
    )
    assert ours < min(others)


def test_the_plot_and_the_text_show_each_change(capsys):
    network, data = trained("classes").network, data_of("classes")
    found = wb.sensitivity(network, data, sparsities=LEVELS)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Sensitivity finished: 6/6")
    changes = found.table["val_accuracy"] - network.evaluate(*data.validation)["accuracy"]
    (axes,) = found.plot().axes
    assert [text.get_text() for text in axes.texts] == [f"{100 * it:+.2f}" if it else "0.00" for it in changes]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["dense_1 (96)", "dense_2 (48)"]
    assert repr(found).startswith("Change in validation accuracy in points, from ")
    assert repr(found).endswith(f"{100 * changes.iloc[-1]:+.2f}")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sparsities": 0.5}, TypeError, "must be a list of fractions"),
        ({"sparsities": [90]}, ValueError, "for 90% write 0.9"),
        ({"sparsities": []}, ValueError, "at least one sparsity above 0"),
        ({"metric": "mae"}, ValueError, "does not suit the task"),
        ({"metric": ["roc_auc", "f1_macro"]}, ValueError, "must be one metric"),
        ({"pattern": "rows"}, ValueError, "pattern"),
        ({"data": tasks.X}, TypeError, "must be a Dataset"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        wb.sensitivity(tasks.layers(3).build((6,)), **{"data": data_of("classes")} | options)
