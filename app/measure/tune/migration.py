"""Open a `results.json` that an earlier release wrote. No other module knows about such files.

Those releases had no lookup. They also did not pair their runs: they measured one K after another,
where a round now has the values take turns. Their files have no `seed`, and their runs no `start`.
"""

from ...config.export import with_drafter
from ..client.spec import DEFAULT_MAX_TOKENS
from .results import Results, Start


def migrate(results: Results) -> Results:
    """Add what the file lacks. Every value that it has stays as it is."""
    for one in results.candidates:
        # `auto` now turns the lookup on by default, but this candidate was measured without it.
        drafter = one.deployment.drafter
        if drafter.num_speculative_tokens == "auto" and not drafter.lookup:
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
    """Prepare unpaired results to be resumed. Their runs stay in the file, but are in no round."""
    if saved.settings.seed is not None:
        return
    saved.settings.seed = planned.settings.seed
    if saved.settings.workload == planned.settings.workload:  # It was hashed in another way.
        saved.settings.workload_sha256 = planned.settings.workload_sha256
    if saved.recommendation:
        return
    saved.prompts = None
    fresh = {one.name: one for one in planned.candidates}
    for number, one in enumerate(saved.candidates):
        if one.name in fresh and one.status not in ("failed", "rejected"):
            # The caller compares these with the plan, to refuse a command that has changed.
            kept = {"deployment": one.deployment, "tokens": one.tokens}
            saved.candidates[number] = fresh[one.name].model_copy(update=kept)
