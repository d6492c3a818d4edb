import sys
import types

import pytest

import workbench as wb
from tests.views.tuner.helpers import Gate, small_experiment


@pytest.fixture
def experiment():
    return small_experiment()


@pytest.fixture
def make_tuner():
    """Makes Tuners that train only when told to, unless asked otherwise, and closes them after the test."""
    tuners = []

    def make(experiment, *, train_on_change=False, **options):
        tuners.append(wb.Tuner(experiment, **options))
        tuners[-1].controls["train_on_change"].value = train_on_change
        tuners[-1]._panel.fold.toggle.value = True
        return tuners[-1]

    yield make
    for tuner in tuners:
        tuner.close()


@pytest.fixture
def tuner(make_tuner, experiment):
    return make_tuner(experiment)


@pytest.fixture
def gate(make_tuner):
    """Depends on `make_tuner` so that it opens before the Tuners are closed."""
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def colab(monkeypatch):
    """Stands in for Colab's module, and records whether its custom widget manager was enabled."""
    module, calls = types.ModuleType("google.colab"), []
    module.output = types.SimpleNamespace(enable_custom_widget_manager=lambda: calls.append("enabled"))
    monkeypatch.setitem(sys.modules, "google.colab", module)
    return calls
