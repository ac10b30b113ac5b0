"""The policy, against simulated engines. Their clock is simulated too, and every run is seeded."""

import json
import math
from itertools import accumulate, pairwise
from operator import mul

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.cpu.policy.drafter_prefill import SkippingStep
from app.cpu.policy.low_acceptance import LowAcceptanceFilter
from app.errors import UsageError
from app.speculation.policy import k_values_up_to
from benchmarks.adaptive import contexts, sweeps
from testkit.simulator import EngineSimulator, World
from tests.support import as_saved, shared_data

K_VALUES = k_values_up_to(6)
TOKEN = 0.0002


def seconds(batch, tokens):
    return 0.01 + TOKEN * batch * (tokens + 1) + 0.0015 * tokens


def geometric(rate):
    return lambda tokens: [rate**position for position in range(1, tokens + 1)]


@pytest.fixture(params=range(5))
def simulate(request):
    def simulate(rate=0.75, scale=1, **world):
        world = World(lambda *step: scale * seconds(*step), geometric(rate), **world)
        return EngineSimulator(world, K_VALUES, 2, seed=request.param)

    return simulate


def share_of_best(simulator, run):
    return run.throughput / max(map(simulator.world.throughput, K_VALUES))


def settles_well(simulator, steps=100):
    world = simulator.world
    return world.throughput(simulator.run(steps).settled[-1]) > 0.9 * max(
        map(world.throughput, K_VALUES)
    )


@pytest.mark.parametrize("steps_ahead", [0, 1, 2])
def test_k_follows_the_load_within_100_steps(simulate, steps_ahead):
    simulator = simulate(0.65, steps_ahead=steps_ahead)
    for batch in (1, 256, 2, 256, 16):
        simulator.world.batch = batch
        assert settles_well(simulator), batch


@pytest.mark.parametrize("seed", range(5))
def test_k_follows_a_change_of_context_length_that_it_has_seen_before_at_once(seed):
    _, first, *later = contexts.shares_of_best(seed, knows_context=True)
    assert first > 0.5
    assert min(later) > 0.8
    assert min(contexts.shares_of_best(seed, knows_context=False)) < 0.4


def test_k_keeps_to_the_limit_that_the_cache_sets(simulate):
    simulator = simulate(0.9)
    simulator.steering.k_limit = 1
    assert max(simulator.run(100).drafted) == 1 < simulator.steering.wanted_k


def test_what_a_full_batch_taught_does_not_keep_the_drafter_from_a_small_one(simulate):
    simulator = simulate(
        0.75, batch=64, drafter_token_seconds=0.002, request_length=100, steps_ahead=0
    )
    # As on a CPU, where nearly all of a large step is for its tokens, the drafter's too.
    simulator.world.seconds = lambda batch, k: 0.15 + 0.03 * k + batch * (0.022 + 0.026 * k)
    simulator.world.disturbance = lambda chance: (2.2, 100) if chance.random() < 0.1 else (0, 0)
    for tokens, steps in ((2, 30), (1, 30), (None, 100)):
        simulator.steering.pin(tokens)
        run = simulator.run(steps)
    assert run.settled[-1] == 0
    simulator.world.batch = 2
    assert simulator.run(100).settled[-1] > 0


def test_a_drafter_that_can_be_skipped_prefills_no_prompt_before_a_step_is_timed(simulate):
    assert simulate(drafter_token_seconds=TOKEN / 10).run(2).drafted == [0, 0]
    assert simulate().run(2).drafted == [2, 2]


@pytest.mark.parametrize("drafter_token_seconds", [0, TOKEN / 10])
@pytest.mark.parametrize("batch", [1, 16])
def test_k_falls_to_0_and_recovers_with_acceptance_within_100_steps(
    simulate, batch, drafter_token_seconds
):
    simulator = simulate(0.85, batch=batch, drafter_token_seconds=drafter_token_seconds)
    simulator.run(300)
    simulator.world.survival = geometric(0.01)
    assert 0 in simulator.run(100).settled
    assert simulator.run(500).settled.count(0) > 450
    simulator.world.survival = geometric(0.85)
    assert simulator.run(100).settled[-1] > 0


@pytest.mark.parametrize(
    "world",
    [
        {"rate": 0.75},
        {"rate": 0.02},
        {"rate": 0.3, "batch": 64},
        {"rate": 0.3, "batch": 64, "drafter_token_seconds": TOKEN / 10},
        {"rate": 0.9, "batch": 16, "drafter_token_seconds": TOKEN / 10},
    ],
)
def test_exploration_costs_under_two_percent_and_k_does_not_flap(simulate, world):
    simulator = simulate(**world)
    simulator.run(500)
    run, world = simulator.run(1500), simulator.world
    unexplored = sum(world.throughput(k) * seconds(world.batch, k) for k in run.settled)
    unexplored /= sum(seconds(world.batch, k) for k in run.settled)
    assert run.throughput > 0.98 * unexplored
    assert sum(a != b for a, b in pairwise(run.settled)) <= 20
    assert share_of_best(simulator, run) > 0.96


def prompts(share):
    def disturbance(chance):
        tokens = chance.randrange(20, 600) if chance.random() < share else 0
        return tokens * TOKEN, tokens

    return disturbance


DISTURBANCES = {
    "some prompts": {"disturbance": prompts(0.2)},
    "prompts in every step": {"disturbance": prompts(1)},
    "pauses": {"disturbance": lambda chance: (chance.choice([0.03, 5] + [0] * 60), 0)},
    "noise": {"noise": 0.25},
}


@pytest.mark.parametrize("batch", [4, 128])
@pytest.mark.parametrize("world", DISTURBANCES.values(), ids=DISTURBANCES)
def test_prefill_pauses_and_noise_do_not_mislead_the_policy(simulate, world, batch):
    simulator = simulate(batch=batch, **world)
    assert share_of_best(simulator, simulator.run(1500)) > 0.93


def test_a_machine_that_changes_speed_does_not_mislead_the_policy(simulate):
    simulator = simulate(batch=8)
    simulator.run(300)
    for factor in (1.8, 1, 0.5, 1.3):
        simulator.world.seconds = lambda *step, factor=factor: factor * seconds(*step)
        assert settles_well(simulator, 150)


def test_no_constant_is_in_seconds(simulate):
    # A power of two, so that even the rounding is the same.
    assert simulate(scale=1024).run(400).drafted == simulate().run(400).drafted


@pytest.mark.parametrize("batch", [1, 32])
def test_the_estimate_is_within_a_tenth_and_unknown_until_k_0_is_timed(simulate, batch):
    simulator = simulate(batch=batch)
    simulator.steering.pin(3)
    assert set(simulator.run(200).drafted) == {3}
    assert simulator.steering.counters()["seconds"] == 0
    simulator.steering.pin(None)
    run, counters = simulator.run(1000), simulator.steering.counters()
    estimate = counters["seconds_at_zero"] / counters["seconds"]
    assert estimate == pytest.approx(run.throughput / simulator.world.throughput(0), rel=0.1)


def test_the_estimate_counts_the_time_of_a_kv_backfill(simulate):
    def estimated_seconds(backfill):
        simulator = simulate(drafter_token_seconds=TOKEN / 10)
        simulator.run(300)
        steering = simulator.steering
        before = steering.counters()["seconds"]
        # At a time in the past, so that the step is counted but not timed.
        steering.observe(SkippingStep(1, [1], [1], drafter_tokens=backfill), now=0)
        return steering.counters()["seconds"] - before

    assert estimated_seconds(1000) > estimated_seconds(0) + 100 * TOKEN / 10


def test_a_drafter_that_has_just_resumed_and_gains_is_never_shown_as_losing(simulate):
    simulator = simulate(0.9, drafter_token_seconds=TOKEN, steps_ahead=0)
    for _ in range(20):
        simulator.run(1)
        counters = simulator.steering.counters()
        assert not counters["seconds"] or counters["seconds_at_zero"] > counters["seconds"]


def test_only_a_request_whose_drafts_keep_failing_loses_them_and_it_is_tried_again(simulate):
    simulator = simulate(0.8, batch=32, disturbance=prompts(0.2))
    # No draft is dropped during an exploration, so run until the last steps had none.
    assert any(len(set(simulator.run(50).drafted[-8:])) == 1 for _ in range(100))
    steering, dropped, history = simulator.steering, set(), []
    low_acceptance = LowAcceptanceFilter(steering)
    for step in range(60):
        outcomes = {"good": True, "fair": step % 4 > 0, "bad": None if dropped else False}
        dropped = low_acceptance.update(outcomes)
        history.append(dropped)
    assert set().union(*history) == {"bad"}
    assert 30 < history.count({"bad"}) < 55
    steering.pin(2)
    assert low_acceptance.update({"bad": False}) == set()


def test_a_k_between_the_k_values_can_be_pinned():
    simulator = EngineSimulator(World(seconds, geometric(0.8)), k_values_up_to(15), 3)
    simulator.steering.pin(4)
    assert set(simulator.run(50).drafted) == {4}
    assert simulator.steering.counters()["steps"][4] == 51


@given(st.integers(1, 128), st.booleans())
def test_the_k_values_rise_from_zero_to_max_k(max_k, graphs):
    k_values, most = k_values_up_to(max_k, graphs), 6 if graphs else 8
    assert k_values == sorted(set(k_values))
    assert (k_values[0], k_values[-1], len(k_values)) == (0, max_k, min(most, max_k + 1))


def test_where_drafts_come_after_the_output_a_step_that_changes_k_is_timed():
    world = World(seconds, geometric(0.8), noise=0.01, drafts_late=True)
    simulator = EngineSimulator(world, K_VALUES, 2)
    for tokens in [2] * 5 + [0, 4] * 20:
        simulator.steering.pin(tokens)
        simulator.run(1)
    rows = {row["num_speculative_tokens"]: row for row in simulator.steering.report()["table"]}
    for tokens in (0, 4):
        assert rows[tokens]["timed_steps"] > 10
        assert rows[tokens]["step_ms"] == pytest.approx(1000 * seconds(1, tokens), rel=0.05)


STEPS = st.tuples(
    st.sampled_from([0, 1, 3, 256]),
    st.sampled_from([0, 0, 1, 8192]),
    st.sampled_from([0, 1e-7, 0.01, 0.02, 1e4]),
    st.floats(0, 1),
    st.floats(0, 1),
    st.integers(1, 12),
)


@given(st.lists(STEPS, max_size=40), st.booleans())
def test_any_run_of_steps_gives_a_declared_k_and_a_finite_report(steps, skips):
    world = World(seconds, geometric(0), drafter_token_seconds=skips)
    steering, now, tokens = EngineSimulator(world, K_VALUES, 2).steering, 0.0, 2
    for requests, prompt, time, offered, rate, repeats in steps:
        for _ in range(repeats):
            world.batch = max(1, requests)
            verified = [int(requests * offered)] * tokens
            accepted = [int(count * rate ** (n + 1)) for n, count in enumerate(verified)]
            tokens = steering.choose(world.batch, now)
            assert tokens in K_VALUES
            now += time
            step = SkippingStep(requests, verified, accepted, prompt, prompt * skips, True)
            steering.observe(step, now)
    json.dumps([steering.report(), steering.counters()], allow_nan=False)
    assert all(0 <= row["step_ms"] < math.inf for row in steering.report()["table"])


def made_up_sweep(acceptance, decay, drafter_cost, token_cost, max_k):
    """Not measured. Acceptance falls by `decay` at each position, and step time is linear in K."""
    survival = list(accumulate((acceptance * decay**n for n in range(max_k)), mul))
    costs = {k: 1 + drafter_cost * (k > 0) + token_cost * k for k in range(max_k + 1)}
    name = f"made up: {acceptance}, {decay}, {drafter_cost}, {token_cost}, {max_k}"
    return sweeps.PublishedSweep(name, costs, {k: survival[:k] for k in costs})


MADE_UP_SWEEPS = [
    made_up_sweep(acceptance, decay, *costs)
    for acceptance, decay in [(0.3, 1), (0.6, 0.95), (0.8, 0.9), (0.9, 1)]
    # Like a head that runs once for each token, a block drafter, and a large draft model.
    for costs in [(0.1, 0.08, 7), (0.35, 0.015, 15), (0.2, 0.3, 5)]
]


@pytest.mark.parametrize("batch", [1, 32])
def test_made_up_sweeps_are_followed_from_a_cold_start(batch):
    best = {
        max(s.costs, key=lambda k: (1 + sum(s.survival[k])) / s.costs[k]) for s in MADE_UP_SWEEPS
    }
    assert {0, 7, 15} < best
    shares = [sweeps.replay(s, batch, seed).share_of_best for seed, s in enumerate(MADE_UP_SWEEPS)]
    assert sum(shares) / len(shares) >= sweeps.MEAN_TARGET
    assert min(shares) >= sweeps.WORST_TARGET


def test_the_moving_average_policy_leaves_a_poor_starting_k():
    sweep = made_up_sweep(0.9, 1, 0.1, 0.08, 7)
    assert sweeps.replay(sweep, 32, seed=0, simple=True).share_of_best > 0.9


def test_the_published_sweeps_are_followed_from_a_cold_start():
    published = sweeps.read_sweeps(shared_data("mi300x_sweeps.csv"))
    shares = [sweeps.replay(sweep, 4, seed).share_of_best for seed, sweep in enumerate(published)]
    assert len(shares) == 63
    assert sum(shares) / len(shares) >= sweeps.MEAN_TARGET
    assert min(shares) >= sweeps.WORST_TARGET


SWEEP = """\
Method,Num_Speculative_Tokens,Speedup,Mean_Accepted_Length,Per_Position_Acceptance
mine,2,1.25,2.5,1;0.5
"""


@pytest.mark.parametrize("content", as_saved(SWEEP).values(), ids=as_saved(SWEEP))
def test_a_step_of_a_sweep_costs_its_length_over_its_speed_up(tmp_path, content):
    (path := tmp_path / "sweeps.csv").write_bytes(content)
    assert sweeps.read_sweeps(path) == [
        sweeps.PublishedSweep("mine", {0: 1, 2: 2}, {0: [], 2: [1, 0.5]})
    ]


@pytest.mark.parametrize("wrong", ["two,1.25", "2,0", "2,nan", "2,-1", "0,1"])
def test_a_bad_row_of_a_sweep_names_its_line(tmp_path, wrong):
    (path := tmp_path / "sweeps.csv").write_text(SWEEP.replace("2,1.25", wrong))
    with pytest.raises(UsageError, match="line 2: this is not a row"):
        sweeps.read_sweeps(path)
