"""Dependencies that are optional, or too slow to import before they are needed."""

import importlib
import importlib.metadata
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
else:

    class _Pandas:
        def __getattr__(self, name):
            return getattr(importlib.import_module("pandas"), name)

    pd = _Pandas()

__all__ = ["pd", "require", "running_shell"]

_CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def require(module: str, extra: str) -> Any:
    """Import a module that an extra brings, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        packages = " ".join(f'"{package}"' for package in _packages(extra) or [module.partition(".")[0]])
        advice = f"To install it, run: {_installer()} {packages}"
        if extra == "torch":  # On Linux the usual build brings 3 GB of GPU libraries.
            advice = f"To install its CPU build, run: {_installer()} {packages} --index-url {_CPU_TORCH_INDEX}"
        raise ImportError(f"this needs {module}, which could not be imported ({error}). {advice}") from error


def _packages(extra: str) -> list[str]:
    """The requirements of the extra. Its own name would do only for an installer that can find this package again."""
    from packaging.requirements import Requirement

    declared = (
        distribution.requires or [] for distribution in importlib.metadata.distributions(name="pruning-workbench")
    )
    packages = []
    for requirement in map(Requirement, next(declared, [])):
        marker = requirement.marker
        requirement.marker = None
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            packages.append(str(requirement))
    return packages


def _installer() -> str:
    """A command that installs into this very Python, which need not be the one on the shell's path."""
    in_ipython = running_shell() is not None
    if not any(importlib.metadata.distributions(name="pip")):  # as in the environments that uv makes
        return f'{"!" * in_ipython}uv pip install --python "{sys.executable}"'
    return "%pip install" if in_ipython else f'"{sys.executable}" -m pip install'


def running_shell() -> Any:
    """IPython's shell, if this process runs one."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None
