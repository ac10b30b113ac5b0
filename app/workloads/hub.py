"""Find a workload by its name: built in, a public data set on the Hugging Face hub, or a path."""

from pathlib import Path

from drafters.checkpoint.hub_errors import hub_refusal

from ..errors import DraftgateError, UsageError
from ..utils.text import suggest

# The repository of each data set, and the file of its test split.
DATA_SETS = {
    "gsm8k": ("openai/gsm8k", "main/test-00000-of-00001.parquet"),
    "math500": ("HuggingFaceH4/MATH-500", "test.jsonl"),
    "humaneval": ("openai/openai_humaneval", "openai_humaneval/test-00000-of-00001.parquet"),
    "mbpp": ("google-research-datasets/mbpp", "full/test-00000-of-00001.parquet"),
}
_FOLDER = Path(__file__).parent


def built_in() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.jsonl"))


def names() -> list[str]:
    return [*built_in(), *DATA_SETS]


def find(name: str) -> Path:
    folded = name.lower().replace("_", "-")
    if folded in built_in():
        return _FOLDER / f"{folded}.jsonl"
    path, public = Path(name).expanduser(), folded.replace("-", "")
    if public in DATA_SETS and not path.is_file():
        return download(public)
    if not path.exists():
        advice = suggest(folded, names(), f"Name a file, or one of {', '.join(names())}.")
        raise UsageError(f"There is no workload or file called {name!r}. {advice}")
    return path


def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, file = DATA_SETS[name]
    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # Each version of the hub's client raises other exceptions.
        reason = hub_refusal(repository, error) or (
            f"Cannot download {name} from the hub ({type(error).__name__}). "
            "Check the network and HF_HUB_OFFLINE."
        )
        by_hand = f"copy {file} from the data set {repository} and name that file"
        raise DraftgateError(f"{reason.removesuffix('.')}; or {by_hand}.") from error
