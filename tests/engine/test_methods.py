"""The five trained methods on tiny models, beside the lookup and compared with the baseline.

A case is one engine, which its tests share in the order of this file. `moving` replaces the
policy with a fixed cycle of K. `make test-vllm VERSION=...` runs all five methods on V2.
"""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import yaml

from app.measure.gpu_test.offline.tiny_models import PAIRS, TOKENS, WIDTH
from drafters.releases import RELEASES, installed_version, nearest_release
from testkit.h100.install import IMAGE_VERSION
from tests.checkpoints import write_checkpoints
from tests.engine import lookups, options, swaps
from tests.engine.distribution import FALSE_ALARM, p_value
from tests.engine.gateway import (
    ADMIN_KEY,
    KEY,
    Reference,
    assert_gauges_agree_with_vllm,
    eventually,
    moving,
)
from tests.engine.releases import AS_ON_GPU, on_v2, sources
from tests.support import DRAFTGATE, ENVIRON

PROMPTS = ["abcd", "Hello there", "dcba dcba dcba", "x", "The quick brown fox", "aab", "42", "cc b"]
# Triton's interpreter cannot run vLLM's top-k and top-p kernel. Those are tested on real models.
SAMPLING = {"prompt": PROMPTS[:4], "max_tokens": 4, "n": 24}
VERIFIED, ACCEPTED = "draftgate_verified_tokens_total", "draftgate_accepted_tokens_total"
# The K that each method starts with, where it is not 3.
FIRST_K = {"mtp": 2, "gemma4-mtp": 4}

# A case's name begins with its method. These cases run another vLLM than the installed one.
VERSIONS = {
    "eagle3 on the newest": f"{RELEASES[-1]}.0",
    "eagle3 in the image": IMAGE_VERSION,
    "dspark in the image": IMAGE_VERSION,
}
ALL_ON_V2 = "TRITON_INTERPRET" in ENVIRON
# Gemma 4 runs twice because it has a patch for each runner.
CASES = [*PAIRS] if ALL_ON_V2 else [*PAIRS, "gemma4-mtp on V2", *VERSIONS]
ON_V2 = [case for case in CASES if ALL_ON_V2 or case == "dspark" or case not in PAIRS]
# This case runs as on a GPU: on the V2 runner, with async scheduling. It alone also meets
# preemption, a grammar, shared answers, the real policy and an error in the lookup.
THOROUGH = "eagle3" if ALL_ON_V2 else "eagle3 in the image"
# On V2, the oldest and the newest release need different patches for a request's options.
WITH_OPTIONS = ["eagle3" if ALL_ON_V2 else "eagle3 on the newest", "dspark"]
# The other cases on V2 have async scheduling, which is a GPU's default.
SYNCHRONOUS = ["gemma4-mtp"] if ALL_ON_V2 else ["dspark"]


def method_of(case):
    return case.split()[0]


def release_of(case):
    return nearest_release(VERSIONS.get(case) or installed_version())


def grouped(cases):
    """The cases of one target run on one worker, where they share a baseline engine."""
    return [
        pytest.param(case, marks=pytest.mark.xdist_group(PAIRS[method_of(case)][0]))
        for case in cases
    ]


thorough = pytest.mark.parametrize("case", grouped([THOROUGH]))


@pytest.fixture(params=grouped(CASES))
def case(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def serve(engines, checkpoints, case):
    """The command line is always the same, so only the deployment file says what drafts."""
    target = str(checkpoints / PAIRS[method_of(case)][0])
    command = [DRAFTGATE, "serve", "--config=deployment.yaml", "--port={port}"]

    def serve(slot, drafter, engine, variables, **client):
        engine = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 16, **engine}
        deployment = {"version": 1, "model": target, "drafter": drafter, "engine": engine}
        variables = moving(ENVIRON | variables)
        variables |= {"DRAFTGATE_METRICS_WINDOW": "3600", "DRAFTGATE_API_KEY": KEY}
        files = {"deployment.yaml": yaml.safe_dump(deployment)}
        return engines.get(slot, command, files, **client, **variables)

    return serve


@pytest.fixture
def baseline(serve):
    return serve("plain", "none", {}, on_v2(AS_ON_GPU) if ALL_ON_V2 else {}, client=Reference)


@pytest.fixture
def started(serve, checkpoints, case):
    _, model = PAIRS[method_of(case)]
    # Where the drafter has a checkpoint, that alone must give the method and K.
    drafter = {"model": str(checkpoints / model)} if model else {"method": method_of(case)}
    engine, variables = {}, {}
    if case in ON_V2:
        engine["async_scheduling"] = case not in SYNCHRONOUS
        drafter["max_lookup_tokens"] = 8  # Triton's interpreter is slow on each verified token.
        release = [sources(VERSIONS[case])] if case in VERSIONS else []
        variables = on_v2(*release, AS_ON_GPU)
    if case in WITH_OPTIONS:
        engine["reasoning_config"] = options.REASONING
    if case == THOROUGH:
        drafter["lookup"] = "shared"
    return serve("drafting", drafter, engine, variables)


@pytest.fixture
def gateway(started):
    """The case's engine on `auto`. A test during which it logs a problem ends in an error."""
    started.pin("auto")
    start, before = len(started.log), started.scrape()
    yield started
    assert "draftgate: warning" not in started.log[start:]
    assert "The lookup failed" not in started.log[start:]
    assert growth(started, before)("draftgate_policy_errors_total") == [0]


def growth(gateway, before):
    """Gives a function that says how much each series of a counter has grown since `before`."""
    gateway.pin("auto")  # This brings the scheduler's counters up to date.
    after = gateway.scrape()

    def grown(name, **labels):
        new = after.values(name, **labels)
        old = before.values(name, **labels) or [0] * len(new)
        return [one - other for one, other in zip(new, old, strict=True)]

    return grown


def greedy(gateway, **extra):
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        return list(clients.map(lambda prompt: gateway.tokens(prompt, 32, extra), PROMPTS))


def test_the_checkpoint_gives_the_method_and_k_on_the_intended_vllm(gateway, case):
    method = method_of(case)
    assert gateway.total("draftgate_speculative_tokens", method=method) == FIRST_K.get(method, 3)
    assert gateway.http.get("/version").json()["version"].startswith(str(release_of(case)))
    assert "draftgate: warning" not in gateway.log or method == "dspark" or case == THOROUGH


@pytest.mark.parametrize("case", grouped(ON_V2))
def test_v2_is_scheduled_as_intended(gateway, case):
    assert ("SteeredAsyncScheduler" in gateway.log) == (case not in SYNCHRONOUS)


def test_the_warm_up_ran_every_width(gateway):
    widths = gateway.speculation()["lookup"]["widths"]
    assert len(widths) > 3
    assert f"steps ran with {', '.join(map(str, widths))} draft tokens" in gateway.log


def test_greedy_tokens_are_the_baselines_while_k_moves(gateway, baseline, case):
    expected = greedy(baseline)
    assert len({tuple(tokens) for (tokens,) in expected}) > len(PROMPTS) / 2
    before = gateway.scrape()
    with gateway.fault("no-room") if case == THOROUGH else nullcontext():
        assert greedy(gateway) == expected

    # The rest shows that the comparison covered what it should.
    grown = growth(gateway, before)
    assert 5 < sum(grown(ACCEPTED)) < sum(grown(VERIFIED))
    steps_at_k = grown("draftgate_steps_total")
    assert steps_at_k[0] > 0 < steps_at_k[-1]
    assert sum(map(bool, steps_at_k)) >= 4
    assert sum(grown(lookups.ACCEPTED, source="model")) > 0
    (copied,), (accepted,) = (
        grown(name, source="lookup") for name in (lookups.DRAFTED, lookups.ACCEPTED)
    )
    assert 0 < accepted < copied
    # Every verified token has a source, so none of them is padding.
    assert sum(grown(lookups.DRAFTED)) >= sum(grown(VERIFIED))
    assert sum(grown("vllm:num_preemptions_total")) > 0 or case != THOROUGH


def test_sampled_tokens_keep_their_distribution(gateway, baseline):
    expected = baseline.tokens(**SAMPLING, temperature=0.4, seed=1000)
    hotter = baseline.tokens(**SAMPLING, temperature=1, seed=2000)
    assert p_value(hotter, expected) < FALSE_ALARM  # The comparison is able to fail.
    with gateway.must_accept_and_reject():
        assert p_value(gateway.tokens(**SAMPLING, temperature=0.4), expected) > FALSE_ALARM


def test_drafts_are_drawn_with_the_targets_noise_and_change_no_seeded_answer(gateway):
    """At this temperature the noise chooses the token, so a greedy draft would hardly ever hit."""
    gateway.pin(0)
    seeded = gateway.tokens(PROMPTS[:2], 12, temperature=2, seed=3)
    gateway.pin(2)
    assert gateway.tokens(PROMPTS[:2], 12, temperature=2, seed=3) == seeded
    before = gateway.scrape()
    assert len({*map(tuple, gateway.tokens([PROMPTS[0]] * 4, 24, temperature=2))}) == 4
    grown = growth(gateway, before)
    first, second, *_ = grown("draftgate_position_accepted_tokens_total")
    assert first > 0.3 * grown("draftgate_position_verified_tokens_total")[0]
    assert second > 0.25 * first


def test_the_gauges_agree_with_the_counters_of_vllm(gateway, case):
    """This precedes the stop string, after which vLLM counts tokens that were never sent."""
    gateway.tokens(PROMPTS[0], 8)
    method = method_of(case)
    k, padded = FIRST_K.get(method, 3), case in ON_V2
    assert_gauges_agree_with_vllm(gateway.scrape(), k, padded, method=method)


def test_a_keys_drafts_are_counted_even_where_a_stop_string_ends_them(gateway):
    """The front end finds the string, and aborts the sequence in the engine core."""
    request = {"model": gateway.model, "prompt": PROMPTS[0], "temperature": 0}
    text = gateway.openai.completions.create(**request, max_tokens=8).choices[0].text
    answer = gateway.openai.completions.create(**request, max_tokens=100, stop=text)
    assert answer.choices[0].finish_reason == "stop"
    eventually(lambda: gateway.total("vllm:num_requests_running") == 0)
    seen = gateway.scrape()
    for name in ("verified_tokens_total", "accepted_tokens_total"):
        assert seen.value(f"draftgate_key_{name}") == seen.value(f"draftgate_{name}")


def test_a_nearly_right_prediction_saves_steps_and_changes_nothing(gateway):
    alone, predicted = lookups.predict(gateway)
    assert predicted.tokens == alone.tokens
    assert predicted.steps < alone.steps * 0.75
    assert predicted.accepted["prediction"] > len(alone.tokens) / 4
    assert predicted.drafted["prediction"] > predicted.accepted["prediction"]


def test_status_has_a_row_for_each_kind_and_knows_the_drafters_cost(gateway):
    def status(by):
        command = [DRAFTGATE, "status", f"--url={gateway.url}", f"--api-key={KEY}", f"--by={by}"]
        return json.loads(subprocess.check_output([*command, "--json"], env=ENVIRON))

    before = gateway.scrape()
    lookups.predict(gateway)
    gateway.tokens("abcd abcd abcd abc", 48)
    gateway.tokens(PROMPTS[0], 8, temperature=1)
    grown = growth(gateway, before)
    # What the front end counts for each request adds up to what the scheduler counts.
    for by in ("kind", "key"):
        assert sum(grown(f"draftgate_{by}_decode_tokens_total")) == sum(
            grown("draftgate_decode_tokens_total")
        )
        looked_up = sum(grown(f"draftgate_{by}_lookup_accepted_tokens_total"))
        assert 0 < looked_up == pytest.approx(sum(grown(lookups.ACCEPTED, source="lookup")), abs=8)
    rows = {row["name"]: row for row in status("kind")["rows"]}
    assert rows.keys() >= {"greedy", "sampled", "prediction"}
    assert "prediction" in rows["prediction"]["sources"].keys() - rows["greedy"]["sources"].keys()
    assert "kind=prediction" in gateway.log

    gateway.pin(0)
    gateway.tokens(PROMPTS[0], 16)
    eventually(lambda: gateway.total("draftgate_drafter_k0_share") >= 0)
    share, pinned = gateway.total("draftgate_drafter_k0_share"), status("key")
    assert (0.01 < share < 0.9) == (pinned["baseline"] == "k0_drafter_running")
    assert (pinned["verdict"], pinned["pinned"], len(pinned["rows"])) == ("idle", True, 1)
    environ = ENVIRON | {"DRAFTGATE_ADMIN_KEY": ADMIN_KEY, "no_proxy": "*"}
    subprocess.run(pinned["command"], shell=True, env=environ, check=True, capture_output=True)
    assert status("key")["auto"]
    assert "auto:       on   That is the default." in gateway.log


@thorough
def test_a_grammar_holds_against_a_prediction(gateway, baseline):
    ours, expected = lookups.constrain(gateway), lookups.constrain(baseline)
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in expected]
    _, right, forbidden = ours
    assert right.accepted["prediction"] > len(right.tokens) / 2
    assert forbidden.drafted["prediction"] > forbidden.accepted["prediction"]


@thorough
def test_a_schemas_hints_save_steps_and_count_as_the_lookups(gateway):
    hinted, without = lookups.hint(gateway)
    assert hinted.tokens == without.tokens
    assert hinted.text.startswith(json.dumps(lookups.PANGRAM))
    assert hinted.steps < 0.75 * without.steps
    assert hinted.accepted["lookup"] > len(lookups.PANGRAM) / 3
    assert hinted.drafted["prediction"] == 0


@thorough
def test_an_answer_is_shared_only_within_its_scope(gateway):
    first, stranger, again = lookups.share(gateway)
    assert first.tokens == stranger.tokens == again.tokens
    assert 2 * again.steps < min(first.steps, stranger.steps)


@pytest.mark.parametrize("option", options.CASES)
@pytest.mark.parametrize("case", grouped(WITH_OPTIONS))
def test_on_v2_an_option_gives_what_it_gives_with_no_draft(gateway, option):
    gateway.pin(0)
    undrafted = options.answers_to(gateway, options.CASES[option])
    gateway.pin("auto")
    # The prediction makes sure that some drafts are right.
    prediction = {"prediction": {"type": "content", "content": undrafted[0][0]}}
    before = gateway.total(ACCEPTED)
    assert options.answers_to(gateway, options.CASES[option] | prediction) == undrafted
    assert gateway.total(ACCEPTED) > before or option == "beams"


def test_at_k_0_a_drafter_runs_only_if_it_has_a_cache_to_fill(gateway, case):
    method, (at_zero, at_one) = method_of(case), (set(gateway.passes(k)) for k in (0, 1))
    # From vLLM 0.34, a block drafter fills its cache without running its layers.
    skips = method in ("dflash", "dspark") and release_of(case).number >= (0, 34)
    assert (at_zero < at_one) == (method == "gemma4-mtp" or skips)


def test_a_swap_under_load_changes_every_weight_of_the_drafter_and_no_token(
    gateway, checkpoints, case, tmp_path
):
    target, model = PAIRS[method_of(case)]
    original = checkpoints / (model or target)
    # An MTP checkpoint's copies of the target's embedding and head are scrambled too.
    other = swaps.scrambled(original, tmp_path / "other")

    def ask():
        seeded = gateway.tokens(PROMPTS[1], 8, temperature=0.8, seed=5)
        return gateway.tokens(PROMPTS[:2], 12), seeded

    swaps.assert_swaps_change_only_the_drafter(gateway, original, other, ask)


@thorough
def test_a_checkpoint_that_does_not_fit_is_refused_and_the_old_weights_serve(
    started, checkpoints, tmp_path
):
    original, before = checkpoints / "eagle3", swaps.shown(started)
    cut = swaps.edited(original, tmp_path / "cut", lambda tensors: None) / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-1000])
    embedding = {"embed_tokens.weight": torch.ones(TOKENS, WIDTH)}
    edits = {
        "has its own embed_tokens": lambda tensors: tensors.update(embedding),
        "lacks lm_head": lambda tensors: tensors.pop("lm_head.weight"),
        "lacks the tensor fc.weight": lambda tensors: tensors.pop("fc.weight"),
    }
    causes = {cause: swaps.edited(original, tmp_path / cause, edits[cause]) for cause in edits}
    causes |= {"shorter than its header": cut.parent, "does not exist": tmp_path / "nowhere"}
    causes["its method is dflash"] = checkpoints / "dflash"
    for cause, checkpoint in causes.items():
        with started.fault("note-tensors"):
            response = swaps.put(started, model=str(checkpoint))
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]
        if cause in list(edits)[:2]:  # Only a worker can find these two.
            assert [notes["after"] == notes["before"] for notes in swaps.noted(started)] == [True]
    assert swaps.shown(started) == before
    assert started.total("draftgate_drafter_swaps_total", outcome="rejected") == len(causes)


@thorough
def test_the_real_policy_and_the_lookup_change_no_token_under_async_scheduling(gateway, baseline):
    """This is a GPU's default. Which K wins depends on the machine, so no assertion reads it."""
    expected = greedy(baseline)
    with gateway.fault("real-policy"):
        # With a new salt, the lookup cannot copy the answers of the earlier test.
        assert greedy(gateway, cache_salt="real policy") == expected
    shown = gateway.speculation()
    (engine,) = shown["engines"]
    assert (engine["mode"], shown["lookup"]["active"]) == ("auto", True)
    assert "At a batch of" in engine["reason"]  # Only the real policy gives this reason.


@thorough
def test_after_an_error_in_the_lookup_the_drafter_goes_on(started, baseline):
    """This is the last test, because the lookup stays off."""
    during, after, report, log = lookups.fail(started, PROMPTS[0])
    assert [during.tokens] == [after.tokens] == baseline.tokens(PROMPTS[0], 32)
    assert after.drafted["model"] > 0 == after.drafted["lookup"]
    assert (report["active"], report["errors"]) == (False, 1)
    assert "ZeroDivisionError" in report["reason"]
    assert log.count("The lookup failed") == 1
