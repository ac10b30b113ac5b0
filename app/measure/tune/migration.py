"""Open a `results.json` that an earlier release wrote. No other module knows about such files.

The first releases had no lookup. They also did not pair their runs: they measured one K after
another, where a round now has the values take turns. Their files have no `seed`, and their runs no
`start`. A file with no `own` is from before the user's own deployment was a candidate, and before a
sample was drawn in proportion to its keys and kinds.
"""

from ...config.export import with_drafter
from ..client.spec import DEFAULT_MAX_TOKENS
from .results import Results, Start


def migrate(results: Results) -> Results:
    """Add what the file lacks. Every value that it has stays as it is."""
    for one in results.candidates:
        # `auto` now turns the lookup on by default, but this candidate was measured without it.
        drafter = one.deployment.drafter
        if drafter.num_speculative_tokens == "auto" and not (drafter.lookup or one.is_own):
            one.deployment = with_drafter(one.deployment, lookup="off")
    if results.settings.seed is None and results.recommendation:
        _give_each_setting_a_start(results)
    return results


def _give_each_setting_a_start(results: Results) -> None:
    """Unpaired settings shared no round, so they compare as if each had an engine of its own."""
    for setting in dict.fromkeys(run.setting for run in results.runs):
        runs = [run for run in results.runs if run.setting == setting]
        for run in runs:
            run.start = len(results.starts)
        repeats = [run.repeat for run in runs]
        whole = sorted({n for n in repeats if repeats.count(n) == len(results.settings.levels)})
        results.starts.append(
            Start(
                candidate=setting.candidate, stage=setting.stage, seconds_to_ready=0, rounds=whole
            )
        )


def earlier_defaults(saved: Results | None) -> dict[str, object]:
    """The defaults that the command had when this run began, where they differ from today's."""
    if saved is None or not saved.runs:
        return {}
    if saved.settings.seed is not None and saved.runs[0].start is not None:
        return {}
    return {"in_order": True, "temperature": 0.0, "max_tokens": DEFAULT_MAX_TOKENS}


def complete_from_plan(saved: Results, planned: Results) -> None:
    """Prepare an earlier release's results to be resumed. All their runs stay in the file."""
    if saved.own is not None:
        return
    was, now = saved.settings, planned.settings
    is_comparable = was.seed is not None and was.workload_sha256 == now.workload_sha256
    saved.own, was.seed = planned.own, now.seed if was.seed is None else was.seed
    if was.workload == now.workload:  # It was hashed or drawn in another way.
        was.workload_sha256 = now.workload_sha256
    names = {one.name for one in saved.candidates}
    for one in (one for one in planned.candidates if one.name not in names):
        if one.is_own or one.name.endswith(" probabilistic"):
            one.status = "skipped" if saved.recommendation else one.status
            saved.candidates.insert(0 if one.is_own else len(saved.candidates), one)
    if not (saved.recommendation or is_comparable):
        _measure_again(saved, planned)


def _measure_again(saved: Results, planned: Results) -> None:
    saved.prompts = None
    for start in saved.starts:
        start.rounds = []
    fresh = {one.name: one for one in planned.candidates}
    for number, one in enumerate(saved.candidates):
        if one.status not in ("failed", "rejected"):
            # The caller compares these with the plan, to refuse a command that has changed.
            kept = {"deployment": one.deployment, "tokens": one.tokens}
            anew = fresh.get(one.name) or one.model_copy(update={"status": "waiting"})
            saved.candidates[number] = anew.model_copy(update=kept)
