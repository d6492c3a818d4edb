"""What a Tuner has found, as plain HTML: for its cell in a saved notebook, and for a report.

A notebook from someone else is not trusted, and loses its style sheets and inline SVG. So this uses neither.
"""

import base64
import html
import re
import time

from workbench._device.budget import in_words
from workbench._device.target import target_in_words
from workbench._disk import PathLike, starting_with, write_atomically
from workbench._network.network import Network
from workbench._quant.bits import Bits
from workbench._runs.experiment import record_of, setup_of
from workbench._views.palette import OVER_COLOR
from workbench._views.tuner.model import columns
from workbench._views.tuner.model.fits import FIT_BUTTON, limits_text
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.script import device_script, script, search_script
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.model.svg_chart import WIDTH, svg_chart
from workbench._views.tuner.model.trade_off import path_of, scene_of

_REPORT_OPENING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>Runs of a Tuner</title>'
_CELL_STYLE = "padding: 3px 8px; border-bottom: 1px solid #ccc; vertical-align: top"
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


def findings(state: TunerState) -> str:
    experiment = state.experiment
    chosen = state.runs.chosen
    facts = f"{experiment.total_steps:,} steps a run. As of {time.strftime('%Y-%m-%d %H:%M')}."
    if "cycles" in state.objective.costs:
        facts = f"Costs are on {target_in_words(state.objective.target)}. {facts}"
    if limits := state.objective.limits:
        facts = f"Budget: {limits_text(limits)}. {facts}"
    parts = [f"<p><b>Runs of a Tuner.</b> {facts}</p>"]
    if state.runs.entries:
        parts += [_table(state), _chart(state)]
    paragraphs = [verdict_html(*verdict) for verdict in verdicts(state)]
    if offer := state.offer:
        paragraphs.append(html.escape(offer.text))
    parts += [f"<p>{text.replace(chr(10), '<br>')}</p>" for text in paragraphs]
    parts.append(
        f"<p><b>Code for {html.escape(chosen.label) if chosen else 'the settings, which have not trained'}</b></p>"
    )
    parts.append(f'<pre style="white-space: pre-wrap">{html.escape(chosen_script(state))}</pre>')
    return "\n".join(parts)


def _table(state: TunerState) -> str:
    titles = [(title, _TEXT_STYLE) for title in ("label", "settings")]
    titles += [(title, _NUMBER_STYLE) for title in columns.headings(state.objective)]
    head = "".join(f'<th style="{style}">{html.escape(title)}</th>' for title, style in titles)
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
            small = f"<br><small>{cell.small}</small>"
            row.append(f'<td style="{style}" title="{cell.exact}">{cell.text}{small * bool(cell.small)}</td>')
        rows.append(f"<tr>{''.join(row)}</tr>")
    body = "\n".join(rows)
    return f'<table style="border-collapse: collapse; table-layout: auto"><tr>{head}</tr>\n{body}</table>'


def _chart(state: TunerState) -> str:
    scene = scene_of(state)
    chosen = state.runs.chosen
    path = (chosen, path_of(state, chosen, chosen.result.curves)) if chosen and chosen.result else None
    encoded = base64.b64encode(svg_chart(scene, path).encode()).decode()
    description = html.escape(f"{scene.y.title} against {scene.x.title}")
    legend = "The dashed line is the dense baseline." + " Runs in a ring fit the budget." * bool(state.objective.limits)
    legend += " A grey line leads from a fitted model to the dense score on its own samples." * bool(scene.gaps)
    legend += " A triangle is a run beyond the axis." * any(dot.beyond for dot in scene.dots)
    image = f'<img alt="{description}" width="{WIDTH}" src="data:image/svg+xml;base64,{encoded}">'
    return f"<p>{image}<br><small>{legend}</small></p>"


def write_report(state: TunerState, path: PathLike) -> None:
    with state.lock:
        body = findings(state)
    style = "body { font: 14px/1.5 sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }"
    page = f"{_REPORT_OPENING}<style>{style}</style></head>\n<body>\n{body}\n</body></html>\n"
    write_atomically(path, page.encode(errors="replace"), starting_with("a report", _REPORT_OPENING.encode()))
