"""Runs a notebook's assertions after its last cell, in its kernel. They lie in `checks`, out of the reader's way."""

from collections import defaultdict
from pathlib import Path

import nbformat
import pytest
from nbval.plugin import IPyNbCell, IPyNbFile


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if isinstance(collector, IPyNbFile) and report.passed:
        path = Path(__file__).with_name("checks") / f"{collector.path.stem}.py"
        if path.is_file():  # A notebook that someone adds here needs none.
            cell = nbformat.v4.new_code_cell(path.read_text(encoding="utf-8"))
            options = {"cell_num": len(report.result), "cell": cell, "options": defaultdict(bool)}
            report.result.append(IPyNbCell.from_parent(collector, name="Checks", **options))
    return report
