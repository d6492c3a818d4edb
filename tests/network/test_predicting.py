"""Probabilities, labels and scores, from float and quantized networks."""

import numpy as np
import pytest
from scipy.special import softmax

import workbench as wb
from tests.graphs import graph_from, network_of
from workbench import nn
from workbench._ops.activations import SigmoidHead

X = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
LABELS = np.array(["pear", "apple", "fig"])[X[:, :3].argmax(axis=1)]


def trained(outputs, y, head=(), **options):
    graph = graph_from((4,), ("dense", nn.Dense(outputs), "x"), *(("head", it, "dense") for it in head))
    steps, optimizer = wb.Steps(10, batch_size=16), wb.optim.AdamW(0.05)
    experiment = wb.Experiment(network_of(graph), wb.Dataset(X, y, **options), steps=steps, optimizer=optimizer)
    return experiment.run(progress=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (trained(3, LABELS), LABELS),
        lambda: (trained(5, LABELS), LABELS),
        lambda: (trained(3, LABELS, [SigmoidHead()]), LABELS),
        lambda: (trained(1, LABELS == "fig", [SigmoidHead()]), LABELS == "fig"),
        lambda: (trained(2, X[:, :2], task="regression"), X[:, :2]),
    ],
    ids=["softmax", "spare outputs", "sigmoids", "one sigmoid", "regression"],
)
def test_scores_are_the_runs_own(make):
    run, y = make()
    np.testing.assert_allclose(run.network.evaluate(X, y), run.evaluate(X, y), rtol=1e-4)
    np.testing.assert_allclose((quantized := run.network.quantize(X)).evaluate(X, y), run.evaluate(X, y), atol=0.02)
    for network in (run.network, quantized) if run.network.classes is not None else ():
        chances, labels = network.predict_proba(X), network.predict_labels(X)
        np.testing.assert_allclose(chances.sum(axis=1), 1, rtol=1e-5)
        assert labels.tolist() == network.classes[chances.argmax(axis=1)].tolist()
        assert np.mean(labels == y) == network.evaluate(X, y)["accuracy"] > 0.8
        assert (network.predict_proba(X[:0]).shape, network.predict_labels(X[:0]).shape) == (chances[:0].shape, (0,))


def test_probabilities_are_the_softmax_even_of_huge_outputs():
    network = trained(3, LABELS).network
    for x in (X, 1e6 * X):
        np.testing.assert_allclose(network.predict_proba(x), softmax(network.predict(x), axis=1), atol=1e-6)


def test_without_classes_there_are_no_labels():
    network = nn.Sequential([nn.Dense(3)]).build((4,))
    for method in (network.predict_proba, network.predict_labels, network.quantize(X).predict_labels):
        with pytest.raises(ValueError, match="the network has no classes"):
            method(X)
    with pytest.raises(ValueError, match=r"network.classes = data.classes"):
        network.evaluate(X, LABELS)
    with pytest.raises(ValueError, match="x has 300 rows but y has 2"):
        network.evaluate(X, X[:2, :3])
    network.classes = np.array(["pear", "apple", "fig"])
    right = network.predict(X).argmax(axis=1) == X[:, :3].argmax(axis=1)
    assert network.evaluate(X, LABELS)["accuracy"] == right.mean()
