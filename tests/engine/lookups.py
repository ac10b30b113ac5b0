"""What `test_methods` asks of each gateway to see the lookup at work."""

from typing import NamedTuple

from app.measure.gpu_test.offline.tiny_models import VOCABULARY

DRAFTED, ACCEPTED = "draftgate_source_draft_tokens_total", "draftgate_source_accepted_tokens_total"
SOURCES = ("model", "lookup", "prediction")
PROMPT, LENGTH = "The lazy dog", 64
PANGRAM = "Pack my box with five dozen liquor jugs"
GRAMMAR = {"structured_outputs": {"regex": "([a-c]{5}-){5}"}, "ignore_eos": False}


class Answer(NamedTuple):
    tokens: list
    steps: float
    # By source.
    drafted: dict
    accepted: dict

    @property
    def text(self):
        return "".join(VOCABULARY[token] for token in self.tokens)


class Predicted(NamedTuple):
    alone: Answer
    predicted: Answer


class Shared(NamedTuple):
    first: Answer
    stranger: Answer
    again: Answer


class Failed(NamedTuple):
    during: Answer
    after: Answer
    report: dict
    log: str


def ask(gateway, prompt=PROMPT, length=LENGTH, prediction=None, **extra):
    if prediction:
        extra["prediction"] = {"type": "content", "content": prediction}
    return counted(gateway, lambda: gateway.tokens(prompt, length, extra)[0])


def counted(gateway, request):
    before = counts(gateway)
    tokens = request()
    rise = {key: count - before[key] for key, count in counts(gateway).items()}
    by_source = ({source: rise[name, source] for source in SOURCES} for name in (DRAFTED, ACCEPTED))
    return Answer(tokens, rise["steps"], *by_source)


def counts(gateway):
    if gateway.total("draftgate_steps_total"):
        gateway.pin("auto")  # It brings the scheduler's counters up to date.
    seen = gateway.scrape()
    names = [(name, source) for name in (DRAFTED, ACCEPTED) for source in SOURCES]
    steps = {"steps": seen.value("vllm:inter_token_latency_seconds_count")}
    return steps | {key: sum(seen.values(key[0], source=key[1])) for key in names}


def predict(gateway):
    """The prediction has one insertion and one deletion."""
    with gateway.fault("free-tokens"):
        text = (alone := ask(gateway, cache_salt="alone")).text
        nearly = f"{text[:20]}xy{text[20:40]}{text[42:]}"
        return Predicted(alone, ask(gateway, prediction=nearly, cache_salt="predicted"))


def constrain(gateway):
    """With no prediction, with a right one, and with one that the grammar forbids in places."""
    with gateway.fault("free-tokens"):
        alone = ask(gateway, length=30, cache_salt="grammar", **GRAMMAR)
        return [alone] + [
            ask(gateway, length=30, prediction=text, cache_salt=text, **GRAMMAR)
            for text in (alone.text, alone.text.replace("-", "d"))
        ]


def hint(gateway):
    """A schema that allows one answer: with its hints, and with a prediction in their place."""

    def ask(salt, **extra):
        body = {"messages": [{"role": "user", "content": "x"}], "temperature": 0, **extra}
        body |= {"structured_outputs": {"json": {"const": PANGRAM}}, "cache_salt": salt}
        choice = gateway.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})
        return choice.raise_for_status().json()["choices"][0]["token_ids"]

    useless = {"type": "content", "content": "?"}
    with gateway.fault("free-tokens"):
        hinted = counted(gateway, lambda: ask("hinted"))
        return hinted, counted(gateway, lambda: ask("not hinted", prediction=useless))


def share(gateway):
    with gateway.fault("free-tokens"):
        return Shared(*(ask(gateway, cache_salt=salt) for salt in ("ours", "theirs", "ours")))


def fail(gateway, prompt):
    with gateway.fault("fail-lookup"):
        during = ask(gateway, prompt, 32)
    return Failed(during, ask(gateway, prompt, 32), gateway.speculation()["lookup"], gateway.log)
