"""Small PyTorch modules for the signals of `tests.training.cases`, and what it means for their runs to be the same."""

import functools

import numpy as np
import pytest

import workbench as wb
from tests.optional import DEVICE
from tests.training import cases
from workbench import optim

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

CUBIC = wb.Cubic(4, 10, 0.7, frequency=3)
CHANNELS = wb.Pruning(wb.Cubic(4, 10, 0.5, frequency=3), pattern="channel")
signals = functools.cache(cases.signals)


def seeded(make, *arguments, seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make(*arguments, **options)


def placed(make, *arguments, **options):
    """A seeded module or tensor on the device under test."""
    return seeded(make, *arguments, **options).to(DEVICE)


class Convolving(nn.Module):
    """Both engines can run it."""

    def __init__(self, dropout=0.0, hidden=12):
        super().__init__()
        self.conv = nn.Conv1d(2, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm1d(8)
        self.up = nn.ConvTranspose1d(8, 4, 2, groups=2)
        self.hidden = nn.Linear(4 * 9, hidden)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, 3)

    def forward(self, x):
        x = self.up(torch.tanh(self.norm(self.conv(x))))
        return self.head(self.dropout(torch.tanh(self.hidden(x.flatten(1)))))


class Sequences(nn.Module):
    """It takes (batch, time, channels), and only PyTorch can run it."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.embed = nn.Linear(2, 8)
        self.places = nn.Parameter(torch.randn(8, 8) / 10)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.lstm = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True, dropout=dropout)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(self.block(self.embed(x) + self.places))[0].mean(1))


class Tied(nn.Module):
    """It takes tokens. Its head has the embedding's weights, and one layer is called twice."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 6)
        self.mix = nn.Linear(6, 6)
        self.head = nn.Linear(6, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.mix(torch.tanh(self.mix(self.embed(x).mean(1)))))


class Calling(nn.Module):
    """One linear layer on flat signals, and then `finish(outputs)`."""

    def __init__(self, finish, outputs=3):
        super().__init__()
        self.layer, self.finish = nn.Linear(16, outputs), finish

    def forward(self, x):
        return self.finish(self.layer(x.flatten(1)))


def tokens():
    x = np.random.default_rng(0).integers(0, 10, (120, 5))
    return wb.Dataset(x, x[:, 0])


def model_of(module, **options):
    return wb.interop.TorchModel(module, **{"channels_first": not isinstance(module, Sequences)} | options)


def experiment(module, data=None, **changes):
    """Three superbatches of five steps."""
    settings = {
        "steps": wb.Steps(3, batch_size=40, batches_per_superbatch=5),
        "optimizer": optim.AdamW(optim.Cosine(0.02)),
        "pruning": wb.Pruning(CUBIC),
    }
    model = model_of(module) if isinstance(module, nn.Module) else module
    return wb.Experiment(model, data or signals(), **settings | changes)


def trained(module, data=None, **changes):
    return experiment(module, data, **changes).run(progress=False)


def bits(module):
    return {name: tensor.cpu().numpy().tobytes() for name, tensor in module.state_dict().items()}


def result(run):
    return bits(run.module), run.history.drop(columns=cases.TIMES).to_numpy().tobytes(), run.trace.to_numpy().tobytes()


def zeros(module):
    return {name: (tensor == 0).tolist() for name, tensor in module.named_parameters() if tensor.dim() > 1}
