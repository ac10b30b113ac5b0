"""One gateway takes each request with a `prediction` and without, in turn."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import httpx

from app.measure.client.spec import LoadSpec
from benchmarks.paired.run import PairedSpeeds, gateway_setup, run, speed
from benchmarks.paired.workloads import CHAT, prompts_of
from benchmarks.serving.measure import in_turn
from testkit.servers import GATEWAY_DRAFTING

WITHOUT = "no prediction"
NEARLY_RIGHT, UNRELATED, SHUFFLED = "nearly right", "another answer", "its words shuffled"
_REQUESTS, _MAX_TOKENS = 4, 96


def predictions(answer: str, other: str) -> dict[str, str | None]:
    words = answer.split(" ")
    middle = len(words) // 2
    return {
        WITHOUT: None,
        NEARLY_RIGHT: " ".join([*words[:middle], "something", "else", *words[middle + 1 :]]),
        UNRELATED: other,
        SHUFFLED: " ".join(random.Random(0).sample(words, len(words))),
    }


def measure(times: int, data: Path, folder: Path) -> Iterator[PairedSpeeds]:
    setup = gateway_setup()
    prompts = prompts_of(CHAT, data)[: _REQUESTS * times]
    loads = [LoadSpec.of_messages(setup.model, [prompt], _MAX_TOKENS) for prompt in prompts]
    with setup.start(GATEWAY_DRAFTING, folder) as server:
        answers = [_answer(server.url, load) for load in loads]
        for number, load in enumerate(loads):
            texts, speeds = predictions(answers[number], answers[number - 1]), {}
            for kind in in_turn(list(texts), number):
                prediction = texts[kind] and {"type": "content", "content": texts[kind]}
                prompt = replace(load.prompts[0], extra={"prediction": prediction})
                speeds[kind] = speed(run(server, replace(load, prompts=[prompt])))
            without = speeds.pop(WITHOUT)
            yield from (
                PairedSpeeds(WITHOUT, kind, without, ours) for kind, ours in sorted(speeds.items())
            )


def _answer(url: str, load: LoadSpec) -> str:
    response = httpx.post(f"{url}/v1/chat/completions", json=load.body(0), timeout=None)
    return str(response.raise_for_status().json()["choices"][0]["message"]["content"])
