"""Whether vLLM is installed, and can run. Importing this module does not import it."""

from importlib.util import find_spec

from ..errors import DraftgateError

HOW_TO_GET_VLLM = """\
Draftgate never installs it, because each kind of hardware needs its own build. \
Get vLLM 0.32 or later, then install Draftgate beside it:
  ROCm  use the image vllm/vllm-openai-rocm
  CUDA  run `pip install vllm`, or use the image vllm/vllm-openai
  CPU   run `make run` in a Draftgate checkout, or use the image vllm/vllm-openai-cpu
More at https://docs.vllm.ai/en/latest/getting_started/installation/"""


def require_vllm() -> None:
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:  # No origin: only a folder of that name.
        raise DraftgateError(f"vLLM is not installed. {HOW_TO_GET_VLLM}")


def has_device() -> bool:
    """This imports vLLM. A GPU's build cannot even make its parser on a machine with none."""
    try:
        from vllm.platforms import current_platform
    except (ImportError, OSError):
        return False
    return bool(current_platform.device_type)
