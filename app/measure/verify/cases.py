"""The requests that both servers answer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...workloads import Prompt
from ..client.spec import LoadSpec
from .options import OPTION_PROMPTS, OPTION_TOKENS

ALONE, BATCHED, ON_AUTO = "greedy, alone", "greedy, batched", "greedy, K on auto"
REPEATING, SAMPLED_REPEATING = "greedy, repeating the prompt", "sampled, repeating the prompt"
PREDICTED, SAMPLED_PREDICTED = "greedy, with predictions", "sampled, with predictions"
PREDICTED_ON_AUTO = "greedy, with predictions, K on auto"
WITH_OPTIONS = "greedy, with sampling options"
OF_LOOKUP = (REPEATING, SAMPLED_REPEATING, PREDICTED, SAMPLED_PREDICTED)
SETTINGS: dict[str, dict[str, float]] = {
    "temperature": {"temperature": 0.5},
    "top_p": {"temperature": 1, "top_p": 0.4},
    # Last, because top_k crashes the engine of a stock vLLM 0.32 on a CPU.
    "top_k": {"temperature": 1, "top_k": 2},
}
# Model-written. The first token is nearly certain, and completes a repeat of five or more, so that
# even n-gram drafts the second. The second is wide open.
PROBES = (
    "I live in the city of Rome. You live in the city",
    "He was in the middle of lunch. She was in the middle",
    "Now we are running out of tea. And we are running out",
    "Now I am looking forward to May. And I am looking forward",
    "I need to get rid of ants. You need to get rid",
    "He is now in charge of maps. She is now in charge",
    "They will not be able to sing. We will not be able",
    "This is mostly made up of tin. That is mostly made up",
)
# Model-written. Each prompt has begun to repeat itself, which even a base model goes on with. The
# output must stop copying at a changed name, at the end of the text, and at a stop string.
_CODE = "def area({0}):\n    width = {0}.right - {0}.left\n    height = {0}.top - {0}.bottom\n"
_VERSE = "The owl left the barn at dusk, flew over nine wet fields, and came home with a mouse.\n"
_ROW = '{"city": "Lima", "river": "Rimac", "founded": 1535, "coastal": true}\n'
REPEATS: Sequence[tuple[str, Mapping[str, Any]]] = (
    (f"{_VERSE * 2}The owl left the", {}),
    (f"{_CODE.format('box')}\n# The same, renamed:\ndef area(tile):\n    width =", {}),
    (f'{_ROW * 2}{{"city": "Lima",', {}),
    (f"{_VERSE * 2}The owl", {"stop": ["came home"]}),
)
# A record's fields that the checks set themselves. A seed would make all samples alike, and a
# penalty or a bias changes the likeliest token but not the logprobs, by which a near tie is told.
_OVERRIDDEN = (
    "temperature", "top_p", "top_k", "min_p", "seed", "n", "best_of", "use_beam_search",
    "logprobs", "top_logprobs", "prompt_logprobs", "echo",
    "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias",
)  # fmt: skip
# The fields that hold the output to a grammar, or to a tool call's form.
_CONSTRAINTS = ("tools", "response_format", "structured_outputs")
_REPEATED_TOKENS = 24
# At a higher concurrency the gateway may decide that the lookup does not pay, and skip it.
_MAX_LOOKUP_CONCURRENCY = 4
_PREDICTIONS = 3
_MAX_ALONE = 4
_SAMPLED_PROMPTS, _SAMPLED_TOKENS = 4, 16


@dataclass(frozen=True)
class VerifyOptions:
    requests: int = 16
    concurrency: int = 16
    max_tokens: int = 64
    samples: int = 64
    # In nats. See docs/performance.md for how far rounding was seen to reach.
    tie_margin: float = 0.5
    chat: bool = True
    assume_drafting: bool = False
    show_prompts: bool = False
    lookup: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    # One for each request.
    prompts: Sequence[Prompt]
    concurrency: int
    max_tokens: int
    chat: bool
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})
    # For a case with predictions: the same case without them, which is all the reference answers.
    predicts: str | None = None


def on_probes(setting: str) -> str:
    return f"{setting}, probes"


def on_workload(setting: str) -> str:
    return f"{setting}, workload"


def comparable(prompt: Prompt) -> Prompt:
    """With its tools, format and so on, but not its own sampling."""
    return replace(prompt, extra={k: v for k, v in prompt.extra.items() if k not in _OVERRIDDEN})


def fields_used(
    prompts: Sequence[Prompt], options: VerifyOptions
) -> tuple[dict[str, int], dict[str, int]]:
    """As `LoadSpec.fields_used`."""
    own = LoadSpec("", prompts)
    sent = LoadSpec("", list(map(comparable, prompts)), options.max_tokens, chat=options.chat)
    kept = sent.fields_used()[0]
    return kept, dict(Counter(own.fields_used()[0]) - Counter(kept))


def cases_for(prompts: Sequence[Prompt], options: VerifyOptions) -> dict[str, Case]:
    prompts = list(map(comparable, prompts))
    concurrency, chat, tokens = options.concurrency, options.chat, options.max_tokens
    # The requests with predictions run alone too, so one fewer here keeps the time down.
    alone = _MAX_ALONE - options.lookup
    cases = [
        Case(ALONE, prompts[:alone], 1, tokens, chat),
        # Even a workload of one prompt makes a batch.
        Case(
            BATCHED,
            _cycled(prompts, max(len(prompts), min(4, concurrency))),
            concurrency,
            tokens,
            chat,
        ),
    ]
    probes = [
        Prompt([{"role": "user", "content": text}], f"probe {number}")
        for number, text in enumerate(PROBES, 1)
    ]
    # Forced JSON or a tool call leaves little to chance, and a short prompt is cheap to repeat.
    own = sorted(prompts, key=lambda p: (_constrained(p), len(str(p.messages))))[:_SAMPLED_PROMPTS]
    probed, sampled = _cycled(probes, options.samples), _cycled(own, options.samples // 4)
    for name, sampling in SETTINGS.items():
        # Three tokens, because a server may not draft a request's last.
        cases.append(Case(on_probes(name), probed, concurrency, 3, False, sampling))
        length = min(tokens, _SAMPLED_TOKENS)
        cases.append(Case(on_workload(name), sampled, concurrency, length, chat, sampling))
    named = {case.name: case for case in cases}
    if options.lookup:
        named |= {case.name: case for case in _for_lookup(named, options)}
    few = min(concurrency, _MAX_LOOKUP_CONCURRENCY)
    named[WITH_OPTIONS] = Case(WITH_OPTIONS, OPTION_PROMPTS, few, OPTION_TOKENS, False, {})
    return named


def _for_lookup(cases: Mapping[str, Case], options: VerifyOptions) -> list[Case]:
    concurrency = min(options.concurrency, _MAX_LOOKUP_CONCURRENCY)
    repeats = [
        Prompt([{"role": "user", "content": text}], f"repeat {number}", extra=extra)
        for number, (text, extra) in enumerate(REPEATS, 1)
    ]
    many = _cycled(repeats, options.samples // 4)
    # Forced JSON and tool calls first, since a wide draft is hardest on a grammar.
    own = sorted(cases[BATCHED].prompts, key=lambda prompt: not _constrained(prompt))
    predicted = _cycled(own, _PREDICTIONS)
    # Of the sampled cases, this one departs from the greedy answer most often.
    sampled = cases[on_workload("top_k")]
    return [
        Case(REPEATING, repeats, min(concurrency, 2), _REPEATED_TOKENS, False),
        # A high temperature, or sampling would never depart from the copy.
        Case(
            SAMPLED_REPEATING, many, concurrency, _REPEATED_TOKENS // 3, False, {"temperature": 1.3}
        ),
        Case(PREDICTED, predicted, 1, options.max_tokens, options.chat, predicts=BATCHED),
        replace(sampled, name=SAMPLED_PREDICTED, concurrency=concurrency, predicts=sampled.name),
    ]


def rough_tokens(options: VerifyOptions) -> tuple[int, int]:
    """The tokens that one server generates, alone and batched, for an estimate of its time."""
    sampled = options.samples * (3 + _SAMPLED_TOKENS // 4) * len(SETTINGS)
    alone = min(options.requests, _MAX_ALONE) * options.max_tokens
    batched = options.requests * options.max_tokens + len(OPTION_PROMPTS) * OPTION_TOKENS
    # Sampled tokens count twice, since answers that short are mostly prefill.
    return alone, batched + 2 * sampled


def _constrained(prompt: Prompt) -> bool:
    return any(prompt.extra.get(name) for name in _CONSTRAINTS)


def _cycled(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    return [prompts[number % len(prompts)] for number in range(count)]
