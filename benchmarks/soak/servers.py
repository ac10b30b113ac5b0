"""The servers under test: Draftgate or `vllm serve`, on a tiny model with a drafter."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from app.utils import hardware
from testkit.process import ServerProcess
from testkit.servers import ServerKind, ServerSetup
from testkit.tiny_model import write_tiny_model

MODEL = "tiny"
PROGRAMS = ("draftgate", "vllm")
# n-gram drafts on some steps and not on others. A draft model drafts on every one.
DRAFTERS = ("ngram", "draft_model")


@dataclass(frozen=True)
class SoakServers:
    folder: Path

    def __post_init__(self) -> None:
        write_tiny_model(self.folder / MODEL)

    @contextlib.contextmanager
    def start(
        self, program: str, *flags: str, drafter: str = "ngram", logs: Path | None = None
    ) -> Iterator[ServerProcess]:
        model = str(self.folder / MODEL)
        config: dict[str, object] = {"method": drafter, "num_speculative_tokens": 3}
        config |= {"prompt_lookup_min": 1} if drafter == "ngram" else {"model": model}
        config |= {"prompt_lookup_max": 3} if drafter == "ngram" else {}
        flags += ("--dtype=float32", "--enforce-eager", f"--served-model-name={MODEL}")
        flags += (f"--kv-cache-memory-bytes={hardware.GIB // 8}",)
        flags += (f"--speculative-config={json.dumps(config)}",)
        flags += ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
        # One thread for the engine, so that the front end and the client have the other cores.
        setup = ServerSetup(model, model, 0, flags, {"OMP_NUM_THREADS": "1"})
        logs = logs or Path(tempfile.mkdtemp(prefix=f"{program}-", dir=self.folder))
        with setup.start(ServerKind(program, drafts=False), logs) as server:
            yield server
