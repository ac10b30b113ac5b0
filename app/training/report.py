"""Describe a training run, for the terminal and for the HTML report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from plotly import graph_objects as go
from plotly.subplots import make_subplots

from ..measure.tune.conclude import describe_gain
from ..measure.tune.ranking import Ranking
from ..measure.tune.report.charts import COLOURS, styled
from ..measure.tune.report.page import Page
from ..measure.tune.results import BASELINE, Results, label
from .folder import Record
from .trainer.job import Evaluation

# Together AI reports gains for its custom drafters from either of these amounts of data.
_ENOUGH_TOKENS, _ENOUGH_EXAMPLES = 20_000_000, 10_000
_TOO_LONG, _KEYS_NAMED = "prompts over --max-length", 10


def describe_data(record: Record, warn: bool = True) -> Iterator[str]:
    training, held_out = record.training, record.held_out
    assert training is not None
    assert held_out is not None
    yield (
        f"Examples: {training.examples:,} to train on, with {training.answer_tokens:,} tokens of "
        f"answers, and {held_out.examples:,} held out. "
        f"Answers: {record.recorded:,} recorded, {record.generated:,} generated."
    )
    left_out = record.left_out | {_TOO_LONG: record.too_long}
    by_key = record.left_out_by_key | {_TOO_LONG: record.too_long_by_key}
    reasons = [f"{why} ({n:,}{_whose(by_key.get(why))})" for why, n in left_out.items() if n]
    if reasons:
        yield f"Left out: {', '.join(reasons)}."
    names = {*record.trained_by_key, *(name for keys in by_key.values() for name in keys)}
    if missing := sorted(name for name in names if not record.trained_by_key.get(name)):
        yield f"Warning: it trains on no request of these keys: {_listed(missing)}."
    if record.cut:
        yield f"Answers that are cut at --max-length: {record.cut:,}."
    if warn and training.tokens < _ENOUGH_TOKENS and training.examples < _ENOUGH_EXAMPLES:
        yield (
            f"Warning: this is little data. Published gains begin at about {_ENOUGH_EXAMPLES:,} "
            f"requests, or {_ENOUGH_TOKENS // 10**6} million tokens."
        )


def _whose(counts: Mapping[str, int] | None) -> str:
    most = Counter(counts).most_common()
    return f": {_listed([f'{count:,} of {name}' for name, count in most])}" if most else ""


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _KEYS_NAMED
    return ", ".join(items[:_KEYS_NAMED]) + f", and {more:,} more keys" * (more > 0)


def describe_point(point: Evaluation) -> str:
    shares = ", ".join(f"{share:.0%}" for share in point.acceptance)
    return (
        f"Step {point.step:,}, epoch {point.epochs:.1f}: held-out loss {point.loss:.3f}, "
        f"acceptance by position {shares}"
    )


def describe_learning(record: Record) -> str:
    progress = record.progress
    first, best = progress.curve[0], progress.best
    on = f"On {progress.evaluated_examples:,} held-out answers, at K={len(best.acceptance)}"
    if best is first:
        return (
            f"{on}, training did not raise the acceptance length of {first.acceptance_length:.2f}, "
            "so the checkpoint has the weights that it began with."
        )
    return (
        f"{on}, the acceptance length rose from {first.acceptance_length:.2f} to "
        f"{best.acceptance_length:.2f}, at step {best.step:,} of {progress.step:,}."
    )


def describe_comparison(results: Results, checkpoint: Path) -> Iterator[str]:
    """Compare the new drafter with each other candidate, both at their best K."""
    ranking = Ranking.of(results)
    best = sorted(ranking.best_per_candidate(), key=lambda pair: pair[1].score)
    by_drafter = {
        (one.deployment.drafter.method, one.deployment.drafter.model): setting
        for one, setting in best
    }
    own = next((key for key in by_drafter if key[1] == str(checkpoint)), None)
    if own is None:
        return
    new = by_drafter.pop(own)
    rivals = {label(one.candidate, one.tokens): one for one in by_drafter.values()}
    for name, rival in ({label(BASELINE): ranking.baseline} | rivals).items():
        if rival:
            gain = describe_gain(ranking.gain(new, rival))
            yield f"{label(new.candidate, new.tokens)} against {name}: {gain}."


def page(record: Record, results: Results, checkpoint: Path) -> Page:
    notes = [describe_learning(record), *describe_comparison(results, checkpoint)]
    values = {"record": record, "training_notes": [*notes, *describe_data(record)]}
    figures = {"learning": _learning_curve(record.progress.curve)}
    return Page(Path(__file__).with_name("training.html"), values, figures)


def _learning_curve(curve: list[Evaluation]) -> go.Figure:
    figure = make_subplots(1, 2, subplot_titles=["Held-out acceptance", "Loss"])
    steps = [point.step for point in curve]
    for place, shares in enumerate(zip(*(point.acceptance for point in curve), strict=True)):
        line = {"color": COLOURS[place % len(COLOURS)]}
        figure.add_trace(
            go.Scatter(x=steps, y=shares, name=f"position {place + 1}", line=line), 1, 1
        )
    for name, losses, dash in (
        ("held-out loss", [point.loss for point in curve], "solid"),
        ("training loss", [point.training_loss for point in curve], "dot"),
    ):
        line = {"color": "#555555", "dash": dash}
        figure.add_trace(go.Scatter(x=steps, y=losses, name=name, line=line), 1, 2)
    figure.update_xaxes(title="Step").update_yaxes(rangemode="tozero")
    return styled(figure.update_yaxes(tickformat=".0%", col=1), 400)
