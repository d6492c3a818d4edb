"""A run whose embeddings were cut by their raw sizes opens, but does not stand in for a new one."""

import numpy as np
import pytest

import workbench as wb
from workbench import optim
from workbench._files import container
from workbench._runs.experiment import record_of

torch = pytest.importorskip("torch")
X = np.random.default_rng(0).integers(20, size=(200, 4))


def swept(directory, allocation):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(20, 4), torch.nn.Flatten(), torch.nn.Linear(16, 2))
    model = wb.interop.TorchModel(module, input_dtype=torch.int64)
    data = wb.Dataset(X, X[:, 0] > 9)
    experiment = wb.Experiment(model, data, steps=wb.Steps(4, batch_size=16), optimizer=optim.AdamW(0.05))
    pruning = wb.Pruning(wb.OneShot(8, 0.3), allocation=allocation)
    (run,) = wb.sweep(experiment, {"cut": pruning}, seeds=1, directory=directory, progress=False).runs.values()
    return run


def as_an_earlier_release_saved_it(directory):
    (path,) = directory.iterdir()
    contents, arrays = container.read(path, "run")
    del contents["embedding_rule"]
    path.write_bytes(container.serialized("run", contents, arrays))
    return path


def test_a_folder_trains_it_again_once_and_keeps_its_file(tmp_path):
    experiment = swept(tmp_path, "global").experiment
    path = as_an_earlier_release_saved_it(tmp_path)
    wb.load_run(path).save(path)  # Without its module, nothing shows that it has embeddings.
    old = wb.load_run(path, experiment.data, model=experiment.model)
    assert old.branch(experiment.pruning, progress=False).reused_steps == 0
    with pytest.warns(UserWarning, match="cut by another release's rule, so that run was trained again"):
        swept(tmp_path, "global")
    assert record_of(swept(tmp_path, "global")).provenance.other_choice is None
    assert path.exists()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_run_that_the_rule_does_not_bear_on_is_reused(tmp_path):
    swept(tmp_path, "uniform")
    path = as_an_earlier_release_saved_it(tmp_path)
    swept(tmp_path, "uniform")
    assert list(tmp_path.iterdir()) == [path]
