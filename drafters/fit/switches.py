"""What `check` and `serve`'s banner say of the features that a plain `vllm serve` setting lacks."""

from dataclasses import replace
from typing import NamedTuple

from drafters.fit.facts import Setup
from drafters.fit.features import Fault, Feature, decide


class Switch(NamedTuple):
    on: bool
    # Whole sentences: the reason, and the flag that changes it.
    why: str


def switches(setup: Setup, fault: Fault = lambda _: None) -> dict[str, Switch]:
    features = decide(setup, fault)
    auto, lookup = features.auto, features.lookup
    if setup.method.name == "none":
        why = "There is no drafter. Add --spec-model, --spec-method ngram or --learn DIR."
        return dict.fromkeys(("auto", "lookup", "prediction", "estimate"), Switch(False, why))
    with_lookup = replace(setup, settings=replace(setup.settings, lookup="request"))
    for_auto = _change(auto, _with_auto(setup, fault), "--spec-tokens auto", "--spec-tokens N")
    for_lookup = _change(
        lookup, decide(with_lookup, fault).lookup, "--spec-lookup request", "--spec-lookup off"
    )
    uses, times = "The lookup drafts from it.", "`auto` times K=0 for it."
    ignored, untimed = "It is ignored without the lookup.", "It needs `auto`, to time K=0."
    return {
        "auto": Switch(auto.on, f"{_sentence(auto.why)} {for_auto}"),
        "lookup": Switch(lookup.on, f"{_sentence(lookup.why)} {for_lookup}"),
        "prediction": Switch(lookup.on, f"{uses if lookup.on else ignored} {for_lookup}"),
        "estimate": Switch(auto.on, f"{times if auto.on else untimed} {for_auto}"),
    }


def can_be_auto(setup: Setup, fault: Fault = lambda _: None) -> bool:
    return _with_auto(setup, fault).on


def _with_auto(setup: Setup, fault: Fault) -> Feature:
    return decide(replace(setup, settings=replace(setup.settings, k="auto")), fault).auto


def _change(now: Feature, if_asked: Feature, to_turn_on: str, to_turn_off: str) -> str:
    if now.on:
        return f"{to_turn_off} turns it off."
    if if_asked.on:
        return f"{to_turn_on} turns it on."
    if if_asked.why == now.why:
        return f"Until that changes, {to_turn_on} is refused."
    return f"{to_turn_on} would be refused, because {if_asked.why}."


def _sentence(clause: str) -> str:
    """A clause may begin with a name, which keeps its spelling."""
    first = clause.partition(" ")[0]
    return (
        f"{clause[0].upper()}{clause[1:]}."
        if "_" not in first and first != "vLLM"
        else f"{clause}."
    )
