"""The example notebooks in JupyterLab: their links, and the pooling explorer."""

import nbformat
import pytest

from tests.ops.test_pooling_explorer import explorer_code
from workbench._bundled.examples import copy_notebooks

pytestmark = pytest.mark.slow


def test_a_click_on_a_link_opens_the_manual_as_a_formatted_page(lab, run_notebook):
    first, *_ = copy_notebooks(lab.folder)
    title = (lab.folder / "manual" / "widgets.md").read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
    notebook = run_notebook(nbformat.read(first, 4).cells[-1])
    notebook.page.get_by_role("link", name="the page on widgets").click()
    assert notebook.page.locator(".jp-MarkdownViewer h1").inner_text().startswith(title)
    notebook.command("application:close")
    notebook.page.wait_for_function("window.jupyterapp.shell.currentWidget?.sessionContext")


def test_the_pooling_explorer_fits_a_narrow_window_and_follows_the_theme(run_notebook):
    notebook = run_notebook(*explorer_code(), width=1000, height=720)
    notebook.page.evaluate("window.jupyterapp.shell.expandLeft()")
    picture = notebook.page.locator("svg.pooling-explorer")
    title = picture.get_by_text("Output", exact=True)
    try:
        notebook.set_theme("Dark")
        assert title.evaluate("text => getComputedStyle(text).fill").startswith(("rgb(255, 255", "rgba(255, 255"))
    finally:
        notebook.set_theme("Light")
    assert title.evaluate("text => getComputedStyle(text).fill").startswith(("rgb(0, 0, 0", "rgba(0, 0, 0"))

    box = notebook.page.locator(".jp-OutputArea-output", has=picture)
    controls = box.locator(".widget-vbox").bounding_box()
    drawing, area = picture.bounding_box(), box.bounding_box()
    assert controls["x"] + controls["width"] <= drawing["x"]
    assert drawing["x"] + drawing["width"] <= area["x"] + area["width"] < 1000
    assert drawing["width"] > 280
