"""The checkpoints that a run begins with: whether they suit the method, and where they are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import drafters
from drafters.checkpoint.hub_errors import hub_refusal

from ..config import Deployment
from ..config.deployment import Drafter
from ..config.export import without_drafter
from ..errors import DraftgateError, UsageError
from ..measure.launch.fit import check_fit, require_fit
from ..utils.text import printable, suggest

METHODS = ("eagle3", "dflash", "dspark", "mtp", "draft-model")
# A repository may also hold copies in ONNX and other formats.
_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "*.safetensors"]


def with_checkpoint(base: Deployment, method: str | None, model: str | None) -> Deployment:
    return base.model_copy(update={"drafter": Drafter(method=method, model=model)})


def choose_method(
    stated: str | None, start_from: str | None, base: Deployment, secrets: Mapping[str, Any]
) -> str:
    """`start_from` must fit the target, and shows the method if none is `stated`."""
    require_fit(without_drafter(base), secrets)
    if start_from and not stated:
        report = check_fit(with_checkpoint(base, None, start_from), secrets)
        if report.method is None:
            causes = " ".join(finding.message for finding in report.findings)
            raise UsageError(printable(causes or f"{start_from} does not show its --method."))
        stated = report.method
    method = drafters.find(stated or METHODS[0]).name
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


def local_folder(name: str, **hub_options: Any) -> Path:
    """It downloads what the hub's cache does not have yet."""
    if Path(name).is_dir():
        return Path(name).absolute()
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, **hub_options))
        if not any(folder.glob("*.safetensors")):  # The EAGLE authors' checkpoints have none.
            snapshot_download(name, allow_patterns=["pytorch_model*"], **hub_options)
    except Exception as error:  # Which one depends on the hub client's HTTP library.
        otherwise = f"Cannot download {name} ({type(error).__name__}). Check the network and disk."
        raise DraftgateError(printable(hub_refusal(name, error) or otherwise)) from error
    return folder
