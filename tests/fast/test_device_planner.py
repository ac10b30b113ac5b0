"""The planner of the V2 runner, which counts a whole batch at once and learns from a sample."""

import json
import random
from types import SimpleNamespace

import pytest

from app.speculation.lookup.draft import NO_MATCH, Draft
from app.speculation.lookup.planning import device_planner
from app.speculation.lookup.planning.device_planner import DevicePlanner
from app.speculation.lookup.planning.planner import VerifiedDrafts
from app.speculation.lookup.records import PendingRecords, draft_of, rows_of
from app.speculation.lookup.search import Search
from app.speculation.policy import Steering, Step
from app.speculation.policy.step import by_position
from benchmarks.lookup.simulator import V2_ASYNC, LookupSimulator
from tests.fast.test_lookup import requests

WIDTH = 8


def verified_draft(chance):
    """A draft or none, how many tokens were verified, and the output. Three tokens match often."""

    def text(length):
        return chance.choices(range(3), k=length)

    search = Search(text(12), text(chance.choice([0, 20])), None)
    search.extend(text(chance.randrange(1, 6)))
    draft = search.draft(text(chance.randrange(5)), WIDTH, [chance.randrange(1, 9)] * 3)
    verified = chance.randrange(WIDTH + 1)
    tokens = [*draft.tokens, *[0] * WIDTH][:verified]
    accepted = chance.randint(0, verified)
    own = chance.choice([token for token in range(3) if [token] != tokens[accepted : accepted + 1]])
    return draft if chance.random() < 0.9 else None, verified, [*tokens[:accepted], own]


def reviewed(batch):
    drafts, verified, outputs = zip(*batch, strict=True)
    req_ids = [str(number) for number in range(len(batch))]
    planner = DevicePlanner(Steering(range(5), 4), [*range(5), WIDTH], True, V2_ASYNC, req_ids)
    planner.scheduled(4)
    planner.records.add(req_ids, rows_of(drafts, WIDTH))
    step = Step(len(batch), by_position(verified), by_position(map(len, outputs))[1:])
    grades = planner.review(step, VerifiedDrafts(req_ids, verified, outputs)).grades
    grades.padding = {req_id: count for req_id, count in grades.padding.items() if count}
    return grades, planner.tracker.counts


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_is_counted_as_its_requests_are_one_by_one(seed, monkeypatch):
    chance = random.Random(seed)
    batch = [verified_draft(chance) for _ in range(400)]
    grades, counts = reviewed(batch)
    monkeypatch.setattr(device_planner, "_MAX_LOOPED", len(batch))
    assert (grades, counts) == reviewed(batch)
    assert all(counts.accepted.values())
    verified = sum(count for _, count, _ in batch)
    assert 0 < sum(grades.padding.values()) < verified


def test_a_record_gives_its_draft_back():
    chance = random.Random(0)
    drafts = [verified_draft(chance)[0] for _ in range(200)]
    assert json.dumps(list(map(draft_of, rows_of(drafts, WIDTH)))) == json.dumps(drafts)


def test_a_request_that_sits_a_step_out_keeps_its_record_until_it_ends():
    def rows(*tokens):
        return rows_of([Draft([token], NO_MATCH, 1, NO_MATCH) for token in tokens], WIDTH)

    def taken(*req_ids):
        return [draft and draft.model[0] for draft in map(draft_of, records.take(req_ids))]

    records = PendingRecords(WIDTH, alive := {"a", "b", "c", "d"})
    records.add(["a", "b", "c", "d"], rows(1, 2, 3, 4))
    alive.remove("d")
    assert taken("b", "new") == [2, None]
    records.add(["a", "b"], rows(5, 6))
    assert taken("c", "b", "a", "d") == [3, 6, 5, None]
    assert taken("a") == [None]


def test_a_sample_of_a_large_batch_is_enough_to_see_that_it_copies():
    def speed(kind):
        simulator = LookupSimulator(V2_ASYNC, lambda width, passes: 1 + 0.001 * width + passes / 12)
        return simulator.serve([list(requests(kind, 48, seed)) for seed in range(2)]).speed

    assert speed("edit") > 1.8 * speed("chat")


def test_drafts_are_kept_within_the_graphs_where_a_step_without_one_is_slow():
    """32 requests fit a CUDA graph with 7 draft tokens each, but not with 15."""

    def cost(width, passes):
        return (1 if width < 256 else 6) + passes / 20

    simulator = LookupSimulator(V2_ASYNC._replace(graph_tokens=256), cost, widths=(7, 15))
    simulator.serve([list(requests("edit", 32, seed)) for seed in range(2)])
    totals = simulator.serve([list(requests("edit", 32, seed)) for seed in range(2, 5)])
    assert totals.seconds < 1.6 * totals.steps
    assert totals.tokens > 4 * 32 * totals.steps


def test_a_block_drafter_is_priced_by_the_step_and_not_by_its_k():
    def cost(width, passes):
        return 1 + 0.005 * width + 0.5 * (passes > 0)

    simulator = LookupSimulator(V2_ASYNC._replace(drafts_a_block=True), cost)
    simulator.serve([[request] for kind in ("chat", "edit") for request in requests(kind, 6)])
    prices = [dict(simulator.planner._priced_widths(1, k))[15] for k in (0, 1, 6)]
    assert prices == pytest.approx([cost(15, k) for k in (0, 1, 6)], rel=0.1)


def test_no_width_is_chosen_that_would_leave_a_request_out_of_the_step():
    simulator = LookupSimulator(V2_ASYNC._replace(max_tokens=16 * 9), lambda *_: 1, widths=(8, 15))
    widths, choose = [], simulator.planner.width

    def noted(batch):
        widths.append((batch, choose(batch)))
        return widths[-1][1]

    simulator.planner.width = noted
    simulator.serve([list(requests("edit", 16, seed)) for seed in range(2)])
    assert max(width for batch, width in widths if batch == 16) == 8
    assert max(width for _, width in widths) == 15


@pytest.mark.parametrize("worker_counts", [False, True], ids=["to 0.34", "from 0.35"])
def test_padding_is_left_out_of_the_counts_of_vllm(worker_counts):
    from app.speculation.step_stats import discount_padding

    scheduled = SimpleNamespace(
        scheduled_spec_decode_tokens={"a": [0] * 8, "b": [0] * 8}, num_invalid_spec_tokens={"b": 2}
    )
    counts = [15, 15, 0] if worker_counts else None
    output = SimpleNamespace(req_ids=["a", "b", "prefill"], num_verified_tokens_per_req=counts)
    discount_padding(scheduled, output, {"a": 5})
    if worker_counts:
        assert output.num_verified_tokens_per_req == output.num_drafted_tokens_per_req == [3, 8, 0]
    else:
        assert scheduled.num_invalid_spec_tokens == {"a": 5, "b": 2}
