"""The lookup on the host, and the planner in a simulated engine."""

import random

import numpy as np
import pytest

from app.cpu.policy.searches import DraftLimits, Searches
from app.speculation.lookup.draft import CONTEXT, PREDICTION, SHARED, Draft, Match
from app.speculation.lookup.planning.cost_model import StepCostModel, StepShape
from app.speculation.lookup.planning.match_acceptance import NEVER, MatchAcceptance
from app.speculation.lookup.search import Search
from app.speculation.lookup.texts import AnswerRing, SharedText
from benchmarks.lookup.simulator import V1, V2_ASYNC, KnownAnswer, LookupSimulator, gpu_like

ALWAYS, NOWHERE = [1] * 3, [NEVER] * 3
RUNNERS = pytest.mark.parametrize("runner", [V1, V2_ASYNC], ids=["V1", "V2"])


def numbers(start, end):
    return list(range(start, end))


def found(search, *given, width=4):
    search.extend(given)
    return search.draft((), width, ALWAYS).found


def test_a_longer_match_beats_a_later_one():
    search = Search([1, 2, 3, 4, 50, 51, 3, 4, 60, 61], (), None)
    assert found(search, 1, 2, 3, 4) == (CONTEXT, 4, [50, 51, 3, 4])


def test_a_cycle_is_drafted_past_the_end_of_the_context():
    assert found(Search([7, 8, 9, 7], (), None), 8, width=7).tokens == [9, 7, 8, 9, 7, 8, 9]


def test_the_start_of_a_long_prompt_is_found():
    prompt = random.Random(0).choices(range(50_000), k=30_000)
    assert found(Search(prompt, (), None), *prompt[100:108]).tokens == prompt[108:112]


@pytest.mark.parametrize(("edit", "resumed"), [([900, 901], 110), ([], 130), ([900], 111)])
def test_one_token_realigns_a_prediction_after_an_edit(edit, resumed):
    search = Search([1], numbers(100, 200), None)
    assert found(search, 100) == (PREDICTION, 1, numbers(101, 105))
    found(search, *numbers(101, 110), *edit)
    assert found(search, resumed).tokens == numbers(resumed + 1, resumed + 5)


def test_a_prediction_is_used_although_the_prompt_has_the_same_text():
    search = Search([1, 2, *numbers(100, 200), 1, 2], numbers(100, 200), None)
    assert found(search, 100, 101).text == CONTEXT
    assert found(search, *numbers(102, 106)) == (PREDICTION, 6, numbers(106, 110))
    assert found(search, *numbers(106, 150)).text == PREDICTION


def test_an_exact_prediction_is_used_even_where_the_prompt_has_a_longer_match():
    lead, answer = numbers(10, 50), numbers(100, 200)
    search = Search([*lead, *answer, *lead], lead[-7:] + answer, None)
    assert found(search, 100) == (PREDICTION, 8, numbers(101, 105))


def test_the_three_ways_to_join_a_lookup_and_a_model():
    def tokens(model, override_lengths):
        return Search([*numbers(10, 20), 5, 30, 31, 32, 10, 11], (), None).draft(
            model, 5, override_lengths
        )

    assert tokens([12, 13], NOWHERE).tokens == numbers(12, 17)
    assert tokens([5, 30], ALWAYS).tokens == numbers(12, 17)
    assert tokens([5, 30], NOWHERE).tokens == [5, 30, 31, 32, 10]


def test_a_draft_ends_before_a_stop_an_unknown_token_and_the_answers_limit():
    def tokens(vocabulary=99, room=99, stops=()):
        searches = Searches(6, vocabulary, shared=False)
        searches.start("a", numbers(10, 20), (), 0)
        context = [*numbers(10, 20), 10, 11]
        return searches.draft("a", context, (), ALWAYS, DraftLimits(room, stops)).tokens

    assert tokens() == numbers(12, 18)
    assert tokens(vocabulary=14) == tokens(room=2) == tokens(stops={14}) == [12, 13]


def test_shared_answers_stay_in_their_scope_even_where_hashes_collide():
    answers = AnswerRing(size=256, slots=1)
    answers.add([1, 2, 3], scope=7)
    assert found(Search([1], (), SharedText(answers, 7)), 2) == (SHARED, 2, [3])
    assert not found(Search([1], (), SharedText(answers, 8)), 2).tokens


def test_the_oldest_shared_answers_are_overwritten():
    answers = AnswerRing(size=256, slots=1 << 16)
    for start in range(0, 2000, 20):
        answers.add(numbers(start, start + 20), scope=7)
    assert not found(Search([0], (), SharedText(answers, 7)), 1).tokens
    assert found(Search([1980], (), SharedText(answers, 7)), 1981).tokens == numbers(1982, 1986)


@pytest.mark.parametrize(("given", "threshold"), [([2], 3), ([1], NEVER)])
def test_the_length_at_which_a_match_overrides_the_model_is_learnt(given, threshold):
    rates = MatchAcceptance(8)
    for length in (3, 4, 6, 8, 12, 16, 24, 32) * 10:
        match = Match(CONTEXT, length, [2])
        rates.observe(Draft([1], match, 0, match), 0, given, num_hits=given == [2])
    assert rates.override_lengths[CONTEXT] == threshold
    assert rates.override_lengths[PREDICTION] == 8


@pytest.mark.parametrize("scale", [1e-3, 1])
def test_k_and_width_get_their_own_prices_through_noise_and_a_pause(scale):
    def cost(tokens, passes):
        return scale * (1 + 0.1 * max(0, tokens - 6) + 0.2 * passes)

    prices, chance = StepCostModel(), random.Random(0)
    for step in range(300):
        tokens, passes = chance.choice([1, 4, 8, 16, 32]), chance.randrange(5)
        seconds = cost(tokens, passes) * chance.lognormvariate(0, 0.08)
        prices.observe(StepShape(1, tokens, passes), seconds * (50 if step == 250 else 1))
    for passes in (0, 4):
        learnt = prices.seconds_with_drafts(StepShape(1, 1, passes), np.array([3, 31]))
        assert learnt == pytest.approx([cost(4, passes), cost(32, passes)], rel=0.12)


def requests(kind, count, seed=0):
    """The model is right 7 times in 10. An edit changes one token in 40."""
    chance = random.Random(seed)

    def text():
        return chance.choices(range(400), k=200)

    def changed(tokens, share):
        return [chance.randrange(400) if chance.random() < share else token for token in tokens]

    for _ in range(count):
        prompt = text()
        answer = changed(prompt, 1 / 40) if kind == "edit" else text()
        prediction = {"right": changed(answer, 1 / 40), "wrong": text()}.get(kind, ())
        yield KnownAnswer(prompt, answer, changed(answer, 0.3), prediction)


def cpu_like(width, passes):
    return 1 + 0.1 * max(0, width - 5) + 0.15 * passes


def serve(runner, cost, kind, concurrency=1, waves=8):
    simulator = LookupSimulator(runner, cost, widths=(15, 31))
    served = [list(requests(kind, concurrency, seed)) for seed in range(waves)]
    return simulator.serve(served), simulator


@RUNNERS
@pytest.mark.parametrize("kind", ["edit", "right"])
def test_a_copy_gets_wide_drafts_and_fewer_drafter_passes(runner, kind):
    chat, _ = serve(runner, cpu_like, "chat")
    copy, _ = serve(runner, cpu_like, kind)
    assert copy.speed > 1.8 * chat.speed
    assert copy.passes / copy.steps < 0.5 * chat.passes / chat.steps


@RUNNERS
def test_lookup_hits_stay_out_of_the_models_rates(runner):
    simulator = LookupSimulator(runner, gpu_like)
    simulator.steering.pin(2)
    totals = simulator.serve([[request] for request in requests("edit", 24)])
    assert totals.tokens / totals.steps > 6
    assert simulator.steering.acceptance.survival()[:2] == pytest.approx([0.7, 0.49], abs=0.08)


@RUNNERS
@pytest.mark.parametrize("cost", [gpu_like, cpu_like])
@pytest.mark.parametrize("kind", ["chat", "wrong"])
def test_text_that_does_not_repeat_is_nearly_as_fast_as_at_the_best_k(runner, cost, kind):
    best = max((1 - 0.7 ** (k + 1)) / 0.3 / cost(k, k) for k in range(7))
    assert serve(runner, cost, kind)[0].speed > 0.94 * best


@RUNNERS
def test_a_compute_bound_engine_stops_drafting(runner):
    def cost(width, passes):
        return 1 + width + 8 * passes

    _, simulator = serve(runner, cost, "chat", concurrency=16, waves=1)
    totals = simulator.serve([list(requests("chat", 16, seed=1))])
    assert totals.speed > 0.97
    assert totals.verified < 0.05 * totals.tokens
