"""`make vllm-names`: write drafters/vllm_names.csv from each supported release's own parser."""

import argparse
import csv
import dataclasses
import json
import subprocess
import sys
import typing

from drafters.releases import RELEASES, installed_version, nearest_release
from drafters.vllm_names import TABLE
from tests.engine.releases import on_v2, sources
from tests.support import ENVIRON, ROOT


def _is_text(action):
    if action.nargs == 0 or action.type is None:
        return action.nargs != 0
    try:
        return action.type("0123") == "0123" and action.type("1.10") == "1.10"
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        return False


def here():
    """The rows for the vLLM that this process imports, without their releases."""
    from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
    from vllm.model_executor.models.registry import _SPECULATIVE_DECODING_MODELS
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    from app.engine.config.arguments import make_parser

    rows = []
    for flag, action in make_parser().actions.items():
        option = next(name for name in action.option_strings if name.startswith("--"))
        kind = "text" if _is_text(action) else "other"
        if isinstance(action, argparse.BooleanOptionalAction):
            kind = "switch"
        if kind != "switch" or not flag.startswith("--no-"):
            nargs = "append" if isinstance(action, argparse._AppendAction) else action.nargs
            nargs = {None: "1", "*": "+"}.get(nargs, str(nargs))
            rows.append([flag, option if option != flag else "", kind, nargs])
    for field in dataclasses.fields(SpeculativeConfig):
        kind = "text" if field.type in (str, str | None) else "other"
        rows.append([f"drafter.{field.name}", "", kind, ""])
    names = [f"method.{name}" for name in typing.get_args(SpeculativeMethod)]
    names += [f"architecture.{name}" for name in _SPECULATIVE_DECODING_MODELS]
    names += [f"tool_call_parser.{name}" for name in ToolParserManager.list_registered()]
    names += [f"reasoning_parser.{name}" for name in ReasoningParserManager.list_registered()]
    return rows + [[name, "", "other", ""] for name in names]


def main():
    releases = {}
    for release in RELEASES:
        installed = release is nearest_release(installed_version())
        code = "import json, tests.engine.names as n; print(json.dumps(n.here()))"
        environ = ENVIRON | ({} if installed else on_v2(sources(f"{release}.0")))
        printed = subprocess.check_output([sys.executable, "-c", code], env=environ, cwd=ROOT)
        for row in json.loads(printed.splitlines()[-1]):
            releases.setdefault(tuple(row), []).append(str(release))
    with TABLE.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["name", "short_for", "kind", "nargs", "first", "last"])
        for row, have_it in sorted(releases.items()):
            # Open ends, so that a new release changes only the rows that it changes.
            first = have_it[0] if have_it[0] != str(RELEASES[0]) else ""
            last = have_it[-1] if have_it[-1] != str(RELEASES[-1]) else ""
            writer.writerow([*row, first, last])


if __name__ == "__main__":
    main()
