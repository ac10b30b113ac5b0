"""What is asked of a gateway with a tiny model, at K=0 and then with drafts."""

from concurrent.futures import ThreadPoolExecutor

from app.measure.gpu_test.offline.tiny_models import VOCABULARY

REASONING = {"reasoning_start_str": "<", "reasoning_end_str": "!>"}
_OPENING = str(VOCABULARY.index("<"))
_A, _B, _C = map(VOCABULARY.index, "abc")
_ABC = {"allowed_token_ids": [_A, _B, _C]}
CASES = {
    "seed": {"temperature": 0.7, "seed": 3, "n": 2},
    "min_p": {"temperature": 1, "seed": 4, "min_p": 0.3},
    "logit_bias": {"logit_bias": {str(token): -100 for token in range(2, 40)}},
    "logprob_token_ids": {"logprobs": 1, "logprob_token_ids": [5, 6]},
    # The bias opens a block wherever none is being closed.
    "thinking_token_budget": {"thinking_token_budget": 0, "logit_bias": {_OPENING: 100}},
    # The bias ends the answer as soon as it may end, wherever in a draft that is.
    **{
        f"min_tokens={n}": {"min_tokens": n, "stop_token_ids": [_A], "logit_bias": {str(_A): 100}}
        for n in range(8, 13)
    },
    "stop": {"stop": ["a", "b", "c"], "min_tokens": 9, **_ABC},
    "bad_words": {"bad_words": ["aaa", "bbb", "ccc", "aba", "bcb", "cac"], **_ABC},
    "frequency_penalty": {"frequency_penalty": 0.7, **_ABC},
    "presence_penalty": {"presence_penalty": 2},
    "repetition_penalty": {"repetition_penalty": 3},
    "repetition_detection": {
        "repetition_detection": {"max_pattern_size": 1, "min_count": 10},
        "allowed_token_ids": [_A],
    },
    "beams": {"use_beam_search": True, "n": 2, "allowed_token_ids": [5, 6, 7], "max_tokens": 3},
}


def answers_to(gateway, fields):
    body = {"model": gateway.model, "prompt": "abcd", "max_tokens": 14, "temperature": 0}
    response = gateway.http.post("/v1/completions", json=body | {"ignore_eos": True} | fields)
    assert response.is_success, response.text
    return [
        (one["text"], one["logprobs"] and list(map(sorted, one["logprobs"]["top_logprobs"])))
        for one in response.json()["choices"]
    ]


def ask(gateway):
    """By case: the answers with no draft, those with, and the draft tokens that were accepted."""
    gateway.pin(0)
    with ThreadPoolExecutor(len(CASES)) as clients:
        answers = clients.map(lambda fields: answers_to(gateway, fields), CASES.values())
        undrafted = dict(zip(CASES, answers, strict=True))
    gateway.pin("auto")
    seen = {}
    for name, fields in CASES.items():
        # It makes sure of drafts that are right.
        prediction = {"prediction": {"type": "content", "content": undrafted[name][0][0]}}
        before = gateway.total("draftgate_accepted_tokens_total")
        drafted = answers_to(gateway, fields | prediction)
        accepted = gateway.total("draftgate_accepted_tokens_total") - before
        seen[name] = undrafted[name], drafted, accepted
    return seen
