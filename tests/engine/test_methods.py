"""The five trained methods, through the gateway, with K moving in every step, beside no drafter."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import yaml

from drafters.releases import RELEASES, installed_version, nearest_release
from tests.checkpoints import PAIRS, write_checkpoints
from tests.engine.distribution import FALSE_ALARM, p_value
from tests.engine.gateway import assert_gauges_agree_with_vllm, moving, serving
from tests.engine.releases import on_v2, sources
from tests.support import DRAFTGATE, ENVIRON, Scrape

RELEASE = nearest_release(installed_version())
PROMPTS = ["abcd", "Hello there", "dcba dcba dcba", "x", "The quick brown fox", "aab", "42", "cc b"]
# Triton's interpreter cannot run vLLM's top-k and top-p kernel. Those are tested on real models.
SAMPLING = {"prompt": PROMPTS[:4], "max_tokens": 4, "n": 24}
NEWEST = f"eagle3 on {RELEASES[-1]}"
# It has a repair for each runner.
GEMMA_ON_V2 = "gemma4-mtp on V2"
CASES = [*PAIRS] if RELEASE is RELEASES[-1] else [*PAIRS, GEMMA_ON_V2, NEWEST]
FIRST_K = {"mtp": 2, "gemma4-mtp": 4}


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


def observe(folder, target, drafter, variables):
    """The command line is always the same: only the deployment file says what drafts."""
    engine = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 16}
    deployment = {"version": 1, "model": target, "drafter": drafter, "engine": engine}
    (folder / "deployment.yaml").write_text(yaml.safe_dump(deployment))
    command = [DRAFTGATE, "serve", "--config=deployment.yaml", "--port={port}"]
    variables = moving(ENVIRON | variables) | {
        "OMP_NUM_THREADS": "1",
        "DRAFTGATE_METRICS_WINDOW": "3600",
    }
    with serving(command, folder, **variables) as gateway:
        with ThreadPoolExecutor(len(PROMPTS)) as clients:
            greedy = list(clients.map(lambda prompt: gateway.tokens(prompt, 32), PROMPTS))
        baseline = drafter == "none"
        if not baseline:
            gateway.pin("auto")  # It brings the counters of K up to date.
        after_greedy = gateway.scrape()
        sampled = gateway.tokens(**SAMPLING, temperature=0.4, seed=1000 * baseline)
        hotter = baseline and gateway.tokens(**SAMPLING, temperature=1, seed=2000)
        version = gateway.http.get("/version").json()["version"]
        scrapes = after_greedy, gateway.scrape()
        layers = [] if baseline else [set(gateway.passes(tokens)) for tokens in (0, 1)]
        return Seen(greedy, sampled, hotter, *scrapes, version, gateway.log, layers)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Starting an engine keeps one core busy, so the selected cases run two at a time."""
    root = write_checkpoints(tmp_path_factory.mktemp("checkpoints"))
    items = (item for item in request.session.items if item.module is request.module)
    futures = {}
    with ThreadPoolExecutor(2) as pool:

        def submit(name, target, drafter, variables):
            if name not in futures:
                folder = tmp_path_factory.mktemp("gateway")
                futures[name] = pool.submit(observe, folder, str(root / target), drafter, variables)

        # The last cases are the slowest, so they start first.
        for case in reversed(dict.fromkeys(item.callspec.params["case"] for item in items)):
            method = case.split()[0]
            target, model = PAIRS[method]
            # Without a method or K where there is a checkpoint to tell them from.
            drafter = {"model": str(root / model)} if model else {"method": method}
            variables = on_v2() if case in ("dspark", GEMMA_ON_V2) else {}
            if case == NEWEST:
                variables = on_v2(sources(f"{RELEASES[-1]}.0"))
            submit(target, target, "none", {})
            submit(case, target, drafter, variables)
        yield futures


@pytest.fixture(params=CASES)
def case(request):
    return request.param


@pytest.fixture
def method(case):
    return case.split()[0]


@pytest.fixture
def ours(runs, case):
    return runs[case].result()


@pytest.fixture
def plain(runs, method):
    return runs[PAIRS[method][0]].result()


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
    assert sum(map(bool, steps)) == 4
    assert ours.after_sampling.value("draftgate_policy_errors_total") == 0


def test_at_k_0_a_drafter_runs_only_if_it_has_a_cache_to_fill(ours, method):
    at_zero, at_one = ours.layers_by_k
    assert (at_zero < at_one) == (method == "gemma4-mtp")


def test_the_gauges_agree_with_the_counters_of_vllm(ours, method):
    assert_gauges_agree_with_vllm(ours.after_sampling, FIRST_K.get(method, 3), method=method)


def test_the_checkpoint_gave_the_method_and_k_on_the_intended_vllm(ours, case, method):
    tokens = FIRST_K.get(method, 3)
    assert ours.after_greedy.value("draftgate_speculative_tokens", method=method) == tokens
    assert ours.version.startswith(str(RELEASES[-1] if case == NEWEST else RELEASE))
    assert "draftgate: warning" not in ours.log or method == "dspark"
