"""The requests that both servers answer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...workloads import Prompt
from ..client.spec import LoadSpec
from .sampling_options import OPTION_PROMPTS, OPTION_TOKENS

ALONE, BATCHED, ON_AUTO = "greedy, alone", "greedy, batched", "greedy, K on auto"
REPEATING, SAMPLED_REPEATING = "greedy, repeating the prompt", "sampled, repeating the prompt"
PREDICTED, SAMPLED_PREDICTED = "greedy, with predictions", "sampled, with predictions"
PREDICTED_ON_AUTO = "greedy, with predictions, K on auto"
WITH_OPTIONS = "greedy, with sampling options"
OF_LOOKUP = (REPEATING, SAMPLED_REPEATING, PREDICTED, SAMPLED_PREDICTED)
SETTINGS: dict[str, dict[str, float]] = {
    "temperature": {"temperature": 0.5},
    "top_p": {"temperature": 1, "top_p": 0.4},
    # This is last, because top_k crashes the engine of a stock vLLM 0.32 on a CPU.
    "top_k": {"temperature": 1, "top_k": 2},
}
# Model-written. The answer's first token is nearly certain, and completes a repeat of five tokens
# or more, so that even ngram drafts the second. The second token could be almost anything.
_PROBES = (
    "I live in the city of Rome. You live in the city",
    "He was in the middle of lunch. She was in the middle",
    "Now we are running out of tea. And we are running out",
    "Now I am looking forward to May. And I am looking forward",
    "I need to get rid of ants. You need to get rid",
    "He is now in charge of maps. She is now in charge",
    "They will not be able to sing. We will not be able",
    "This is mostly made up of tin. That is mostly made up",
)
# Model-written. Each prompt has begun to repeat itself, so even a base model goes on copying.
# The output must stop copying at a changed name, at the end of the text, and at a stop string.
_CODE = "def area({0}):\n    width = {0}.right - {0}.left\n    height = {0}.top - {0}.bottom\n"
_VERSE = "The owl left the barn at dusk, flew over nine wet fields, and came home with a mouse.\n"
_ROW = '{"city": "Lima", "river": "Rimac", "founded": 1535, "coastal": true}\n'
_REPEATS = (
    f"{_VERSE * 2}The owl left the",
    f"{_CODE.format('box')}\n# The same, renamed:\ndef area(tile):\n    width =",
    f'{_ROW * 2}{{"city": "Lima",',
    f"{_VERSE * 2}The owl",
)
_LAST_REPEAT_STOPS = {"stop": ["came home"]}
# Model-written, to make predictions that are partly or wholly wrong.
_INSERTED = " as it were,"
_UNRELATED = "The ferry leaves at noon, and tickets are sold at the kiosk beside the pier. "
# These fields of a workload's request are dropped. A seed would make all samples alike. A penalty
# or a bias changes the likeliest token but not the logprobs, which are what identifies a near tie.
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
_MAX_ALONE = 4
_SAMPLED_PROMPTS, _SAMPLED_TOKENS = 4, 16


@dataclass(frozen=True)
class VerifyOptions:
    requests: int = 16
    concurrency: int = 16
    max_tokens: int = 64
    samples: int = 64
    # Greedy answers may differ where the two tokens' logprobs are this close, in nats.
    tie_margin: float = 0.5
    chat: bool = True
    assume_drafting: bool = False
    show_prompts: bool = False
    lookup: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    prompts: Sequence[Prompt]
    concurrency: int
    max_tokens: int
    chat: bool
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})
    # A case with predictions names the same case without them, which the reference answers.
    predicts: str | None = None


def on_probes(setting: str) -> str:
    return f"{setting}, probes"


def on_workload(setting: str) -> str:
    return f"{setting}, workload"


def comparable(prompt: Prompt) -> Prompt:
    """Drop the request's sampling options, and keep its tools, format and other fields."""
    return replace(prompt, extra={k: v for k, v in prompt.extra.items() if k not in _OVERRIDDEN})


def fields_used(
    prompts: Sequence[Prompt], options: VerifyOptions
) -> tuple[dict[str, int], dict[str, int]]:
    """Count the requests that have each field: of the fields that are sent, and those dropped."""
    own = LoadSpec("", prompts)
    sent = LoadSpec("", list(map(comparable, prompts)), options.max_tokens, chat=options.chat)
    kept = sent.fields_used()[0]
    return kept, dict(Counter(own.fields_used()[0]) - Counter(kept))


def cases_for(prompts: Sequence[Prompt], options: VerifyOptions) -> dict[str, Case]:
    prompts = list(map(comparable, prompts))
    concurrency, chat, tokens = options.concurrency, options.chat, options.max_tokens
    few = min(concurrency, _MAX_LOOKUP_CONCURRENCY)
    # The requests with predictions run alone too, so one fewer here keeps the time down.
    alone = prompts[: _MAX_ALONE - options.lookup]
    # Even a workload of one prompt makes a batch.
    batch = cycled(prompts, max(len(prompts), min(4, concurrency)))
    cases = [Case(ALONE, alone, 1, tokens, chat), Case(BATCHED, batch, concurrency, tokens, chat)]

    # Forced JSON or a tool call leaves little to chance, and a short prompt is cheap to repeat.
    own = sorted(prompts, key=lambda p: (_constrained(p), len(str(p.messages))))[:_SAMPLED_PROMPTS]
    probes = cycled(numbered("probe", _PROBES), options.samples)
    sampled, length = cycled(own, options.samples // 4), min(tokens, _SAMPLED_TOKENS)
    for name, sampling in SETTINGS.items():
        # A probe has three tokens, because a server may not draft the last token of a request.
        cases.append(Case(on_probes(name), probes, concurrency, 3, False, sampling))
        cases.append(Case(on_workload(name), sampled, concurrency, length, chat, sampling))

    if options.lookup:
        repeats = numbered("repeat", _REPEATS)
        repeats[-1] = replace(repeats[-1], extra=_LAST_REPEAT_STOPS)
        many = cycled(repeats, options.samples // 4)
        # Forced JSON and tool calls come first, since a wide draft is hardest on a grammar.
        predicted = cycled(sorted(batch, key=lambda prompt: not _constrained(prompt)), 3)
        cases += [
            Case(REPEATING, repeats, min(few, 2), _REPEATED_TOKENS, False),
            # At a lower temperature, sampling would never depart from the copy.
            Case(SAMPLED_REPEATING, many, few, _REPEATED_TOKENS // 3, False, {"temperature": 1.3}),
            Case(PREDICTED, predicted, 1, tokens, chat, predicts=BATCHED),
            # Of the settings, top_k departs from the greedy answer most often.
            Case(
                SAMPLED_PREDICTED,
                sampled,
                few,
                length,
                chat,
                SETTINGS["top_k"],
                on_workload("top_k"),
            ),
        ]
    cases.append(Case(WITH_OPTIONS, OPTION_PROMPTS, few, OPTION_TOKENS, False, {}))
    return {case.name: case for case in cases}


def with_predictions(case: Case, answers: Mapping[str, str]) -> Case:
    """Give a third of the requests a right prediction, a third a near one, and a third a wrong one.

    `answers` are the server's own greedy answers, by each prompt's place. The wrong predictions
    come last, since a server that has just seen them may not try the others.
    """
    prompts = []
    for number, prompt in enumerate(case.prompts):
        right = answers.get(prompt.where) or _UNRELATED
        third = len(right) // 3
        # The server must realign after an insertion, and again after a deletion.
        near = (
            right[:third] + _INSERTED + right[third : 2 * third] + right[2 * third + third // 4 :]
        )
        # Its start is right, so that the rest is drafted and has to be rejected.
        wrong = right[: len(right) // 8] + _UNRELATED
        prompts.append(
            with_prediction(prompt, (right, near, wrong)[3 * number // len(case.prompts)])
        )
    return replace(case, prompts=prompts)


def with_prediction(prompt: Prompt, text: str) -> Prompt:
    prediction = {"type": "content", "content": text}
    return replace(prompt, extra={**prompt.extra, "prediction": prediction})


def rough_tokens(options: VerifyOptions) -> tuple[int, int]:
    """The tokens that one server generates, alone and batched, for an estimate of its time."""
    sampled = options.samples * (3 + _SAMPLED_TOKENS // 4) * len(SETTINGS)
    alone = min(options.requests, _MAX_ALONE) * options.max_tokens
    batched = options.requests * options.max_tokens + len(OPTION_PROMPTS) * OPTION_TOKENS
    # Sampled tokens count twice, since answers that short are mostly prefill.
    return alone, batched + 2 * sampled


def _constrained(prompt: Prompt) -> bool:
    return any(prompt.extra.get(name) for name in _CONSTRAINTS)


def numbered(name: str, texts: Sequence[str]) -> list[Prompt]:
    messages = ([{"role": "user", "content": text}] for text in texts)
    return [Prompt(one, f"{name} {number}") for number, one in enumerate(messages, 1)]


def cycled(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    return [prompts[number % len(prompts)] for number in range(count)]
