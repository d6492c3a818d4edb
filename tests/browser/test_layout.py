"""What a new user sees of the Tuner without scrolling: JupyterLab at 1280 x 720, with its file browser open."""

import pytest

from tests.browser.example import EXAMPLE
from tests.browser.screenshots import BUDGET, as_a_new_user
from tests.browser.test_front_ends import FAULTS, row

pytestmark = pytest.mark.slow

LONG_LABEL = "the one for the thermostat, revision B"
TWELVE_RUNS = f"""
experiment = experiment.replace(
    model=nn.Sequential([nn.Flatten(), nn.Dense(32), nn.ReLU(), nn.Dense(10)]),
    steps=wb.Steps(3, batch_size=128),
    pruning=wb.Pruning(wb.Cubic(40, 200, 0.9, frequency=10)),
)
tuner = wb.Tuner(experiment, budget={BUDGET})
tuner.controls["train_on_change"].value = False
for percent in range(85, 97):
    tuner.controls["final_sparsity"].value = percent / 100
    tuner.train()
    tuner.wait()
for entry in tuner._state.runs.entries[-5:]:
    tuner._state.toggle_pin(entry)  # A pinned run asks for a caption.
tuner.controls["train_on_change"].value = True
"""
# Whether the element lies within the notebook's visible area, with nothing on top of its upper and lower edges.
IS_IN_SIGHT = """element => {
    const area = element.closest('.jp-WindowedPanel-outer').getBoundingClientRect();
    const {left, right, top, bottom} = element.getBoundingClientRect();
    const isOnTop = y => element.contains(document.elementFromPoint((left + right) / 2, y));
    return left >= area.left && right <= area.right && top >= area.top && bottom <= area.bottom
        && isOnTop(top + 2) && isOnTop(bottom - 2);
}"""
# Playwright's bounding box would add a margin for the outline of a caption, which has the colour of the page.
TEXT_BOXES = "texts => texts.map(text => text.getBoundingClientRect().toJSON())"
ANSWER = (".wb-controls", ".wb-frontier", ".wb-device", ".wb-run.wb-dense", ".wb-run.wb-chosen")


def out_of_sight(panel):
    return [part for part in ANSWER if not panel.locator(part).evaluate(IS_IN_SIGHT)]


def overlap(one, other):
    sides = (("x", "width"), ("y", "height"))
    return all(min(one[at] + one[size], other[at] + other[size]) - max(one[at], other[at]) > 1 for at, size in sides)


def test_the_answer_to_a_drag_is_in_sight_however_many_runs_there_are(run_notebook):
    notebook = run_notebook(EXAMPLE + TWELVE_RUNS, "tuner")
    page, panel = notebook.page, notebook.page.locator(".wb-tuner")
    as_a_new_user(notebook)
    assert panel.bounding_box()["width"] < 860

    notebook.drag(panel.locator(".wb-sparsity .noUi-handle"), -60, steps=1)
    panel.locator(".wb-verdict", has_text="run 13").wait_for()
    notebook.settle()
    assert panel.locator(".wb-chosen input").input_value() == "run 13"
    assert out_of_sight(panel) == []

    # The oldest run is at the far end of the table, and the newest is when the table has scrolled to that end.
    for number, scrolled in ((1, 0), (13, 1000)):
        notebook.evaluate(f"tuner._state.choose(tuner._state.runs.entries[{number}])")
        panel.locator(".wb-verdict", has_text=f"run {number} ").wait_for()
        notebook.settle()
        panel.locator(".wb-scrolling-rows").evaluate("(rows, top) => rows.scrollTop = top", scrolled)
        assert out_of_sight(panel) == []

    panel.locator(".wb-chosen input").fill(LONG_LABEL)
    page.keyboard.press("Enter")
    panel.locator(".wb-verdict", has_text=f"{LONG_LABEL} is within the budget").wait_for()
    verdict, heading = (panel.locator(f".wb-verdict {part}").bounding_box() for part in ("b", ".wb-title"))
    assert verdict["x"] + verdict["width"] <= heading["x"] + heading["width"] + 1
    panel.locator(".wb-bits select").select_option("4 bits")
    panel.locator(".wb-flash_bytes-box input").fill("1")
    page.keyboard.press("Enter")
    panel.locator(".wb-verdict", has_text=f"{LONG_LABEL} is over the budget").wait_for()
    notebook.settle()
    assert "wb-long-label" in row(panel, LONG_LABEL).get_attribute("class")
    assert out_of_sight(panel) == []
    for part in (".wb-board", ".wb-fixed-rows", ".wb-chosen", ".wb-details"):
        assert panel.locator(part).evaluate(FAULTS) == []

    panel.locator(".wb-x-axis select").select_option("sparsity")
    panel.locator(".wb-frontier .tick", has_text="99%").wait_for()
    notebook.settle()
    captions = panel.locator(".wb-frontier text.label").evaluate_all(TEXT_BOXES)
    assert len(captions) >= 2
    assert not any(overlap(one, other) for index, one in enumerate(captions) for other in captions[:index])

    # The one mark that is larger than a dot is the ring, and the dot in its middle is the chosen run's.
    ring = max((dot.bounding_box() for dot in panel.locator(".wb-frontier .dot").all()), key=lambda box: box["width"])
    page.mouse.move(ring["x"] + ring["width"] / 2, ring["y"] + ring["height"] / 2, steps=3)
    tooltip = page.locator(".wb-dot-tip:visible").inner_text()
    assert tooltip.startswith(LONG_LABEL)
    assert f"accuracy: {notebook.evaluate('tuner.chosen.history.val_accuracy.iloc[-1]'):.2%}" in tooltip
    assert notebook.script_errors == []
