"""Which drafters are measured again with the lookup, and what that showed."""

from collections.abc import Iterator

from ...config.export import with_drafter
from .conclude import describe_gain
from .ranking import Ranking
from .results import Candidate, Results, Tokens
from .sweep import counters_of


def next_with_lookup(results: Results) -> Candidate | None:
    """Each try costs an engine start, so only the leader and the best model drafter get one.

    Where answers repeat their input, n-gram leads, yet a model drafter has the most to gain.
    """
    ranking = Ranking.of(results)
    ranked = sorted(ranking.best_per_candidate(), key=lambda pair: -pair[1].score)
    able = [candidate for candidate, _ in ranked if candidate.lookup_to_try]
    tried = {one.adds_lookup_to for one in results.candidates}
    for group in (able, [one for one in able if one.has_model]):
        if group and not any(one.name in tried for one in group):
            return _with_lookup(group[0], ranking, stated=bool(results.stated_lookup))
    return None


def _with_lookup(plain: Candidate, ranking: Ranking, stated: bool) -> Candidate:
    """At the best fixed K, and on `auto`. The lookup wins a tie only if it was `stated`."""
    fixed = (one.tokens for one in ranking.swept(plain) if one.tokens != "auto")
    tokens: list[Tokens] = [next(fixed, plain.tokens[0])]
    if "auto" in plain.tokens:
        tokens.append("auto")
    weight, options = plain.complexity
    return Candidate(
        name=f"{plain.name} + lookup",
        deployment=with_drafter(plain.deployment, **plain.lookup_to_try),
        tokens=tokens,
        complexity=(weight, options - 1 if stated else options + 1),
        adds_lookup_to=plain.name,
    )


def lookup_notes(results: Results) -> Iterator[str]:
    ranking = Ranking.of(results)
    by_name = {one.name: one for one in results.candidates}
    for one in results.candidates:
        if one.lookup_unsafe:
            yield f"{one.name}: the lookup was not tried. {one.lookup_unsafe}"
        if one.adds_lookup_to is None or not one.competes:
            continue
        with_lookup, plain = ranking.swept(one), ranking.swept(by_name[one.adds_lookup_to])
        if with_lookup and plain:
            counters = counters_of(results.runs_of(one.name, "sweep", with_lookup[0].tokens))
            share = counters.lookup_accepted / max(1, counters.decode_tokens)
            yield (
                f"{one.adds_lookup_to}: with the lookup it gives "
                f"{describe_gain(ranking.gain(with_lookup[0], plain[0]))} what it gives without. "
                f"The lookup drafted {share:.0%} of the output."
            )
