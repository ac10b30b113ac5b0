"""Turn vLLM's flags into the options of a deployment file, for `tune` and `verify`."""

from dataclasses import replace
from typing import Any

from ...config import Deployment
from ...config.vllm_flags import options_of, read_flags
from ...patching.compat import RELEASE
from .arguments import make_parser


def flags_as_options(deployment: Deployment) -> tuple[str | None, dict[str, Any]]:
    """The model, if it follows a flag that only the installed vLLM knows, and the options."""
    # vLLM's parser refuses a wrong value now, where an engine would only as it starts. The last
    # word keeps that parser from reading past a dotted flag with no value.
    model = make_parser().parse_args([*deployment.engine_flags, "--port=0"]).model_tag
    flags = (
        flag if flag.row else replace(flag, values=tuple(v for v in flag.values if v != model))
        for flag in read_flags(deployment.engine_flags, RELEASE)
    )
    return model, options_of(flags)
