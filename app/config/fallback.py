"""If a start fails with features that are on only by default, it is retried without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import DraftgateError

# `admin` is the scheduler that lets the admin route change a fixed K.
Default = Literal[
    "auto", "lookup", "admin", "attention_backend", "sampled_drafts", "draft_vocabulary"
]

# `tune`, `verify` and `gpu-test` set this, since they must measure the server that they asked for.
NO_FALLBACK_VARIABLE = "_DRAFTGATE_NO_FALLBACK"

_NAMES = {
    "auto": "`auto`",
    "lookup": "the lookup",
    "admin": "the admin route's control of K",
    "attention_backend": "Draftgate's choice of attention backend",
    "sampled_drafts": "sampled drafts",
    "draft_vocabulary": "a draft vocabulary",
}


@dataclass(frozen=True)
class Fallback:
    dropped: Sequence[Default]
    # The first start's error, in whole sentences.
    cause: str

    def __str__(self) -> str:
        names = [_NAMES.get(name, name) for name in self.dropped]
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        return f"It runs without {listed}, because its first start failed. {self.cause}"


class DefaultsFailed(DraftgateError):
    """The start failed while some defaults were on, and may succeed without them."""

    def __init__(self, error: DraftgateError, defaults: Sequence[Default]) -> None:
        super().__init__(str(error))
        self.exit_code = error.exit_code
        cause = str(error).removesuffix(" The log above has the details.")
        self.fallback = Fallback(defaults, cause)
