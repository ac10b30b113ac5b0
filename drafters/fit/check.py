"""Read both checkpoints, settle the method, and run its rules."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import drafters
from drafters.base import Method
from drafters.checkpoint.checkpoint import Checkpoint, load_checkpoint
from drafters.checkpoint.source import Broken, Subfolder, Unreadable, open_source
from drafters.fit import (
    adaptive_verification,
    architecture,
    context,
    lookup,
    parallel,
    platforms,
    rocm_attention,
    steering,
)
from drafters.fit.memory import Memory, memory_of
from drafters.fit.pair import Findings, Lengths, Level, Pair, Plan

T = TypeVar("T")

# The methods whose heads come in many architectures.
_MANY_KINDS = ("eagle3", "dflash", "dspark")
_MAX_DFLY_TOKENS = 16


@dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    message: str


@dataclass
class Report:
    target: str
    drafter: str | None
    method: str | None
    # Whether both configs could be read.
    read: bool = False
    # False for a drafter of a kind that the rules do not know, so that they say little about it.
    understood: bool = True
    # The attention backend that Draftgate chooses where the deployment names none.
    attention_backend: str | None = None
    lengths: Lengths | None = None
    context_length: int | None = None
    memory: Memory | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def attempt(self, name: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except (Broken, Unreadable) as error:
            level: Level = "error" if isinstance(error, Broken) else "not checked"
            if all(finding.message != str(error) for finding in self.findings):
                self.findings.append(Finding(level, name, str(error)))
            return None

    def run(self, name: str, findings: Findings) -> None:
        found = (Finding(level, name, message) for level, message in findings)
        self.attempt(name, partial(self.findings.extend, found))


def check(plan: Plan) -> Report:
    stated = None if plan.method is None else drafters.find(plan.method)
    if stated is None and plan.drafter and drafters.find(plan.drafter).checkpoint == "never":
        stated = drafters.find(plan.drafter)  # vLLM lets `ngram` stand in for the model.
    if stated and stated.checkpoint == "never":
        plan = replace(plan, drafter=None, options={} if stated.name == "none" else plan.options)
    plan = replace(plan, method=stated.name if stated else None)
    report = Report(plan.target, plan.drafter, plan.method)
    report.run("output", platforms.output(plan))
    report.run("data parallelism", parallel.front_end(plan))

    pair = _read(plan, report)
    report.read = pair is not None
    method = stated
    if pair is not None:
        report.run("method", _method(pair, stated))
        method = _settle_method(pair, stated)
        report.understood = pair.built_in or (method is not None and drafters.is_known(method))
    if method is None:
        return report
    report.method = method.name
    report.run("runner", platforms.runner(plan, method))
    report.run("adaptive verification", adaptive_verification.findings(plan, method))
    report.run("requirements", method.requirements(plan))
    report.run("path", _path(plan, method))
    if pair is not None:
        _inspect(pair, method, report)
    return report


def _read(plan: Plan, report: Report) -> Pair | None:
    def read(
        role: str, name: str, revision: Any, overrides: Any = None, subfolder: str | None = None
    ) -> Checkpoint | None:
        def load() -> Checkpoint:
            if plan.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
                raise Unreadable("VLLM_USE_MODELSCOPE is set, and only Hugging Face is read.")
            source = open_source(name, revision and str(revision), plan.engine.get("hf_token"))
            source = Subfolder(source, subfolder) if subfolder else source
            # The other methods' rules need keys that params.json names differently.
            checkpoint = load_checkpoint(source, overrides, mistral_format=plan.method == "eagle")
            report.run(role, _encoding(checkpoint))
            return checkpoint

        return report.attempt(role, load)

    engine = plan.engine
    name = engine.get("hf_config_path") or plan.target
    target = read("target", name, engine.get("revision"), engine.get("hf_overrides"))
    drafter = target
    if target and target.is_speculators:  # vLLM then serves the target that the drafter names.
        report.drafter = plan.target
        report.target = str(target.section("verifier").get("name_or_path"))
        target = read("target", report.target, None)
    elif not plan.drafter and (subfolder := str(plan.options.get("subfolder") or "").strip("/")):
        report.drafter = f"{plan.target}/{subfolder}"
        drafter = read("drafter", plan.target, engine.get("revision"), subfolder=subfolder)
    elif plan.drafter and (plan.drafter != plan.target or plan.method not in ("mtp", "dspark")):
        drafter = read("drafter", plan.drafter, plan.options.get("revision"))
    return Pair(plan, target, drafter) if target and drafter else None


def _encoding(checkpoint: Checkpoint) -> Findings:
    data = checkpoint.source.read("config.json") or b""
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        cause = f"config.json of {checkpoint} has a byte-order mark, which vLLM may not read."
        yield "warning", f"{cause} Save it as plain UTF-8."


def _settle_method(pair: Pair, stated: Method | None) -> Method | None:
    if stated and not drafters.is_known(stated):
        return stated
    if pair.built_in:
        return stated or drafters.find("none")
    return drafters.recognise(pair.drafter) or stated


def _method(pair: Pair, stated: Method | None) -> Findings:
    found = drafters.recognise(pair.drafter)
    fact = f"{pair.drafter} is a checkpoint for {found and found.name}."
    if stated and not drafters.is_known(stated):
        names = ", ".join(method.name for method in drafters.methods())
        yield (
            "warning",
            f"{stated.name} is left to vLLM, unchecked, with a fixed K. Draftgate knows {names}.",
        )
    elif pair.built_in:
        plan = pair.plan
        if stated is None and (plan.tokens or plan.auto or plan.ceiling or plan.options):
            yield "error", "The drafter has settings, but no method or model. Give one of the two."
    elif found is None:
        yield "not checked", f"The config of {pair.drafter} does not show its method."
    elif stated and stated.vllm_name != found.vllm_name:
        yield "error", f"The method is {stated.name}, but {fact} Leave the method out."
    else:
        yield "ok", fact


def _path(plan: Plan, method: Method) -> Findings:
    if method.vllm_name not in ("mtp", "draft_model"):
        return
    path = plan.drafter or plan.target
    if word := next((w for w in plan.release.overriding_words if w in path.lower()), None):
        cause = f"vLLM {plan.release} would not run {method.name}, because {path} holds {word!r}."
        yield "error", f"{cause} Move or link the checkpoint to a path without that word."


def _inspect(pair: Pair, method: Method, report: Report) -> None:
    limits = context.context_of(pair, method.is_head)
    report.context_length = limits.effective
    report.attention_backend = rocm_attention.choose(pair, method)
    report.run("attention", platforms.attention(pair, method, report.attention_backend))
    report.run("tensor parallelism", parallel.findings(pair, method))
    if method.name == "none":
        if pair.plan.lookup not in (None, "off"):
            report.findings.append(Finding("error", "lookup", lookup.NEEDS_DRAFTER))
        return
    for rule in method.rules(pair):
        report.run(rule.__name__.replace("_", " "), rule(pair))
    # vLLM is built for the largest K that may be used.
    tokens = pair.plan.ceiling or pair.plan.tokens
    if not drafters.is_known(method):
        allowed = range(1, _MAX_DFLY_TOKENS + 1) if method.name == "dfly" else None
        report.run("K", _length(tokens, Lengths(None), allowed))
        report.run("lookup", lookup.findings(pair, method, Lengths(None)))
        return
    if method.vllm_name in _MANY_KINDS and not pair.built_in:
        report.understood = architecture.resolved(pair.drafter, method.vllm_name) is not None
        report.run("architecture", architecture.findings(pair, method.vllm_name))
    lengths = method.lengths(pair.drafter)
    report.lengths = replace(lengths, start=pair.plan.start or lengths.start)
    report.run("K", _length(tokens, report.lengths, method.allowed_tokens(pair.drafter)))
    report.run("K", steering.range_of_auto(pair, method, report.lengths))
    report.run("auto", steering.findings(pair, method))
    report.run("lookup", lookup.findings(pair, method, report.lengths))
    report.run("context", context.findings(pair, limits))
    report.run("platform", platforms.cpu_state(pair, method))
    report.memory = Memory()
    if method.checkpoint != "never":
        estimate = partial(memory_of, pair, method.is_head, method.has_cache)
        report.memory = report.attempt("weights", estimate)


def _length(tokens: int | None, lengths: Lengths, allowed: range | None) -> Findings:
    step, trained = lengths.multiple_of, lengths.trained
    if tokens and allowed and tokens not in allowed:
        values = f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else allowed[0]
        cause = f"K or its ceiling is {tokens}, and vLLM builds this drafter only for {values}."
        yield "error", f"{cause} Leave it out, or give {allowed[-1]}."
    elif tokens and tokens > step and tokens % step:
        yield (
            "error",
            f"K is {tokens}, which vLLM refuses with {step} MTP layers. Choose {lengths}.",
        )
    elif tokens and trained and tokens > trained:
        cause = f"K is {tokens}, and the drafter was trained to draft {trained}."
        yield "warning", f"{cause} Acceptance may fall sharply; measure it against K={trained}."
