"""Find out how large a model is, and download it, with a plain sentence for each failure."""

from pathlib import Path

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    model_info,
    snapshot_download,
)

from app.errors import DraftgateError
from drafters.checkpoint.hub_errors import hub_refusal

# Only these are downloaded, because a repository may also hold much larger ONNX copies.
FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]


def local_copy(model: str) -> Path | None:
    if Path(model).is_dir():
        return Path(model)
    try:
        folder = Path(snapshot_download(model, allow_patterns=FILES, local_files_only=True))
    except (OSError, ValueError):
        return None
    # An interrupted download leaves a folder with no weights.
    return folder if any(folder.glob("*.safetensors")) else None


def hub_confirms(model: str) -> bool:
    """Whether the hub answers, and names the commit that is on disk."""
    folder = local_copy(model)
    try:
        return folder is not None and model_info(model, timeout=10).sha == folder.name
    except Exception:  # The error's type depends on the release of huggingface_hub.
        return False


def weight_bytes(model: str) -> int:
    if folder := local_copy(model):
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    try:
        names = [file.rfilename for file in model_info(model, timeout=30).siblings]
        # Each file is asked for its size, because a mirror may list the files without their sizes.
        urls = [hf_hub_url(model, name) for name in names if name.endswith(".safetensors")]
        return sum(get_hf_file_metadata(url).size or 0 for url in urls)
    except Exception as error:
        raise _explained(model, error) from error


def download(model: str) -> None:
    if local_copy(model) is None:
        try:
            # The commit comes from a file, because a mirror's index may be ahead of its files.
            commit = Path(hf_hub_download(model, "config.json")).parent.name
            snapshot_download(model, revision=commit, allow_patterns=FILES)
        except Exception as error:
            raise _explained(model, error) from error


def _explained(model: str, error: Exception) -> DraftgateError:
    if refusal := hub_refusal(model, error):
        return DraftgateError(refusal)
    if isinstance(error, errors.HFValidationError):
        return DraftgateError(f"{model} is neither a folder nor a hub name, so check the name.")
    if (isinstance(error, OSError) and error.filename) or "No space left" in str(error):
        return DraftgateError(
            f"Cannot store {model} ({error}), so free some space or point HF_HOME elsewhere."
        )
    return DraftgateError(
        f"Cannot reach Hugging Face to download {model}, "
        "so check the network and any proxy, then run make again."
    )
