"""The lookup's part in each step of the scheduler. This module runs in the engine core.

On the V1 runner it looks up here, in the drafts that pass through. On V2 the worker does, and this
sets the depth and the width. No error in here reaches vLLM: it turns the lookup off.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...control import Load, Steering, Step
from ...control.lookup.planner import Outcome, Planner, Review, Runner
from ...control.lookup.searches import Limits, Searches
from ..compat import drafts_late, uses_v1_runner
from ..messages import skip_drafter, wire
from ..patches.frontend.log_redaction import withhold_predictions

logger = logging.getLogger("vllm.draftgate")


class Lookup:
    def __init__(
        self, scheduler: Any, steering: Steering, settings: wire.LookupSettings, runner: Runner
    ) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._planner = Planner(steering, settings.widths, settings.with_fixed_k, runner)
        self._predicted: dict[str, tuple[int, int]] = {}
        self._names: list[str] = []

    def report(self) -> dict[str, Any]:
        return self._planner.report()

    def narrow(self) -> None:
        """Before a step is scheduled."""

    def depth(self, load: Load, scheduled: Any) -> int | None:
        with self._guarded():
            if self._planner.active:
                self._names = self._drafted_for(scheduled)
                return self._planner.depth(load, self._names)
        return None

    def order(self, scheduled: Any, depth: int) -> int:
        """Tell the worker what to draft. Gives the most tokens that it is to return."""
        raise NotImplementedError

    def review(
        self, step: Step, scheduled: Any, output: Any, report: skip_drafter.Report
    ) -> Review | None:
        """Call it before vLLM takes the output in, which cuts the tokens after a stop."""
        with self._guarded():
            self._take_in(output, report)
            if not self._planner.has_failed:
                passes = max(map(len, report.tenths.values())) if report.tenths else None
                review = self._planner.review(step, _outcomes(scheduled, output), passes)
                self._predicted = review.predicted
                return review
        self._planner.tracks.tally.add("model", sum(step.verified), sum(step.accepted))
        return None

    def timed(self, seconds: float) -> None:
        with self._guarded():
            self._planner.timed(seconds)

    def count_predictions(self, outputs: Mapping[int, Any]) -> None:
        predicted, self._predicted = self._predicted, {}
        for output in (one for some in outputs.values() if predicted for one in some.outputs):
            if counts := predicted.get(output.request_id):
                accepted = min(counts[1], len(output.new_token_ids))
                ours = {wire.COUNTS: f"{accepted},{counts[0] - accepted}"}
                output.trace_headers = {**(output.trace_headers or {}), **ours}

    def merge(self, drafts: Any) -> None:
        """Where the drafts pass through the scheduler."""

    def finish(self, request: Any) -> None:
        self._planner.tracks.by_name.pop(request.request_id, None)

    def _take_in(self, output: Any, report: skip_drafter.Report) -> None:
        raise NotImplementedError

    def _drafted_for(self, scheduled: Any) -> list[str]:
        """The requests whose prompts are read by the end of this step."""
        names, requests = [], self._scheduler.requests
        for name, tokens in scheduled.num_scheduled_tokens.items():
            request = requests[name]
            if request.num_computed_tokens + tokens >= request.num_tokens:
                self._follow(request)
                names.append(name)
        return names

    def _follow(self, request: Any) -> None:
        if request.request_id not in self._planner.tracks.by_name:
            predicted = wire.PREDICTION in wire.extra_args(request.sampling_params)
            self._planner.tracks.add(request.request_id, predicted)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._planner.fail(type(error).__name__):
                logger.exception("The lookup failed, and is off until the gateway restarts.")


class HostLookup(Lookup):
    def __init__(self, scheduler: Any, steering: Steering, settings: wire.LookupSettings) -> None:
        config = scheduler.vllm_config
        can_stop = skip_drafter.backfills(config) and config.parallel_config.world_size == 1
        super().__init__(scheduler, steering, settings, Runner(True, can_stop=can_stop))
        vocabulary = config.model_config.get_vocab_size()
        self._searches = Searches(settings.widths[-1], vocabulary, settings.shared)
        self._tenths: Mapping[str, Sequence[int]] = {}

    def order(self, scheduled: Any, depth: int) -> int:
        with self._guarded():
            if not self._planner.has_failed and (
                stop := self._planner.scheduled(depth, self._names)
            ):
                setattr(scheduled, skip_drafter.STOP, stop)
                return self._settings.depth
        return depth

    def merge(self, drafts: Any) -> None:
        if not self._planner.active:
            return
        with self._guarded():
            merged, overrules = {}, self._planner.tracks.rates.overrules
            for name, model in zip(drafts.req_ids, drafts.draft_token_ids, strict=False):
                request = self._scheduler.requests.get(name)
                if request is None or request.is_finished() or request.is_prefill_chunk:
                    continue
                self._start(request)
                context = request.all_token_ids
                merged[name] = self._searches.draft(
                    name, context, model, overrules, _limits(request)
                )
            lengths = self._planner.lengths(merged, self._tenths)
            drafts.draft_token_ids = [
                merged[name].tokens[: lengths[name]] if name in merged else []
                for name in drafts.req_ids
            ]

    def finish(self, request: Any) -> None:
        super().finish(request)
        scope = wire.extra_args(request.sampling_params).get(wire.SCOPE, 0)
        with self._guarded():
            shares = scope and not self._planner.has_failed
            self._searches.finish(
                request.request_id, request.output_token_ids[:] if shares else (), scope
            )

    def _take_in(self, output: Any, report: skip_drafter.Report) -> None:
        self._tenths = report.tenths or {}
        if report.lookup_failure and not self._planner.has_failed:
            self._planner.fail(report.lookup_failure)

    def _start(self, request: Any) -> None:
        if request.request_id in self._searches.by_name:
            return
        self._follow(request)
        ours = wire.extra_args(request.sampling_params)
        self._searches.start(
            request.request_id,
            request.all_token_ids[: request.num_prompt_tokens],
            ours.get(wire.PREDICTION, ()),
            ours.get(wire.SCOPE, 0),
        )


class DeviceLookup(Lookup):
    def __init__(self, scheduler: Any, steering: Steering, settings: wire.LookupSettings) -> None:
        lag = 2 if scheduler.scheduler_config.async_scheduling else 1
        runner = Runner(False, lag, drafts_late(scheduler.vllm_config))
        super().__init__(scheduler, steering, settings, runner)
        self._depth = 0

    def order(self, scheduled: Any, depth: int) -> int:
        self._depth, planner = depth, self._planner
        with self._guarded():
            if not planner.has_failed:
                planner.scheduled(depth, self._names)
            if planner.active:
                order = wire.Order(depth, tuple(planner.tracks.rates.overrules))
                setattr(scheduled, wire.ORDER, order)
                return self._settings.widths[-1]
        return depth

    def narrow(self) -> None:
        """The worker drafts at the widest. The width is set only now, when more is known."""
        wide = [r for r in self._scheduler.running if len(r.spec_token_ids) > self._depth]
        width = self._depth
        with self._guarded():
            if wide and self._planner.active:
                for request in wide:
                    self._follow(request)
                width = self._planner.width([request.request_id for request in wide])
        for request in wide:  # A new list, because vLLM gives all requests the same one.
            request.spec_token_ids = request.spec_token_ids[:width]

    def _take_in(self, output: Any, report: skip_drafter.Report) -> None:
        if (merged := getattr(output, wire.REPORT, None)) is None or self._planner.has_failed:
            return
        if merged.failure:
            self._planner.fail(merged.failure)
            return
        for name, draft in merged.drafts().items():
            if (track := self._planner.tracks.by_name.get(name)) is not None:
                track.draft = draft


def lookup_for(scheduler: Any, steering: Steering) -> Lookup | None:
    if (settings := wire.LookupSettings.of(scheduler.vllm_config)) is None:
        return None
    withhold_predictions()
    kind = HostLookup if uses_v1_runner(scheduler.vllm_config) else DeviceLookup
    return kind(scheduler, steering, settings)


def _outcomes(scheduled: Any, output: Any) -> list[Outcome]:
    """Of the requests that were decoding."""
    drafts, counts = scheduled.scheduled_spec_decode_tokens, scheduled.num_scheduled_tokens
    return [
        Outcome(name, len(drafts.get(name, ())), given)
        for name, given in zip(output.req_ids, output.sampled_token_ids or (), strict=False)
        if given and (name in drafts or counts.get(name) == 1)
    ]


def _limits(request: Any) -> Limits:
    params = request.sampling_params
    room = request.max_tokens - request.num_output_tokens - 1
    return Limits(room, () if params.ignore_eos else params.all_stop_token_ids)
