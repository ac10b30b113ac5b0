"""The parts of the online trainer that need no model: intake, replay, the gate and the pace."""

import random

import numpy as np
import pytest

from app.learning.messages import EXAMPLE_TOKENS, PROMPT_TOKENS, CapturedSequence, Rows
from app.learning.probation import Probation
from app.learning.trainer import gate
from app.learning.trainer.intake import Assembler, Captured
from app.learning.trainer.pace import Rounds, TimeShare
from app.learning.trainer.replay import Replay
from app.training.trainer.examples import Example

REJECTED = 30_000


def rows(sequence, first, tokens):
    """Each row's state is its token, so that a row in the wrong place shows."""
    tokens = np.array(tokens)
    states = np.repeat(tokens[:, None], 2, axis=1).astype(np.int16)
    positions = first + np.arange(len(tokens))
    return Rows([sequence], {sequence.req_id: len(tokens)}, tokens, positions, states)


def assemble(messages, is_dropped=lambda: False):
    assembler, ended = Assembler(), Rows([], {}, *[np.empty(0)] * 3)
    sent = [one._replace(number=n) for n, one in enumerate(messages) if not is_dropped()]
    return [one for message in [*sent, ended] for one in assembler.add(message)]


def steps_of(chance, prompt_length, length):
    """A token is its position. The steps have chunked prefill and rejected drafts."""
    sequence = CapturedSequence("r", 1, prompt_length)
    position = max(0, prompt_length - PROMPT_TOKENS)
    while position < length:
        if position < prompt_length:
            right, wrong = min(prompt_length - position, chance.randint(1, 300)), 0
        else:
            right, wrong = chance.randint(1, 8), chance.randint(0, 120)
        yield rows(sequence, position, [*range(position, position + right), *[REJECTED] * wrong])
        position += right


@pytest.mark.parametrize("seed", range(30))
def test_each_answer_token_is_in_one_example_and_no_rejected_draft_is(seed):
    chance = random.Random(seed)
    prompt_length = chance.choice([1, 40, PROMPT_TOKENS, 3000])
    length = prompt_length + chance.choice([30, 700, 4000])
    answered = []
    for captured in assemble(steps_of(chance, prompt_length, length)):
        tokens = captured.example.tokens
        assert len(tokens) <= EXAMPLE_TOKENS
        assert (np.diff(tokens) == 1).all()
        assert (captured.states[:, 1] == tokens).all()
        answered += tokens[captured.example.prompt_length :].tolist()
    # Of the last step, only the first row is certain, and an example needs a few tokens.
    assert answered == list(range(prompt_length, prompt_length + len(answered)))
    assert prompt_length + len(answered) > length - 12


@pytest.mark.parametrize("seed", range(30))
def test_a_dropped_or_repeated_step_never_joins_rows_that_are_not_neighbours(seed):
    chance = random.Random(seed)
    steps = list(steps_of(chance, 100, 2500))
    again = rows(steps[0].sequences[0], 600, range(600, 600 + PROMPT_TOKENS))
    steps.insert(chance.randrange(len(steps)), again)
    examples = assemble(steps, lambda: chance.random() < 0.03)
    assert len(examples) > 2
    for captured in examples:
        assert (np.diff(captured.example.tokens) == 1).all()


def test_an_example_with_an_infinite_state_is_dropped():
    sequence = CapturedSequence("r", 1, 2)
    steps = [rows(sequence, position, [position]) for position in range(20)]
    assert len(assemble(steps)) == 1
    steps[7].states[0, 0] = 0x7F80
    assert assemble(steps) == []


def captured(chance, kind, length=50):
    """A kind of traffic has tokens of its own."""
    tokens = 1000 * kind + chance.zipf(1.3, length) % 1000
    return Captured(Example(tokens, 5), np.repeat(tokens[:, None], 2, 1).astype(np.int16), 1)


def test_a_full_buffer_keeps_a_kind_that_is_rare_or_gone_and_takes_a_new_one():
    chance, replay = np.random.default_rng(0), Replay(5000, 2, seed=0)
    for kind in [1] * 100 + [3 if number % 100 == 0 else 2 for number in range(1500)] + [4] * 30:
        replay.add(captured(chance, kind))
    kinds = np.bincount([example.tokens[0] // 1000 for example in replay.examples])
    assert kinds.sum() == 100
    # A queue would have kept none of the first kind, and one at most of the third.
    assert min(kinds[1], kinds[3], kinds[4]) >= 5


def test_a_batch_fits_and_has_the_states_of_its_examples():
    chance, replay = np.random.default_rng(0), Replay(3000, 2, seed=0)
    for _ in range(300):
        replay.add(captured(chance, 1, int(chance.integers(10, 300))))
        examples, states = replay.draw(256)
        assert (states[:, 0] == np.concatenate([one.tokens for one in examples])).all()
        assert len(examples) == 1 or len(examples) * max(len(e.tokens) for e in examples) <= 256
    for _ in range(100):
        replay.draw(256)
    assert replay.undrawn_tokens == 0


def counts(chance, rates):
    """An example for each rate, with 100 drafts of one token."""
    return np.stack([np.full(len(rates), 100), chance.binomial(100, rates)], axis=1)


def share_that_passes(gains, teams=(1,) * 24):
    chance, passed = np.random.default_rng(0), 0
    for _ in range(100):
        rates = chance.uniform(0.3, 0.6, 24)
        passed += gate.passes(counts(chance, rates + gains), counts(chance, rates), teams, 0.01)
    return passed / 100


def test_only_a_clear_gain_passes_the_gate():
    assert share_that_passes(0) <= 0.02
    assert share_that_passes(0.1) > 0.95


def test_a_gain_that_one_team_pays_for_does_not_pass():
    gains, teams = np.array([0.3] * 18 + [-0.2] * 6), [1] * 18 + [2] * 6
    assert share_that_passes(gains) > 0.95
    assert share_that_passes(gains, teams) < 0.05


def worked(share, is_busy):
    """The seconds of work in an hour, while the engine is idle and while it is busy."""
    pace, now, seconds = TimeShare(share, 0), 0.0, [0.0, 0.0]
    while now < 3600:
        if pace.allows(now, is_busy(now)):
            seconds[is_busy(now)] += 0.5
            pace.spend(0.5, now := now + 0.5)
            assert sum(seconds) <= share * now + 0.5
        else:
            now += 0.05
    return seconds


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_the_trainer_takes_its_share_and_takes_it_from_idle_time_first(share):
    assert worked(share, lambda now: True)[1] == pytest.approx(share * 3600, rel=0.02)
    idle, busy = worked(share, lambda now: now % 20 > 12)
    assert (idle, busy) == (pytest.approx(share * 3600, rel=0.02), 0)


def paused():
    rounds = Rounds()
    for _ in range(6):
        assert not rounds.is_paused
        rounds.reject(2.0, now=0)
    assert rounds.is_paused
    return rounds


@pytest.mark.parametrize(
    ("score", "now", "goes_on"), [(1.95, 300, True), (1.6, 300, False), (2.0, 1800, False)]
)
def test_a_pause_ends_when_the_traffic_changes_or_its_time_is_up(score, now, goes_on):
    rounds = paused()
    assert (rounds.check_is_due(299), rounds.check_is_due(300)) == (False, True)
    rounds.check(score, now)
    assert rounds.is_paused == goes_on


def fails_probation(seed, before, after, on_probation=True):
    """Each answer has an acceptance rate of its own, around the drafter's."""
    chance, probation, totals = np.random.default_rng(seed), Probation(), np.zeros(2, int)

    def serve(rate):
        totals[:] += 60, chance.binomial(60, np.clip(chance.normal(rate, 0.12), 0, 1))
        return probation.has_failed(tuple(totals))

    assert not any(serve(before) for _ in range(200))
    probation.restart(tuple(totals), on_probation)
    return any(serve(after) for _ in range(200))


def test_a_promotion_is_rolled_back_only_if_live_acceptance_falls():
    assert sum(fails_probation(seed, 0.6, 0.61) for seed in range(50)) <= 2
    assert all(fails_probation(seed, 0.6, 0.45) for seed in range(50))
    assert not fails_probation(0, 0.6, 0.1, on_probation=False)
