"""The widgets under a real mouse and keyboard."""

import re

import pytest

from tests.browser import example
from tests.browser.example import HOUSES
from tests.browser.firefox import firefox
from tests.browser.screenshots import SCENE, views

EXAMPLE = example.EXAMPLE.replace("nn.Dense(300)", "nn.Dense(80)")  # It trains in a third of the time.
SCHEDULE = "tuner.experiment.pruning.schedule"

# What is wrong with the layout: text that is cut off, lies on other text, or sticks out of its chart or the panel.
FAULTS = """panel => {
    const box = e => {
        if (!e.getBBox || !e.getClientRects().length) return e.getBoundingClientRect();
        // Firefox pads the client rectangle of a chart's text.
        const {x, y, width, height} = e.getBBox();
        const onScreen = (x, y) => new DOMPoint(x, y).matrixTransform(e.getScreenCTM());
        const from = onScreen(x, y), to = onScreen(x + width, y + height);
        const left = Math.min(from.x, to.x), top = Math.min(from.y, to.y);
        return new DOMRect(left, top, Math.abs(to.x - from.x), Math.abs(to.y - from.y));
    };
    const faults = [], seen = e => box(e).width > 0 && box(e).height > 0;
    const within = (a, b) => a.left > b.left - 1 && a.right < b.right + 1
        && a.top > b.top - 1 && a.bottom < b.bottom + 1;
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
    const parts = [...panel.querySelectorAll(
        '.axis text, .wb-title, button, input, select, .widget-label, .widget-readout, .wb-cells > span, td, th'
    )].filter(seen);
    parts.forEach((part, index) => {
        const name = part.textContent || part.className;
        if (!within(box(part), box(part.closest('.bqplot') ?? panel))) faults.push(`sticks out: ${name}`);
        if (part instanceof HTMLElement && part.scrollWidth > part.clientWidth + 1) faults.push(`cut off: ${name}`);
        for (const other of parts.slice(index + 1))
            if (!part.contains(other) && overlap(box(part), box(other))) faults.push(`${name} on ${other.textContent}`);
    });
    return faults;
}"""


pytestmark = pytest.mark.slow


def row(panel, label):
    """The table's row with this label, once it is there."""
    finder = "(p, l) => [...p.querySelectorAll('.wb-run')].findIndex(row => row.querySelector('input')?.value == l)"
    panel.page.wait_for_function(f"([p, l]) => ({finder})(p, l) >= 0", arg=[panel.element_handle(), label])
    return panel.locator(".wb-run").nth(panel.evaluate(finder, label))


def wait_for_result(panel, settings):
    panel.locator(".wb-run.wb-chosen", has_text=settings).filter(has_text=" pt").wait_for()


def test_slide_drag_pin_restore_and_rename(run_notebook):
    notebook = run_notebook(EXAMPLE, "tuner = wb.Tuner(experiment)\ntuner")
    panel = notebook.page.locator(".wb-tuner")

    panel.locator(".wb-sparsity .noUi-handle").press("ArrowRight")
    wait_for_result(panel, "cubic to 95.1%")
    notebook.settle()
    accuracy = notebook.evaluate("tuner.runs['run 1'].history['val_accuracy'].iloc[-1]")
    assert accuracy > 0.8
    assert f"{accuracy:.2%}" in row(panel, "run 1").inner_text()
    assert panel.locator(".wb-frontier .dot").count() == 3  # The chosen run has a ring.
    assert max(len(path.get_attribute("d") or "") for path in panel.locator(".wb-loss path.line").all()) > 1000

    final, start, end = panel.locator(".wb-schedule .dot").all()
    steps_a_pixel = 500 / (end.bounding_box()["x"] - start.bounding_box()["x"])
    sparsity_a_pixel = 0.951 / (start.bounding_box()["y"] - end.bounding_box()["y"])
    for number, (handle, right, down) in enumerate([(start, 40, 0), (end, -40, 0), (final, 0, 15)], start=2):
        notebook.drag(handle, right, down)
        notebook.wait_until(f"'run {number}' in tuner.runs and tuner.runs['run {number}'].status == 'finished'")
    first, last, sparsity = notebook.evaluate(f"[(s := {SCHEDULE}).start_step, s.end_step, s.final_sparsity]")
    assert first == pytest.approx(100 + 40 * steps_a_pixel, abs=2 * steps_a_pixel)
    assert last == pytest.approx(600 - 40 * steps_a_pixel, abs=2 * steps_a_pixel)
    assert sparsity == pytest.approx(0.951 - 15 * sparsity_a_pixel, abs=2 * sparsity_a_pixel)
    wait_for_result(panel, f"cubic to {sparsity:.0%}")
    assert panel.locator(".wb-start_step-control .widget-readout").inner_text() == str(first)

    row(panel, "run 1").locator(".wb-pin").click()
    panel.locator(".wb-run.wb-pinned", has_text="95.1%").wait_for()
    row(panel, "run 1").locator(".wb-restore").click()
    panel.get_by_role("button", name="Code and files").click()
    panel.locator(".wb-code", has_text="wb.Cubic(100, 600, 0.951, frequency=10)").wait_for()
    assert panel.locator(".wb-sparsity input").input_value() == "95.1"
    assert notebook.evaluate(f"repr({SCHEDULE})") == "Cubic(100, 600, 0.951, frequency=10)"

    label = "<b id=markup>$x$</b>"
    row(panel, "run 1").locator("input").fill(label)
    notebook.page.keyboard.press("Enter")
    panel.get_by_text(f"Code for {label}").wait_for()
    assert notebook.page.locator("#markup").count() == 0

    cross = row(panel, "run 3").locator(".wb-remove")
    cross.click()
    notebook.wait_until("'run 3' not in tuner.runs")
    panel.get_by_role("button", name="Undo").wait_for()
    notebook.page.mouse.down()  # The second half of a slow double click.
    notebook.page.mouse.up()
    assert notebook.evaluate("list(tuner.runs)") == ["dense", label, "run 2", "run 4"]
    panel.get_by_role("button", name="Undo").click()
    notebook.wait_until("'run 3' in tuner.runs")

    panel.locator(".wb-sparsity input").fill("95")
    notebook.page.keyboard.press("Enter")
    wait_for_result(panel, "cubic to 95%")
    assert notebook.evaluate("tuner.controls['final_sparsity'].value") == 0.95
    panel.get_by_label("train on change").uncheck()
    panel.get_by_role("button", name="More settings").click()
    panel.locator(".wb-initial_sparsity-control .widget-readout").fill("20")
    notebook.page.keyboard.press("Enter")
    notebook.wait_until(f"{SCHEDULE}.initial_sparsity == 0.2")
    assert notebook.script_errors == []


def test_a_regression_is_tuned_to_a_budget(run_notebook, lab):
    notebook = run_notebook(
        HOUSES, "tuner = wb.Tuner(experiment, budget=wb.Budget(flash_bytes=3000))\ntuner", height=2400
    )
    page, panel = notebook.page, notebook.page.locator(".wb-tuner")

    def click(name, then):
        panel.get_by_role("button", name=name).first.click()
        panel.get_by_text(then).first.wait_for()

    panel.get_by_text("Forecast for the sliders").wait_for()
    for typed in ("50", "0"):
        panel.locator(".wb-sparsity input").fill(typed)
        page.keyboard.press("Enter")
        panel.locator(".wb-status", has_text=f"sparsity {typed}.0%").filter(has_text="finished").wait_for()
    click("Find the best", "Raise the final sparsity")
    click("Fit the budget", "The best model that fits")
    click("Repeat on 5 seeds", "the dense baseline")
    click("Export C", re.compile("In int[48]( and int8)? its loss is"))  # The search chooses the bits.
    click("Save report", "Wrote tuner-report.html")
    assert (lab.folder / "tuner-report.html").exists()
    assert list(lab.folder.glob("*-c/model.c"))
    assert "accuracy" not in panel.locator(".wb-runs").inner_text()
    for width in (900, 1280):
        page.set_viewport_size({"width": width, "height": 2400})
        notebook.settle()
        assert panel.evaluate(FAULTS) == []
    ticks = panel.locator(".wb-frontier .tick text").all_text_contents()
    assert not any(tick.startswith(("-", "\N{MINUS SIGN}")) for tick in ticks)
    panel.locator(".wb-x-axis select").select_option("cycles")
    panel.get_by_text("cycles (log scale)").wait_for()
    row(panel, "run 1").locator("input").fill("half")
    page.keyboard.press("Enter")
    page.locator(".wb-findings", has_text="half").first.wait_for(state="attached")
    exported = notebook.export()
    assert [
        text for text in ("half", " its loss is", "The best model that fits", "houses.csv") if text not in exported
    ] == []

    # Running the cell again takes the panel of a search away, and so must stop it.
    panel.locator(".wb-sparsity input").fill("80")
    page.keyboard.press("Enter")
    notebook.start("old, studies.SEARCH_TRIALS = tuner, 100_000")
    notebook.wait_until(f"{SCHEDULE}.final_sparsity == 0.8")
    click("Find the best", "Trying 100000 schedules")
    notebook.run_all()
    notebook.wait_until("old is not tuner and not old._state.queue.busy")
    assert notebook.script_errors == []


def test_two_tuners_at_once_and_stop(run_notebook):
    notebook = run_notebook(
        EXAMPLE,
        "slow = wb.Tuner(experiment.replace(steps=wb.Steps(100_000)))\nslow",
        "quick = wb.Tuner(experiment)\nquick",
        height=2400,
    )
    slow, quick = (notebook.page.locator(".wb-tuner").nth(index) for index in range(2))
    slow.get_by_role("button", name="Train").first.click()
    slow.get_by_text("/100000").first.wait_for()
    quick.locator(".wb-schedule-control select").select_option("linear")
    wait_for_result(quick, "linear to 95%")
    assert notebook.evaluate("slow.runs['run 1'].status") == "running"

    slow.get_by_role("button", name="Stop").click()
    slow.locator(".wb-status", has_text="stopped at step").wait_for()
    assert notebook.evaluate("{label: run.status for label, run in slow.runs.items()}") == {"run 1": "stopped"}
    assert notebook.evaluate("type(slow.experiment.pruning.schedule).__name__") == "Cubic"
    assert notebook.script_errors == []


def test_nothing_is_clipped_or_overlaps_and_every_axis_is_named(run_notebook):
    notebook = run_notebook(EXAMPLE + SCENE, 'wb.Inspector(tuner.runs["run 4"])')
    page = notebook.page
    page.locator(".wb-layer-menu select").select_option("dense_3")
    page.get_by_text("of 1,000 weights alive").wait_for()
    for view in views(notebook):
        assert [panel.evaluate(FAULTS) for panel in page.locator(".wb-panel").all()] == [[], []], view
        names = page.locator(".axislabel").all_text_contents()
        assert len(names) == 2 * page.locator(".bqplot").count() == 10
        assert all(names)
        ticks = page.locator(".tick text").all_text_contents()
        assert ticks
        assert all(
            len(tick.strip("\N{MINUS SIGN}-%").replace(".", "").replace(",", "").strip("0")) <= 2 for tick in ticks
        )


def test_a_plot_is_a_picture_in_the_first_cell_of_a_fresh_kernel(run_notebook):
    notebook = run_notebook(EXAMPLE + "experiment.run().plot()")
    picture = notebook.page.locator(".jp-OutputArea img")
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 400
    notebook.page.locator(".jp-OutputArea", has_text="Finished").filter(has_text="10/10").wait_for()


@pytest.mark.parametrize(
    "start",
    [
        "work = endless.run(background=True)",
        "work = wb.sweep(endless, {'dense': None}, background=True)",
        "work = wb.Tuner(endless)\nwork.train()\ndisplay(work)",
    ],
    ids=["run", "sweep", "Tuner"],
)
def test_a_panel_says_that_interrupt_is_the_way_while_a_cell_waits(run_notebook, start):
    notebook = run_notebook(EXAMPLE, f"endless = experiment.replace(steps=wb.Steps(100_000))\n{start}")
    page = notebook.page
    stop = page.locator(".jp-OutputArea").get_by_role("button", name="Stop", disabled=False)
    stop.wait_for()
    notebook.start("work.wait()\nwaited = True")
    hint = page.locator(".jp-OutputArea").get_by_text("Interrupt the kernel to stop")
    hint.wait_for()
    stop.wait_for(state="detached")
    notebook.command("notebook:interrupt-kernel")
    hint.wait_for(state="detached")
    assert notebook.evaluate("wb.interrupted() is not None and 'waited' not in globals()")


def test_notebook_7_in_firefox(lab, tmp_path):
    pytest.importorskip("notebook")
    with firefox(tmp_path) as browser:
        browser.open(lab.in_notebook_7([EXAMPLE + "tuner = wb.Tuner(experiment)\ntuner"]))
        browser.run_all()
        browser.type_into(".wb-sparsity input", "90")
        browser.wait_for(".wb-run.wb-chosen", "cubic to 90%.* pt")
        browser.settle()
        assert browser.evaluate(f"({FAULTS})(document.querySelector('.wb-panel'))") == []
        assert browser.evaluate("document.querySelectorAll('.wb-frontier .dot').length") == 3
        browser.click(".wb-run.wb-chosen .wb-remove")
        browser.wait_for(".wb-status", "^dense")
        browser.click(".wb-undo")
        browser.wait_for(".wb-findings", "Code for run 1")
        assert browser.evaluate("[...document.querySelectorAll('.wb-findings')].map(it => it.offsetHeight)") == [0, 0]
        browser.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
