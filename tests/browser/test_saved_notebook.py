"""What is left of the widgets after a reload of the page, a restart of the kernel and an export."""

import pytest

pytestmark = pytest.mark.slow

SMALL = """\
import workbench as wb
from workbench import nn, optim

experiment = wb.Experiment(
    nn.Sequential([nn.Dense(32), nn.ReLU(), nn.Dense(2)]),
    wb.datasets.breast_cancer(),
    steps=wb.Steps(10, batch_size=32),
    optimizer=optim.AdamW(1e-2),
    pruning=wb.Pruning(wb.Cubic(20, 80, 0.9, frequency=5)),
)
run = experiment.run()
"""
TUNER = "tuner = wb.Tuner(experiment)\ntuner"
CAPTURED = """\
import ipywidgets

with ipywidgets.Output():
    display(tuner)
print("Its own", "output")
"""
# A run is added while the page asks for the widgets' states, and so before it knows any of them.
TRAIN_DURING_THE_RELOAD = """
import ipywidgets

def train_first(original=ipywidgets.Widget.get_manager_state):
    ipywidgets.Widget.get_manager_state = staticmethod(original)
    tuner.controls["final_sparsity"].value = 0.7
    tuner.wait()
    return original()

ipywidgets.Widget.get_manager_state = staticmethod(train_first)
"""
NOTICE = "element => getComputedStyle(element, '::before').content"
WIDTH = "image => image.decode().then(() => image.width)"


def type_sparsity(page, percent):
    page.locator(".wb-sparsity input").fill(str(percent))
    page.keyboard.press("Enter")
    wait_for_saved_run(page, percent)


def wait_for_saved_run(page, percent):
    row = page.locator(".wb-findings tr", has_text=f"cubic to {percent}%").filter(has_text=" pt")
    row.wait_for(state="attached")


def assert_shows_the_findings(page):
    text = page.locator("body").inner_text()
    expected = [
        "vs dense",
        "cubic to 50%",
        "cubic to 70%",
        "Code for run 3",
        "wb.Cubic(20, 80, 0.6",
        "dense_2\t64",
        "10/10",
    ]
    assert [words for words in expected if words not in text] == []
    assert [mark for mark in ("<", "base64", "{") if mark in text] == []
    assert page.locator(".jp-RenderedImage img:visible").evaluate(WIDTH) == 640


def test_the_findings_outlast_a_reload_an_export_and_the_kernel(run_notebook, lab):
    notebook = run_notebook(SMALL, TUNER, "wb.Inspector(run)", CAPTURED, height=2400)
    page = notebook.page
    type_sparsity(page, 50)
    notebook.save()

    notebook.start(TRAIN_DURING_THE_RELOAD)
    notebook.wait_until("'train_first' in globals()")
    notebook.reload()
    page.locator(".wb-run.wb-chosen", has_text="cubic to 70%").wait_for()
    wait_for_saved_run(page, 70)
    type_sparsity(page, 60)
    assert page.get_by_text("Its own output").count() == 1
    page.locator(".wb-findings", has_text="Code for run 3").wait_for(state="attached")
    page.locator(".wb-inspector").wait_for()  # Its findings show until the reloaded page has drawn it.
    assert page.locator(":is(.wb-findings, .jp-RenderedImage img, .wb-reloaded):visible").count() == 0
    assert page.locator(".jupyter-widgets-error-widget").count() == 0
    assert notebook.script_errors == []
    with lab.showing(notebook.export()) as exported:
        assert_shows_the_findings(exported)

    notebook.restart()
    page.locator(".wb-findings").first.wait_for()
    assert_shows_the_findings(page)
    assert page.locator(".wb-panel > :visible").count() == 0
    assert ["Run this cell again" in it.evaluate(NOTICE) for it in page.locator(".wb-panel").all()] == [True, True]

    saved = notebook.save()
    notebook.reload()
    missing = page.locator(".jp-Cell", has_text="wb.Tuner").get_by_text("model not found")
    assert "Run this cell again" in missing.evaluate(NOTICE)
    assert_shows_the_findings(page)

    saved.cells[0].source = "# Changed, so that the notebook is no longer trusted."
    untrusted = lab.open(saved.cells, height=2400)
    untrusted.page.locator(".wb-findings").nth(2).wait_for()
    assert_shows_the_findings(untrusted.page)
    untrusted.close()


def test_a_reload_brings_back_a_panel_that_was_never_saved(run_notebook):
    notebook = run_notebook(SMALL, TUNER)
    page = notebook.page
    notebook.save()
    notebook.run_all()
    notebook.wait_until("not tuner.runs")
    type_sparsity(page, 50)
    notebook.reload()
    page.locator(".wb-run.wb-chosen", has_text="cubic to 50%").wait_for()
    assert page.locator(".wb-tuner").count() == 1
    assert "cubic to 50%" in notebook.save().cells[1].outputs[1].data["text/html"]

    notebook.shut_down()
    page.locator(".wb-findings", has_text="cubic to 50%").wait_for()
