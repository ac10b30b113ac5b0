"""All of a gateway's metrics, and the series of its HTTP requests."""

import math
import os
import shlex
from collections.abc import Mapping
from typing import get_args

from prometheus_client import Counter, Histogram

from ..config import Deployment
from ..config.fallback import Fallback
from ..errors import Reason
from ..keys.metrics import KeyMetrics
from ..request_context import RequestContext
from ..utils import log_queue
from .kinds import KindMetrics
from .learning import LearningMetrics
from .registry import Registry
from .speculation import SpeculationMetrics

_DURATION_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_MAX_CAUSE_CHARS = 300


class Metrics:
    def __init__(
        self,
        model: str,
        method: str,
        tokens: int,
        window: int,
        max_k: int | None = None,
        baseline: str = "unmeasured",
        max_width: int | None = None,
    ) -> None:
        labels = {"model": model, "method": method}
        self.registry = Registry(labels)
        self.requests = RequestMetrics(self.registry)
        self.keys, self._kinds = KeyMetrics(labels), KindMetrics(labels)
        self.registry.register(self._kinds)
        # Its series have paths and options of this machine, so only a caller there gets them.
        self.local = Registry(labels)
        self.speculation = SpeculationMetrics(
            labels, tokens, window, max_k=max_k, baseline=baseline, max_width=max_width
        )
        self.registry.register(self.speculation)
        self.learning = LearningMetrics(labels)
        self.registry.register(self.learning)
        text = "Log lines that the API process dropped, for a slow reader or a full disk."
        self.registry.counter("log_dropped_lines", text, log_queue.dropped_lines)

    def finished(self, ctx: RequestContext, status: int) -> None:
        self.keys.finished(ctx, status)
        if (usage := ctx.usage) is not None and ctx.kind is not None:
            counts = {"decode_steps": usage.decode_steps, "decode_tokens": usage.decode_tokens}
            counts["prediction_accepted_tokens"] = usage.accepted_prediction_tokens
            self.count(ctx.key_name, ctx.kind, counts)

    def count(self, key_name: str | None, kind: str, counts: Mapping[str, int]) -> None:
        """`counts` has some of `DRAFTING_COUNTS`."""
        self._kinds.add(kind, counts)
        self.speculation.by_group.add("kind", kind, counts)
        if key_name is not None:
            self.keys.add(key_name, counts)
            self.speculation.by_group.add("key", key_name, counts)

    def export_deployment(
        self, deployment: Deployment, has_api_key: bool, can_be_auto: bool, gpus: int
    ) -> None:
        self.registry.gauge("engine_gpus", "The GPUs of one engine. 0 on a CPU.").set(gpus)
        secrets = dict.fromkeys([*["--api-key"] * has_api_key, *deployment.secret_flags])
        record = deployment.server.record
        labels = {
            "arguments": shlex.join(deployment.arguments),
            "folder": os.getcwd(),
            "secrets": " ".join(secrets),
            "record": os.path.expanduser(record) if record else "",
            "can_be_auto": str(can_be_auto).lower(),
        }
        # A path need not be UTF-8, which a label must be.
        labels = {name: text.encode(errors="replace").decode() for name, text in labels.items()}
        self.local.gauge("deployment_info", "How the gateway was started.", **labels).set(1)

    def export_cache_share(self, share: float | None) -> None:
        text = "The drafter's share of the KV cache, by the checkpoints' configs. NaN if unknown."
        self.registry.gauge("drafter_cache_share", text).set(math.nan if share is None else share)

    def export_fallback(self, fallback: Fallback | None) -> None:
        dropped, cause = (",".join(fallback.dropped), fallback.cause) if fallback else ("", "")
        text = (
            "1 if the first start failed, and the gateway runs without the defaults in `dropped`."
        )
        labels = {"dropped": dropped, "cause": cause[:_MAX_CAUSE_CHARS]}
        self.registry.gauge("start_fallback", text, **labels).set(bool(dropped))


class RequestMetrics:
    def __init__(self, registry: Registry) -> None:
        names, self._labels = list(registry.labels), tuple(registry.labels.values())
        text = "Finished HTTP requests."
        self._requests = Counter(
            "draftgate_requests", text, [*names, "route", "status"], registry=registry
        )
        self._duration = Histogram(
            "draftgate_request_duration_seconds",
            "Time from a request's arrival to the end of its response.",
            [*names, "route"],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        # Every reason starts at 0, so that PromQL sees its first increase.
        self._refusals: dict[str, int] = dict.fromkeys(get_args(Reason), 0)
        text = "Requests refused for a key, a limit or the gateway's state."
        registry.counter("refusals", text, lambda: self._refusals, by="reason")
        text = "HTTP requests being answered, this scrape included."
        self._in_flight = registry.gauge("requests_in_flight", text)
        text = "Sequences admitted and not yet answered, running ones included."
        self.queue_length = registry.gauge("queue_length", text)
        self.queue_limit = registry.gauge("queue_limit", "The most sequences admitted at once.")
        self.ready = registry.gauge("ready", "1 while the gateway takes traffic.")

    def refused(self, reason: Reason) -> None:
        self._refusals[reason] += 1

    def started(self) -> None:
        self._in_flight.inc()

    def finished(self, route: str, status: int, seconds: float) -> None:
        self._in_flight.dec()
        self._requests.labels(*self._labels, route, status).inc()
        self._duration.labels(*self._labels, route).observe(seconds)
