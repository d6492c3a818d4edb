"""nbval runs the notebook, but never moves its controls."""

import re
from pathlib import Path

import matplotlib
import nbformat
import numpy as np
import pytest

from workbench import nn

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "07-convolutions-and-pooling.ipynb"


def explorer_code():
    """The notebook's imports, and the cells that lead up to the explorer's controls."""
    cells = nbformat.read(NOTEBOOK, 4).cells
    start = next(number for number, cell in enumerate(cells) if cell.source.startswith("## Pooling explorer"))
    end = next(number for number, cell in enumerate(cells) if "widgets.HBox" in cell.source)
    return [cell.source for cell in [*cells[:2], *cells[start : end + 1]] if cell.cell_type == "code"]


@pytest.fixture(scope="module")
def explorer():
    matplotlib.use("agg")
    names = {}
    exec("\n".join(explorer_code()), names)
    return names


def test_windows_are_those_of_the_layer(explorer):
    dilated = explorer["windows"](nn.MaxPool(2, stride=1, dilation=2), (4,))
    assert dilated.astype(int).tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    adaptive = explorer["windows"](nn.AdaptiveAvgPool(2), (3, 3))
    assert np.argwhere(adaptive[1]).tolist() == [[0, 1], [0, 2], [1, 1], [1, 2]]


@pytest.mark.slow
def test_every_control_redraws_and_a_refusal_is_shown(explorer):
    controls, picture, message = explorer["controls"], explorer["picture"], explorer["message"]
    controls["padding"].value = 2
    assert "at most half of kernel_size" in message.value
    assert picture.layout.visibility == "hidden"
    moves = [
        ("padding", 1),
        ("chosen", 15),
        ("size", 6),
        ("ceil_mode", True),
        ("dilation", 2),
        ("input", 1),
        ("stride", 1),
        ("kernel_size", 2),
        ("layer", "AvgPool"),
        ("count_include_pad", False),
        ("layer", "AdaptiveAvgPool"),
        ("output_size", 9),
    ]
    assert {name for name, _ in moves} == set(controls)
    for name, value in moves:
        before = picture.value
        controls[name].value = value
        assert ("refuses" in message.value, picture.value != before) == (False, True), name
    assert controls["chosen"].max == 8
    assert "nn.AdaptiveAvgPool(9)" in message.value


@pytest.mark.slow
def test_the_picture_is_repeatable_and_has_no_black_or_white_of_its_own(explorer):
    pool, x = nn.AvgPool(3, padding=1), explorer["numbers"]
    first, second = (explorer["as_html"](explorer["draw"](pool, x, 0)) for _ in range(2))
    assert first == second
    assert "fill: currentColor" in first
    assert not re.search(r"(fill|stroke): #(0[01]0[01]0[01]|ffffff)(?!; opacity: 0\b)", first)
