"""Read both checkpoints, settle the method, and run the rules."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import drafters
from drafters.base import Method
from drafters.checkpoint.checkpoint import Checkpoint, load_checkpoint
from drafters.checkpoint.source import Broken, Subfolder, Unreadable, open_source
from drafters.fit import adaptive_verification, architecture, context, platforms, rocm_attention
from drafters.fit.facts import Setup, model_facts
from drafters.fit.features import Features, decide
from drafters.fit.hybrid import draft_states
from drafters.fit.memory import Memory, memory_of
from drafters.fit.pair import Findings, Lengths, Level, Pair, Plan, is_on
from drafters.fit.switches import Switch, switches

T = TypeVar("T")

# The methods whose heads come in many architectures.
_MANY_ARCHITECTURES = ("eagle3", "dflash", "dspark")
_DFLY_K_VALUES = range(1, 17)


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
    # False for a kind of drafter that Draftgate has no rules for.
    understood: bool = True
    # The attention backend that Draftgate chooses if the deployment names none.
    attention_backend: str | None = None
    lengths: Lengths | None = None
    context_length: int | None = None
    memory: Memory | None = None
    # The description of the deployment, and what `features.decide` made of it.
    setup: Setup | None = None
    features: Features | None = None
    switches: dict[str, Switch] | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def settle(self, setup: Setup) -> Features:
        """Decide what will be on for this setup, and add the memory that follows from that."""
        self.setup, self.features, self.switches = setup, decide(setup), switches(setup)
        if self.memory is not None:
            self.memory = self.memory.with_states(setup.states, self.features.max_width.value)
        return self.features

    def attempt(self, name: str, read: Callable[[], T]) -> T | None:
        """Call `read`, and turn a failure to read a file into a finding."""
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


class Fit:
    """The constructor reads the checkpoints, and runs the rules that hold on any hardware."""

    def __init__(self, plan: Plan) -> None:
        given = None if plan.method is None else drafters.find(plan.method)
        if given is None and plan.drafter and drafters.find(plan.drafter).checkpoint == "never":
            given = drafters.find(plan.drafter)  # vLLM lets `ngram` stand in for the model.
        if given and given.checkpoint == "never":
            plan = replace(plan, drafter=None, options={} if given.name == "none" else plan.options)
        self._plan = plan = replace(plan, method=given.name if given else None)
        self._report = report = Report(plan.target, plan.drafter, plan.method)
        self._pair = pair = _read(plan, report)
        self._method = method = _settle_method(pair, given) if pair else given
        if pair:
            report.read = True
            report.run("method", _method(pair, given))
            report.understood = pair.built_in or (method is not None and drafters.is_known(method))
        if method:
            report.method = method.name
            report.run("requirements", method.requirements(plan))
            report.run("path", _path(plan, method))
        if pair and method:
            _inspect_checkpoints(pair, method, report)

    def on(self, platform: str | None) -> Report:
        """The whole report for one kind of hardware, or for any. This reads no file."""
        plan, method = replace(self._plan, platform=platform), self._method
        report = replace(self._report, findings=list(self._report.findings))
        report.run("output", platforms.output(plan))
        report.run("data parallelism", platforms.data_parallelism(plan))
        if method:
            report.run("runner", platforms.runner(plan, method))
            report.run("adaptive verification", adaptive_verification.findings(plan, method))
        if self._pair and method:
            _inspect_engine(replace(self._pair, plan=plan), method, report)
        return report

    def target_context(self) -> Findings:
        """Not part of `on`, because `serve` leaves this to vLLM, which knows the exact limit."""
        if self._pair:
            yield from context.beyond_the_target(self._pair)


def _read(plan: Plan, report: Report) -> Pair | None:
    def read(
        role: str, name: str, revision: Any, overrides: Any = None, subfolder: str | None = None
    ) -> Checkpoint | None:
        def load() -> Checkpoint:
            if is_on(plan.environ.get("VLLM_USE_MODELSCOPE")):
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


def _settle_method(pair: Pair, given: Method | None) -> Method | None:
    if given and not drafters.is_known(given):
        return given
    if pair.built_in:
        return given or drafters.find("none")
    return drafters.recognise(pair.drafter) or given


def _method(pair: Pair, given: Method | None) -> Findings:
    found = drafters.recognise(pair.drafter)
    fact = f"{pair.drafter} is a checkpoint for {found and found.name}."
    if given and not drafters.is_known(given):
        names = ", ".join(method.name for method in drafters.methods())
        cause = f"Draftgate has no rules for {given.name}, and passes it to vLLM with a fixed K."
        yield "warning", f"{cause} The methods that it knows are {names}."
    elif pair.built_in:
        settings = pair.plan.settings
        if given is None and (settings.k or settings.max_k or pair.plan.options):
            yield "error", "The drafter has settings, but no method or model. Give one of the two."
    elif found is None:
        yield "not checked", f"The config of {pair.drafter} does not show its method."
    elif given and given.vllm_name != found.vllm_name:
        yield "error", f"The method is {given.name}, but {fact} Leave the method out."
    else:
        yield "ok", fact


def _path(plan: Plan, method: Method) -> Findings:
    if method.vllm_name not in ("mtp", "draft_model"):
        return
    path = plan.drafter or plan.target
    if word := next((w for w in plan.release.overriding_words if w in path.lower()), None):
        cause = f"vLLM {plan.release} would not run {method.name}, because {path} holds {word!r}."
        yield "error", f"{cause} Move or link the checkpoint to a path without that word."


def _inspect_checkpoints(pair: Pair, method: Method, report: Report) -> None:
    limits = context.context_of(pair, method.is_head)
    report.context_length = limits.effective
    if method.name == "none":
        return
    for rule in method.rules(pair):
        report.run(rule.__name__.replace("_", " "), rule(pair))
    # vLLM is built for the largest K that may be used.
    k = pair.plan.settings.max_k or pair.plan.settings.fixed_k
    if not drafters.is_known(method):
        report.run("K", _k(k, Lengths(None), _DFLY_K_VALUES if method.name == "dfly" else None))
        return
    if method.vllm_name in _MANY_ARCHITECTURES and not pair.built_in:
        report.understood = architecture.resolved(pair.drafter, method.vllm_name) is not None
        report.run("architecture", architecture.findings(pair, method.vllm_name))
    lengths = method.lengths(pair.drafter)
    report.lengths = replace(lengths, start=pair.plan.start_k or lengths.start)
    report.run("K", _k(k, lengths, method.allowed_tokens(pair.drafter)))
    report.run("context", context.findings(pair, limits))
    report.memory = Memory()
    if method.checkpoint != "never":
        report.memory = report.attempt("weights", partial(memory_of, pair, method))


def _k(k: int | None, lengths: Lengths, allowed: range | None) -> Findings:
    step, trained = lengths.multiple_of, lengths.trained
    if k and allowed and k not in allowed:
        values = f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else allowed[0]
        cause = f"K or max K is {k}, but vLLM builds this drafter only for {values}."
        yield "error", f"{cause} Leave it out, or give {allowed[-1]}."
    elif k and k > step and k % step:
        yield "error", f"K is {k}, which vLLM refuses with {step} MTP layers. Choose {lengths}."
    elif k and trained and k > trained:
        cause = f"K is {k}, but the drafter was trained to draft {trained}."
        yield "warning", f"{cause} Acceptance may fall sharply; measure it against K={trained}."


def _inspect_engine(pair: Pair, method: Method, report: Report) -> None:
    report.attention_backend = rocm_attention.choose(pair, method)
    report.run("attention", rocm_attention.findings(pair, method, report.attention_backend))
    report.run("tensor parallelism", platforms.tensor_parallelism(pair, method))

    settings = pair.plan.settings
    # This is None for a method such as suffix, whose K only vLLM knows.
    start_k = settings.fixed_k or (report.lengths.start if report.lengths else None)
    models = model_facts(method, pair.target, pair.drafter)
    engine = platforms.expected_engine(pair, method, report.context_length)
    states = draft_states(pair.target, pair.plan.engine)
    setup = Setup(method, settings, start_k or 1, report.lengths, models, engine, states=states)
    features = report.settle(setup)
    if features.auto.on and start_k:
        because = f", because {features.max_k.why}" if features.max_k.why else ""
        message = f"K will follow the load, from 0 to {features.max_k.value}{because}."
        report.findings.append(Finding("ok", "K", message))
    report.run("auto", _auto(features))
    report.run("lookup", _lookup(features, settings.lookup))
    if method.name != "none" and drafters.is_known(method):
        report.run("platform", platforms.cpu_state(setup))


def _auto(features: Features) -> Findings:
    if features.auto.refusal:
        yield "error", features.auto.refusal
    elif features.auto.blocked:
        yield "ok", f"K will be fixed, because {features.auto.why}."


def _lookup(features: Features, mode: str | None) -> Findings:
    lookup, width = features.lookup, features.max_width
    if lookup.refusal:
        yield "error", lookup.refusal
    elif lookup.blocked:
        yield "ok", f"The lookup will be off, because {lookup.why}."
    elif width.why:
        yield "ok", f"The lookup will draft at most {width.value} tokens, because {width.why}."
    if lookup.on and mode == "shared":
        cause = "With `shared`, clients of one key name can infer each other's answers by timing."
        yield "warning", f"{cause} To keep two apart, give each its own key name or cache_salt."
