"""Photographs the widgets in both themes and at two widths: `python -m tests.browser.screenshots FOLDER`.

docs/images/tuner.png is tuner-light-1280.png.
"""

import sys
import tempfile
from pathlib import Path

from tests.browser.example import EXAMPLE
from tests.browser.lab import jupyter_lab

SCENE = """
tuner = wb.Tuner(experiment)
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
            notebook.page.wait_for_timeout(1000)  # The charts resize a moment after the page.
            yield f"{theme.lower()}-{width}"


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, jupyter_lab(Path(scratch)) as lab:
        notebook = lab.open([EXAMPLE + SCENE, 'wb.Inspector(tuner.runs["run 4"])'])
        notebook.run_all()
        notebook.page.wait_for_selector(".wb-timeline .axislabel")
        for view in views(notebook):
            for index, name in enumerate(("tuner", "inspector")):
                notebook.page.locator(".wb-panel").nth(index).screenshot(path=folder / f"{name}-{view}.png")
        notebook.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
