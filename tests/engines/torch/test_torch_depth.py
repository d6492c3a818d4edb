"""`prune` runs each layer of a deep module a few times, and gives what runs from the input would."""

import gc
import threading
import warnings
from collections import Counter

import numpy as np
import pytest

import workbench as wb

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:(Layer .* floor|Cut without repair)")
X = np.random.default_rng(0).normal(size=(100, 6, 4)).astype(np.float32)
CALLS = Counter()


class Counted(nn.Tanh):
    def forward(self, x):
        CALLS["samples"] += len(x)
        return super().forward(x)


class Residual(nn.Module):
    """It keeps a value on itself, works in place, and runs its layers in another order than it lists them."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.conv = nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x):
        self.skip = x
        return self.norm(self.conv(x)).relu_().add_(self.skip)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 6, batch_first=True)

    def forward(self, x):
        return x + self.gru(x)[0]


BLOCKS = {
    "residual": Residual,
    "attention": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "recurrent": Recurrent,
}


def pruned(block, depth, **options):
    torch.manual_seed(0)
    layers = [it for _ in range(depth) for it in (BLOCKS[block](), Counted())]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 3))
    CALLS.clear()
    return wb.prune(wb.interop.TorchModel(module), 0.5, data=X, **options).state_dict(), CALLS["samples"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "criterion"),
    [("residual", "magnitude"), ("residual", "wanda"), ("recurrent", "magnitude"), ("attention", "obs")],
)
def test_the_work_is_linear_and_the_result_that_of_runs_from_the_input(monkeypatch, block, criterion):
    threads = threading.active_count()
    shallow, little = pruned(block, 6, criterion=criterion)
    with warnings.catch_warnings(action="ignore"):  # So few samples may not repair so deep a model.
        _, much = pruned(block, 18, criterion=criterion)
    assert much < 3.5 * little
    gc.collect()
    assert threading.active_count() <= threads
    monkeypatch.setattr("workbench._engines.torch.refit.parts._MIN_LAYERS_TO_PAUSE", 1000)
    slow, more = pruned(block, 6, criterion=criterion)
    assert more > little
    torch.testing.assert_close(shallow, slow, rtol=1e-3, atol=1e-4)
