"""`report.html`: one file, which needs no network."""

import json
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from ...verify import render
from ..conclude import describe_gain
from ..results import Results, label
from ..schedule import as_time
from . import charts
from .outputs import deployment_file, not_held, notes


def report_file(results: Results) -> str:
    figures = {
        "speedup": charts.speedup_by_k(results),
        "acceptance": charts.acceptance_by_position(results),
        "latency": charts.throughput_against_latency(results),
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("report.html").render(
        results=results,
        notes=list(notes(results)),
        deployment=deployment_file(results),
        figures={name: json.loads(figure.to_json()) for name, figure in figures.items()},
        plotly=get_plotlyjs(),
        verify=render,
        label=label,
        not_held=not_held,
        describe_gain=describe_gain,
        as_time=as_time,
    )
