"""Render `report.html`, a single file that needs no network."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from ...verify import render
from ..conclude import describe_gain
from ..results import Results, label
from ..schedule import as_time
from . import charts
from .consequences import against_own, group_table
from .files import deployment_file
from .text import not_held, notes

_TEMPLATE = Path(__file__).with_name("report.html")


@dataclass(frozen=True)
class Page:
    """Another command's template may extend report.html, with values and charts of its own."""

    template: Path = _TEMPLATE
    values: Mapping[str, object] = field(default_factory=dict)
    figures: Mapping[str, Figure] = field(default_factory=dict)


PLAIN = Page()


def report_file(results: Results, page: Page = PLAIN) -> str:
    figures = {
        **page.figures,
        "speedup": charts.speedup_by_k(results),
        "acceptance": charts.acceptance_by_position(results),
        "latency": charts.throughput_against_latency(results),
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_TEMPLATE.parent, page.template.parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(page.template.name).render(
        **page.values,
        results=results,
        notes=list(notes(results)),
        against_own=list(against_own(results)),
        group_table=group_table(results),
        deployment=deployment_file(results),
        figures={name: json.loads(figure.to_json()) for name, figure in figures.items()},
        plotly=get_plotlyjs(),
        verify=render,
        label=label,
        not_held=not_held,
        describe_gain=describe_gain,
        as_time=as_time,
    )
