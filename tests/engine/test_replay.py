"""`draftgate bench` replays a log on the real engine."""

import json

from tests.engine.gateway import KEY, TARGET
from tests.engine.test_recording import record_of, send
from tests.fast.test_workload_traces import SHAPES

JSON = {"Content-Type": "application/json"}

# Model-written.
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
ASKED = [{"role": "user", "content": "What is the weather in Lima? Answer at length."}]
BODIES = [
    {"messages": ASKED, "tools": [TOOL], "max_tokens": 5, "temperature": 0.7, "seed": 1},
    {"messages": ASKED, "prediction": {"type": "content", "content": "Sunny"}, "max_tokens": 6},
    {"messages": ASKED, "max_completion_tokens": 4, "n": 2},
    {"prompt": "One, two, three,", "max_tokens": 3},
]


def bench(draftgate, gateway, write, records, *flags):
    workload = write("\n".join(map(json.dumps, records)), "log.jsonl")
    flags = [f"--workload={workload}", "--repeats=1", "--warm-up=0", "--ignore-eos", *flags]
    outcome = draftgate("bench", f"--url={gateway.url}", f"--api-key={KEY}", "--json", *flags)
    return json.loads(outcome.out)


def test_logged_requests_keep_their_fields_lengths_and_times(draftgate, ngram, write):
    records = [{"body": body, "timestamp": 1_700_000_000 + n} for n, body in enumerate(BODIES)]
    report = bench(draftgate, ngram, write, records, "--arrivals=10")
    (result,) = report["results"]
    assert (result["failure_reasons"], result["rate"]) == ({}, 10)
    assert result["output_tokens"] == 5 + 6 + 2 * 4 + 3
    assert report["from_records"].keys() >= {"tools", "prediction", "temperature", "length"}


def test_a_recording_is_replayed_at_its_answers_lengths(draftgate, ngram, write):
    requests = {
        "/v1/chat/completions": {"messages": ASKED, "max_tokens": 7},
        "/v1/completions": {"prompt": [504, 905, 288], "max_tokens": 4},
    }
    common = {"model": TARGET, "ignore_eos": True}
    records = [send(ngram, route, common | body)[1] for route, body in requests.items()]
    report = bench(draftgate, ngram, write, records, "--requests=2")
    assert (report["too_long"], report["results"][0]["output_tokens"]) == ([], 7 + 4)
    assert report["defaults"] == {"the server's temperature": 2}


def test_every_kind_of_recorded_request_is_replayed(draftgate, ngram, write):
    chat, counted = {"messages": ASKED}, {"prompt": "One, two,"}
    beams = {"use_beam_search": True, "n": 2, "temperature": 0}
    requests = [
        ("/v1/chat/completions/batch", {"messages": [ASKED, ASKED]}),
        (
            "/v1/chat/completions",
            chat | {"prediction": {"type": "content", "content": "So \ud83d"}},
        ),
        ("/v1/chat/completions", chat | beams),
        ("/v1/completions", counted | beams),
        ("/v1/completions", counted | {"prompt_logprobs": 1}),
        ("/v1/completions", counted | {"echo": True, "max_tokens": 0}),
        ("/v1/completions", {"prompt": "one two " * 600, "truncate_prompt_tokens": 8}),
        ("/v1/messages", chat),
        ("/v1/responses", {"input": ASKED, "max_output_tokens": 2}),
    ]
    records = []
    for route, body in requests:
        # httpx cannot encode half a surrogate pair.
        content = json.dumps({"model": TARGET, "max_tokens": 2, "ignore_eos": True} | body)
        response = ngram.http.post(route, content=content, headers=JSON).raise_for_status()
        records.append(record_of(ngram, response.headers["x-request-id"]))
    # This gateway stores no responses, so a later turn is made of the last one.
    later = {"input": "Go on.", "previous_response_id": "resp_1"}
    records.append(records[-1] | {"body": later})
    prompts = [prompt for record in records for prompt in record["prompts"]]
    tokens = sum(len(answer["token_ids"]) for prompt in prompts for answer in prompt["answers"])

    report = bench(draftgate, ngram, write, records, f"--requests={len(prompts)}")
    (result,) = report["results"]
    assert (report["sample"]["total"], report["sample"]["skipped"]) == (len(requests) + 2, 0)
    assert (report["too_long"], result["failure_reasons"]) == ([], {})
    assert result["output_tokens"] == tokens


def test_the_engine_takes_each_frameworks_request(draftgate, ngram, write):
    records = list(SHAPES.values())
    flags = [f"--requests={len(records)}", "--concurrency=8", "--max-tokens=1"]
    (result,) = bench(draftgate, ngram, write, records, *flags)["results"]
    assert (result["failure_reasons"], result["output_tokens"]) == ({}, len(records))


def test_a_later_turn_meets_the_prefix_cache_and_a_later_run_does_not(draftgate, ngram, write):
    # The first turn fills a block of the cache, which holds 128 tokens on a CPU.
    records = [{"turns": ["Count on: " + "one two three " * 50, "Go on."]}]
    flags = ["--max-tokens=2", "--rate=10", "--requests=2"]
    (turns,) = bench(draftgate, ngram, write, records, *flags)["results"]
    (again,) = bench(draftgate, ngram, write, records, "--max-tokens=2", "--requests=1")["results"]
    assert (turns["failures"], again["prefix_cache_hit_rate"]) == (0, 0)
    assert turns["prefix_cache_hit_rate"] > 0.25
