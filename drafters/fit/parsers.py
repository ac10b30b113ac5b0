"""The names of the tool parser and the reasoning parser, against those that a vLLM release has."""

import difflib

from drafters.fit.pair import Findings, Plan
from drafters.vllm_names import names_in

# For each option, the one that loads further parsers.
_PLUGINS = {"tool_call_parser": "tool_parser_plugin", "reasoning_parser": "reasoning_parser_plugin"}


def findings(plan: Plan) -> Findings:
    for option, plugin in _PLUGINS.items():
        prefix, given = f"{option}.", plan.engine.get(option)
        known = [n.removeprefix(prefix) for n in names_in(plan.release) if n.startswith(prefix)]
        if given and given not in known and not plan.engine.get(plugin):
            near = difflib.get_close_matches(str(given)[:100].lower(), known, n=3)
            cure = f"Did you mean {' or '.join(near)}?" if near else f"It has {', '.join(known)}."
            yield "error", f"vLLM {plan.release} has no {option} named {given!r}. {cure}"
