"""Public data sets, by name from the Hugging Face hub."""

from pathlib import Path

from drafters.checkpoint.hub_errors import hub_refusal

from ..errors import DraftgateError

# The repository of each, and the file of its test split.
DATA_SETS = {
    "gsm8k": ("openai/gsm8k", "main/test-00000-of-00001.parquet"),
    "math500": ("HuggingFaceH4/MATH-500", "test.jsonl"),
    "humaneval": ("openai/openai_humaneval", "openai_humaneval/test-00000-of-00001.parquet"),
    "mbpp": ("google-research-datasets/mbpp", "full/test-00000-of-00001.parquet"),
}


def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, file = DATA_SETS[name]
    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # The kinds differ with the hub client's version.
        reason = hub_refusal(repository, error) or (
            f"Cannot download {name} from the hub ({type(error).__name__}). "
            "Check the network and HF_HUB_OFFLINE."
        )
        by_hand = f"copy {file} from the data set {repository} and name that file"
        raise DraftgateError(f"{reason.removesuffix('.')}; or {by_hand}.") from error
