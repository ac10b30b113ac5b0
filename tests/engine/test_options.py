"""A drafter changes neither what a request may ask nor what it gets. V2: test_methods."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.gateway import TARGET

REPEATING = "red green blue black white pink. " * 4 + "red green"
SHUFFLED = "Coin tosses: heads, tails, tails, heads, heads, tails, heads, heads, tails,"
SEEDED = {"temperature": 1.2, "seed": 7}
_TURN = "Q: <filename> red green blue black white pink red green Now answer.<gh_stars> done.\n"
THINKING = f"{_TURN * 3}Q"


def thinking(gateway, prompt, budget):
    extra = {"thinking_token_budget": budget, "skip_special_tokens": False}
    answer = gateway.openai.completions.create(
        model=TARGET, prompt=prompt, temperature=0, max_tokens=18, extra_body=extra
    )
    return answer.choices[0].text


@pytest.mark.parametrize(
    "extra",
    [{}, {"min_p": 0.2}, {"top_p": 0.9, "top_k": 5}, {"frequency_penalty": 0.2}],
    ids=str,
)
def test_a_seed_gives_the_answers_of_no_drafter(drafting, plain, extra):
    expected = plain.tokens(SHUFFLED, 12, extra, **SEEDED, n=4)
    assert len(set(map(tuple, expected))) > 1
    with drafting.must_accept_and_reject():
        assert drafting.tokens(SHUFFLED, 12, extra, **SEEDED, n=4) == expected


def test_logit_bias_holds_inside_a_draft_and_only_for_its_request(drafting, plain):
    (free,) = plain.tokens(REPEATING, 16)
    bias = {"logit_bias": {str(free[1]): -100}}
    (biased,) = plain.tokens(REPEATING, 16, bias)
    assert free[1] not in biased
    with drafting.must_accept_and_reject(), ThreadPoolExecutor() as clients:
        ours = clients.map(lambda extra: drafting.tokens(REPEATING, 16, extra), [{}, bias, {}])
        assert list(ours) == [[free], [biased], [free]]


def test_chosen_logprobs_are_those_of_no_drafter_and_leave_a_neighbour_its_own(drafting, plain):
    def logprobs(gateway, extra):
        answer = gateway.openai.completions.create(
            model=TARGET, prompt=REPEATING, temperature=0, max_tokens=12, **extra
        )
        return answer.choices[0].logprobs.top_logprobs

    asks = [{"logprobs": 1, "extra_body": {"logprob_token_ids": [5, 700, 900]}}, {"logprobs": 2}]
    before = drafting.total("draftgate_accepted_tokens_total")
    with ThreadPoolExecutor() as clients:
        together = list(clients.map(lambda extra: logprobs(drafting, extra), asks))
    assert drafting.total("draftgate_accepted_tokens_total") > before
    for ours, extra in zip(together, asks, strict=True):
        assert ours == [pytest.approx(one, abs=0.01) for one in logprobs(plain, extra)]


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("opened", ["", ": <filename>"], ids=["in a draft", "in the prompt"])
def test_a_thinking_budget_ends_the_block_where_it_does_alone(drafting, plain, budget, opened):
    expected = thinking(plain, THINKING + opened, budget)
    assert "pink" not in expected.partition("<gh_stars>")[0]
    assert thinking(drafting, THINKING + opened, budget) == expected


def test_tokens_after_a_stop_string_are_not_counted(ngram):
    names = ("draftgate_decode_tokens_total", "draftgate_accepted_tokens_total")
    before = list(map(ngram.total, names))
    answer = ngram.openai.completions.create(
        model=TARGET, prompt=REPEATING, temperature=0, max_tokens=24, stop=["black"]
    )
    assert answer.usage.completion_tokens == 2
    assert [ngram.total(name) - old for name, old in zip(names, before, strict=True)] == [1, 3]
