"""Shows a widget together with ordinary outputs, which a notebook saves and which take the widget's place later."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import IPython.display

from workbench._views.widget_tools import mime_bundle

# A notebook that is opened without its kernel has no panel, and so no style sheet, but a trusted one runs this script.
# The HTML cannot hold the rules, because an export's sanitizer would print a style element as text.
_NOT_FOUND = ".jp-OutputArea-child:has(+ * > * > .wb-findings) > .jupyter-widgets:not(:has(*))"
_RULES = (
    f"{_NOT_FOUND} {{ font-size: 0 }} {_NOT_FOUND}::before "
    "{ content: 'These are the saved findings. Run this cell again to use the panel.'; font: bold 13px/2 sans-serif }"
)
_SCRIPT = f'document.head.insertAdjacentHTML("beforeend", "<style>{_RULES}</style>")'


class Output(NamedTuple):
    """One output of a cell: its content and its options, each by media type."""

    data: dict[str, Any]
    metadata: dict[str, Any]


def html_output(content: str) -> Output:
    """HTML that a live panel hides.

    It must read well with only `div`, `span`, `b`, `pre`, `code`, `table`, `tr` and `td`, and without `style`
    attributes. An export's sanitizer prints other tags as text, and drops the attributes.
    """
    return Output({"text/html": f'<div class="wb-findings mathjax_ignore tex2jax_ignore">{content}</div>'}, {})


class SavedOutput:
    """The outputs of one widget. Each has a name in its metadata, by which it can be found in a saved notebook."""

    def __init__(self) -> None:
        self._id = f"wb-{secrets.token_hex(8)}"
        self.outputs: list[Output] = []

    def display(self, widget: Any, text: str, findings: Sequence[Output]) -> None:
        """Show the widget, or `text` where there are no widgets, and then the findings.

        Those are one `html_output`, or two with a picture between them, which is what the style sheet hides.
        """
        parts = [Output(mime_bundle(widget, text), {}), *findings, Output({"application/javascript": _SCRIPT}, {})]
        self.outputs = [self._named(index, part) for index, part in enumerate(parts)]
        for index, (data, metadata) in enumerate(self.outputs):
            name = metadata["workbench"] if 1 <= index <= len(findings) else None
            IPython.display.display(data, raw=True, metadata=metadata, display_id=name)

    def update(self, findings: Sequence[Output]) -> list[Output]:
        """Replace the findings wherever they are shown, and return those that have changed."""
        changed = []
        for index, part in enumerate(findings, start=1):
            if (output := self._named(index, part)) != self.outputs[index]:
                self.outputs[index] = output
                changed.append(output)
                name = output.metadata["workbench"]
                IPython.display.update_display(output.data, raw=True, metadata=output.metadata, display_id=name)
        return changed

    def _named(self, index: int, output: Output) -> Output:
        return Output({"text/plain": ""} | output.data, output.metadata | {"workbench": f"{self._id}-{index}"})
