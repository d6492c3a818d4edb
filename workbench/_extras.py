"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module that an extra brings, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs {module}, which could not be imported ({error}). "
            f'In your checkout of pruning-workbench, run: pip install ".[{extra}]"'
        ) from error
