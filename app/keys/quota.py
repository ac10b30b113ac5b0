"""What the keys of one name have in use, and each request's share of it."""

import math
import time
from dataclasses import dataclass

from ..errors import RequestError
from ..request_context import RequestContext
from .bucket import Bucket
from .file import Terms

_MAX_SEQUENCE_WAIT = 30


@dataclass(slots=True, eq=False)
class Share:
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
    def __init__(self) -> None:
        self._terms: Terms | None = None
        self._max_sequences: int | None = None
        self._requests: Bucket | None = None
        self._tokens: Bucket | None = None
        self._sequences = 0
        # The estimate of the last request to generate, if it was refused for its tokens.
        self._refused_tokens = 0
        # Those that hold a sequence, the oldest first.
        self._running: dict[Share, None] = {}

    def follow(self, terms: Terms) -> None:
        """What is in use stays counted when the key file changes a limit."""
        if terms is self._terms:
            return
        self._terms, self._max_sequences = terms, terms.max_sequences
        self._requests = _resized(self._requests, terms.requests_per_minute)
        self._tokens = _resized(self._tokens, terms.tokens_per_minute)

    def admit(self, share: Share, sequences: int, *, generates: bool) -> None:
        """Before the body is read, when a refusal costs the other keys least."""
        if (bucket := self._requests) is not None:
            if wait := bucket.seconds_until(1):
                raise _over(f"requests_per_minute={bucket.per_minute}", wait)
            bucket.take(1)
            share.requests = 1
        if sequences:
            self._hold(share, sequences)
        if generates and self._refused_tokens and (bucket := self._tokens) is not None:
            # Only with under a second's tokens left, or one large request would hold up the small.
            nearly_empty = bucket.seconds_until(min(self._refused_tokens, bucket.per_minute // 60))
            if nearly_empty:
                self._require_tokens(bucket, self._refused_tokens)

    def reserve(self, share: Share, sequences: int, tokens: int) -> None:
        """Once the body shows what the request will generate. `tokens` is an estimate."""
        self._hold(share, sequences)
        if (bucket := self._tokens) is None:
            return
        for other in self._running:  # A long answer may have outgrown its estimate.
            if (used := other.used_tokens) > other.tokens:
                self._charge(other, used)
        self._require_tokens(bucket, tokens)
        self._charge(share, min(tokens, bucket.per_minute))

    def release(self, share: Share) -> None:
        """Give back all but what the request has used. It may be called again."""
        self._sequences -= share.sequences
        share.sequences = 0
        self._running.pop(share, None)
        self._charge(share, share.used_tokens)
        error = share.ctx.error
        if self._requests is not None and error is not None and error.status in (429, 503):
            self._requests.take(-share.requests)  # Else its retries would use the limit up.
            share.requests = 0

    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's. It has none for sequences, so those for requests give the nearer limit."""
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
                f"The request asks for {sequences} answers at once, and this key has "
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
        """A guess: as long again as the newest request has run. So retries back off."""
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
    """As OpenAI writes one: 250ms, 1.5s or 6m0s."""
    if 0 < milliseconds < 1000:
        return b"%dms" % milliseconds
    minutes, rest = divmod(milliseconds, 60_000)
    return b"%dm%gs" % (minutes, rest / 1000) if minutes else b"%gs" % (rest / 1000)
