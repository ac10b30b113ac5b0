"""Turn vLLM's exceptions at start-up into one sentence of cause and a hint."""

import contextlib
from collections.abc import Iterator

from ...errors import DraftgateError, UsageError
from ...utils.text import printable

_LESS_MEMORY = "Free some memory, or lower --max-model-len or --gpu-memory-utilization."
# Each hint is keyed by words of vLLM's message. No setting of the drafter can cause these first
# errors, which come from the files or the free memory.
_MACHINE_HINTS = {
    "less than desired": _LESS_MEMORY,
    "less than requested memory": "Free some memory, or lower --kv-cache-memory-bytes.",
    "cannot find any model weights": "Download the whole checkpoint, or check --load-format.",
    "error while deserializing header": "A weight file is damaged. Download it again.",
    # safetensors also says this of a file that it may not read, and it saves files with mode 600.
    "no such file or directory: /": "If the file exists, let this user read it: chmod a+r.",
}
_HINTS = {
    "model runner v1 does not support": "That needs the V2 runner: use a GPU, or install "
    "triton-cpu, with VLLM_USE_V2_MODEL_RUNNER unset. Otherwise choose another drafter.",
    "kv cache is needed": "Lower --max-model-len, or give the cache more memory.",
    "no available memory for the cache": "Raise --gpu-memory-utilization, or use more GPUs.",
    "out of memory": _LESS_MEMORY,
    "allocate memory": _LESS_MEMORY,
    "consider increasing max_num_batched_tokens": "With LoRA, --max-num-batched-tokens must be at "
    "least --max-num-seqs times (K + 1).",
    **_MACHINE_HINTS,
}
_MAX_CAUSE_CHARS = 600


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """vLLM refuses a setting with an exception of any type."""
    try:
        yield
    except DraftgateError:
        raise
    except OSError as error:
        raise DraftgateError(f"vLLM cannot read the model: {cause_of(error)}") from error
    except Exception as error:
        cause = cause_of(error)
        message = f"vLLM refuses these settings: {cause} {hint_for(cause) or ''}"
        raise UsageError(message.rstrip()) from error


def hint_for(cause: str) -> str | None:
    return next((hint for sign, hint in _HINTS.items() if sign in cause.lower()), None)


def is_of_the_machine(cause: str) -> bool:
    """Whether the files or the free memory are at fault, so that a second start would fail too."""
    return any(sign in cause.lower() for sign in _MACHINE_HINTS)


def cause_of(error: BaseException) -> str:
    from pydantic import ValidationError  # Each of the engine's processes imports this module.

    if isinstance(error, ValidationError):  # pydantic's text repeats the input, hub token included.
        text = "; ".join(
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ")
            for item in error.errors()
        )
    else:
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    text = " ".join(printable(text).replace("Value error, ", "").removeprefix("Error: ").split())
    return (text[:_MAX_CAUSE_CHARS] or type(error).__name__).rstrip(".") + "."
