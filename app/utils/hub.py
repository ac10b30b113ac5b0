"""The local folder of a checkpoint that is named as a folder or as a hub repository."""

import os
from pathlib import Path

from drafters.checkpoint.hub_errors import hub_refusal
from drafters.checkpoint.source import Broken, Folder, Unreadable, open_source

from ..errors import DraftgateError
from .text import printable

# Only these are downloaded, since a repository may also hold copies in ONNX and other formats.
_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "*.safetensors", "mask_embedding.pt"]


def local_folder(name: str, **hub_options: str | None) -> Path:
    """Download whatever the hub's cache does not have yet."""
    try:
        if isinstance(open_source(name), Folder):
            return Path(name).absolute()
    except (Broken, Unreadable, ValueError) as error:
        raise DraftgateError(printable(str(error))) from error
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, **hub_options))
        if not any(folder.glob("*.safetensors")):  # The EAGLE authors' checkpoints have none.
            snapshot_download(name, allow_patterns=["pytorch_model*"], **hub_options)
    except Exception as error:  # Its type depends on the hub client's HTTP library.
        otherwise = f"Cannot download {name} ({type(error).__name__}). Check the network and disk."
        raise DraftgateError(printable(hub_refusal(name, error) or otherwise)) from error
    return folder


def cached_folder(name: str, revision: str | None, cache_dir: str | None) -> Path:
    """The folder of a checkpoint that vLLM has loaded. This needs no network."""
    if os.path.isdir(name):
        return Path(name).absolute()
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", cache_dir, revision)
    except ValueError:
        config = None
    if not isinstance(config, str):
        raise DraftgateError(f"{name} is neither a folder nor in the hub's cache.")
    return Path(config).parent
