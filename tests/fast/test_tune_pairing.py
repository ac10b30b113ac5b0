"""`draftgate tune` on a machine whose speed changes, and how it explains a loss."""

import itertools

import pytest

from tests.fast.world import Drafting

EAGLE, FLAGS = "eagle3 eagle3", ["--k=1,2,3,4,6", "--spec-lookup=off"]
# K=2 gives 1.45 times the baseline's speed, and K=3 gives 1.43. n-gram gives 1.13 at most.
COSTS, CHEAP = {1: 0.25, 8: 0.26}, {1: 0.05, 8: 0.05}
GAIN = 2.19 / (1.5 * 1.52) ** 0.5


@pytest.fixture(autouse=True)
def _drafters(world):
    world.drafters = {"eagle3": Drafting(0.7, COSTS), "ngram": Drafting(0.2, CHEAP)}


def assert_finds_the_best(outcome, gain=GAIN, within=0.02):
    chosen = outcome.results["recommendation"]
    assert (chosen["candidate"], chosen["tokens"] in (2, 3)) == (EAGLE, True)
    assert chosen["speedup"]["value"] == pytest.approx(gain, rel=within)


def test_a_speed_that_jumps_between_starts_and_drifts_inside_them_changes_nothing(tune, world):
    # n-gram's start is three times as fast, and each run is 1% slower than the one before.
    world.slowness = lambda: (1 if len(world.starts) == 1 else 3) * 1.01 ** len(world.loads)
    outcome = tune(*FLAGS)
    assert_finds_the_best(outcome)
    assert outcome.results["drift"] < 1 / 3
    raw = {run["candidate"]: run["figures"]["tokens_per_second"] for run in outcome.results["runs"]}
    assert raw["ngram"] > 2 * raw[EAGLE]
    assert "K=0 on the same engine served as the baseline" in outcome.out


def test_a_machine_that_speeds_up_is_no_gain(tune, world):
    world.drafters = {"ngram": Drafting(0, {1: 0, 8: 0})}
    world.slowness = lambda: 0.98 ** len(world.loads)
    assert tune(*FLAGS, candidates=["ngram"]).results["recommendation"]["tokens"] == 0


@pytest.mark.parametrize(
    ("idle", "loads"),
    [(None, 10), (0.1, 10), (0.1, "before the baseline")],
)
def test_runs_from_before_an_interruption_are_not_ranked_against_later_ones(
    tune, world, checkpoints, idle, loads
):
    candidates = [f"eagle3:{checkpoints / 'eagle3'}", "ngram"]
    world.drafters["eagle3"].idle = idle

    def slowness():
        if loads == "before the baseline" and len(world.starts) == 2:
            raise KeyboardInterrupt
        return 16.4 / 5.7

    world.slowness, world.interrupt_at = slowness, loads
    assert tune(*FLAGS, candidates=candidates).code == 130
    world.slowness = lambda: 1
    assert_finds_the_best(tune(*FLAGS, candidates=candidates), GAIN / (1 + (idle or 0)))


def test_a_drafter_that_runs_at_k0_is_set_against_an_engine_with_none(tune, world):
    world.drafters["eagle3"].idle = 0.6
    outcome = tune(*FLAGS)
    assert outcome.results["recommendation"]["candidate"] == "ngram"
    assert f"{EAGLE} at K=1 loses, at 0.8" in outcome.out
    assert "Even at K=0 a step took 1.60\u00d7 as long" in outcome.out


def test_on_a_gpu_the_baseline_and_the_fresh_start_are_measured(tune, world, monkeypatch):
    monkeypatch.setattr("drafters.releases.installed_platform", lambda: "cuda")
    # The drafter's sweep has a faster machine, which must not count for it.
    world.slowness = lambda: 0.8 if len(world.starts) == 3 else 1
    outcome = tune("--k=1,2,3", "--spec-lookup=off")
    assert_finds_the_best(outcome)
    measured = [start["stage"] for start in outcome.results["starts"] if start["rounds"]]
    assert measured == ["baseline", "sweep", "sweep", "confirm", "baseline"]
    gain = outcome.results["recommendation"]["speedup"]
    assert gain["high"] / gain["low"] > 1.2  # The two starts disagree.


def test_the_repeats_go_to_the_close_contenders(tune):
    points = tune(*FLAGS).results["points"]
    repeats = {(p["candidate"], p["tokens"]): p["repeats"] for p in points}
    assert [repeats[EAGLE, k] for k in (1, 2, 3, 6)] == [1, 3, 3, 1]


@pytest.fixture
def tune_in_doubt(tune, world, checkpoints):
    """The drafter gives 1.86 times the speed, but a run in its last round takes 60% longer."""
    world.drafters["eagle3"] = Drafting(0.7, {8: 0.1}, idle=0.05)
    flags = ["--k=3", "--spec-lookup=off", "--concurrency=8", "--requests=8", "--repeats=2"]

    def run(*more):
        # At K=3 it is warmed up once, and then measured twice.
        at_k_3 = itertools.count(1)
        world.slowness = lambda: 1.6 if world._toy.tokens == 3 and next(at_k_3) == 3 else 1
        return tune(*flags, *more, candidates=[f"eagle3:{checkpoints / 'eagle3'}"])

    return run


@pytest.mark.parametrize(
    ("engine", "sweeps"),
    [
        pytest.param("{}", 2, id="the baseline comes after the sweep"),
        pytest.param("{scheduler_cls: own.Scheduler}", 1, id="K is fixed"),
    ],
)
def test_a_leader_whose_gain_is_in_doubt_gets_more_repeats(tune_in_doubt, write, engine, sweeps):
    # As a flag, the option would import vLLM into this process.
    results = tune_in_doubt("--config", write(f"engine: {engine}")).results
    assert results["candidates"][0]["status"] == "confirmed"
    assert results["recommendation"]["speedup"]["low"] > 1
    assert [start["stage"] for start in results["starts"]].count("sweep") == sweeps


def test_a_gain_stays_in_doubt_if_the_budget_has_no_room_for_more_repeats(tune_in_doubt, world):
    results = tune_in_doubt("--budget=300s", "--samples=64").results
    assert "which is a tie" in results["recommendation"]["sentence"]
    assert [start["stage"] for start in results["starts"]].count("sweep") == 1
    assert results["candidates"][0]["status"] == "swept"


@pytest.mark.parametrize(
    ("drafter", "cause", "figures"),
    [
        (
            Drafting(1, CHEAP, drafted=0.01),
            "it drafts in few steps",
            "1.0% of steps had a draft, and the acceptance rate was 100%. "
            "The acceptance length was 1.01, and a step took 1.05",
        ),
        (
            Drafting(0.1, COSTS),
            "few of its draft tokens are accepted",
            "acceptance rate was 10%. The acceptance length was 1.10, and a step took 1.2",
        ),
        (
            Drafting(0.9, {1: 1.5, 8: 1.5}),
            "its steps cost too much",
            "The acceptance length was 1.90, and a step took 2.",
        ),
    ],
)
def test_a_loss_is_explained(tune, world, drafter, cause, figures):
    world.drafters = {"ngram": drafter}
    outcome = tune(*FLAGS, candidates=["ngram"])
    for text in (outcome.out, (tune.out / "report.html").read_text()):
        assert "ngram at K=1 loses, at 0." in text
        assert cause in text
        assert figures in text
