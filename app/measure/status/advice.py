"""What the operator should do next, and the command for it."""

from typing import NamedTuple

from .commands import Commands
from .judgement import Judgement
from .learning import awaits_promotion, label_of

_TRAINABLE_METHODS = ("eagle3", "dflash", "dspark", "mtp", "draft-model")
_NO_COMMAND = (
    "For the command, run `status` on the gateway's own machine or in its container, with a key if "
    "it has any."
)


class Advice(NamedTuple):
    text: str
    command: str | None = None


def advise(judged: Judgement, commands: Commands) -> Advice:
    advice = _on_faults(judged, commands) or _on_speed(judged, commands)
    if advice.command is None:
        return Advice(f"{advice.text} {_NO_COMMAND}")
    others = [flag for flag in commands.secrets if flag != "--api-key"]
    if others and advice.command not in (commands.watch(), commands.unpin()):
        return Advice(f"{advice.text} Add your {' and '.join(others)}.", advice.command)
    return advice


def _on_faults(judged: Judgement, commands: Commands) -> Advice | None:
    gauges, counters = judged.now.gauges, judged.now.counters
    restart = "Report the error in its log, and restart it."
    if not gauges.get("ready"):
        return Advice("Wait until it is ready, or read its log.", commands.watch())
    if label_of("learning_state", gauges) == "failed":
        text = "The trainer failed, and restarts by itself. Read the cause in the gateway's log."
        return Advice(text, commands.watch())
    if gauges.get("start_fallback"):
        return Advice("Fix the error of the first start, and restart it.", commands.serve())
    if judged.pinned or judged.is_off:
        return Advice("Hand K to `auto`, unless the pin is still needed.", commands.unpin())
    if counters["policy_errors"] and not judged.auto:
        return Advice(f"Steering failed, so K is fixed. {restart}", commands.serve())
    if counters["lookup_errors"] and not gauges.get("lookup_active"):
        return Advice(f"The lookup failed, and is off. {restart}", commands.serve())
    return None


def _on_speed(judged: Judgement, commands: Commands) -> Advice:
    verdict, now = judged.verdict, judged.now
    state = label_of("learning_state", now.gauges)
    learns = state not in (None, "off")
    if verdict == "no drafter":
        return _compare("To see whether a drafter would make it faster", commands)
    if verdict == "too little data":
        return Advice("Send it traffic, and ask again.", commands.watch())
    if judged.cause == "wrong" and not awaits_promotion(now.gauges, now.counters):
        text = "The drafter is nearly always wrong. Check that it fits this model."
        if judged.added_by("lookup") + judged.added_by("prediction") > 0:
            text = (
                "The drafter is nearly always wrong, and the lookup needs none. Restart without it."
            )
            return Advice(text, commands.serve("--spec-method=ngram", *["--learn=off"] * learns))
        return Advice(text, commands.tool("check"))
    if not judged.auto and verdict != "gains":
        return _for_a_fixed_k(judged, commands)
    if verdict == "unmeasured":
        return Advice("Ask again after more traffic. `auto` times K=0 by itself.", commands.watch())
    if learns:
        return _while_learning(judged, state, commands)
    if judged.drafter_pays or (verdict == "gains" and judged.drafts_from_text):
        return _compare("No change is needed. To compare other drafters", commands)
    if judged.cause == "text" and judged.method in _TRAINABLE_METHODS:
        text = "Restart it so that the drafter learns this traffic."
        return Advice(text, commands.serve("--learn=learnt"))
    if judged.cause == "text" and judged.drafts_from_text:
        text = "Restart it with a new head, which learns this traffic."
        return Advice(text, commands.serve("--spec-method=eagle3", "--learn=learnt"))
    return _compare("To see whether another drafter or none is faster at this load", commands)


def _for_a_fixed_k(judged: Judgement, commands: Commands) -> Advice:
    is_low = judged.verdict == "unmeasured" and (judged.tokens_per_step or 1) < judged.step_cost
    doubt = "With so few tokens a step, a gain is unlikely. " * is_low
    if judged.now.labels.get("can_be_auto") == "false":
        return _compare(f"{doubt}K must stay fixed here. To measure its gain", commands)
    text = f"{doubt}Restart it on `auto`, which measures the gain and follows the load."
    return Advice(text, commands.serve("--spec-tokens=auto"))


def _while_learning(judged: Judgement, state: str | None, commands: Commands) -> Advice:
    if judged.drafter_pays:
        return Advice("No change is needed.", commands.watch())
    if state == "paused":
        return _compare("The trainer has stopped gaining. To compare other drafters", commands)
    if state == "following":
        return Advice("Another replica trains the drafter, so wait for that.", commands.watch())
    waits = awaits_promotion(judged.now.gauges, judged.now.counters)
    text = "It is still learning, so keep the traffic coming, and ask again later."
    return Advice("No checkpoint has been promoted yet. " * waits + text, commands.watch())


def _compare(purpose: str, commands: Commands) -> Advice:
    if "records" not in commands.now.counters:
        text = f"{purpose}, restart it so that it records traffic for `draftgate tune`."
        return Advice(text, commands.serve("--record=traffic"))
    tune = commands.tool("tune", f"--workload={commands.recording}", "--out=tuned")
    return Advice(f"{purpose}, stop it and tune on its recording.", tune)
