"""With a drafter, greedy tokens are the baseline's and sampled ones keep their distribution."""

import pytest

from tests.engine.distribution import FALSE_ALARM, p_value

PROMPTS = [
    "def add(a, b):\n    return a + b\n\ndef subtract(a, b):\n",
    "The cat sat on the mat. The dog sat on the",
    "Once upon a time",
    "1, 2, 3, 1, 2, 4, 1,",
]
# The first token is nearly always " York". The next ones are drafted, and far from certain.
OPEN_ENDED = "New York is big. New"
# The baseline's sample is drawn once for all drafters, so it can be the larger.
SAMPLES, REFERENCE_SAMPLES = 128, 256
SETTINGS = {
    "temperature": {"temperature": 0.5},
    "top_p": {"temperature": 1, "top_p": 0.6},
    "top_k": {"temperature": 1, "top_k": 2},
    "no limit": {"temperature": 1},
    "min_p": {"temperature": 0.9, "min_p": 0.4},
}
LIMITS = ["temperature", "top_p", "top_k", "min_p"]


def test_greedy_tokens_are_those_without_a_drafter(drafting, plain):
    expected = plain.tokens(PROMPTS, 24)
    with drafting.must_accept_and_reject():
        assert drafting.tokens(PROMPTS, 24) == expected
        assert drafting.tokens(PROMPTS[0], 24) == expected[:1]


def sample(gateway, setting, seed=None, count=SAMPLES):
    """With a seed, a draft would be compared with the plain draws, not rejection-sampled."""
    return gateway.tokens(OPEN_ENDED, 3, SETTINGS[setting], n=count, seed=seed)


def reference(plain, setting):
    return sample(plain, setting, 1000 * list(SETTINGS).index(setting), REFERENCE_SAMPLES)


@pytest.mark.parametrize("setting", LIMITS)
def test_sampled_tokens_keep_their_distribution(drafting, plain, setting):
    with drafting.must_accept_and_reject():
        ours = sample(drafting, setting)
    assert p_value(ours, reference(plain, setting)) > FALSE_ALARM


@pytest.mark.parametrize("setting", LIMITS)
def test_that_comparison_would_notice_a_lost_setting(plain, setting):
    assert p_value(reference(plain, "no limit")[:SAMPLES], reference(plain, setting)) < FALSE_ALARM


def test_top_k_on_a_step_with_no_draft_leaves_the_engine_alive(ngram, plain):
    # Nothing here repeats, so there is nothing to draft; and top_k=1 is greedy.
    expected = plain.tokens("Once upon", 4)
    assert ngram.tokens("Once upon", 4, {"top_k": 1}, temperature=0.7) == expected
    assert ngram.http.get("/health").status_code == 200
