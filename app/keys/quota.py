"""The limits of a key: what the keys of one name have in use, and each request's share of it."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from pydantic import TypeAdapter, ValidationError

from ..errors import RequestError
from ..request_context import RequestContext
from .file import Terms

_MAX_SEQUENCE_WAIT = 30
_INT = TypeAdapter(int)  # As lenient as vLLM's validation, which accepts "2" and 2.0.
_BYTES_PER_TOKEN = 4
_DEFAULT_ANSWER_TOKENS = 256
_LENGTH_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# An image or a sound in OpenAI's or Anthropic's form. Its size says little about its tokens.
_MEDIA = re.compile(rb';base64,[^"]*|"data": ?"[^"]*')


def count_of(value: object) -> int:
    """A field of a body that is not validated yet, or 0 if it is not a count."""
    try:
        return max(0, _INT.validate_python(value or 0))
    except ValidationError:
        return 0


def estimate_tokens(raw: bytes, body: Mapping[str, object], sequences: int) -> int:
    """The tokens that a request may use, judged before its prompt is tokenized."""
    text_bytes = len(raw) - sum(match.end() - match.start() for match in _MEDIA.finditer(raw))
    length = count_of(next(filter(None, map(body.get, _LENGTH_FIELDS)), None))
    return text_bytes // _BYTES_PER_TOKEN + sequences * (length or _DEFAULT_ANSWER_TOKENS)


class Bucket:
    """A token bucket for a limit per minute.

    A request's cost is known only as it ends, so the bucket takes refunds and debts. Rate-limit
    libraries only take a cost that is known beforehand.
    """

    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        # The bucket stores what is missing from it, so that a new limit applies at once.
        self._missing = 0.0
        self._refilled_at = monotonic()

    def level(self) -> tuple[int, float]:
        """What the bucket holds, and the seconds until it is full."""
        missing = self._refill()
        return max(0, int(self.per_minute - missing)), 60 * missing / self.per_minute

    def take(self, amount: int) -> None:
        """A negative amount is a refund."""
        self._missing = max(0.0, self._refill() + amount)

    def seconds_until(self, amount: int) -> float:
        """The wait until the bucket holds this amount, or is full."""
        short = self._refill() - max(0, self.per_minute - amount)
        return max(0.0, 60 * short / self.per_minute)

    def _refill(self) -> float:
        before, self._refilled_at = self._refilled_at, monotonic()
        refilled = (self._refilled_at - before) * self.per_minute / 60
        self._missing = max(0.0, self._missing - refilled)
        return self._missing


@dataclass(slots=True, eq=False)
class Share:
    """What one request holds of its quota."""

    quota: "Quota"
    ctx: RequestContext
    requests: int = 0
    sequences: int = 0
    tokens: int = 0

    @property
    def used_tokens(self) -> int:
        usage = self.ctx.usage
        return 0 if usage is None else usage.prompt_tokens + usage.output_tokens


class Quota:
    """A request passes `admit`, then `reserve` if it generates, and always `release`."""

    def __init__(self) -> None:
        self._max_sequences: int | None = None
        self._requests: Bucket | None = None
        self._tokens: Bucket | None = None
        self._sequences = 0
        # If the last request was refused by tokens_per_minute, this is its estimate.
        self._refused_tokens = 0
        # The shares that hold a sequence, from the oldest to the newest.
        self._running: dict[Share, None] = {}

    def follow(self, terms: Terms) -> None:
        """Take the key's limits, which its file may have changed. What is in use stays counted."""
        self._max_sequences = terms.max_sequences
        self._requests = _resized(self._requests, terms.requests_per_minute)
        self._tokens = _resized(self._tokens, terms.tokens_per_minute)

    def admit(self, share: Share, sequences: int, *, generates: bool) -> None:
        """Check the limits before the body is read, when a refusal costs the other keys least."""
        if (bucket := self._requests) is not None:
            if wait := bucket.seconds_until(1):
                raise _over(f"requests_per_minute={bucket.per_minute}", wait)
            bucket.take(1)
            share.requests = 1
        if sequences:
            self._hold(share, sequences)
        if generates and self._refused_tokens and (bucket := self._tokens) is not None:
            # Assume that this request is like the last one that was refused, but only while less
            # than a second's tokens are left. Otherwise one large request would block small ones.
            nearly_empty = bucket.seconds_until(min(self._refused_tokens, bucket.per_minute // 60))
            if nearly_empty:
                self._require_tokens(bucket, self._refused_tokens)

    def reserve(self, share: Share, sequences: int, tokens: int) -> None:
        """Check the limits again once the body is parsed. `tokens` is an estimate."""
        self._hold(share, sequences)
        if (bucket := self._tokens) is None:
            return
        for other in self._running:  # A long answer may have outgrown its estimate.
            if (used := other.used_tokens) > other.tokens:
                self._charge(other, used)
        self._require_tokens(bucket, tokens)
        self._charge(share, min(tokens, bucket.per_minute))

    def release(self, share: Share) -> None:
        """Give back all but what the request has used. A second call does no harm."""
        self._sequences -= share.sequences
        share.sequences = 0
        self._running.pop(share, None)
        self._charge(share, share.used_tokens)
        error = share.ctx.error
        if self._requests is not None and error is not None and error.status in (429, 503):
            self._requests.take(-share.requests)  # Otherwise retries would use the limit up.
            share.requests = 0

    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's rate-limit headers.

        OpenAI has none for sequences, so those for requests describe `max_sequences` if less is
        left of it than of `requests_per_minute`.
        """
        requests, headers = None, []
        if (bucket := self._requests) is not None:
            requests = bucket.per_minute, *bucket.level()
        if (most := self._max_sequences) is not None:
            free = max(0, most - self._sequences)
            if requests is None or free < requests[1]:
                requests = most, free, self._sequence_wait() if self._sequences else 0
        if requests is not None:
            headers += _headers(b"requests", *requests)
        if (bucket := self._tokens) is not None:
            headers += _headers(b"tokens", bucket.per_minute, *bucket.level())
        return headers

    def _hold(self, share: Share, sequences: int) -> None:
        total, most = self._sequences + sequences - share.sequences, self._max_sequences
        if most is not None and sequences > most:
            message = (
                f"The request asks for {sequences} answers at once, but this key has "
                f"max_sequences={most}. Split it into smaller requests."
            )
            raise RequestError(429, message, reason="rate_limit")
        if most is not None and total > most:
            raise _over(f"max_sequences={most}", self._sequence_wait(besides=share))
        self._sequences, share.sequences = total, sequences
        self._running[share] = None

    def _require_tokens(self, bucket: Bucket, tokens: int) -> None:
        wait = bucket.seconds_until(tokens)
        self._refused_tokens = tokens if wait else 0
        if wait:
            raise _over(f"tokens_per_minute={bucket.per_minute}", wait)

    def _charge(self, share: Share, tokens: int) -> None:
        if self._tokens is not None and tokens != share.tokens:
            self._tokens.take(tokens - share.tokens)
        share.tokens = tokens

    def _sequence_wait(self, besides: Share | None = None) -> float:
        """Guess the wait for a sequence as the newest request's age, so that retries back off."""
        newest = next(share for share in reversed(self._running) if share is not besides)
        return min(max(1, time.perf_counter() - newest.ctx.started_at), _MAX_SEQUENCE_WAIT)


def _resized(bucket: Bucket | None, per_minute: int | None) -> Bucket | None:
    if per_minute is None:
        return None
    bucket = bucket or Bucket(per_minute)
    bucket.per_minute = per_minute
    return bucket


def _over(limit: str, wait: float) -> RequestError:
    message = f"This key is at its limit of {limit}. Send the request again in {math.ceil(wait)} s."
    return RequestError(429, message, reason="rate_limit", retry_after=wait)


def _headers(kind: bytes, limit: int, remaining: int, reset: float) -> list[tuple[bytes, bytes]]:
    return [
        (b"x-ratelimit-limit-" + kind, b"%d" % limit),
        (b"x-ratelimit-remaining-" + kind, b"%d" % remaining),
        (b"x-ratelimit-reset-" + kind, _duration(math.ceil(1000 * reset))),
    ]


def _duration(milliseconds: int) -> bytes:
    """A duration as OpenAI writes it: 250ms, 1.5s or 6m0s."""
    if 0 < milliseconds < 1000:
        return b"%dms" % milliseconds
    minutes, rest = divmod(milliseconds, 60_000)
    return b"%dm%gs" % (minutes, rest / 1000) if minutes else b"%gs" % (rest / 1000)
