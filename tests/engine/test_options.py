"""A drafter changes neither what a request may ask nor what it gets. test_methods.py has V2."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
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


def mixed_options(draw, free):
    """Up to three options, aimed at the tokens of the `free` answer so that each has an effect."""
    end, some = draw.randrange(1, 12), draw.choice(free)
    choices = [
        {"min_tokens": end + draw.choice([-1, 0, 1]), "stop_token_ids": [free[end]]},
        {"min_tokens": end, "stop": draw.sample(["pink", "k. r", "blue black", "e"], 2)},
        {"bad_words": draw.sample(["black white", "pink. red", "red green blue", "white"], 2)},
        {"allowed_token_ids": [*draw.sample(free, 8), 28, 29]},
        {"logit_bias": {str(some): draw.choice([-100, -6, 6])}},
        {"frequency_penalty": draw.uniform(-2, 2), "presence_penalty": draw.uniform(-2, 2)},
        {"repetition_penalty": draw.uniform(0.5, 2)},
        {"repetition_detection": {"max_pattern_size": 8, "min_count": 2}},
        {"structured_outputs": {"regex": f"[a-z ]{{{4 * end}}}"}, "ignore_eos": False},
        {"temperature": 1.5, "seed": end, "top_k": 20, "top_p": 0.95, "min_p": 0.01},
    ]
    return {k: v for one in draw.sample(choices, draw.randint(1, 3)) for k, v in one.items()}


def test_any_mix_of_options_gives_the_answers_of_no_drafter(drafting, plain):
    draw, (free,) = random.Random(0), plain.tokens(REPEATING, 16)
    mixes = [mixed_options(draw, free) for _ in range(40)]

    def answer(gateway, mix):
        try:
            return mix, gateway.tokens(REPEATING, 16, mix)
        except openai.BadRequestError as error:  # Another option can rule a grammar out.
            assert "structured_outputs" in mix
            return mix, error.message

    def answers(gateway):
        with ThreadPoolExecutor(8) as clients:
            return list(clients.map(lambda mix: answer(gateway, mix), mixes))

    with drafting.must_accept_and_reject():
        assert answers(drafting) == answers(plain)


def test_an_answer_ends_as_soon_as_min_tokens_lets_it(drafting, plain):
    (free,) = plain.tokens(REPEATING, 16)
    for end in range(1, 7):
        extra = {"min_tokens": end, "stop_token_ids": [free[end]]}
        assert drafting.tokens(REPEATING, 16, extra) == [free[: end + 1]]


def test_seeded_prompts_that_overfill_a_step_are_answered_with_no_drafter(plain):
    """The second time they are in the prefix cache, and so no prefill is split."""
    prompts = [f"{n}. {'One more line of the log. ' * 110}" for n in range(4)]
    split = plain.tokens(prompts, 8, **SEEDED)
    assert plain.tokens(prompts, 8, {"request_id": "again"}, **SEEDED) == split


def test_logit_bias_holds_inside_a_draft_and_only_for_its_request(drafting, plain):
    (free,) = plain.tokens(REPEATING, 16)
    bias = {"logit_bias": {str(free[1]): -100}}
    (biased,) = plain.tokens(REPEATING, 16, bias)
    assert free[1] not in biased
    with drafting.must_accept_and_reject():
        ours = drafting.together(partial(drafting.tokens, REPEATING, 16), [{}, bias, {}])
    assert ours == [[free], [biased], [free]]


def test_chosen_logprobs_are_those_of_no_drafter_and_leave_a_neighbour_its_own(drafting, plain):
    def logprobs(gateway, extra):
        answer = gateway.openai.completions.create(
            model=TARGET, prompt=REPEATING, temperature=0, max_tokens=12, **extra
        )
        return answer.choices[0].logprobs.top_logprobs

    asks = [{"logprobs": 1, "extra_body": {"logprob_token_ids": [5, 700, 900]}}, {"logprobs": 2}]
    before = drafting.total("draftgate_accepted_tokens_total")
    together = drafting.together(partial(logprobs, drafting), asks)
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
    with ngram.fault("slow"):  # The abort then reaches the engine before its next step ends.
        answer = ngram.openai.completions.create(
            model=TARGET, prompt=REPEATING, temperature=0, max_tokens=24, stop=["black"]
        )
    assert answer.usage.completion_tokens == 2
    assert [ngram.total(name) - old for name, old in zip(names, before, strict=True)] == [1, 3]
