"""Turn --candidate, or the defaults, into whole deployments with the values of K to try."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from ...config.layers import OWN_OPTIONS, json_or_text, option_name
from ...errors import UsageError
from ...utils.text import nearest, printable
from ..launch.fit import check_fit, lookup_obstacle, runs_lookup
from .results import MODEL_DRAFTER, NO_CHECKPOINT, NO_DRAFTER, OWN, Candidate, K, with_k

_K, _MAX_K = "num_speculative_tokens", "max_speculative_tokens"
_LOOKUP = ("lookup", "max_lookup_tokens")
# An option that begins like this is the drafter's, even without `drafter.` in front.
_DRAFTER_PREFIXES = (
    "prompt_lookup_",
    "suffix_decoding_",
    "draft_",
    "rejection_sample_",
    _ADAPTIVE,
    *_LOOKUP,
)
_DEFAULT_MAX_K = 8
_BACKEND = "attention_backend"
_PROBABILISTIC = {"draft_sample_method": "probabilistic"}
# Block verification needs the V2 runner.
_BLOCK = {"rejection_sample_method": "block"}


@dataclass(frozen=True)
class CandidateSpec:
    """A candidate as it was asked for: the settings that it changes in the user's deployment."""

    drafter: Mapping[str, Any]
    engine: Mapping[str, Any] = field(default_factory=dict)
    # What the candidate's name shows after the method.
    details: Sequence[str] = ()


@dataclass(frozen=True)
class CandidatePlanner:
    base: Deployment
    secrets: Mapping[str, object]
    # The values of --k.
    given_k: Sequence[int] | None
    # For a max K, the values that `auto` moves between. On a GPU, only they have CUDA graphs.
    k_values: Callable[[int], Sequence[int]]
    gpu: bool = False
    # Whether any request of the sample has a temperature above 0.
    samples: bool = False

    def candidates(self, given: Sequence[str | CandidateSpec]) -> list[Candidate]:
        found = list(self._own())
        specs = [self._parse(one) if isinstance(one, str) else one for one in given]
        for spec in specs or self._default_specs():
            for candidate in self._planned(spec):
                alike = (
                    (c.deployment, c.tokens) == (candidate.deployment, candidate.tokens)
                    for c in found
                )
                if candidate.deployment == without_drafter(self.base) or any(alike):
                    continue
                if any(other.name == candidate.name for other in found):
                    candidate.name += f" ({len(found) + 1})"
                found.append(candidate)
        return found

    @property
    def explicit_lookup(self) -> dict[str, Any]:
        return _lookup_of(drafter_settings(self.base))

    @property
    def own_drafter(self) -> dict[str, Any]:
        return _without_lookup(drafter_settings(self.base))

    def _own(self) -> Iterator[Candidate]:
        """The user's deployment as it stands, unless it has no drafter and so is the baseline."""
        drafter = self.base.drafter
        if drafter.method == "none":
            return
        report, k = check_fit(self.base, self.secrets), drafter.fixed_tokens
        if k is None and report.features and not report.features.auto.on:
            k = report.features.max_k.value
        own = Candidate(
            name=OWN,
            deployment=self.base,
            tokens=[k or "auto"],
            complexity=(NO_DRAFTER, 0),
            is_own=True,
            lookup_by_default=not drafter.lookup and runs_lookup(self.base, self.secrets),
        )
        yield self._unfit(own, report) or own

    def _unfit(self, candidate: Candidate, report: Report) -> Candidate | None:
        if not report.errors or self.base.server.skip_check:
            return None
        reason = printable(" ".join(finding.message for finding in report.errors))
        return candidate.model_copy(update={"status": "unfit", "reason": reason, "tokens": []})

    def _default_specs(self) -> Iterator[CandidateSpec]:
        own = self.own_drafter
        specs = [CandidateSpec(own)]
        for preset in presets_for(str(self.base.model)):
            if any(preset.drafter.get(key) != own.get(key) for key in ("method", "model")):
                specs.append(self._from_preset(preset))
        yield from specs
        for spec in specs if self.gpu else ():
            method = drafters.find(spec.drafter.get("method") or "unknown")
            if method.checkpoint != "never" and _ADAPTIVE not in spec.drafter:
                details = [*spec.details, "adaptive verification"]
                yield CandidateSpec({**spec.drafter, _ADAPTIVE: True}, spec.engine, details)
        yield CandidateSpec({"method": "ngram"})
        if drafting := [spec for spec in specs if spec.drafter.get("method") != "none"]:
            yield from self._with_probabilistic_drafts(drafting[0])
            yield from self._on_other_backends(drafting[0])

    def _with_probabilistic_drafts(self, spec: CandidateSpec) -> Iterator[CandidateSpec]:
        """vLLM's own sampled drafts are accepted a little more often, but allow no lookup."""
        method = drafters.find(spec.drafter.get("method") or "unknown")
        if not self.samples or method.checkpoint == "never" or _PROBABILISTIC.keys() & spec.drafter:
            return
        setup = self._fit_of(spec).setup
        block = _BLOCK if setup and not setup.engine.v1_runner else {}
        drafter = {**block, **spec.drafter, **_PROBABILISTIC, "lookup": "off"}
        yield CandidateSpec(drafter, spec.engine, [*spec.details, "probabilistic"])

    def _fit_of(self, spec: CandidateSpec) -> Report:
        deployment = with_engine(self.base, spec.engine)
        deployment = deployment.model_copy(update={"drafter": Drafter(**spec.drafter)})
        return check_fit(deployment, self.secrets)

    def _on_other_backends(self, spec: CandidateSpec) -> Iterator[CandidateSpec]:
        """Draftgate chooses ROCm's attention backend from published reports, so try the others."""
        report = self._fit_of(spec)
        method = drafters.find(report.method or "unknown")
        for backend in rocm_attention.BACKENDS if report.attention_backend else ():
            if backend != report.attention_backend:
                own = {_BACKEND: rocm_attention.for_drafter(backend, method)}
                engine, details = {**spec.engine, _BACKEND: backend}, [*spec.details, backend]
                yield CandidateSpec({**own, **spec.drafter}, engine, details)

    def _from_preset(self, preset: Preset) -> CandidateSpec:
        """Take only its drafter and attention backend, as other options must be the baseline's."""
        engine = {k: v for k, v in preset.engine.items() if k == _BACKEND}
        if self.base.engine.keys() & {_BACKEND, "attention_config"}:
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
            if key in (_K, _MAX_K, *OWN_OPTIONS) and key not in _LOOKUP:
                raise UsageError(f"A candidate cannot set {key}. Use --k, or a flag of `serve`.")
            if secrets_among({key: value}):
                raise UsageError(
                    f"{key} is a secret, and a candidate's options are written to the report. "
                    "Give it as a flag instead."
                )
            own = spelling.startswith("drafter.") or key.startswith(_DRAFTER_PREFIXES)
            (drafter if own else engine)[key] = json_or_text(value.strip())
            details.append(f"{spelling}={value}")
        return CandidateSpec(drafter, engine, details)

    def _planned(self, spec: CandidateSpec) -> Iterator[Candidate]:
        """Yield one candidate for each engine that the spec needs, or one that is unfit."""
        own, drafter = self.own_drafter, dict(spec.drafter)
        if drafter.get("method") == own.get("method"):  # It inherits the base drafter's settings.
            drafter = own | drafter
        lookup = {"lookup": "request"} | self.explicit_lookup | _lookup_of(drafter)
        # A candidate that sets a mode is measured only in that mode. Any other is swept without
        # the lookup, and gets it later if it leads.
        sets_mode = "lookup" in drafter
        drafter = drafter | lookup if sets_mode else _without_lookup(drafter)
        tries_lookup = not sets_mode and lookup["lookup"] != "off"
        fixed_k, max_k = drafter.pop(_K, None), drafter.pop(_MAX_K, own.get(_MAX_K))

        plain = self._without_k(replace(spec, drafter=drafter))
        report = check_fit(plain.deployment, self.secrets)
        if unfit := self._unfit(plain, report):
            yield unfit
        elif plain.deployment.drafter.method == "none":
            yield plain
        else:
            values = self._values(report, fixed_k, max_k)
            if drafter.get(_ADAPTIVE) and not self.given_k:
                # Adaptive verification shortens the drafts itself, so one K will do.
                start = report.lengths.start if report.lengths else None
                values = [fixed_k if isinstance(fixed_k, int) else start or values[-1]]
            for one in self._by_engine(plain, values, report):
                yield self._with_lookup_to_try(one, lookup) if tries_lookup else one

    def _without_k(self, spec: CandidateSpec) -> Candidate:
        method = drafters.find(spec.drafter.get("method") or "unknown")
        try:
            drafter = Drafter(**{k: v for k, v in spec.drafter.items() if v is not None})
            drafter.speculative_config()
        except (drafters.DrafterError, ValidationError) as error:
            raise UsageError(
                f"The candidate {method.name} "
                f"{'takes no' if spec.drafter.get('model') else 'needs a'} checkpoint. "
                "Write METHOD or METHOD:MODEL, as in ngram or eagle3:owner/name."
            ) from error
        deployment = with_engine(self.base, spec.engine).model_copy(update={"drafter": drafter})
        kind = NO_CHECKPOINT if method.checkpoint == "never" else MODEL_DRAFTER
        if method.name == "none":
            kind, deployment = NO_DRAFTER, without_drafter(deployment)
        checkpoint = PurePath(drafter.model).name if drafter.model else None
        name = printable(" ".join(filter(None, [method.name, checkpoint, *spec.details])))
        return Candidate(
            name=name, deployment=deployment, tokens=[0], complexity=(kind, len(spec.details))
        )

    def _with_lookup_to_try(self, candidate: Candidate, lookup: dict[str, Any]) -> Candidate:
        if obstacle := lookup_obstacle(with_drafter(candidate.deployment, **lookup), self.secrets):
            return candidate.model_copy(update={"lookup_unsafe": printable(obstacle)})
        return candidate.model_copy(update={"lookup_to_try": lookup})

    def _values(self, report: Report, fixed_k: K | None, max_k: int | None) -> list[int]:
        method, lengths = drafters.find(report.method or "unknown"), report.lengths
        fixed = [fixed_k] if isinstance(fixed_k, int) else []
        max_k = max_k or max([method.max_k(lengths) or _DEFAULT_MAX_K, *fixed])
        values = self.given_k or [k for k in (*self.k_values(max_k), *fixed) if 0 < k <= max_k]
        step = lengths.multiple_of if lengths else 1
        # The admin route takes any K, but vLLM starts only with a K up to `step` or a multiple.
        return sorted({k for k in values if k <= step or k % step == 0}) or [step]

    def _by_engine(
        self, plain: Candidate, values: list[int], report: Report
    ) -> Iterator[Candidate]:
        """The values that the admin route can move between share one engine, along with `auto`."""
        steerable = drafters.is_known(drafters.find(report.method or "unknown")) and not any(
            finding.check == "auto" for finding in report.findings
        )
        shared = []
        if steerable and (in_range := [k for k in values if k <= MAX_STEERED_TOKENS]):
            # On a GPU, any other K would be measured without its CUDA graphs.
            shared = [k for k in in_range if not self.gpu or k in self.k_values(in_range[-1])]
            deployment = with_k(plain.deployment, "auto", in_range[-1])
            yield plain.model_copy(update={"deployment": deployment, "tokens": [*shared, "auto"]})
        for k in (k for k in values if k not in shared):  # Each needs an engine of its own.
            name, deployment = f"{plain.name}, fixed {k}", with_k(plain.deployment, k)
            yield plain.model_copy(update={"name": name, "deployment": deployment, "tokens": [k]})


def _without_lookup(drafter: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in drafter.items() if key not in _LOOKUP}


def _lookup_of(drafter: Mapping[str, Any]) -> dict[str, Any]:
    try:
        given = Drafter.model_validate({key: drafter.get(key) for key in _LOOKUP})
    except ValidationError as error:
        raise UsageError(
            f"A candidate's {error.errors()[0]['loc'][0]} is not valid. Set lookup to request, "
            f"shared or off, and max_lookup_tokens to a number from 1 to {MAX_LOOKUP_TOKENS}."
        ) from error
    return given.model_dump(exclude_none=True)


def _method(name: str) -> str:
    method, known = drafters.find(name), [method.name for method in drafters.methods()]
    meant = nearest(method.name, [*known, *presets()], cutoff=0.75)
    may_be_known_to_vllm = not meant and re.fullmatch(r"[\w-]+", method.name)
    if drafters.is_known(method) or may_be_known_to_vllm:
        return method.name
    advice = f"Did you mean {meant!r}?" if meant else f"Use one of {', '.join(known)}."
    raise UsageError(f"--candidate must begin with a method or a preset, not {name!r}. {advice}")
