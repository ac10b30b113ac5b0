import os
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
DRAFTGATE = Path(sys.executable).with_name("draftgate")
# The environment of every test. It is copied before vLLM's import can change it, and it leaves out
# the developer's own settings.
ENVIRON = {k: v for k, v in os.environ.items() if not k.startswith(("DRAFTGATE_", "VLLM_API_KEY"))}
STARTUP = str(ROOT / "tests/startup")
ENVIRON["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, ENVIRON.get("PYTHONPATH")]))
# Tests run in parallel, and an OpenMP thread spins while it waits for one that has no core.
ENVIRON["OMP_NUM_THREADS"] = "1"
# Without this, each engine spends seconds compiling a few small functions of its sampler.
ENVIRON["TORCHDYNAMO_DISABLE"] = "1"
# Without bytecode, every process would compile Draftgate and any other vLLM release from source.
ENVIRON.pop("PYTHONDONTWRITEBYTECODE", None)
# The one real model is downloaded before its first engine, so no start depends on the hub.
OFFLINE = {"HF_HUB_OFFLINE": "1"}
ENVIRON |= OFFLINE


class Scrape:
    """Prometheus text, read as Prometheus would."""

    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def values(self, name, **labels):
        matching = (s for s in self.samples if labels.items() <= s.labels.items())
        return [sample.value for sample in matching if sample.name == name]

    def value(self, name, **labels):
        (value,) = self.values(name, **labels)
        return value


def as_saved(text):
    """The same file as different editors save it."""
    return {
        "bom": text.encode("utf-8-sig"),
        "crlf": text.replace("\n", "\r\n").encode(),
        "cr": text.replace("\n", "\r").encode(),
        "utf-16": text.encode("utf-16"),
        "blank lines": ("\n" + text.replace("\n", "\n\n")).encode(),
        "no last newline": text.rstrip("\n").encode(),
    }


def shared_data(name):
    """Public data that is kept beside the project, not in it."""
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the public data ../shared/data/{name} is not here")
    return path
