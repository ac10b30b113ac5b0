"""Why a candidate does not beat no drafter, with the figures."""

from collections.abc import Iterator
from statistics import geometric_mean

from .comparison import NO_DRAFTER, Setting
from .conclude import describe_gain
from .objective import ByLevel
from .ranking import TIE_MARGIN, Ranking, ScoredSetting
from .results import Candidate, Results, label
from .sweep import counters_of, drafted_share

# Below these shares, that is named as the cause: of the steps with a draft, of tokens accepted.
_FEW_STEPS, _LOW_ACCEPTANCE = 0.3, 0.4
# A fall in the prefix cache's hit rate that is worth naming.
_FEWER_HITS = 0.05


def loss_notes(results: Results) -> Iterator[str]:
    ranking = Ranking.of(results)
    if (baseline := ranking.baseline) is None:
        return
    for candidate, best in ranking.best_per_candidate():
        if best.tokens and not ranking.beats(best, baseline):
            # A losing `auto` stops drafting, which hides the cause.
            fixed = (one for one in ranking.swept(candidate) if one.tokens != "auto")
            yield _explain(ranking, candidate, next(fixed, best), baseline)


def _explain(
    ranking: Ranking, candidate: Candidate, one: ScoredSetting, baseline: ScoredSetting
) -> str:
    counters = counters_of(ranking.results.runs_of(*one.setting))
    drafted, tokens = drafted_share(counters) or 0, counters.tokens_per_step or 1
    accepted = counters.acceptance_rate or 0
    cost = tokens * _ratio(one.figures, baseline.figures, "token_ms")
    first = _ratio(one.figures, baseline.figures, "first_token_ms")
    pays = tokens / cost > 1 + TIE_MARGIN
    loses = ranking.beats(baseline, one)

    if one.score > baseline.score + TIE_MARGIN:
        cause = "its gain is within the noise, which more --repeats would narrow"
    elif pays and ranking.objective.open_loop:
        cause = "it decodes faster, but holds no higher rate of those that were tried"
    elif pays:
        cause = f"it decodes faster, but the first token takes {first:.2f}\u00d7 as long"
    elif drafted < _FEW_STEPS:
        cause = "it drafts in few steps" if drafted else "it never drafts"
    elif accepted < _LOW_ACCEPTANCE:
        cause = "few of its draft tokens are accepted"
    else:
        cause = "its steps cost as much as they yield" if not loses else "its steps cost too much"
    gain = (
        "" if ranking.objective.open_loop else f", at {describe_gain(ranking.gain(one, baseline))}"
    )
    sentences = [
        f"{label(one.candidate, one.tokens)} {'loses' if loses else 'ties'}{gain}: {cause}."
    ]
    if drafted:
        sentences.append(
            f"{drafted:.1%} of steps had a draft, and {accepted:.0%} of the draft tokens were "
            "accepted."
        )
    sentences.append(
        f"A step gave {tokens:.2f} tokens, and took {cost:.2f}\u00d7 as long as with no drafter."
    )
    return " ".join([*sentences, *_other_costs(ranking, candidate, one, baseline)])


def _other_costs(
    ranking: Ranking, candidate: Candidate, one: ScoredSetting, baseline: ScoredSetting
) -> Iterator[str]:
    results = ranking.results
    idle = ranking.comparison.figures(
        Setting(candidate.adds_lookup_to or candidate.name, "sweep", 0)
    )
    if idle and (cost := _ratio(idle, baseline.figures, "token_ms")) > 1 + TIE_MARGIN:
        yield f"Even at K=0 a step took {cost:.2f}\u00d7 as long, though that compares two starts."
    hits, without = (
        counters_of(results.runs_of(*setting)).prefix_cache_hit_rate
        for setting in (one.setting, NO_DRAFTER)
    )
    if hits is not None and without is not None and hits < without - _FEWER_HITS:
        yield f"Prefix-cache hits fell from {without:.0%} to {hits:.0%}."


def _ratio(one: ByLevel, other: ByLevel, figure: str) -> float:
    return geometric_mean(getattr(one[at], figure) / getattr(other[at], figure) for at in one)
