"""`draftgate presets`: list the published deployments."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence

from drafters.presets import CREDIT, OPT_INS, Preset, presets_for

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

    found = presets_for(args.model)
    if args.json:
        listed = [dataclasses.asdict(preset) for preset in found]
        content = {"version": 1, "credit": CREDIT, "opt_ins": OPT_INS, "presets": listed}
        print(json.dumps(content, indent=2))
    elif found:
        print("\n".join(_lines(found)))
    else:
        print(
            f"No preset is for {printable(args.model)}. `draftgate presets` lists them all, "
            "and --spec-method ngram fits any model."
        )
    return 0


def _lines(found: Sequence[Preset]) -> Iterator[str]:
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
