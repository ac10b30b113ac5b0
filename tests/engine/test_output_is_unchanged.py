from collections import Counter
from functools import cache

import pytest
from scipy.stats import chi2_contingency

PROMPTS = [
    "def add(a, b):\n    return a + b\n\ndef subtract(a, b):\n",
    "The cat sat on the mat. The dog sat on the",
    "Once upon a time",
    "1, 2, 3, 1, 2, 4, 1,",
]
# The first token is nearly always " York". The next ones are drafted, and far from certain.
OPEN_ENDED = "New York is big. New"
SAMPLES = 256
FALSE_ALARM = 1e-4
SETTINGS = {
    "temperature": {"temperature": 0.5},
    "top_p": {"temperature": 1, "top_p": 0.6},
    "top_k": {"temperature": 1, "top_k": 2},
    "no limit": {"temperature": 1},
}
LIMITS = ["temperature", "top_p", "top_k"]


def test_greedy_tokens_are_those_without_a_drafter(drafting, plain):
    expected = plain.tokens(PROMPTS, 24)
    with drafting.must_accept_and_reject():
        assert drafting.tokens(PROMPTS, 24) == expected
        assert drafting.tokens(PROMPTS[0], 24) == expected[:1]


def sample(gateway, setting, seed):
    return gateway.tokens(OPEN_ENDED, 3, SETTINGS[setting], n=SAMPLES, seed=seed)


@cache
def reference(plain, setting):
    return sample(plain, setting, seed=1000 * list(SETTINGS).index(setting))


def p_value(ours, theirs):
    """Chi-square on each drafted position, with the rare tokens pooled. The smaller is returned."""
    values = []
    for position in (1, 2):
        sides = [Counter(tokens[position] for tokens in side) for side in (ours, theirs)]
        common = [token for token, count in (sides[0] + sides[1]).items() if count >= 10]
        table = [[side[token] for side in sides] for token in common]
        rare = [side.total() - sum(side[token] for token in common) for side in sides]
        values.append(chi2_contingency([*table, rare] if any(rare) else table).pvalue)
    return min(values)


@pytest.mark.parametrize("setting", LIMITS)
def test_sampled_tokens_keep_their_distribution(drafting, plain, setting):
    with drafting.must_accept_and_reject():
        ours = sample(drafting, setting, seed=9000)
    assert p_value(ours, reference(plain, setting)) > FALSE_ALARM


@pytest.mark.parametrize("setting", LIMITS)
def test_that_comparison_would_notice_a_lost_setting(plain, setting):
    assert p_value(reference(plain, "no limit"), reference(plain, setting)) < FALSE_ALARM


def test_top_k_on_a_step_with_no_draft_leaves_the_engine_alive(ngram, plain):
    # Nothing here repeats, so there is nothing to draft; and top_k=1 is greedy.
    expected = plain.tokens("Once upon", 4)
    assert ngram.tokens("Once upon", 4, {"top_k": 1}, temperature=0.7) == expected
    assert ngram.http.get("/health").status_code == 200
