"""A parsed stream is what vLLM sends at one token a step, however its tokens were grouped.

No engine starts. test_several_tokens.py has the same on a real one.
"""

import asyncio
import json
import random

import pytest

from tests.engine.parser_formats import CALLS, FORMATS, THOUGHT, Format, shipped_parsers
from tests.engine.scripted import front_end
from tests.engine.streams import LIMITS, ROUTES, calls_of, comparable, reasoning_of, request

ONE_BY_ONE = [(1, True)]
ALL_AT_ONCE = [(10_000, True)]
SLOW_CLIENT = [(1, False)]
QUESTION = [{"role": "user", "content": "The weather in Porto, and the time in São Paulo?"}]
HERMES, DEEPSEEK = FORMATS[0], FORMATS[5]
USAGE = {"include_usage": True, "continuous_usage_stats": True}
# This one never ends the answer, and only makes vLLM hold text back.
UNMET = ["never written"]
STOPS = [UNMET, ["both to", "Paulo"], ["Paulo"], ["é j"]]
STOP = {"chat": "stop", "messages": "stop_sequences", "responses": "stop"}


@pytest.fixture(scope="module", params=FORMATS, ids=str)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def front(form, tmp_path_factory):
    with front_end(tmp_path_factory.mktemp("model"), form) as front:
        yield front


def some_steps(rng):
    widest = rng.choice([2, 4, 8, 32])
    return [(rng.randint(1, widest), rng.random() < 0.8) for _ in range(50)]


def some_options(rng, form, route, length):
    options = [{LIMITS[route]: rng.randint(1, length)}, {STOP[route]: rng.choice(STOPS)}]
    if route == "chat":
        options += [{"logprobs": True, "top_logprobs": 1}, {"stream_options": USAGE}, {"n": 2}]
        options += [{"return_token_ids": True}, {"include_stop_str_in_output": True}]
        options += [{"min_tokens": 1}, {"parallel_tool_calls": False}]
    if route == "responses" and form.tools != "openai":  # vLLM refuses them for gpt-oss.
        options += [{"include": ["message.output_text.logprobs"], "top_logprobs": 1}]
    return {key: value for one in options if rng.random() < 0.4 for key, value in one.items()}


def test_every_shipped_parser_has_a_format():
    covered = {("reasoning", form.reasoning) for form in FORMATS}
    covered |= {("tool_call", form.tools) for form in FORMATS}
    assert ("tool_call", "hermes") in shipped_parsers() <= covered


@pytest.mark.parametrize("route", ROUTES)
def test_both_calls_arrive_whole_from_one_step(front, form, route):
    events = front.stream(front.ours, route, request(route, QUESTION), ALL_AT_ONCE)
    assert calls_of(events) == CALLS
    assert (THOUGHT in reasoning_of(events)) == (form.reasoning is not None)


@pytest.mark.parametrize("route", ROUTES)
def test_no_grouping_changes_the_stream(front, form, route):
    rng = random.Random(f"{form} {route}")
    length = len(front.core.tokens)
    for options in [{}, *(some_options(rng, form, route, length) for _ in range(8))]:
        body = request(route, QUESTION) | options
        # With a stop string, vLLM is wrong even at one token a step. The next two tests hold that.
        reference = front.ours if STOP[route] in options else front.vllms
        expected = comparable(front.stream(reference, route, body, ONE_BY_ONE))
        for steps in (ALL_AT_ONCE, SLOW_CLIENT, some_steps(rng), some_steps(rng)):
            assert comparable(front.stream(front.ours, route, body, steps)) == expected, options


@pytest.mark.parametrize("route", ROUTES)
def test_a_stop_string_that_is_never_met_changes_nothing(front, route):
    body = request(route, QUESTION)
    expected = comparable(front.stream(front.vllms, route, body, ONE_BY_ONE))
    for steps in (ONE_BY_ONE, some_steps(random.Random(route))):
        events = front.stream(front.ours, route, body | {STOP[route]: UNMET}, steps)
        assert comparable(events) == expected


@pytest.mark.parametrize("form", [HERMES, DEEPSEEK], ids=str, indirect=True)
def test_a_stop_string_ends_a_stream_where_it_ends_the_unstreamed_answer(front):
    body = request("chat", QUESTION) | {"stop": "é j", "logprobs": True, "top_logprobs": 1}
    *chunks, last = front.stream(front.ours, "chat", body, [(8, True)])
    body |= {"stream": False, "stream_options": None}
    answer = front.run(front.open(front.vllms, "chat", body, ONE_BY_ONE))
    whole, choices = answer.choices[0], [chunk["choices"][0] for chunk in chunks]

    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    assert text.strip() == whole.message.content.strip() == "Let me look that up, at"
    assert reasoning_of(chunks).strip() == whole.message.reasoning.strip() == THOUGHT
    logprobs = [one["logprob"] for choice in choices[1:] for one in choice["logprobs"]["content"]]
    assert logprobs == [one.logprob for one in whole.logprobs.content]
    assert last["usage"] == answer.usage.model_dump(exclude_none=True)
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", "é j")


@pytest.mark.parametrize("form", [HERMES], ids=str, indirect=True)
class TestWithTheShippedParsers:
    def test_a_stream_interval_changes_no_event(self, front):
        body = request("chat", QUESTION)
        expected = comparable(front.stream(front.vllms, "chat", body, ONE_BY_ONE))
        events = front.stream(front.ours, "chat", body | {"stream_interval": 7}, [(3, True)])
        assert comparable(events) == expected

    def test_a_completion_keeps_a_chunk_for_each_step(self, front):
        front.stream(front.ours, "chat", request("chat", QUESTION), ALL_AT_ONCE)
        body = {"prompt": "Porto", "max_tokens": 24}
        assert len(front.stream(front.ours, "completions", body, [(8, True)])) == 3

    def test_an_unstreamed_answer_is_whole(self, front):
        body = request("chat", QUESTION) | {"stream": False, "stream_options": None}
        answer = front.run(front.open(front.ours, "chat", body, [(8, True)]))
        calls = [call.function for call in answer.choices[0].message.tool_calls]
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS

    def test_a_client_that_leaves_in_the_middle_of_a_step_ends_its_request(self, front):
        async def leave():
            body = request("chat", QUESTION)
            stream = await front.open(front.ours, "chat", body, [(4, True)])
            await anext(stream), await anext(stream)
            assert front.core.running
            await stream.aclose()
            del stream
            for _ in range(8):  # It has more steps than these left.
                await asyncio.sleep(0)
            assert not front.core.running

        front.run(leave())

    def test_an_aborted_stream_gets_the_tokens_that_were_waiting(self, front):
        async def abort():
            body = request("chat", QUESTION) | {"stop": UNMET, "return_token_ids": True}
            stream = await front.open(front.ours, "chat", body, [(4, True)])
            events = [await anext(stream)]
            ((request_id, (_, made)),) = front.core.running.items()
            await front.client.abort(request_id, internal=True)
            return made, events + [event async for event in stream]

        made, events = front.run(abort())
        choices = [json.loads(event[6:])["choices"][0] for event in events[1:-2]]
        assert [choice["token_ids"] for choice in choices] == [
            [n] for n in front.core.tokens[:made]
        ]
        assert choices[-1]["finish_reason"] == "abort"

    def test_a_long_backlog_lets_other_tasks_run(self, front):
        async def read():
            turns, seen = [], set()
            body = request("chat", QUESTION)
            async for _ in await front.open(front.ours, "chat", body, ALL_AT_ONCE):
                asyncio.get_running_loop().call_soon(turns.append, None)
                seen.add(len(turns))
            return seen

        assert len(front.run(read())) > 1


def test_with_no_parser_a_step_stays_one_chunk(tmp_path):
    with front_end(tmp_path, Format(None, None, THOUGHT, "")) as front:
        events = front.stream(front.ours, "chat", {"messages": QUESTION}, ALL_AT_ONCE)
    assert [event["choices"][0]["delta"]["content"] for event in events] == ["", THOUGHT]
