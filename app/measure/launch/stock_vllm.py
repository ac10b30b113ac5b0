"""`vllm serve` as a child process that dies with its parent, however that ends."""

import os
from importlib import metadata

from drafters.releases import installed_version

from .child import attach_to_launcher

_version = metadata.version


def _version_of_any_build(distribution_name: str) -> str:
    """The command looks up a distribution named vllm, and the CPU build has another name."""
    try:
        return _version(distribution_name)
    except metadata.PackageNotFoundError:
        if distribution_name != "vllm":
            raise
        return f"{installed_version()}+cpu"


if __name__ == "__main__":
    attach_to_launcher(os.killpg)  # `vllm serve` has no reaper to end its engine.
    metadata.version = _version_of_any_build
    command, *_ = metadata.entry_points(group="console_scripts", name="vllm")
    command.load()()
