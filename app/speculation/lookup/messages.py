"""What the three processes tell each other about the lookup."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .records import record_size

if TYPE_CHECKING:
    from vllm import SamplingParams

# The key of `RequestArgs` in `SamplingParams.extra_args`. Only the front end may set it.
REQUEST_ARGS = "draftgate"
MAX_PREDICTION_TOKENS = 32768


class RequestArgs(NamedTuple):
    """From the front end to the scheduler and the workers, once for each request."""

    # The prompt's last few token ids, and then those of the request's `prediction`.
    prediction: Sequence[int] = ()
    # Requests draft from each other's answers only within one scope, with the shared lookup and
    # with vLLM's `suffix`. A client's is from 1 to 2**62. It is 0 where nothing is shared.
    scope: int = 0
    # Above 0 if the request is captured for `--learn`. Requests of one team have one number.
    capture_team: int = 0
    # Whether `prediction` holds the gateway's own hints, because the client sent none.
    is_hinted: bool = False

    @classmethod
    def of(cls, params: "SamplingParams | None") -> "RequestArgs":
        extra_args = params and params.extra_args
        return cls(*extra_args.get(REQUEST_ARGS, ())) if extra_args else cls()


class LookupCommand(NamedTuple):
    """From the scheduler to the worker: look up in this step."""

    # How many tokens the drafter itself is to propose.
    k: int
    # How long a match must be to replace the drafter's tokens. See `Search.draft`.
    override_lengths: Sequence[int]


class LookupReport(NamedTuple):
    """From the worker to the scheduler: the drafts that this step has verified."""

    req_ids: Sequence[str] = ()
    # A row of `records` for each request, as bytes, which cost least to pickle.
    records: bytes = b""
    width: int = 0
    # The type of the exception that turned the lookup off.
    failure: str | None = None

    def rows(self) -> np.ndarray:
        return np.frombuffer(self.records, np.int32).reshape(-1, record_size(self.width))
