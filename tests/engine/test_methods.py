"""The five trained methods, through the gateway, with K moving in every step, beside no drafter.

`moving` replaces the policy with a fixed cycle of K, so the policy itself is not tested here.
The lookup drafts beside each method. `make test-vllm VERSION=...` runs all five on V2.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

import pytest
import yaml

from app.measure.gpu_test.offline.tiny_models import PAIRS
from drafters.releases import RELEASES, installed_version, nearest_release
from testkit.h100.install import IMAGE_VERSION
from tests.checkpoints import write_checkpoints
from tests.engine import lookups, options
from tests.engine.distribution import FALSE_ALARM, p_value
from tests.engine.gateway import KEY, assert_gauges_agree_with_vllm, eventually, moving, serving
from tests.engine.releases import AS_ON_GPU, on_v2, sources
from tests.support import DRAFTGATE, ENVIRON, Scrape

RELEASE = nearest_release(installed_version())
PROMPTS = ["abcd", "Hello there", "dcba dcba dcba", "x", "The quick brown fox", "aab", "42", "cc b"]
# Triton's interpreter cannot run vLLM's top-k and top-p kernel. Those are tested on real models.
SAMPLING = {"prompt": PROMPTS[:4], "max_tokens": 4, "n": 24}
NEWEST = f"eagle3 on {RELEASES[-1]}"
# As a GPU runs them: the image's vLLM, on the V2 runner, scheduled asynchronously.
IN_IMAGE = [f"{method} on {nearest_release(IMAGE_VERSION)}" for method in ("eagle3", "dspark")]
VERSIONS = {NEWEST: f"{RELEASES[-1]}.0", **dict.fromkeys(IN_IMAGE, IMAGE_VERSION)}
# It has a patch for each runner.
GEMMA_ON_V2 = "gemma4-mtp on V2"
FIRST_K = {"mtp": 2, "gemma4-mtp": 4}
ALL_ON_V2 = "TRITON_INTERPRET" in ENVIRON
CASES = [*PAIRS] if ALL_ON_V2 else [*PAIRS, GEMMA_ON_V2, *VERSIONS]
ON_V2 = [case for case in CASES if ALL_ON_V2 or case == "dspark" or case not in PAIRS]
# The one that also meets preemption, a grammar, shared answers and an error in the lookup.
THOROUGH = "eagle3" if ALL_ON_V2 else IN_IMAGE[0]
# On V2, the oldest and the newest release differ in the patches that they need.
WITH_OPTIONS = ["eagle3" if ALL_ON_V2 else NEWEST, "dspark"]
# GPUs schedule asynchronously unless told not to.
SYNCHRONOUS = ["gemma4-mtp"] if ALL_ON_V2 else ["dspark"]


def release_of(case):
    return nearest_release(VERSIONS[case]) if case in VERSIONS else RELEASE


@dataclass
class Seen:
    greedy: list
    sampled: list
    hotter: list
    after_greedy: Scrape
    after_sampling: Scrape
    version: str
    log: str
    layers_by_k: list
    predicted: lookups.Predicted | None
    constrained: list
    shared: lookups.Shared | None
    failed: lookups.Failed | None
    options: dict
    widths: list
    after_stop_string: Scrape


def stop_by_a_string(gateway):
    """The front end finds the string, and aborts the sequence in the engine core."""
    request = {"model": gateway.model, "prompt": PROMPTS[0], "temperature": 0}
    text = gateway.openai.completions.create(**request, max_tokens=8).choices[0].text
    gateway.openai.completions.create(**request, max_tokens=100, stop=text)
    eventually(lambda: gateway.total("vllm:num_requests_running") == 0)
    return gateway.scrape()


def observe(folder, case, target, drafter, variables):
    """The command line is always the same: only the deployment file says what drafts."""
    engine = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 16}
    if case in ON_V2:
        engine["async_scheduling"] = case not in SYNCHRONOUS
        # Triton's interpreter takes its time over each token that is verified.
        drafter = drafter | {"max_lookup_tokens": 8}
    if case in WITH_OPTIONS:
        engine["reasoning_config"] = options.REASONING
    if thorough := case == THOROUGH:
        drafter = drafter | {"lookup": "shared"}
    deployment = {"version": 1, "model": target, "drafter": drafter, "engine": engine}
    (folder / "deployment.yaml").write_text(yaml.safe_dump(deployment))
    command = [DRAFTGATE, "serve", "--config=deployment.yaml", "--port={port}"]
    variables = moving(ENVIRON | variables) | {
        "DRAFTGATE_METRICS_WINDOW": "3600",
        "DRAFTGATE_API_KEY": KEY,
    }
    with serving(command, folder, **variables) as gateway:
        preempting = gateway.fault("no-room") if thorough else nullcontext()
        with preempting, ThreadPoolExecutor(len(PROMPTS)) as clients:
            greedy = list(clients.map(lambda prompt: gateway.tokens(prompt, 32), PROMPTS))
        baseline = drafter == "none"
        if not baseline:
            gateway.pin("auto")  # It brings the counters of K up to date.
        after_greedy = gateway.scrape()
        sampled = gateway.tokens(**SAMPLING, temperature=0.4, seed=1000 if baseline else None)
        hotter = baseline and gateway.tokens(**SAMPLING, temperature=1, seed=2000)
        version = gateway.http.get("/version").json()["version"]
        after_sampling = gateway.scrape()
        after_stop_string = None if baseline else stop_by_a_string(gateway)
        predicted = None if baseline else lookups.predict(gateway)
        constrained = lookups.constrain(gateway) if thorough or baseline else []
        shared = lookups.share(gateway) if thorough else None
        asked = options.ask(gateway) if case in WITH_OPTIONS else {}
        scrapes = after_greedy, after_sampling
        layers = [] if baseline else [set(gateway.passes(tokens)) for tokens in (0, 1)]
        log, failed = gateway.log, lookups.fail(gateway, PROMPTS[0]) if thorough else None
        looked_up = predicted, constrained, shared, failed
        widths = [] if baseline else gateway.pin("auto")["lookup"]["widths"]
        outputs = greedy, sampled, hotter
        return Seen(
            *outputs, *scrapes, version, log, layers, *looked_up, asked, widths, after_stop_string
        )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each engine is observed once, for the first test that needs it. A failure is kept too."""
    root = write_checkpoints(tmp_path_factory.mktemp("checkpoints"))

    def run(name):
        folder = tmp_path_factory.mktemp("gateway")
        if name.split()[0] not in PAIRS:  # A target, with no drafter.
            variables = on_v2(AS_ON_GPU) if ALL_ON_V2 else {}
            return observe(folder, name, str(root / name), "none", variables)
        method = name.split()[0]
        target, model = PAIRS[method]
        # Without a method or K where there is a checkpoint to tell them from.
        drafter = {"model": str(root / model)} if model else {"method": method}
        variables = on_v2(AS_ON_GPU) if name in ON_V2 else {}
        if name in VERSIONS:
            variables = on_v2(sources(VERSIONS[name]), AS_ON_GPU)
        return observe(folder, name, str(root / target), drafter, variables)

    with ThreadPoolExecutor(1) as pool:
        yield cache(partial(pool.submit, run))


def grouped(cases):
    """The cases of one target run on one worker, where they share its run with no drafter."""
    return [
        pytest.param(case, marks=pytest.mark.xdist_group(PAIRS[case.split()[0]][0]))
        for case in cases
    ]


@pytest.fixture(params=grouped(CASES))
def case(request):
    return request.param


@pytest.fixture
def method(case):
    return case.split()[0]


@pytest.fixture
def ours(runs, case):
    return runs(case).result()


@pytest.fixture
def plain(runs, method):
    return runs(PAIRS[method][0]).result()


def test_greedy_tokens_are_those_without_a_drafter(ours, plain):
    assert len({tuple(tokens) for (tokens,) in plain.greedy}) > len(PROMPTS) / 2
    assert ours.greedy == plain.greedy


def test_sampled_tokens_keep_their_distribution(ours, plain):
    assert p_value(plain.hotter, plain.sampled) < FALSE_ALARM  # So it can fail.
    assert p_value(ours.sampled, plain.sampled) > FALSE_ALARM


def test_some_drafts_are_accepted_and_some_rejected(ours):
    names = ("draftgate_accepted_tokens_total", "draftgate_verified_tokens_total")
    accepted, verified = map(ours.after_greedy.value, names)
    assert 5 < accepted < verified
    all_accepted, all_verified = map(ours.after_sampling.value, names)
    assert 0 < all_accepted - accepted < all_verified - verified


def test_k_moved_between_zero_and_the_ceiling(ours):
    steps = ours.after_greedy.values("draftgate_steps_total")
    assert steps[0] > 0 < steps[-1]
    assert sum(map(bool, steps)) >= 4  # The lookup may need a depth in between.
    assert ours.after_sampling.value("draftgate_policy_errors_total") == 0


def test_the_warm_up_ran_every_width(ours):
    assert len(ours.widths) > 3
    assert f"steps ran with {', '.join(map(str, ours.widths))} draft tokens" in ours.log


def test_at_k_0_a_drafter_runs_only_if_it_has_a_cache_to_fill(ours, case, method):
    at_zero, at_one = ours.layers_by_k
    # From 0.34, a block drafter fills its cache without running its layers.
    skips = method in ("dflash", "dspark") and release_of(case).number >= (0, 34)
    assert (at_zero < at_one) == (method == "gemma4-mtp" or skips)


def test_the_gauges_agree_with_the_counters_of_vllm(ours, case, method):
    tokens = FIRST_K.get(method, 3)
    assert_gauges_agree_with_vllm(ours.after_sampling, tokens, case in ON_V2, method=method)


def test_every_verified_token_has_a_source_and_so_none_is_padding(ours):
    seen = ours.after_greedy
    assert sum(seen.values(lookups.DRAFTED)) >= seen.value("draftgate_verified_tokens_total")


def test_a_keys_drafts_are_counted_even_where_a_stop_string_ends_them(ours):
    seen = ours.after_stop_string
    for name in ("verified_tokens_total", "accepted_tokens_total"):
        assert seen.value(f"draftgate_key_{name}") == seen.value(f"draftgate_{name}")


def test_the_checkpoint_gave_the_method_and_k_on_the_intended_vllm(ours, case, method):
    tokens = FIRST_K.get(method, 3)
    assert ours.after_greedy.value("draftgate_speculative_tokens", method=method) == tokens
    assert ours.version.startswith(str(release_of(case)))
    assert "draftgate: warning" not in ours.log or method == "dspark" or case == THOROUGH


def test_the_lookup_drafts_beside_the_model(ours):
    accepted = ours.after_sampling.value(lookups.ACCEPTED, source="lookup")
    assert 0 < accepted < ours.after_sampling.value(lookups.DRAFTED, source="lookup")
    assert ours.after_sampling.value(lookups.ACCEPTED, source="model") > 0
    assert "The lookup failed" not in ours.log


def test_a_nearly_right_prediction_saves_steps_and_changes_nothing(ours):
    alone, predicted = ours.predicted
    assert predicted.tokens == alone.tokens
    assert predicted.steps < alone.steps * 0.75
    assert predicted.accepted["prediction"] > len(alone.tokens) / 4
    assert predicted.drafted["prediction"] > predicted.accepted["prediction"]


@pytest.mark.parametrize("option", options.CASES)
@pytest.mark.parametrize("case", grouped(WITH_OPTIONS))
def test_on_v2_an_option_gives_what_it_gives_with_no_draft(ours, option):
    undrafted, drafted, accepted = ours.options[option]
    assert drafted == undrafted
    assert accepted > 0 or option == "beams"


@pytest.mark.parametrize("case", grouped(ON_V2))
def test_v2_is_scheduled_as_intended(ours, case):
    assert ("SteeredAsyncScheduler" in ours.log) == (case not in SYNCHRONOUS)


@pytest.mark.parametrize("case", grouped([THOROUGH]))
def test_those_tokens_were_made_under_preemption(ours):
    assert ours.after_greedy.value("vllm:num_preemptions_total") > 0


@pytest.mark.parametrize("case", grouped([THOROUGH]))
def test_a_grammar_holds_against_a_prediction(ours, plain):
    assert [answer.tokens for answer in ours.constrained] == [a.tokens for a in plain.constrained]
    right, forbidden = ours.constrained[1:]
    assert right.accepted["prediction"] > len(right.tokens) / 2
    assert forbidden.drafted["prediction"] > forbidden.accepted["prediction"]


@pytest.mark.parametrize("case", grouped([THOROUGH]))
def test_an_answer_is_shared_only_within_its_scope(ours):
    first, stranger, again = ours.shared
    assert first.tokens == stranger.tokens == again.tokens
    assert 2 * again.steps < min(first.steps, stranger.steps)


@pytest.mark.parametrize("case", grouped([THOROUGH]))
def test_after_an_error_in_the_lookup_the_drafter_goes_on(ours, plain):
    during, after, report, log = ours.failed
    assert [during.tokens] == [after.tokens] == plain.greedy[0]
    assert after.drafted["model"] > 0 == after.drafted["lookup"]
    assert (report["active"], report["errors"]) == (False, 1)
    assert "ZeroDivisionError" in report["reason"]
    assert log.count("The lookup failed") == 1
