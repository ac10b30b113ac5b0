"""`auto` and the admin route, on real engines. The five trained methods are in test_methods.

`moving` replaces the policy with a fixed cycle of K, so that these tests do not depend on timing.
Only the test with the switch "real-policy" runs the policy itself.
"""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.checkpoints import write_checkpoints
from tests.engine import swaps
from tests.engine.distribution import FALSE_ALARM, p_value
from tests.engine.gateway import (
    ADMIN_KEY,
    KEY,
    TARGET,
    assert_gauges_agree_with_vllm,
    eventually,
    moving,
    serving,
)
from tests.engine.releases import on_v2
from tests.engine.test_output_is_unchanged import PROMPTS, reference, sample
from tests.support import DRAFTGATE

SERVE = [DRAFTGATE, "serve", "--port={port}", "--dtype=float32", f"--api-key={KEY}"]
SERVE += ["--spec-lookup=off"]
SMALL = [TARGET, "--max-model-len=1024", "--kv-cache-memory-bytes=400M", "--max-num-seqs=8"]
DRAFTERS = {
    # The target drafts for itself, so a draft is rejected only if the drafter's cache is wrong.
    # The steps are small, so that prompts come in chunks and catching up takes several passes.
    "draft-model": [f"--spec-model={TARGET}", "--max-num-batched-tokens=96"],
    "ngram": ["-sc", '{"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}'],
    "suffix": ["--spec-method=suffix", "--spec-tokens=auto"],
}
# Longer than two blocks of the prefix cache.
LONG = "".join(f"Shelf {n} holds {n * 7 % 31} jars. " for n in range(30)) + "\nShelf 3 holds"


@pytest.fixture
def gateway(steered, drafter):
    flags = [*DRAFTERS[drafter], "--max-spec-tokens=3", "--metrics-window=3600"]
    gateway = steered([*SERVE, *SMALL, *flags])
    yield gateway
    gateway.pin("auto")


@contextlib.contextmanager
def growth(gateway):
    """Of our counters, in the block."""

    def read():
        gateway.pin(gateway.speculation()["num_speculative_tokens"])  # It updates the counters.
        seen = gateway.scrape()
        names = ("accepted_tokens", "verified_tokens", "policy_errors")
        counts = {name: seen.value(f"draftgate_{name}_total") for name in names}
        counts["hits"] = seen.value("vllm:prefix_cache_hits_total")
        return counts | dict(enumerate(seen.values("draftgate_steps_total")))

    before, grown = read(), {}
    yield grown
    grown.update({name: count - before[name] for name, count in read().items()})


@pytest.mark.parametrize("drafter", ["suffix"])
def test_suffix_drafts_from_earlier_answers_and_leaves_the_output_alone(gateway, plain):
    """The first test of this engine, because suffix decoding remembers its answers."""
    gateway.pin(3)
    expected, theirs = plain.tokens(PROMPTS, 24), reference(plain, "temperature")
    with gateway.must_accept_and_reject():
        assert gateway.tokens(PROMPTS, 24) == expected
    # Nothing repeats within this answer, but the same one has been given before.
    before = gateway.scrape().value("draftgate_decode_steps_total")
    assert gateway.tokens(PROMPTS[2], 24) == expected[2:3]
    assert gateway.scrape().value("draftgate_decode_steps_total") - before < 16
    with gateway.must_accept_and_reject():
        assert p_value(sample(gateway, "temperature"), theirs) > FALSE_ALARM
    assert_gauges_agree_with_vllm(gateway.scrape(), method="suffix")


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_greedy_tokens_are_unchanged_while_k_moves_in_every_step(gateway, plain):
    with growth(gateway) as grown:
        assert gateway.tokens(PROMPTS, 32) == plain.tokens(PROMPTS, 32)
    assert all(grown[k] for k in range(4))
    assert grown["accepted_tokens"] > 0
    assert grown["policy_errors"] == 0


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_no_draft_is_longer_than_the_pinned_k(gateway):
    for tokens in (0, 2):
        assert gateway.pin(tokens)["engines"][0]["mode"] == "pinned"
        before = gateway.scrape().values("draftgate_position_verified_tokens_total")
        gateway.tokens("one two three four " * 6, 16)
        after = gateway.scrape()
        verified = after.values("draftgate_position_verified_tokens_total")
        reached = [new > old for new, old in zip(verified, before, strict=True)]
        assert reached == [position < tokens for position in range(3)]
        assert after.value("draftgate_speculative_tokens") == tokens
        assert after.value("draftgate_speculation_auto") == 0
    assert gateway.pin("AUTO")["num_speculative_tokens"] == "auto"
    assert gateway.scrape().value("draftgate_speculation_auto") == 1


def test_at_k_0_no_layer_of_the_draft_model_runs_even_for_the_prompt(gateway):
    assert len(gateway.passes(1)) == 2 * len(gateway.passes(0)) > 0


def test_a_draft_model_that_was_skipped_drafts_as_if_it_had_run(gateway):
    with growth(gateway) as grown, ThreadPoolExecutor(len(PROMPTS)) as clients:
        list(clients.map(lambda prompt: gateway.tokens(prompt * 6, 32), PROMPTS))
    assert grown[0] > 0
    assert grown["accepted_tokens"] == grown["verified_tokens"] > 40


def test_a_prefix_that_was_cached_while_the_drafter_was_skipped_is_backfilled_too(gateway):
    gateway.pin(0)
    (expected,) = gateway.tokens(LONG, 16)
    gateway.pin(3)
    with growth(gateway) as grown:
        assert gateway.tokens([LONG, LONG], 16) == [expected, expected]
    assert grown["hits"] >= 512
    assert grown["accepted_tokens"] == grown["verified_tokens"] > 0


def test_a_shadow_draft_learns_the_acceptance_with_nothing_verified(gateway):
    def first_position(**options):
        with gateway.fault("shadow-draft"), growth(gateway) as grown:
            gateway.tokens("Once upon a time", 40, **options)
        assert grown["verified_tokens"] == 0
        return gateway.speculation()["engines"][0]["acceptance_by_position"][0]

    assert first_position(temperature=2, seed=1) < 0.3
    assert first_position() > 0.8


def test_a_request_whose_drafts_keep_failing_stops_having_them_verified(gateway, plain):
    def wasted():
        with growth(gateway) as grown, ThreadPoolExecutor(1) as client:
            # The drafter does not know of this limit, so its drafts fail.
            limited = {"allowed_token_ids": [*range(30_000, 31_000)]}
            hot = client.submit(gateway.tokens, "Once", 32, limited, temperature=2, seed=1)
            assert gateway.tokens(PROMPTS[:3], 80) == expected
            hot.result()
        return grown["verified_tokens"] - grown["accepted_tokens"]

    expected = plain.tokens(PROMPTS[:3], 80)
    before = wasted()
    with gateway.fault("costly-tokens"):
        assert wasted() < 0.7 * before


def test_an_error_in_the_policy_fixes_k_and_is_counted(gateway, plain):
    with gateway.fault("fail-policy"):
        assert gateway.tokens(PROMPTS[0], 16) == plain.tokens(PROMPTS[0], 16)
    eventually(lambda: gateway.scrape().value("draftgate_policy_errors_total") == 1)
    (engine,) = gateway.speculation()["engines"]
    assert (engine["mode"], engine["num_speculative_tokens"]) == ("fallback", 2)
    assert "ZeroDivisionError" in engine["reason"]
    assert "Steering failed, so K stays at 2" in gateway.log
    assert gateway.probes() == (200, 200)
    assert gateway.pin("auto")["engines"][0]["mode"] == "auto"


def test_the_real_policy_fills_its_table_and_the_estimate(gateway):
    def known():
        gateway.tokens("Once upon a time", 64)
        rows = gateway.speculation()["engines"][0]["table"]
        timed = [r["num_speculative_tokens"] for r in rows if r["timed_steps"] and r["step_ms"] > 0]
        return 0 in timed and len(set(timed)) > 1 and gateway.speculation()["speedup_estimate"]

    with gateway.fault("real-policy"):
        eventually(known)
    shown = gateway.speculation()
    assert "At a batch of 1, K=" in shown["engines"][0]["reason"]
    assert (shown["choices"], shown["baseline"]) == ([0, 1, 2, 3], "k0_drafter_off")
    assert gateway.scrape().value("draftgate_speedup_estimate", baseline="k0_drafter_off") > 0


def test_a_k_above_the_ceiling_and_the_wrong_key_are_refused(gateway):
    def put(key, tokens):
        headers, body = {"x-api-key": key}, {"num_speculative_tokens": tokens}
        return httpx.put(f"{gateway.url}/admin/speculation", headers=headers, json=body)

    assert put(KEY, 1).status_code == 401
    refused = put(ADMIN_KEY, 4)
    assert refused.status_code == 400
    assert "--max-spec-tokens" in refused.json()["error"]["message"]
    assert gateway.speculation()["num_speculative_tokens"] == "auto"
    assert ADMIN_KEY not in gateway.log


def test_a_stated_k_runs_on_the_scheduler_of_vllm_with_no_estimate(ngram):
    assert "CpuScheduler" not in ngram.log
    assert ngram.http.get("/admin/speculation").status_code == 404
    assert math.isnan(ngram.scrape().value("draftgate_speedup_estimate", baseline="unmeasured"))


def test_a_draft_model_follows_k_on_the_v2_runner(tmp_path):
    model = write_checkpoints(tmp_path / "checkpoints") / "qwen3"
    command = [*SERVE, model, "--spec-method=draft-model", f"--spec-model={model}"]
    command += ["--max-model-len=128", "--max-num-seqs=4", "--max-spec-tokens=3"]
    with serving(command, tmp_path, **moving(on_v2())) as gateway:
        with growth(gateway) as grown:
            tokens = gateway.tokens(["abcd", "Hello there"], 20)
        assert grown["accepted_tokens"] == grown["verified_tokens"] > 10
        target_passes, *_, drafter_passes = sorted(gateway.passes(1).values())
        assert drafter_passes < 2 * target_passes
        assert gateway.pin(0)["baseline"] == "k0_drafter_running"
        assert gateway.tokens(["abcd", "Hello there"], 20) == tokens


def test_after_a_swap_a_cached_prefix_gets_the_new_drafters_keys(gateway, real_model, tmp_path):
    """The target drafts for itself, so it is always right unless its cache is another's."""
    gateway.pin(3)
    other, prompt = swaps.scrambled(real_model, tmp_path / "other"), f"A new list. {LONG}"
    swaps.put(gateway, model=str(other)).raise_for_status()
    try:
        expected = gateway.tokens(prompt, 13)
    finally:
        swaps.put(gateway, undo=True).raise_for_status()
    for is_cached in (False, True):
        with growth(gateway) as grown:
            assert gateway.tokens(prompt, 13) == expected
        assert (grown["hits"] > 0) == is_cached
        assert grown["accepted_tokens"] == grown["verified_tokens"] > 0
