"""Our metrics agree with vLLM's, and `bench` reads them.

The first test compares an engine's whole life, so it must run before any test with a stop string.
It does, because this file's name sorts first in its group.
"""

import dataclasses
import json
import math

import pytest

from app.measure.client.counters import parse_counters
from tests.engine.gateway import TARGET, assert_gauges_agree_with_vllm

PROMPTS = ["The cat sat on the mat. The dog sat on the", "Once upon a time", "a b c a b d a"]


def test_the_gauges_agree_with_the_counters_of_vllm(drafting, request):
    with drafting.must_accept_and_reject():
        drafting.tokens(PROMPTS, 16)
    method = request.node.callspec.params["drafting"].replace("_", "-")
    assert_gauges_agree_with_vllm(drafting.scrape(), model=TARGET, method=method)


def test_with_no_drafter_a_step_is_one_token_and_acceptance_is_unknown(plain):
    plain.tokens(PROMPTS, 4)
    seen = plain.scrape()
    assert seen.value("draftgate_tokens_per_step", method="none") == 1
    assert seen.value("draftgate_speculative_tokens") == 0
    assert math.isnan(seen.value("draftgate_acceptance_rate"))


def test_bench_reads_the_same_from_our_series_as_from_those_of_vllm(ngram):
    ngram.tokens(PROMPTS, 8)
    lines = ngram.http.get("/metrics").text.splitlines(keepends=True)
    bare = parse_counters("".join(line for line in lines if "draftgate_" not in line))
    ours = parse_counters("".join(lines))
    assert bare == dataclasses.replace(ours, accepted_by_position=(), verified_by_position=())
    assert sum(ours.accepted_by_position) == bare.accepted
    assert bare.accepted > 0


@pytest.mark.parametrize(
    ("endpoint", "prompt"),
    [("chat", "What is the capital of France?"), ("completions", "cat, dog, fish, " * 4 + "cat")],
)
def test_bench_measures_a_real_gateway(ngram, draftgate, write, endpoint, prompt):
    workload = write(prompt, "prompts.txt")
    flags = ["--concurrency=2", "--requests=2", "--repeats=2", "--max-tokens=20", "--ignore-eos"]
    outcome = draftgate(
        "bench",
        "--url",
        ngram.url,
        "--workload",
        workload,
        "--endpoint",
        endpoint,
        "--json",
        *flags,
    )
    (result,) = json.loads(outcome.out)["results"]
    assert (outcome.code, result["output_tokens"], result["failures"]) == (0, 80, 0)
    assert 0 < result["acceptance_rate"] <= 1 < result["tokens_per_step"] <= 4
