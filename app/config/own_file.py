"""Keep a deployment file that Draftgate writes from granting more access than the user's own.

Flags and variables suit one run in one place: the image's host is safe only behind the container's
ports, and its key is in no file. So a written file has the `server` section of the user's file,
and takes a flag's or a variable's value only where a rule here shows that it grants nothing more.
A new setting has no rule, and so is safe by default.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

import drafters

from ..errors import UsageError
from .deployment import Deployment, Server
from .export import without_learning
from .file import read_file
from .flags import split_flags
from .layers import METHOD, PRESET, Layer, read_preset
from .load import config_path

# This replaces the key of the user's file. `serve` refuses it unless a real key overrides it.
KEY_PLACEHOLDER = "${DRAFTGATE_API_KEY}"

# These give nobody access to anything.
NEUTRAL = ("port", "metrics_window", "skip_check", "stall_timeout", "log_format")
LIMITS = (
    *("max_body_bytes", "max_total_body_bytes", "max_json_depth", "max_json_items"),
    *("max_json_numbers", "max_n", "max_prompts", "max_prompt_chars", "client_timeout"),
)


def _no_higher(given: Any, own: Any) -> bool:
    return given is not None and own is not None and given <= own


# Whether the value of a flag or a variable opens no more than the file's, or the default.
_OPENS_NO_MORE: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(NEUTRAL, lambda _given, _own: True),
    **dict.fromkeys((*LIMITS, "record_sample_rate", "no_auth", "share_cache"), _no_higher),
    "learn_share": _no_higher,
    **dict.fromkeys(("close_metrics", "close_adapters"), lambda given, _own: given is True),
    "host": lambda given, _own: given in ("127.0.0.1", "::1", "localhost"),
    **dict.fromkeys(("record", "learn"), lambda given, _own: given is None),
    "api_key_file": lambda _given, own: own is None,
}


class LearningStart(BaseModel):
    """The target and drafter that a file names. Its learning folder belongs to them."""

    model: str | None = None
    method: str | None = None
    checkpoint: str | None = None

    def is_kept_by(self, deployment: Deployment) -> bool:
        drafter = deployment.drafter
        method = drafter.method and drafters.find(drafter.method).name
        if method in ("none", "ngram", "suffix"):
            return False
        if self.method and drafters.find(self.method).name != method:
            return False
        if self.model and self.model == drafter.model and not self.checkpoint:
            return True  # The file's model is a drafter that names its target.
        # A file that names no drafter starts a new head, and no written file does.
        names_one = bool(self.method or self.checkpoint)
        same_target = self.model in (None, deployment.model)
        return names_one and same_target and self.checkpoint == drafter.model


class OwnFile(BaseModel):
    """The access settings of the user's own file. They are empty if there is no file."""

    server: dict[str, Any] = {}
    has_api_key: bool = False
    # This is None unless the file has `learn`.
    learning_start: LearningStart | None = None

    def confine(self, deployment: Deployment) -> Deployment:
        """Make a deployment, whose secrets have been removed, safe to write to a file."""
        left_out = set(self.left_out(deployment))
        taken = deployment.server.model_dump(exclude_unset=True, exclude=left_out)
        server, engine = Server.model_validate(self.server | taken), deployment.engine
        if self.has_api_key and server.api_key_file is None:
            engine = engine | {"api_key": KEY_PLACEHOLDER}
        confined = deployment.model_copy(update={"server": server, "engine": engine})
        return without_learning(confined) if self.drops_learning(deployment) else confined

    def drops_learning(self, deployment: Deployment) -> bool:
        """Whether `confine` leaves out the file's `learn`, as `serve` would refuse its folder."""
        server, start = deployment.server, self.learning_start
        turned_off = "learn" in server.model_fields_set and server.learn is None
        return not (start is None or turned_off or start.is_kept_by(deployment))

    def left_out(self, deployment: Deployment) -> list[str]:
        """The server settings whose values `confine` does not take from `deployment`."""
        own = Server.model_validate(self.server).model_dump()
        return [
            name
            for name, value in deployment.server.model_dump(exclude_unset=True).items()
            if value != own[name]
            and not (name in _OPENS_NO_MORE and _OPENS_NO_MORE[name](value, own[name]))
        ]


def read_own_file(argv: Sequence[str], environ: Mapping[str, str]) -> OwnFile:
    """Read the file that these arguments name, without the flags and variables over it."""
    if (path := config_path(split_flags(argv), environ)) is None:
        return OwnFile()
    if not path.is_file():
        return OwnFile(has_api_key=True)  # A pipe cannot be read twice, and may have held a key.
    file = read_file(path)
    settings = file.settings
    server: dict[str, Any] = {}
    for key, setting in settings.items():
        if key[0] == "server":
            with contextlib.suppress(ValidationError):  # A flag or a variable has replaced it.
                valid = Server.model_validate({key[1]: setting.value})
                server |= valid.model_dump(mode="json", exclude_unset=True)
    return OwnFile(
        server=server,
        has_api_key=("engine", "api_key") in settings,
        learning_start=_learning_start(file) if server.get("learn") else None,
    )


def _learning_start(file: Layer) -> LearningStart:
    if PRESET in file.settings:
        with contextlib.suppress(UsageError):  # A flag or a variable has replaced it.
            file = file.over(read_preset(file.settings[PRESET]))
    keys = {"model": ("model",), "method": METHOD, "checkpoint": ("drafter", "model")}
    given = {name: file.settings[key].value for name, key in keys.items() if key in file.settings}
    return LearningStart(**{name: str(value).strip() for name, value in given.items() if value})
