"""`draftgate presets`: list the published deployments."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import shlex
from collections.abc import Iterator, Sequence

from drafters.checkpoint.checkpoint import load_checkpoint
from drafters.checkpoint.source import Broken, Unreadable, open_source
from drafters.fit import native
from drafters.presets import CREDIT, OPT_INS, Preset, is_for, presets_for

from ..utils.text import printable


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="draftgate presets",
        description="List whole deployments for `draftgate serve --preset NAME`.",
    )
    parser.add_argument(
        "model", nargs="?", default="", metavar="MODEL", help="a name, or part of one"
    )
    parser.add_argument("--json", action="store_true", help="print every setting, as JSON")
    args = parser.parse_args(argv)

    model, found = args.model, presets_for(args.model)
    others = sorted({one.model for one in found if model and not is_for(one, model)})
    has_mtp = _has_mtp(model)
    if args.json:
        listed = [dataclasses.asdict(preset) for preset in found]
        content = {"version": 1, "credit": CREDIT, "opt_ins": OPT_INS, "presets": listed}
        print(json.dumps(content | {"other_models": others, "has_mtp": has_mtp}, indent=2))
        return 0
    own = [preset for preset in found if is_for(preset, model)]
    lines = [f"No preset is for {printable(model)}. `draftgate presets` lists them all."]
    if found:
        lines = [*_table(found), *_remarks(model, bool(own), others), *_notes(found)]
    is_search = found and not _is_whole_name(model)
    if not (is_search or any(preset.drafter["method"] == "mtp" for preset in own)):
        lines += _other_ways(shlex.quote(model), bool(own), has_mtp)
    print(*("\n".join(map(printable, line.split("\n"))) for line in lines), sep="\n")
    return 0


def _is_whole_name(model: str) -> bool:
    return "/" in model or os.path.isdir(model)


def _has_mtp(model: str) -> bool | None:
    """None if `model` is only part of a name, or its config cannot be read."""
    if not _is_whole_name(model):
        return None
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with contextlib.suppress(Broken, Unreadable):
        return bool(native.declared_layers(load_checkpoint(open_source(model, None, None))))
    return None


def _remarks(model: str, has_own: bool, others: Sequence[str]) -> Iterator[str]:
    if others:
        which = (
            "Some of these are" if has_own else f"These are not for {printable(model)} itself, but"
        )
        yield f"\n{which} for {', '.join(others)}."
        yield "Another model's drafter may do badly, so measure it with `draftgate tune`."


def _other_ways(model: str, has_preset: bool, has_mtp: bool | None) -> Iterator[str]:
    model = printable(model)
    if has_mtp:
        yield "\nThis model has MTP layers of its own, which need no other checkpoint:"
        yield f"  draftgate serve {model} --spec-method mtp"
    elif not has_preset:
        if has_mtp is None:
            yield "\nIts config was not read. If it has MTP layers, use --spec-method mtp."
        yield "\nA model with no drafter can learn one as it serves, or train one on a recording:"
        yield f"  draftgate serve {model} --learn learnt"
        yield f"  draftgate serve {model} --spec-method ngram --record traffic"
        yield f"  draftgate train {model} --workload traffic --out trained"
        yield "Until then, ngram fits any model."


def _table(found: Sequence[Preset]) -> Iterator[str]:
    rows = [("preset", "GPUs", "K", "speed-up", "at any K", "drafter", "your opt-in")]
    for preset in found:
        rows.append(
            (
                preset.name,
                f"{preset.engine.get('tensor_parallel_size', 1)} {preset.gpu}",
                str(preset.drafter["num_speculative_tokens"]),
                _range(preset.speedup),
                _range(preset.speedup_any_k),
                preset.drafter.get("model", f"inside {preset.model}"),
                ", ".join(preset.opt_in),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _notes(found: Sequence[Preset]) -> Iterator[str]:
    if any(preset.speedup for preset in found):
        yield f"\n{CREDIT}"
        yield "The ranges are over GSM8K, MATH500 and HumanEval. Under 1.00x is a slowdown."
    if unmeasured := [preset for preset in found if not preset.speedup]:
        yield "\nThese sources give no speed-up. `draftgate tune --preset NAME` measures yours."
        yield from (f"  {preset.name}: {preset.source}" for preset in unmeasured)
    if needed := {name for preset in found for name in preset.opt_in}:
        yield ""
        yield from (f"{name}: {text}" for name, text in OPT_INS.items() if name in needed)


def _range(speedup: tuple[float, float] | None) -> str:
    return "{:.2f}-{:.2f}x".format(*speedup) if speedup else "-"
