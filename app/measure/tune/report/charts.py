"""The report's charts, as Plotly figures."""

import html
from collections.abc import Sequence

from plotly import graph_objects as go
from plotly.subplots import make_subplots

from ..results import BASELINE, K, Point, Results, label

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_GREY = "#555555"
_COLUMNS = 3


def speedup_by_k(results: Results) -> go.Figure:
    levels = list(results.settings.levels)
    columns = min(_COLUMNS, len(levels))
    rows = -(-len(levels) // columns)
    titles = [f"{results.settings.level_name.capitalize()} {level:g}" for level in levels]
    figure = make_subplots(
        rows, columns, shared_yaxes="all", subplot_titles=titles, horizontal_spacing=0.03
    )
    fixed = sorted(
        {p.tokens for p in results.points if p.tokens != "auto" and p.stage != "baseline"}
    )
    # `auto` has a place of its own, to the right of the numbers.
    places: dict[K, float] = {k: k for k in fixed} | {"auto": max(fixed, default=0) * 1.2 + 1}
    for number, level in enumerate(levels):
        cell = {"row": number // columns + 1, "col": number % columns + 1}
        for name, colour in _colours(results).items():
            own = [p for p in results.points if (p.candidate, p.level) == (name, level)]
            swept = [p for p in own if p.stage == "sweep"]
            groups = (
                ([p for p in swept if p.tokens != "auto"], "circle"),
                ([p for p in swept if p.tokens == "auto"], "diamond"),
                ([p for p in own if p.stage == "confirm"], "star"),
            )
            for points, symbol in (group for group in groups if group[0]):
                trace = _speedups(points, places, colour, symbol)
                trace.showlegend = not any(t.legendgroup == trace.legendgroup for t in figure.data)
                figure.add_trace(trace, **cell)
    figure.add_hline(y=1, line={"color": _GREY, "dash": "dash", "width": 1})
    figure.update_xaxes(title="K", tickvals=list(places.values()), ticktext=list(map(str, places)))
    figure.update_yaxes(title="Speed-up over the baseline", col=1)
    return styled(figure, 110 + 270 * rows)


def acceptance_by_position(results: Results) -> go.Figure:
    """A row for each candidate and level. A larger K comes later, and replaces a smaller one."""
    rows: dict[str, Sequence[float | None]] = {}
    for point in results.points:
        if point.stage == "sweep" and point.tokens not in (0, "auto") and point.repeats:
            name = f"{_text(point.candidate)}, {_load(point)}"
            rows[name] = point.acceptance_by_position
    width = max(map(len, rows.values()), default=0)
    heat = go.Heatmap(
        z=[[*row, *[None] * (width - len(row))] for row in rows.values()],
        x=list(range(1, width + 1)),
        y=list(rows),
        zmin=0,
        zmax=1,
        colorscale="Blues",
        colorbar={"tickformat": ".0%", "thickness": 12},
        texttemplate="%{z:.0%}",
        hovertemplate="%{y}, position %{x}: %{z:.1%}<extra></extra>",
        hoverongaps=False,
        xgap=2,
        ygap=2,
    )
    figure = go.Figure(heat)
    figure.update_xaxes(title="Position in the draft", dtick=1, showgrid=False)
    figure.update_yaxes(autorange="reversed", showgrid=False)
    return styled(figure, 130 + 30 * len(rows))


def throughput_against_latency(results: Results) -> go.Figure:
    """A line for each setting, through its levels."""
    figure, limit, chosen = go.Figure(), results.settings.latency_limit_ms, results.recommendation
    colours = _colours(results) | {BASELINE: _GREY}
    lines: dict[tuple[str, K], dict[float, Point]] = {}
    # The points of the winner's fresh start come after those of its sweep, and replace them.
    for point in (point for point in results.points if point.repeats):
        lines.setdefault((point.candidate, point.tokens), {})[point.level] = point
    for (name, tokens), by_level in lines.items():
        points = [by_level[level] for level in sorted(by_level)]
        bold = name == BASELINE or (chosen and (name, tokens) == (chosen.candidate, chosen.tokens))
        trace = go.Scatter(
            x=[p.figures.token_ms_p95 if limit else p.figures.token_ms for p in points],
            y=[p.figures.tokens_per_second for p in points],
            name=_text(label(name, tokens)),
            mode="lines+markers+text",
            text=[f"{p.level:g}" for p in points] if bold else [f"K={tokens}"],
            textfont={"size": 13 if bold else 10},
            textposition="top left",
            line={"color": colours[name], "width": 3 if bold else 1},
            opacity=1 if bold else 0.45,
            hovertext=list(map(_hover, points)),
            hoverinfo="text",
        )
        figure.add_trace(trace)
    if limit:
        figure.add_vline(x=limit, line={"color": _GREY, "dash": "dash", "width": 1})
    figure.update_xaxes(title=f"{'p95' if limit else 'Median'} TPOT (ms)")
    figure.update_yaxes(title="Output tokens/s", rangemode="tozero")
    return styled(figure, 430).update_layout(legend={"orientation": "v", "y": 1, "yanchor": "top"})


def _speedups(
    points: Sequence[Point], places: dict[K, float], colour: str, symbol: str
) -> go.Scatter:
    return go.Scatter(
        x=[places[p.tokens] for p in points],
        y=[p.speedup.value for p in points],
        error_y={
            "array": [p.speedup.high and p.speedup.high - p.speedup.value for p in points],
            "arrayminus": [p.speedup.low and p.speedup.value - p.speedup.low for p in points],
            "thickness": 1,
            "width": 2,
        },
        name=_text(points[0].candidate),
        legendgroup=_text(points[0].candidate),
        mode="lines+markers",
        line={"color": colour},
        marker={
            "symbol": [symbol if p.repeats else "circle-open" for p in points],
            "size": 15 if symbol == "star" else 8,
        },
        hovertext=list(map(_hover, points)),
        hoverinfo="text",
    )


def _hover(point: Point) -> str:
    figures, runs = point.figures, f"runs: {point.repeats}" if point.repeats else "predicted"
    return (
        f"{_text(label(point.candidate, point.tokens))}, {_load(point)}<br>"
        f"{point.speedup.value:.2f}\u00d7, {figures.tokens_per_second:.1f} tokens/s, "
        f"TPOT {figures.token_ms:.1f} ms ({runs})"
    )


def _load(point: Point) -> str:
    return f"{point.rate:.4g} requests/s" if point.rate else f"concurrency {point.concurrency}"


def _colours(results: Results) -> dict[str, str]:
    return {one.name: COLOURS[n % len(COLOURS)] for n, one in enumerate(results.candidates)}


def _text(words: str) -> str:
    """Plotly would read HTML tags in a label, links included."""
    return html.escape(words, quote=False)


def styled(figure: go.Figure, height: int) -> go.Figure:
    return figure.update_layout(
        template="plotly_white",
        height=height,
        margin={"l": 60, "r": 10, "t": 30, "b": 50},
        font={"family": "system-ui, sans-serif", "size": 13},
        legend={"orientation": "h", "y": 1.12, "yanchor": "bottom"},
    )
