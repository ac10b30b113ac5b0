"""The text that `draftgate check` prints, from its report and its JSON summary."""

from collections.abc import Iterator
from typing import Any

from drafters.fit.check import Report

_VERDICTS = {
    "fails": "It does not fit.",
    "fits": "Nothing that was checked stands in its way.",
    "not checked": "Nothing is known: a checkpoint could not be read.",
}
_NOT_UNDERSTOOD = "Whether it fits is not known: Draftgate has no rules for this kind of drafter."


def lines(report: Report, summary: dict[str, Any]) -> Iterator[str]:
    length = report.context_length
    facts = {
        "Target": report.target,
        "Drafter": " ".join(filter(None, [report.method, report.drafter])),
        "For": f"vLLM {summary['vllm']} on {summary['platform'] or 'any hardware'}",
        "K": _k(report, summary),
        "Context": length and f"{length:,} tokens",
        **_memory(report),
    }
    yield from (f"{name + ':':<14}{value}" for name, value in facts.items() if value)
    yield ""
    for name, switch in (report.switches or {}).items():
        yield f"{name + ':':<14}{'on ' if switch.on else 'off'}  {switch.why}"
    if report.switches:
        yield ""
    yield from (f"{f.level:<14}{f.check}: {f.message}" for f in report.findings)
    yield ""
    yield _VERDICTS[summary["verdict"]] if report.understood or report.errors else _NOT_UNDERSTOOD
    if summary["verdict"] == "fits" and report.drafter:
        yield "Only running it shows how well it drafts: try `draftgate tune`."


def _k(report: Report, summary: dict[str, Any]) -> str | None:
    k, max_k = summary["num_speculative_tokens"], summary["max_speculative_tokens"]
    if k is None:
        return None
    running = f"{k}, fixed" if k != "auto" else f"auto, from 0 to {max_k or 'the default of vLLM'}"
    return f"{running}. The drafter takes {report.lengths}." if report.lengths else running


def _memory(report: Report) -> dict[str, str]:
    if (memory := report.memory) is None:
        return {}
    facts, cache, length = {}, memory.cache_bytes_per_token, report.context_length
    parts = []
    if memory.state_bytes:
        parts.append(f"{_size(memory.state_bytes)} of states at {memory.state_requests} requests")
        facts["States"] = (
            f"this model keeps {_size(memory.state_bytes_per_token)} for each draft token of each "
            "request. --max-num-seqs sets the requests, and --max-spec-tokens the tokens."
        )
    if memory.weights_bytes:
        parts.append(f"{_size(memory.weights_bytes)} of weights (from the {memory.weights_from})")
    if cache:
        whole = f" ({_size(cache * length)} for a full context)" if length else ""
        parts.append(f"{_size(cache)} of cache for each token{whole}")
        facts["KV cache"] = f"the drafter takes about {memory.cache_share:.0%} of it"
    return {"Extra memory": f"about {'; '.join(parts)}", **facts} if parts else {}


def _size(size: int) -> str:
    power = min(3, max(1, (size.bit_length() - 1) // 10))
    return f"{size / 1024**power:.1f} {' KMG'[power]}iB"
