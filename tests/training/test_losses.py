"""Class weights, smoothing and teachers, trained step for step beside plain PyTorch."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

import workbench as wb
from tests.training import tasks
from tests.training.tasks import ENGINES, WIDTHS, X, data_of, experiment, on_engine, outcome, trained
from workbench import nn, optim
from workbench._runs.folder import experiment_key
from workbench._training.steps import Shuffle

torch = pytest.importorskip("torch")
F = torch.nn.functional


def targets_of(data, y):
    if data.classes is None:
        return torch.tensor(y).float()
    return torch.tensor(y).float() if y.ndim == 2 else torch.tensor(np.searchsorted(data.classes, y))


def weights_of(task, class_weight):
    data = data_of(task)
    if class_weight is None:
        return None
    if class_weight != "balanced":
        return torch.tensor([float(class_weight.get(label, 1)) for label in data.classes.tolist()])
    if task == "multilabel":
        return torch.tensor((data.train[1] == 0).sum(axis=0) / data.train[1].sum(axis=0)).float()
    return torch.tensor(compute_class_weight("balanced", classes=data.classes, y=data.train[1])).float()


def as_pairs(logits):
    return torch.stack([torch.zeros_like(logits), logits], dim=-1).reshape(-1, 2)


def task_loss(task, logits, y, weights, smoothing):
    if task == "values":
        return F.mse_loss(logits, y)
    if task == "multilabel":
        return F.binary_cross_entropy_with_logits(logits, y * (1 - smoothing) + smoothing / 2, pos_weight=weights)
    return F.cross_entropy(as_pairs(logits) if task == "two" else logits, y, weights, label_smoothing=smoothing)


def teachers_loss(task, logits, taught, temperature):
    if task == "values":
        return F.mse_loss(logits, taught)
    ours, theirs = ((it if task == "classes" else as_pairs(it)) / temperature for it in (logits, taught))
    return temperature**2 * F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean")


WEIGHTED = {"class_weight": "balanced", "label_smoothing": 0.1}
TAUGHT = {"temperature": 3.0, "teacher_share": 0.7}
CASES = [
    ("classes", (), {"class_weight": {"c": 5, "a": 0}}),
    ("classes", (), {"label_smoothing": 0.2}),
    ("classes", (), WEIGHTED),
    ("classes", (), TAUGHT),
    ("classes", (), TAUGHT | {"teacher_share": 1.0, "temperature": 0.5}),
    ("classes", ("Softmax",), WEIGHTED | TAUGHT),
    ("two", (), {}),
    ("two", (), WEIGHTED | TAUGHT),
    ("two", ("Sigmoid",), {"class_weight": {"fault": 3}} | TAUGHT),
    ("multilabel", (), {}),
    ("multilabel", (), WEIGHTED | TAUGHT),
    ("multilabel", ("Sigmoid",), {"class_weight": {2: 4}} | TAUGHT),
    ("values", (), TAUGHT),
]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("task", "ending", "options"), CASES, ids=str)
def test_it_trains_and_validates_as_a_plain_pytorch_loop(engine, task, ending, options):
    data, width, is_taught = data_of(task), WIDTHS[task], "temperature" in options
    student, teacher = tasks.module(width, *ending), tasks.module(width, *ending, seed=1)
    teacher[2].weight.data *= 5
    loss = wb.Loss(**options, teacher=on_engine(engine, teacher) if is_taught else None)
    steps = wb.Steps(1, batch_size=70, batches_per_superbatch=12)
    run = trained(task, model=on_engine(engine, student), loss=loss, steps=steps, optimizer=optim.SGD(0.2))

    student, weights, share = student[:3], weights_of(task, loss.class_weight), loss.teacher_share * is_taught
    x, y, losses = torch.tensor(data.train[0]), targets_of(data, data.train[1]), []
    optimizer = torch.optim.SGD(student.parameters(), 0.2)
    for rows in Shuffle(len(x), 70, 0).batches(0, 12):
        own = task_loss(task, logits := student(x[rows]), y[rows], weights, loss.label_smoothing)
        total = (1 - share) * own + share * teachers_loss(task, logits, teacher[:3](x[rows]).detach(), loss.temperature)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        losses.append(total.item())

    np.testing.assert_allclose(run.trace["loss"], losses, rtol=5e-5)
    torch.testing.assert_close(list(run.module.parameters()), list(student.parameters()), rtol=1e-4, atol=1e-5)
    x, y = data.validation
    expected = task_loss(task, student(torch.tensor(x)), targets_of(data, y), weights, 0.0).item()
    assert run.history["val_loss"].item() == pytest.approx(expected, rel=1e-5)
    assert run.evaluate(x, y)["loss"] == run.history["val_loss"].item()


@pytest.mark.parametrize("engine", ENGINES)
def test_sigmoids_for_several_classes_weigh_each_sample_by_its_class(engine):
    module, (x, y) = tasks.module(3, "Sigmoid"), data_of("classes").train
    loss = wb.Loss(class_weight={"c": 4}, label_smoothing=0.2)
    run = trained("classes", model=on_engine(engine, module), loss=loss, steps=wb.Steps(1, batch_size=len(x)))
    wanted, weights = torch.tensor(y[:, None] == ["a", "b", "c"]) * 0.8 + 0.1, torch.tensor(np.where(y == "c", 4, 1))
    each = F.binary_cross_entropy(module(torch.tensor(x)), wanted, reduction="none").mean(1)
    assert run.trace["loss"].item() == pytest.approx(((each * weights).sum() / weights.sum()).item(), rel=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_batch_whose_samples_all_weigh_nothing_is_harmless(engine):
    loss = wb.Loss(class_weight={"a": 0, "b": 0}, label_smoothing=0.1)
    run = trained("classes", engine, loss=loss, steps=wb.Steps(1, batch_size=2))
    assert run.status == "finished"
    assert (run.trace["loss"] == 0).sum() > 50


def test_balanced_weights_find_a_rare_class_that_plain_training_ignores():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 6))
    data = wb.Dataset(x, np.where(x[:, 0] + rng.normal(size=5000) > 2.9, "fault", "fine"))
    plain = experiment("two", data=data, metrics=["balanced_accuracy"], steps=wb.Steps(4, batch_size=64))
    ends = [
        it.run(progress=False).history.iloc[-1] for it in (plain, plain.replace(loss=wb.Loss(class_weight="balanced")))
    ]
    assert ends[0]["val_accuracy"] > ends[1]["val_accuracy"]
    assert ends[0]["val_balanced_accuracy"] < 0.65 < 0.8 < ends[1]["val_balanced_accuracy"]


def test_a_teacher_mends_what_wrong_labels_would_spoil():
    (x, y), clean = data_of("classes").train, data_of("classes").validation
    noisy = wb.Dataset(x, np.where(np.arange(len(y)) % 2, y, "b"), validation=clean)
    losses = wb.Loss(), wb.Loss(teacher=trained("classes").network, teacher_share=0.9)
    alone, taught = (trained("classes", data=noisy, loss=it).history["val_accuracy"].iloc[-1] for it in losses)
    assert taught > alone + 0.2


def distilling(engine, task="classes"):
    teacher = on_engine(engine, tasks.module(WIDTHS[task], seed=1))
    loss = wb.Loss(teacher=teacher, **WEIGHTED if task != "scaled" else {})
    return experiment(task, engine, loss=loss, pruning=wb.Pruning(wb.Cubic(10, 50, 0.5), criterion="taylor"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("task", ["classes", "multilabel", "scaled"])
def test_a_saved_run_resumes_and_branches_exactly_without_its_teacher(engine, task, tmp_path):
    whole, other = distilling(engine, task), wb.Pruning(wb.OneShot(60, 0.3))
    whole.run(progress=False, until_step=7, checkpoint=tmp_path / "run")
    model = wb.interop.TorchModel(tasks.module(WIDTHS[task], seed=5)) if engine == "torch" else None
    wb.load_run(tmp_path / "run").save(tmp_path / "again")
    loaded = wb.load_run(tmp_path / "again", whole.data, model=model)
    assert loaded.experiment.loss == whole.loss
    assert experiment_key(loaded.experiment) == experiment_key(whole)
    assert outcome(loaded.branch(other, progress=False)) == outcome(whole.replace(pruning=other).run(progress=False))
    assert outcome(loaded.resume(progress=False)) == outcome(whole.run(progress=False))
    loaded.save(tmp_path / "run")
    scores = wb.load_run(tmp_path / "run", model=model).evaluate(*whole.data.validation)
    assert scores["loss"] == loaded.history["val_loss"].iloc[-1]


def test_a_loaded_teacher_serves_only_the_data_that_it_has_answered(tmp_path):
    distilling("native").run(progress=False, until_step=0).save(tmp_path / "run")
    loaded = wb.load_run(tmp_path / "run", data_of("classes")).experiment
    with pytest.raises(ValueError, match="holds only its outputs on that run's data"):
        loaded.replace(data=wb.Dataset(X, tasks.LABELS["classes"], seed=1))


def test_the_teacher_passes_over_the_data_once_for_a_whole_sweep_and_its_copies(monkeypatch, tmp_path):
    whole, seen, predict = distilling("native"), [], wb.Network.predict
    monkeypatch.setattr(wb.Network, "predict", lambda self, x: (seen.append(len(x)), predict(self, x))[1])
    variants = {"pruned": whole.pruning, "dense": None, "slow": whole.replace(optimizer=optim.AdamW(0.01))}
    with ThreadPoolExecutor(2) as pool:
        first = wb.sweep(whole, variants, seeds=2, executor=pool, directory=tmp_path, progress=False)
    pickle.loads(pickle.dumps(whole)).run(progress=False)
    assert seen == [320]
    again = wb.sweep(whole, variants, seeds=2, directory=tmp_path, progress=False)
    assert again.table.equals(first.table)  # Even the times.


def test_a_loss_is_a_value_that_later_edits_to_its_teacher_do_not_reach():
    teacher = tasks.layers(3).build((6,))
    loss = wb.Loss(teacher=teacher, class_weight={np.str_("a"): 2})
    same = wb.Loss(teacher=teacher.copy(), class_weight={"a": 2.0})
    teacher.params["dense_2"][wb.Buffer.BIAS][0] += 1
    assert len({loss, same, copy.deepcopy(loss)}) == 1
    others = [wb.Loss(), loss, loss.replace(teacher=teacher), loss.replace(temperature=3), loss.replace(teacher=None)]
    assert len(set(others)) == len({experiment_key(experiment("classes", loss=it)) for it in others}) == 5
    assert eval(repr(others[-1]), vars(wb)) == others[-1]
    assert "loss=" not in repr(experiment("classes", loss=wb.Loss(), metrics=[]))


def with_classes(classes):
    network = tasks.layers(3).build((6,))
    network.classes = classes
    return network


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("classes", {"class_weight": {"d": 2}}, "class_weight names 'd', not among the classes 'a', 'b', 'c'"),
        ("classes", {"class_weight": {0: 2}}, "class_weight names 0"),
        ("classes", {"class_weight": dict.fromkeys("abc", 0)}, "must give some training sample a weight"),
        ("values", {"class_weight": "balanced"}, "is for classes, and the task is regression"),
        ("values", {"label_smoothing": 0.1}, "is for classes"),
        ("classes", {"teacher": tasks.layers(4).build((6,))}, r"outputs of shape \(4,\), but the model \(3,\)"),
        ("classes", {"teacher": tasks.layers(3).build((5,))}, r"teacher takes samples of shape \(5,\)"),
        ("classes", {"teacher": with_classes(["c", "b", "a"])}, "teacher was trained on the classes"),
        ("multilabel", {"teacher": with_classes([0, 1, 2])}, "teacher was trained on the task 'classification'"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused_when_the_experiment_is_built(engine, task, options, message):
    with pytest.raises(ValueError, match=message):
        experiment(task, engine, loss=wb.Loss(**options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"class_weight": "balance"}, ValueError, "must be one of 'balanced'"),
        ({"class_weight": [1, 2]}, TypeError, "a dict of labels to weights"),
        ({"class_weight": {"a": -1}}, ValueError, r"class_weight\['a'\] \(-1\) must be at least 0"),
        ({"class_weight": {"a": np.nan}}, ValueError, "must be finite"),
        ({"label_smoothing": 10}, ValueError, "for 10% write 0.1"),
        ({"temperature": 0}, ValueError, r"temperature \(0\) must be at least"),
        ({"teacher_share": 1.5}, ValueError, "between 0.0 and 1.0"),
        ({"teacher": nn.Sequential([nn.Dense(2)])}, TypeError, "must be a Network, such as run.network"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        wb.Loss(**options)


def test_a_teacher_that_fails_is_named():
    with pytest.raises(ValueError, match="teacher: the module's forward raised"):
        experiment("classes", loss=wb.Loss(teacher=wb.interop.TorchModel(torch.nn.Linear(5, 3))))
    broken = tasks.layers(3).build((6,))
    broken.params["dense_2"][wb.Buffer.BIAS][0] = np.nan
    with pytest.raises(ValueError, match="teacher must give finite outputs"):
        trained("classes", loss=wb.Loss(teacher=broken))


def test_a_teacher_whose_parameters_are_frozen_is_still_seen_to_end_in_a_softmax():
    teachers = tasks.module(3, seed=1), tasks.module(3, "Softmax", seed=1).requires_grad_(False)
    runs = [trained("classes", loss=wb.Loss(teacher=wb.interop.TorchModel(it))) for it in teachers]
    np.testing.assert_allclose(runs[0].trace, runs[1].trace, rtol=1e-4)
