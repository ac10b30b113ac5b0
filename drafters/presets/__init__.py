"""Whole deployments for the target and drafter pairs that others have published."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

_AMD_POST = '"Exploring Speculative Decoding in vLLM on AMD GPUs", vLLM blog, 2026-08-23'
CREDIT = f"Measured by AMD and Embedded LLM, not by Draftgate: {_AMD_POST}."
OPT_INS = {
    "remote-code": "The published run had --trust-remote-code, which runs a checkpoint's own "
    "code. Add it yourself if vLLM asks for it and you trust the publisher.",
    "int4-all-reduce": "The published run had VLLM_ROCM_QUICK_REDUCE_QUANTIZATION=INT4, which "
    "changes the numerics. Set it yourself if you accept that.",
    "gemma-template": "The published run had --chat-template with "
    "examples/tool_chat_template_gemma4.jinja from vLLM's repository. Add it for tool calls.",
}


@dataclass(frozen=True)
class Preset:
    name: str
    model: str
    drafter: Mapping[str, Any]
    engine: Mapping[str, Any]
    environment: Mapping[str, str]
    opt_in: tuple[str, ...]
    gpu: str
    # None where the source gives no speed-up.
    speedup: tuple[float, float] | None
    speedup_any_k: tuple[float, float] | None
    source: str


@cache
def presets() -> Mapping[str, Preset]:
    import yaml  # Not at the top: every `--help` imports this package.

    files = (Path(__file__).with_name(name) for name in ("mi300x.yaml", "recipes.yaml"))
    targets = (target for file in files for target in yaml.safe_load(file.read_bytes()))
    found = (_preset(target, pair) for target in targets for pair in target["drafters"])
    return {preset.name: preset for preset in found}


def _preset(target: Mapping[str, Any], pair: Mapping[str, Any]) -> Preset:
    return Preset(
        name=f"{target['name']}-{pair['drafter']['method'].removeprefix('gemma4-')}",
        model=target["model"],
        drafter=pair["drafter"],
        engine=target["engine"] | pair.get("engine", {}),
        environment=target.get("environment", {}),
        opt_in=(*target.get("opt_in", ()), *pair.get("opt_in", ())),
        gpu=target.get("gpu", "MI300X"),
        speedup=tuple(pair.get("speedup", ())) or None,
        speedup_any_k=tuple(pair.get("speedup_any_k", ())) or None,
        source=pair.get("source", target.get("source", _AMD_POST)),
    )


def presets_for(model: str) -> list[Preset]:
    """`model` may be part of a name, or a longer one such as a path to a copy."""
    return [
        preset
        for preset in presets().values()
        if _plain(model) in f"{_plain(preset.model)} {_plain(preset.name)}"
        or _plain(preset.model.partition("/")[2]) in _plain(model)
    ]


def is_for(preset: Preset, model: str) -> bool:
    """Whether `model` names the preset's own target, with or without its owner or a path."""
    names = (_plain(name.rstrip("/").rpartition("/")[2]) for name in (preset.model, model))
    return len(set(names)) == 1


def _plain(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text.lower()).strip("-")
