"""The one step that changes this process: its environment, and vLLM's media connector."""

import argparse
import os
from collections.abc import Mapping

from ...config import Deployment
from ...config.sources.environment import VLLM_LIMITS
from ...patching.compat import cli_env_setup
from ..patches.media import restrict_media


def configure_process(
    deployment: Deployment, args: argparse.Namespace, cpu_environment: Mapping[str, str]
) -> None:
    """The engine's processes are spawned later, and inherit all of it, even LD_PRELOAD."""
    cli_env_setup()
    restrict_media(args)
    for name, variable in VLLM_LIMITS.items():  # vLLM enforces these limits too.
        os.environ[variable] = str(getattr(deployment.server, name))
    os.environ.update(cpu_environment)
