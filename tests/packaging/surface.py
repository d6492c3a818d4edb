"""Every public name with its arguments. `python -m tests.packaging.surface` prints them, to record a release."""

import inspect
import json

import workbench as wb
from tests.training import cases


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [f"{it.kind.name} {it.name}" + ("" if it.default is it.empty else f"={it.default!r}") for it in parameters]


def _signature(value):
    is_ours = getattr(value, "__module__", "").startswith("workbench.") and not isinstance(value, wb.Buffer)
    is_called = is_ours and (inspect.isroutine(value) or inspect.isclass(value)) and value is not wb.Buffer
    return _arguments(value) if is_called and value is not wb.DivergedError else None


def _members(name, value):
    owner = value if inspect.isclass(value) else type(value)
    inherited = {member for base in owner.__mro__ if base.__module__ == "builtins" for member in dir(base)}
    own = [member for member in dir(value) if not member.startswith("_") and member not in inherited]
    return {f"{name}.{member}": _signature(getattr(owner, member, None)) for member in own}


def surface():
    found = {}
    for module in (wb, wb.nn, wb.optim, wb.datasets, wb.interop):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            found[name] = _signature(value)
            found |= _members(name, value) if inspect.isclass(value) else {}
    experiment = cases.experiment()
    run = experiment.run(progress=False, until_step=0)
    search = wb.search(experiment, trials=1, seeds=1, progress=False)
    results = [experiment, experiment.preview(), experiment.data, run, run.network, search, search.confirmation]
    for value in (*results, wb.datasets.breast_cancer().encoder):
        found |= _members(f"a {type(value).__name__}", value)
    return found


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(it)}" for name, it in surface().items()) + "\n}")
