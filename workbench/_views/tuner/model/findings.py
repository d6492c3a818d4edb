"""What a Tuner has found, as plain HTML and a picture: for its cell in a saved notebook, and for a report.

The HTML has only the few tags that an export's sanitizer keeps, which `html_output` lists.
"""

import base64
import dataclasses
import html
import re
import time
from typing import NamedTuple

from workbench._device.budget import in_words
from workbench._device.target import target_in_words
from workbench._disk import PathLike, starting_with, write_atomically
from workbench._network.network import Network
from workbench._quant.bits import Bits
from workbench._runs.experiment import record_of, setup_of
from workbench._views.palette import OVER_COLOR
from workbench._views.tuner.model import columns
from workbench._views.tuner.model.fits import FIT_BUTTON, limits_text
from workbench._views.tuner.model.png_chart import WIDTH, png_chart
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.script import device_script, script, search_script
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.model.trade_off import Scene, path_of, scene_of

_REPORT_OPENING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>Runs of a Tuner</title>'
_CELL_STYLE = "padding: 3px 8px; border-bottom: 1px solid #999; vertical-align: top"
_TEXT_STYLE = f"{_CELL_STYLE}; text-align: left"
_NUMBER_STYLE = f"{_CELL_STYLE}; text-align: right; white-space: nowrap"


def chosen_script(state: TunerState) -> str:
    """The code for the chosen run; before there is one, for the controls' settings."""
    entry = state.runs.chosen
    if entry is None:
        return script(state.experiment)
    experiment = entry.run.experiment
    until_step = entry.run.step if entry.result is not None and entry.run.status == "stopped" else None
    code = None
    if entry.fit is not None and isinstance(experiment.model, Network):
        code = search_script(state.experiment, entry.fit.search, until_step=until_step)
    location = f"tuner.runs[{entry.label!r}].experiment" if entry.is_fitted else None
    code = code or script(experiment, until_step=until_step, location=location)
    if "flash_bytes" in entry.metrics:
        code += device_script(state.objective.target_for(experiment), _bits(state, entry), state.objective.budget)
    provenance = record_of(entry.run).provenance
    if provenance.rounds_differently:
        comment = "# Another release trained this run and rounded differently, so the result will differ a little."
        code = f"{comment}\n{code}"
    if (chosen := provenance.other_choice) is None:
        return code
    return f"# Another release chose this run's {chosen}s. These are its settings, but the result will differ.\n{code}"


def verdicts(state: TunerState) -> list[tuple[Entry, str, str]]:
    """Every verdict, with its run and the button that gave it: the chosen run's first, and then the newest."""
    entries = sorted(state.runs.entries, key=lambda entry: (entry is not state.runs.chosen, -entry.number))
    return [(entry, button, _as_of_now(state, entry, button)) for entry in entries for button in entry.verdicts]


def _as_of_now(state: TunerState, entry: Entry, button: str) -> str:
    """A verdict with the footprint that its run has now. It may be from a Tuner with another target or release."""
    if button == FIT_BUTTON and state.is_outdated(entry):
        return _outdated(state, entry)
    text = entry.verdicts[button]
    if "flash_bytes" in entry.metrics and _has_present_bits(state, entry, text):
        limits = state.objective.limits if button == FIT_BUTTON else {}
        takes = in_words(entry.metrics, limits, state.objective.target_for(entry.run.experiment))
        text = re.sub(r"(?<=\. It takes ).*", f"{takes}.", text)
    if button == FIT_BUTTON and entry.found_for is None:
        text += "\nAn earlier release found it, for C with other costs, so a new fit may find a better model."
    return text


def _has_present_bits(state: TunerState, entry: Entry, verdict: str) -> bool:
    """Whether a verdict's score is surely for the bits that its row has now. Any other must keep its own footprint."""
    return entry.is_fitted or (verdict.startswith("In int8 its ") and _bits(state, entry) == 8)


def _bits(state: TunerState, entry: Entry) -> Bits:
    return state.bits_for(entry) or dict.fromkeys(sorted(setup_of(entry.run.experiment).four_bit), 4) or 8


def _outdated(state: TunerState, entry: Entry) -> str:
    """What to show in place of the verdict of a fit to another budget."""
    assert entry.fit is not None
    then = f"a budget of {limits_text(entry.fit.limits)}" if entry.fit.limits else "an earlier budget"
    if entry.found_for is not None:
        then += f" on {target_in_words(entry.found_for)}"
    now = (
        "is within the present one, but may not be the best"
        if state.objective.fits(entry.metrics)
        else "is over the present one"
    )
    return f"It was found for {then}, and {now}. Fit the budget again."


def verdict_html(entry: Entry, button: str, text: str) -> str:
    return f"<b>{html.escape(entry.label)}, {html.escape(button)}:</b> {html.escape(text)}"


def runs_html(state: TunerState) -> str:
    """The facts that all runs share, the table and the verdicts."""
    parts = [_paragraph(f"<b>Runs of a Tuner.</b> {_facts(state)}")]
    if state.runs.entries:
        parts.append(_table(state))
    parts += [_paragraph(verdict_html(*verdict)) for verdict in verdicts(state)]
    if offer := state.offer:
        parts.append(_paragraph(html.escape(offer.text)))
    return "\n".join(parts)


def code_html(state: TunerState) -> str:
    chosen = state.runs.chosen
    subject = html.escape(chosen.label) if chosen else "the settings, which have not trained"
    code = f'<code style="background: none; padding: 0">{html.escape(chosen_script(state))}</code>'
    return f'{_paragraph(f"<b>Code for {subject}</b>")}<pre style="white-space: pre-wrap">{code}</pre>'


def _paragraph(lines: str) -> str:
    blocks = "".join(f"<div>{line}</div>" for line in lines.split("\n"))
    return f'<div style="margin: 0.8em 0">{blocks}</div>'


def _facts(state: TunerState) -> str:
    objective = state.objective
    facts = [f"Budget: {limits_text(objective.limits)}."] if objective.limits else []
    if objective.has_footprint:
        facts.append(
            f"Costs are on {target_in_words(objective.target)}{', with 4-bit weights' * (objective.bits == 4)}."
        )
    facts.append(f"{state.experiment.total_steps:,} steps a run. As of {time.strftime('%Y-%m-%d %H:%M')}.")
    return " ".join(facts)


def _table(state: TunerState) -> str:
    titles = [(title, _TEXT_STYLE) for title in ("label", "settings")]
    titles += [(title, _NUMBER_STYLE) for title in columns.headings(state.objective)]
    head = "".join(f'<td style="{style}"><b>{html.escape(title)}</b></td>' for title, style in titles)
    rows = []
    for entry in columns.sorted_entries(state, state.runs.entries):
        label = f"<b>{html.escape(entry.label)}</b>" if entry is state.runs.chosen else html.escape(entry.label)
        words = (
            f'<span style="color: {entry.color}">\N{BLACK CIRCLE}</span>&nbsp;{label}',
            columns.settings_html(state, entry),
        )
        row = [f'<td style="{_TEXT_STYLE}; min-width: 80px">{text}</td>' for text in words]
        for cell in columns.cells(state, entry):
            style = _NUMBER_STYLE + f"; color: {OVER_COLOR}" * cell.is_over
            text = _unbroken(cell.text)
            small = f'<div style="font-size: smaller">{_unbroken(cell.small)}</div>'
            row.append(f'<td style="{style}" title="{cell.exact}">{text}{small * bool(cell.small)}</td>')
        rows.append(f"<tr>{''.join(row)}</tr>")
    body = "\n".join(rows)
    return f'<table style="border-collapse: collapse; table-layout: auto"><tr>{head}</tr>\n{body}</table>'


def _unbroken(figure: str) -> str:
    """A figure that stays on one line with its unit, also in an export, which drops the styles."""
    return figure.replace(" ", "&nbsp;")


class Picture(NamedTuple):
    """The main chart as a PNG file in base64, with what it shows and what its marks mean."""

    encoded: str
    description: str
    legend: str


def chart_picture(state: TunerState) -> Picture | None:
    """The main chart, or None while no run has a dot in it."""
    scene = dataclasses.replace(scene_of(state), planned=None)
    if not scene.dots:
        return None
    chosen = state.runs.chosen
    path = (chosen, path_of(state, chosen, chosen.result.curves)) if chosen and chosen.result else None
    return Picture(
        base64.b64encode(png_chart(scene, path)).decode(), f"{scene.y.title} against {scene.x.title}", _legend(scene)
    )


def _legend(scene: Scene) -> str:
    sentences = {
        "The dashed line is the dense baseline.": scene.dense is not None,
        "The chosen run is in a square.": scene.chosen is not None,
        "Runs in a ring fit the budget.": any(dot.fits for dot in scene.dots),
        "A grey line leads from a fitted model to the dense score on its own samples.": bool(scene.gaps),
        "A triangle is a run beyond the axis.": any(dot.beyond for dot in scene.dots),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def heading_of(picture: Picture) -> str:
    """The HTML that goes above the chart."""
    return _paragraph(f"<b>Chart of {html.escape(picture.description)}.</b> {picture.legend}")


def write_report(state: TunerState, path: PathLike) -> None:
    with state.lock:
        chart = ""
        if picture := chart_picture(state):
            source = f"data:image/png;base64,{picture.encoded}"
            chart = (
                f'{heading_of(picture)}<img alt="{html.escape(picture.description)}" width="{WIDTH}" src="{source}">'
            )
        body = "\n".join([runs_html(state), chart, code_html(state)])
    style = "body { font: 14px/1.5 sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }"
    page = f"{_REPORT_OPENING}<style>{style}</style></head>\n<body>\n{body}\n</body></html>\n"
    write_atomically(path, page.encode(errors="replace"), starting_with("a report", _REPORT_OPENING.encode()))
