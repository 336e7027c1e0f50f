"""report.html and sweep.svg: single files that need no network, and can reach none."""

import base64
import hashlib
from collections.abc import Collection
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import jinja2

from evaltune.errors import counted
from evaltune.events import Json
from evaltune.report import steps, sweep_table, verdict, wording
from evaltune.report.diffs import short_diff, word_diff
from evaltune.report.escapes import escaped
from evaltune.report.html import charts
from evaltune.report.knobs import knobs
from evaltune.report.outcomes import Confusion, case_gain
from evaltune.report.record import Record
from evaltune.report.sweep_record import SweepRecord

_HERE = Path(__file__).parent


def render_html(record: Record) -> str:
    return render_page(
        "report",
        record=record,
        summary=record.summary,
        knobs=knobs(record),
        fixed=record.fixed,
        broken=record.broken,
        confusion=Confusion.of(record.pairs),
        step_costs=steps.step_costs(record.spending),
        case_steps=steps.case_steps(record.stepped_cases, record.lead),
    )


def render_page(name: str, images: str = "", **values: object) -> str:
    """`images` are the sources that the page may load pictures from. A page may have a script and styles of its own."""
    style, script = _read("report.css", f"{name}.css"), _read(f"{name}.js")
    policy = (
        f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}; "
        f"img-src {f'data: {images}'.strip()}; base-uri 'none'; form-action 'none'"
    )
    return _environment().get_template(f"{name}.html.j2").render(style=style, script=script, policy=policy, **values)


def render_sweep_html(record: SweepRecord, linked: Collection[str]) -> str:
    """`linked` are the ids of the runs that have a report."""
    return render_page("sweep", record=record, summary=record.summary, linked=linked, table=sweep_table)


def render_sweep_svg(summary: Json) -> str:
    return _environment().get_template("sweep.svg.j2").render(sweep=summary["sweep"], plot=charts.sweep_plot(summary))


@cache
def _environment() -> jinja2.Environment:
    """Kept, because compiling the templates takes longer than filling them."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        finalize=lambda value: escaped(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "points": lambda share: wording.points(share).replace("-", "−"),
        "dollars": wording.dollars,
        "clipped": wording.clipped,
        "abridged": wording.abridged,
        "step_of": wording.step_of,
        "shown": wording.shown_value,
        "count": "{:,}".format,
        "counted": counted,
        "score": lambda value: "–" if value is None else f"{value:.3f}",
        "share": lambda value: "–" if value is None else f"{value:.0%}",
        "moment": lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC",
    }
    environment.globals |= {
        "charts": charts,
        "wording": wording,
        "case_costs": verdict.case_costs,
        "suspects_sentence": verdict.suspects_sentence,
        "word_diff": word_diff,
        "short_diff": short_diff,
        "case_gain": case_gain,
        "steps": steps,
    }
    return environment


def _read(*names: str) -> str:
    paths = (_HERE / name for name in dict.fromkeys(names))
    return "".join(path.read_text(encoding="utf-8") for path in paths if path.exists())


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
