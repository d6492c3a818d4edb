"""Photographs the widgets in both themes and at two widths: `python -m tests.browser.screenshots FOLDER`.

It also writes tuner.png and tuner-dark.png, which are the pictures in docs/images.
"""

import sys
import tempfile
from pathlib import Path

from tests.browser.example import EXAMPLE
from tests.browser.lab import jupyter_lab

BUDGET = "wb.Budget(flash_bytes=32_000, ram_bytes=4000, milliseconds=2, target=wb.Target(mhz=64))"
SCENE = f"""
tuner = wb.Tuner(experiment, budget={BUDGET})
tries = [("cubic", 100, 0.9), ("one-shot", 300, 0.95), ("cubic", 100, 0.99), ("cubic", 100, 0.95)]
for schedule, start, sparsity in tries:
    tuner.controls["schedule"].value = schedule
    tuner.controls["final_sparsity"].value = sparsity
    tuner.controls["start_step"].value = start
    tuner.train()
    tuner.wait()
tuner
"""


def views(notebook):
    """Go through the themes and widths, giving a name for each."""
    for theme in ("Dark", "Light"):
        notebook.set_theme(theme)
        for width in (900, 1280):
            notebook.page.set_viewport_size({"width": width, "height": 2400})
            notebook.settle()
            yield f"{theme.lower()}-{width}"


def as_a_new_user(notebook):
    """Make the window 1280 x 720 with the file browser open, and scroll to the top of the Tuner's cell."""
    page = notebook.page
    page.set_viewport_size({"width": 1280, "height": 720})
    page.evaluate("window.jupyterapp.shell.expandLeft()")
    page.wait_for_selector(".wb-schedule .dot")
    notebook.settle()
    page.locator(".wb-tuner").evaluate("panel => panel.closest('.jp-Cell').scrollIntoView()")


def photograph_first_screen(notebook, path):
    """Photograph the Tuner down to the end of its table, at the width that a new user has."""
    as_a_new_user(notebook)
    notebook.page.set_viewport_size({"width": 1280, "height": 800})
    notebook.settle()
    panel, table = (notebook.page.locator(part).bounding_box() for part in (".wb-tuner", ".wb-runs"))
    notebook.page.screenshot(path=path, clip=panel | {"height": table["y"] + table["height"] + 4 - panel["y"]})


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, jupyter_lab(Path(scratch)) as lab:
        notebook = lab.open([EXAMPLE + SCENE.removesuffix("tuner\n"), "tuner", 'wb.Inspector(tuner.runs["run 4"])'])
        notebook.run_all()
        notebook.page.wait_for_selector(".wb-timeline .axislabel")
        for view in views(notebook):
            for index, name in enumerate(("tuner", "inspector")):
                notebook.page.locator(".wb-panel").nth(index).screenshot(path=folder / f"{name}-{view}.png")
        photograph_first_screen(notebook, folder / "tuner.png")
        notebook.set_theme("Dark")
        photograph_first_screen(notebook, folder / "tuner-dark.png")
        notebook.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
