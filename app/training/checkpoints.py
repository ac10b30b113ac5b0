"""The checkpoints that a run begins with: whether they suit the method, and where they are."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import drafters
from drafters.checkpoint.checkpoint import load_checkpoint
from drafters.checkpoint.source import Broken, Folder, Unreadable

from ..config import Deployment
from ..config.deployment import Drafter
from ..config.export import without_drafter
from ..errors import UsageError
from ..measure.launch.fit import check_fit, require_fit
from ..utils.hub import local_folder
from ..utils.text import printable, suggest
from .folder import Record
from .trainer.job import Models

METHODS = ("eagle3", "dflash", "dspark", "mtp", "draft-model")


@dataclass(frozen=True)
class TargetIdentity:
    """What tells whether a recorded answer came from the target."""

    names: Collection[str]
    vocabulary: int

    def has_tokens(self, tokens: object) -> bool:
        return isinstance(tokens, list) and all(
            type(token) is int and 0 <= token < self.vocabulary for token in tokens
        )


def with_checkpoint(base: Deployment, method: str | None, model: str | None) -> Deployment:
    return base.model_copy(update={"drafter": Drafter(method=method, model=model)})


def choose_method(
    given: str | None, start_from: str | None, base: Deployment, secrets: Mapping[str, Any]
) -> str:
    """Check that `start_from` fits the target. If no method is `given`, take the checkpoint's."""
    require_fit(without_drafter(base), secrets)
    if start_from and not given:
        report = check_fit(with_checkpoint(base, None, start_from), secrets)
        if report.method is None:
            causes = " ".join(finding.message for finding in report.findings)
            raise UsageError(printable(causes or f"Give --method for {start_from}."))
        given = report.method
    method = drafters.find(given or METHODS[0]).name
    if method not in METHODS:
        advice = suggest(method, METHODS, f"Give --method one of {', '.join(METHODS)}.")
        raise UsageError(printable(f"The method {method!r} cannot be trained. {advice}"))
    if method == "draft-model" and not start_from:
        raise UsageError(
            "A draft model is distilled from a small model with the target's tokenizer. "
            "Name one with --from."
        )
    if start_from or method == "mtp":
        require_fit(with_checkpoint(base, method, start_from), secrets)
    return method


def fetch_models(record: Record, engine: Mapping[str, Any]) -> Models:
    """Download whatever the hub's cache does not have yet."""
    hub = {"cache_dir": engine.get("download_dir"), "token": engine.get("hf_token")}
    start_from = record.options.start_from
    return Models(
        method=record.options.method,
        target_name=record.data.model,
        target=local_folder(record.data.model, revision=engine.get("revision"), **hub),
        start_name=start_from,
        start_from=local_folder(start_from, **hub) if start_from else None,
        trust_remote_code=bool(engine.get("trust_remote_code")),
    )


def identify_target(models: Models, base: Deployment) -> TargetIdentity:
    try:
        vocabulary = load_checkpoint(Folder(str(models.target))).number("vocab_size")
    except (Broken, Unreadable) as error:
        raise UsageError(str(error)) from error
    served = base.engine.get("served_model_name") or []
    names = [models.target_name, *([served] if isinstance(served, str) else served)]
    return TargetIdentity(names, vocabulary or 1 << 31)
