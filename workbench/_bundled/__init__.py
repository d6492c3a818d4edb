"""Where the example data, the notebooks and the manual lie."""

from pathlib import Path
from typing import Literal


def bundled_folder(name: Literal["data", "notebooks"]) -> Path:
    """The folder of that name: in here when installed from a wheel, beside the package in a checkout."""
    here = Path(__file__).resolve().parent
    return here / name if (here / name).is_dir() else here.parent.parent / name
