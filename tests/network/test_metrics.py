"""Metrics against scikit-learn called directly, in runs, files and studies; and the warnings of a poor classifier."""

import warnings

import numpy as np
import pytest
from sklearn import metrics as sk

import workbench as wb
from tests.training import tasks
from tests.training.tasks import ENGINES, X, answering, data_of, experiment, outcome, trained
from workbench import optim

OF_CLASSES = ["balanced_accuracy", "f1_macro", "roc_auc", "average_precision", "worst_recall"]
OF_VALUES = ["mae", "rmse", "r2"]
SHORT = wb.Steps(2, batch_size=16, batches_per_superbatch=3)


def expected_scores(task, network, x, y):
    if task in ("values", "scaled"):
        given = network.predict(x)
        return [sk.mean_absolute_error(y, given), sk.root_mean_squared_error(y, given), sk.r2_score(y, given)]
    labels, chances = network.predict_labels(x), network.predict_proba(x)
    if task == "multilabel":
        balanced = np.mean([sk.balanced_accuracy_score(*pair) for pair in zip(y.T, labels.T, strict=True)])
        ranks = sk.roc_auc_score(y, chances), sk.average_precision_score(y, chances)
    elif task == "two":
        balanced = sk.balanced_accuracy_score(y, labels)
        ranks = sk.roc_auc_score(y, chances[:, 1]), sk.average_precision_score(y, chances[:, 0], pos_label="fault")
    else:
        balanced = sk.balanced_accuracy_score(y, labels)
        ranks = sk.roc_auc_score(y, chances, multi_class="ovr"), sk.average_precision_score(y, chances)
    return [balanced, sk.f1_score(y, labels, average="macro"), *ranks, sk.recall_score(y, labels, average=None).min()]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("task", tasks.LABELS)
def test_named_metrics_are_scikit_learns_wherever_they_appear(engine, task):
    names, reports = OF_VALUES if task in ("values", "scaled") else OF_CLASSES, []
    run = experiment(task, engine, metrics=names, steps=SHORT).run(progress=reports.append)
    x, y = data_of(task).validation
    expected, columns = expected_scores(task, run.network, x, y), [f"val_{name}" for name in names]
    assert list(run.history)[4 : 6 + len(names)] == ["val_accuracy", *columns, "sparsity"]
    np.testing.assert_allclose(run.history[columns].iloc[-1], expected, rtol=1e-4)
    np.testing.assert_allclose([getattr(reports[-1], column) for column in columns], expected, rtol=1e-4)
    for scores in (run.evaluate(x, y), run.network.evaluate(x, y, metrics=names)):
        assert list(scores.index) == ["loss", "accuracy", *names]
        np.testing.assert_allclose(scores, run.history[["val_loss", "val_accuracy", *columns]].iloc[-1], rtol=1e-4)


def test_of_two_numbered_classes_the_second_is_the_positive_one_however_common():
    outputs, y = np.array([[-2.0], [1.0], [-1.0], [0.5], [3.0]]), np.array([0, 1, 1, 1, 1])
    outputs[0] = 0.7
    network = answering(outputs, wb.Dataset(outputs, y, validation=(outputs, y)))
    score = network.evaluate(outputs, y, metrics=["average_precision"])["average_precision"]
    assert score == pytest.approx((1 + 1 + 3 / 4 + 4 / 5) / 4)


@pytest.mark.parametrize("engine", ENGINES)
def test_metrics_change_no_training_and_make_no_pass_of_their_own(engine, monkeypatch):
    plain = trained("classes", engine)
    monkeypatch.setattr(wb.Network, "predict", None)
    scored = trained("classes", engine, metrics=OF_CLASSES)
    monkeypatch.undo()
    assert outcome(scored)[::2] == outcome(plain)[::2]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("task", ["two", "scaled"])
def test_a_users_function_gets_their_own_labels_and_what_predict_gives(engine, task):
    calls = []

    def spoiling(y, outputs):
        calls.append((y.copy(), outputs.copy()))
        outputs[:] = 0
        return np.float32(len(calls))

    named = "r2" if task == "scaled" else "roc_auc"
    run, (x, y) = trained(task, engine, metrics=[{"calls": spoiling}, named]), data_of(task).validation
    assert run.history["val_calls"].tolist() == [1, 2, 3, 4]
    assert run.history[f"val_{named}"].iloc[-1] > 0.95
    np.testing.assert_array_equal(calls[-1][0], y)
    np.testing.assert_allclose(calls[-1][1], run.network.predict(x), rtol=1e-4)


def test_a_function_that_raises_at_the_very_end_loses_no_step():
    answers = [1.0, 2.0, 3.0, "four", 4.0]
    pruning = wb.Pruning(wb.OneShot(80, 0.3))
    with pytest.raises(TypeError, match="the metric 'mine' must return one number, not 'four'") as caught:
        trained("classes", metrics={"mine": lambda y, outputs: answers.pop(0)}, pruning=pruning)
    run = caught.value.run
    assert (run.step, run.network.sparsity) == (80, 0)
    assert outcome(run.resume(progress=False))[::2] == outcome(trained("classes", pruning=pruning))[::2]
    assert run.history["val_mine"].tolist() == [1, 2, 3, 4]


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action()
    return result, [str(it.message) for it in caught]


def without_c():
    x, y = data_of("classes").validation
    return wb.Dataset(*data_of("classes").train, validation=(x[y != "c"], y[y != "c"]))


def test_an_undefined_metric_is_nan_with_one_warning():
    whole = experiment("classes", data=without_c(), metrics=["roc_auc", "worst_recall"])
    run, messages = said(lambda: whole.run(progress=False, until_step=30).resume(progress=False))
    assert messages == ["The metric 'roc_auc' is NaN, as no sample has the label 'c'."]
    assert run.history["val_roc_auc"].isna().all()
    assert run.history["val_worst_recall"].iloc[-1] > 0.8
    variants = {"dense": None, "pruned": wb.Pruning(wb.OneShot(10, 0.3))}
    result, messages = said(lambda: wb.sweep(whole, variants, seeds=2, progress=False))
    assert len(messages) == 1
    with pytest.raises(ValueError, match="no finished run with a val_roc_auc"):
        result.sparsest(within=0.1, metric="roc_auc")


def test_r2_of_a_constant_target_is_undefined():
    with pytest.warns(UserWarning, match="'r2' is NaN, as a target has only one value"):
        scores = tasks.layers(1).build((6,)).evaluate(X, np.ones(len(X)), metrics=["r2", "mae"])
    assert scores.isna().tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("task", "metrics", "error", "message"),
    [
        ("classes", ["mae"], ValueError, "'mae', which does not suit the task, classification"),
        ("values", ["roc_auc"], ValueError, "choose among 'mae', 'rmse', 'r2'"),
        ("classes", ["auc"], ValueError, "'auc', which is not known"),
        ("classes", ["accuracy"], ValueError, "always reported"),
        ("classes", [len], TypeError, "or a dict such as"),
        ("classes", len, TypeError, "give a function its name"),
        ("classes", {"mine": 3}, TypeError, "must be a function"),
        ("classes", {"loss": len}, ValueError, "not taken"),
        ("values", {"mae": len}, ValueError, "not taken"),
    ],
)
def test_bad_metrics_are_refused_when_the_experiment_is_built(task, metrics, error, message):
    with pytest.raises(error, match=message):
        experiment(task, metrics=metrics)


def margin(y, outputs):
    return float(np.abs(outputs).mean())


def test_a_saved_run_keeps_its_metrics_and_takes_its_functions_again(tmp_path):
    whole, path = experiment("classes", metrics=["f1_macro", {"margin": margin}]), tmp_path / "run"
    first = whole.run(progress=False, until_step=50, checkpoint=path)
    assert wb.load_run(path).history.equals(first.history)
    resumed = wb.load_run(path, whole.data, metrics={"margin": margin}).resume(progress=False)
    assert outcome(resumed) == outcome(whole.run(progress=False))
    with pytest.warns(UserWarning, match=r"'margin' is NaN, as a run's file holds no functions"):
        lacking = wb.load_run(path, whole.data).resume(progress=False)
    assert lacking.history["val_margin"].isna().tolist() == [False, False, True, True]
    with pytest.raises(ValueError, match=r"metrics names 'other', but the run's own functions were named \['margin'\]"):
        wb.load_run(path, metrics={"other": margin})


def test_a_folders_runs_are_reused_until_a_function_gives_another_value(tmp_path):
    def table(function):
        whole = experiment("classes", metrics={"margin": function})
        return wb.sweep(whole, {"dense": None}, seeds=1, directory=tmp_path, progress=False).table

    first = table(margin)
    assert table(lambda y, outputs: margin(y, outputs)).equals(first)
    with pytest.warns(UserWarning, match="the function of its metric 'margin' has changed"):
        assert table(lambda y, outputs: -margin(y, outputs))["val_margin"].item() == -first["val_margin"].item()


@pytest.mark.slow
def test_studies_choose_by_any_metric_in_its_own_direction():
    metrics = ["mae", "r2", {"error": lambda y, outputs: np.abs(y - outputs).mean()}]
    whole = experiment("values", metrics=metrics, pruning=wb.Pruning(wb.Cubic(10, 50, 0.5)))
    curve = wb.frontier(whole, [0.3, 0.95], seeds=3, progress=False)
    assert list(curve.table)[5:10] == ["val_accuracy", "val_mae", "val_r2", "val_error", "multiplies"]
    assert curve.summary(metric="r2").equals(curve.summary(metric="val_r2"))
    assert [curve.sparsest(within=0.03, metric=it) for it in ("mae", "val_r2", "error")] == ["30%", "30%", "95%"]
    assert "'95%' is worse than 'dense' (validation MAE +" in repr(curve)
    with pytest.raises(ValueError, match="name it in the experiment's metrics"):
        curve.summary(metric="rmse")

    pytest.importorskip("optuna")
    for metric, name, choose in (("mae", "MAE", np.argmin), ("r2", "R²", np.argmax), ("val_error", "error", np.argmax)):
        found = wb.search(whole, trials=4, seeds=1, metric=metric, progress=False)
        column = f"val_{metric.removeprefix('val_')}"
        best = found.best.run(progress=False).history[column].iloc[-1]
        assert best == found.table[column][choose(found.table[column])]
        assert f"validation {name}" in repr(found.confirmation)


def rare(**changes):
    x = np.random.default_rng(0).normal(size=(1000, 6))
    data = wb.Dataset(x, np.where(np.arange(1000) % 50 == 0, "fault", "fine"))
    return {"data": data, "steps": wb.Steps(2, batch_size=32)} | changes


@pytest.mark.parametrize("engine", ENGINES)
def test_a_class_that_is_never_predicted_is_named_with_its_remedy(engine):
    run, messages = said(lambda: experiment("two", engine, **rare()).run(progress=False, until_step=49))
    assert messages == []
    assert said(lambda: run.resume(progress=False))[1] == [
        "On the validation data the model never predicts 'fault', and does no better than always guessing 'fine'. "
        'Give rare classes weight with loss=wb.Loss(class_weight="balanced"), and judge by '
        'metrics=["balanced_accuracy"].'
    ]


@pytest.mark.parametrize("task", ["classes", "two", "multilabel"])
def test_a_good_classifier_gets_no_warning_and_an_untrained_one_is_told_to_train(task):
    assert said(lambda: trained(task))[1] == said(lambda: trained(task, loss=wb.Loss(class_weight="balanced")))[1] == []
    idle = tasks.layers(tasks.WIDTHS[task]).build((6,))
    idle.params["dense_2"][wb.Buffer.WEIGHTS][...] = 0
    loss = wb.Loss(class_weight="balanced")
    _, (message,) = said(lambda: trained(task, model=idle, optimizer=optim.SGD(1e-9), loss=loss))
    assert "does no better than always guessing" in message
    assert message.endswith("Train for longer or at another learning rate, or prune less.")


def test_a_sweep_warns_once_of_poor_models_and_prints_them_all_and_a_search_only_of_its_finalists():
    whole = experiment("two", **rare(pruning=wb.Pruning(wb.OneShot(5, 0.3))))
    result, messages = said(lambda: wb.frontier(whole, [0.3], seeds=2, progress=False))
    assert len(messages) == 1
    assert "For 'dense', '30%': On the validation data the model never" in repr(result)
    pytest.importorskip("optuna")
    _, (message,) = said(lambda: wb.search(whole, trials=2, seeds=1, progress=False))
    assert message.startswith(("For the original schedule: On the valid", "For the best schedule: On the valid"))


def test_a_weighted_model_may_be_wrong_more_often_than_a_constant():
    x = np.random.default_rng(0).normal(size=(2000, 6))
    data = wb.Dataset(x, x[:, 0] + np.random.default_rng(1).normal(size=2000) > 2.5)
    run, messages = said(lambda: trained("two", data=data, loss=wb.Loss(class_weight="balanced")))
    assert run.history["val_accuracy"].iloc[-1] < 1 - data.validation[1].mean()
    assert messages == []
