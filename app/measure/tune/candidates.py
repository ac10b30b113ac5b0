"""What is to be tried: each candidate's whole deployment, and its values of K."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

import drafters
from drafters.base import fold
from drafters.fit import rocm_attention
from drafters.fit.adaptive_verification import OPTION as _ADAPTIVE
from drafters.fit.check import Report
from drafters.presets import Preset, presets, presets_for

from ...config.deployment import MAX_LOOKUP_TOKENS, MAX_STEERED_TOKENS, Deployment, Drafter
from ...config.export import (
    drafter_settings,
    secrets_among,
    with_drafter,
    with_engine,
    without_drafter,
)
from ...config.sources.layer import OWN_OPTIONS, json_or_text, option_name
from ...errors import UsageError
from ...utils.text import nearest, printable
from ..launch.fit import check_fit, lookup_obstacle
from .results import MODEL_DRAFTER, NO_CHECKPOINT, NO_DRAFTER, Candidate, Tokens

_K, _CEILING = "num_speculative_tokens", "max_speculative_tokens"
_LOOKUP = ("lookup", "max_lookup_tokens")
# No engine option begins like these, so they need no `drafter.` in front.
_DRAFTERS_OWN = ("prompt_lookup_", "suffix_decoding_", "draft_", _ADAPTIVE, *_LOOKUP)
_DEFAULT_CEILING = 8
_BACKEND = "attention_backend"


@dataclass(frozen=True)
class CandidateSpec:
    """A candidate as it was asked for: the settings that it lays over the base deployment."""

    drafter: Mapping[str, Any]
    engine: Mapping[str, Any] = field(default_factory=dict)
    # What the candidate's name shows after the method.
    details: Sequence[str] = ()


@dataclass(frozen=True)
class CandidatePlanner:
    base: Deployment
    secrets: Mapping[str, Any]
    # The values of K that were asked for.
    tokens: Sequence[int] | None
    # From a ceiling, the values of K that the engine captures CUDA graphs for.
    choices: Callable[[int], Sequence[int]]
    gpu: bool = False

    def candidates(self, given: Sequence[str | CandidateSpec]) -> list[Candidate]:
        found: list[Candidate] = []
        specs = [self._parse(one) if isinstance(one, str) else one for one in given]
        for spec in specs or self._default_specs():
            for candidate in self._planned(spec):
                alike = (c.deployment == candidate.deployment for c in found)
                if candidate.deployment == without_drafter(self.base) or any(alike):
                    continue
                if any(other.name == candidate.name for other in found):
                    candidate.name += f" ({len(found) + 1})"
                found.append(candidate)
        return found

    @property
    def stated_lookup(self) -> dict[str, Any]:
        return _lookup_of(drafter_settings(self.base))

    @property
    def own_drafter(self) -> dict[str, Any]:
        return _without_lookup(drafter_settings(self.base))

    def _default_specs(self) -> Iterator[CandidateSpec]:
        own = self.own_drafter
        specs = [CandidateSpec(own)]
        for preset in presets_for(str(self.base.model)):
            if not _is_same(preset.drafter, own):
                specs.append(self._from_preset(preset))
        yield from specs
        for spec in specs if self.gpu else ():
            method = drafters.find(spec.drafter.get("method") or "unknown")
            if method.checkpoint != "never" and _ADAPTIVE not in spec.drafter:
                details = [*spec.details, "adaptive verification"]
                yield CandidateSpec({**spec.drafter, _ADAPTIVE: True}, spec.engine, details)
        yield CandidateSpec({"method": "ngram"})
        if drafting := [spec for spec in specs if spec.drafter.get("method") != "none"]:
            yield from self._on_other_backends(drafting[0])

    def _on_other_backends(self, spec: CandidateSpec) -> Iterator[CandidateSpec]:
        """Where Draftgate chooses ROCm's attention backend, that is from others' reports."""
        deployment = with_engine(self.base, spec.engine)
        deployment = deployment.model_copy(update={"drafter": Drafter(**spec.drafter)})
        report = check_fit(deployment, self.secrets)
        method = drafters.find(report.method or "unknown")
        for backend in rocm_attention.BACKENDS if report.attention_backend else ():
            if backend != report.attention_backend:
                own = {_BACKEND: rocm_attention.for_drafter(backend, method)}
                engine, details = {**spec.engine, _BACKEND: backend}, [*spec.details, backend]
                yield CandidateSpec({**own, **spec.drafter}, engine, details)

    def _from_preset(self, preset: Preset) -> CandidateSpec:
        """Only its drafter and attention backend: other options must match the baseline's."""
        engine = {k: v for k, v in preset.engine.items() if k == "attention_backend"}
        if self.base.engine.keys() & {"attention_backend", "attention_config"}:
            engine = {}
        return CandidateSpec(preset.drafter, engine, [f"{k}={v}" for k, v in engine.items()])

    def _parse(self, text: str) -> CandidateSpec:
        head, *pairs = re.split(r",\s*(?=[\w.-]+=)", text.strip())
        name, _, model = head.partition(":")
        if fold(name) in presets() and not model:
            spec = self._from_preset(presets()[fold(name)])
        else:
            spec = CandidateSpec(
                {"method": _method(name), **({"model": model.strip()} if model else {})}
            )
        drafter, engine, details = dict(spec.drafter), dict(spec.engine), list(spec.details)
        for spelling, _, value in (pair.partition("=") for pair in pairs):
            key = option_name(spelling.removeprefix("drafter."))
            if key in (_K, _CEILING, *OWN_OPTIONS) and key not in _LOOKUP:
                raise UsageError(f"A candidate cannot set {key}. Use --k, or a flag of `serve`.")
            if secrets_among({key: value}):
                raise UsageError(f"A candidate's name would show {key}. Give it as a flag.")
            own = spelling.startswith("drafter.") or key.startswith(_DRAFTERS_OWN)
            (drafter if own else engine)[key] = json_or_text(value.strip())
            details.append(f"{spelling}={value}")
        return CandidateSpec(drafter, engine, details)

    def _planned(self, spec: CandidateSpec) -> Iterator[Candidate]:
        own, drafter = self.own_drafter, dict(spec.drafter)
        if drafter.get("method") == own.get("method"):  # It inherits the base drafter's settings.
            drafter = own | drafter
        lookup = {"lookup": "request"} | self.stated_lookup | _lookup_of(drafter)
        if "lookup" in drafter:  # A candidate that states a mode is measured only in that mode.
            drafter, lookup = drafter | lookup, {"lookup": "off"}
        else:
            drafter = _without_lookup(drafter)
        stated, ceiling = drafter.pop(_K, None), drafter.pop(_CEILING, own.get(_CEILING))
        method = drafters.find(drafter.get("method") or "unknown")
        try:
            validated = Drafter.model_validate({k: v for k, v in drafter.items() if v is not None})
            validated.speculative_config()
        except (drafters.DrafterError, ValidationError) as error:
            raise UsageError(
                f"The candidate {method.name} "
                f"{'takes no' if drafter.get('model') else 'needs a'} checkpoint. "
                "Write METHOD or METHOD:MODEL, as in ngram or eagle3:owner/name."
            ) from error

        deployment = with_engine(self.base, spec.engine).model_copy(update={"drafter": validated})
        if method.name == "none":
            deployment = without_drafter(deployment)
        short = PurePath(validated.model).name if validated.model else None
        name = printable(" ".join(filter(None, [method.name, short, *spec.details])))
        weight = NO_CHECKPOINT if method.checkpoint == "never" else MODEL_DRAFTER
        weight = NO_DRAFTER if method.name == "none" else weight
        plain = Candidate(
            name=name, deployment=deployment, tokens=[0], complexity=(weight, len(spec.details))
        )
        report = check_fit(deployment, self.secrets)
        if report.errors and not deployment.server.skip_check:
            reason = printable(" ".join(finding.message for finding in report.errors))
            yield plain.model_copy(update={"status": "unfit", "reason": reason, "tokens": []})
        elif method.name == "none":
            yield plain
        else:
            values = self._values(report, stated, ceiling)
            if drafter.get(_ADAPTIVE) and not self.tokens:
                # Adaptive verification shortens the drafts itself, so one K will do.
                start = report.lengths.start if report.lengths else None
                values = [stated if isinstance(stated, int) else start or values[-1]]
            for one in self._with_tokens(plain, values, report):
                yield one if lookup["lookup"] == "off" else self._with_lookup_to_try(one, lookup)

    def _with_lookup_to_try(self, candidate: Candidate, lookup: dict[str, Any]) -> Candidate:
        if obstacle := lookup_obstacle(with_drafter(candidate.deployment, **lookup), self.secrets):
            return candidate.model_copy(update={"lookup_unsafe": printable(obstacle)})
        return candidate.model_copy(update={"lookup_to_try": lookup})

    def _values(self, report: Report, stated: Any, ceiling: int | None) -> list[int]:
        method, lengths = drafters.find(report.method or "unknown"), report.lengths
        fixed = [stated] if isinstance(stated, int) else []
        ceiling = ceiling or max([method.ceiling(lengths) or _DEFAULT_CEILING, *fixed])
        values = self.tokens or [k for k in (*self.choices(ceiling), *fixed) if 0 < k <= ceiling]
        step = lengths.multiple_of if lengths else 1
        # The admin route takes any K, but vLLM starts only with a K up to `step` or a multiple.
        return sorted({k for k in values if k <= step or k % step == 0}) or [step]

    def _with_tokens(
        self, plain: Candidate, values: list[int], report: Report
    ) -> Iterator[Candidate]:
        steerable = drafters.is_known(drafters.find(report.method or "unknown")) and not any(
            finding.check == "auto" for finding in report.findings
        )
        shared = []
        if steerable and (in_range := [k for k in values if k <= MAX_STEERED_TOKENS]):
            # On a GPU, any other K would be measured without its CUDA graphs.
            shared = [k for k in in_range if not self.gpu or k in self.choices(in_range[-1])]
            deployment = with_tokens(plain.deployment, "auto", in_range[-1])
            yield plain.model_copy(update={"deployment": deployment, "tokens": [*shared, "auto"]})
        for k in (k for k in values if k not in shared):  # Each needs an engine of its own.
            name, deployment = f"{plain.name}, fixed {k}", with_tokens(plain.deployment, k)
            yield plain.model_copy(update={"name": name, "deployment": deployment, "tokens": [k]})


def with_tokens(deployment: Deployment, tokens: Tokens, ceiling: int | None = None) -> Deployment:
    """A fixed K has no ceiling, and `auto` keeps the one that it has."""
    if tokens:
        ceiling = deployment.drafter.max_speculative_tokens or ceiling
        changes = {_K: tokens, _CEILING: ceiling if tokens == "auto" else None}
        deployment = with_drafter(deployment, **changes)
    return with_stated_lookup(deployment)


def with_stated_lookup(deployment: Deployment) -> Deployment:
    """`auto` turns the lookup on by default, so a candidate without it must state `off`.

    That includes the candidates in results that a release with no lookup wrote.
    """
    drafter = deployment.drafter
    if drafter.num_speculative_tokens != "auto" or drafter.lookup:
        return deployment
    return with_drafter(deployment, lookup="off")


def _without_lookup(drafter: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in drafter.items() if key not in _LOOKUP}


def _lookup_of(drafter: Mapping[str, Any]) -> dict[str, Any]:
    try:
        stated = Drafter.model_validate({key: drafter.get(key) for key in _LOOKUP})
    except ValidationError as error:
        raise UsageError(
            f"A candidate has a wrong {error.errors()[0]['loc'][0]}. Set lookup to request, shared "
            f"or off, and max_lookup_tokens to a number from 1 to {MAX_LOOKUP_TOKENS}."
        ) from error
    return stated.model_dump(exclude_none=True)


def _method(name: str) -> str:
    method, known = drafters.find(name), [method.name for method in drafters.methods()]
    meant = nearest(method.name, [*known, *presets()], cutoff=0.75)
    may_be_vllms = not meant and re.fullmatch(r"[\w-]+", method.name)
    if drafters.is_known(method) or may_be_vllms:
        return method.name
    advice = f"Did you mean {meant!r}?" if meant else f"Use one of {', '.join(known)}."
    raise UsageError(f"--candidate begins with a method or a preset, not {name!r}. {advice}")


def _is_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return all(one.get(key) == other.get(key) for key in ("method", "model"))
