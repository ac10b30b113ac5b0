"""`make run`: check the memory, download the models, and become `draftgate serve`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import drafters
from app.config import load_deployment
from app.errors import DraftgateError
from app.utils import hardware
from scripts import models

DEPLOY = Path(__file__).parent.parent / "deploy"
PAIR = DEPLOY / "cpu-draft-model.yaml"
SMALLER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def serve_arguments(model: str, flags: Sequence[str]) -> list[str]:
    """SmolLM2-135M drafts for the 1.7B. Any other target gets ngram, which needs no drafter."""
    if model in ("", load_deployment(["--config", str(PAIR)], {}).model):
        return ["--config", str(PAIR), *flags]
    return [f"--model={model}", "--config", str(DEPLOY / "cpu-ngram.yaml"), *flags]


def check_memory(model: str, weights: int, available: int) -> None:
    # This allows for the weights, a KV cache for one full context, and two processes with torch.
    needed = 1.65 * weights + 2 * hardware.GIB
    if available < needed:
        smaller = f" or run `make run MODEL={SMALLER}`" if weights > hardware.GIB else ""
        raise DraftgateError(
            f"{model} needs about {needed / hardware.GIB:.1f} GiB of memory and "
            f"{available / hardware.GIB:.1f} GiB is available, so free some{smaller}."
        )


def prepare(arguments: Sequence[str]) -> list[str]:
    """Check the memory and download what is missing. Returns the models' names."""
    deployment = load_deployment(arguments, os.environ)
    names = [str(deployment.model)]
    method, drafter = deployment.drafter.method, deployment.drafter.model
    if drafter and (method is None or drafters.find(method).checkpoint != "never"):
        names.append(drafter)
    sizes = {name: models.weight_bytes(name) for name in names}
    check_memory(names[0], sum(sizes.values()), hardware.available_memory())
    for name, size in sizes.items():
        if models.local_copy(name) is None:
            print(f"Downloading {name} ({size / 1e9:.1f} GB).", file=sys.stderr)
            models.download(name)
    return names


def main() -> None:
    try:
        arguments = serve_arguments(os.environ.get("MODEL", "").strip(), sys.argv[1:])
        names = prepare(arguments)
    except DraftgateError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    print("Starting the engine. This takes a minute or two.", file=sys.stderr, flush=True)
    command = str(Path(sys.executable).with_name("draftgate"))
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    # Everything is on disk, but vLLM would keep asking the hub, or fetch another commit.
    if not all(Path(name).is_dir() or models.hub_confirms(name) for name in names):
        defaults["HF_HUB_OFFLINE"] = "1"
    os.execve(command, [command, "serve", *arguments], defaults | dict(os.environ))


if __name__ == "__main__":
    main()
