"""`draftgate verify` on two toy servers, one of which can be told to go wrong."""

import json
import random
from difflib import SequenceMatcher

import pytest

from app.measure.verify import sampled
from app.measure.verify.cases import (
    PREDICTED,
    WITH_OPTIONS,
    VerifyOptions,
    cases_for,
    with_predictions,
)
from app.measure.verify.collect import Completion, Token
from app.measure.verify.greedy import difference
from app.workloads import Prompt
from tests.fast.toy import CONTEXT, Toy
from tests.fast.world import Drafting


@pytest.fixture
def verify(draftgate, serve, write, prompt_counters):
    rows = [{"question": f"private question {n}", "answer": f"#### {n}"} for n in range(5)]
    rows.insert(1, {"question": "x" * CONTEXT})
    workload = write("\n".join(map(json.dumps, rows)), "w.jsonl")

    def verify(*flags, reference=None, **faults):
        urls = serve(Toy(1, **faults).app()), serve(Toy(2, drafts=False, **reference or {}).app())
        servers = [f"--url={urls[0]}", f"--reference-url={urls[1]}"]
        return draftgate(
            "verify", *servers, f"--workload={workload}", "--max-tokens=8", "--in-order", *flags
        )

    return verify


def verdicts(outcome):
    return {check["name"]: check["verdict"] for check in json.loads(outcome.out)["checks"]}


def failed(outcome):
    return [name for name, verdict in verdicts(outcome).items() if verdict == "fails"]


def test_an_honest_server_passes_and_the_long_prompt_is_named(verify):
    outcome = verify("--json", ends_with=" so 3")
    report = json.loads(outcome.out)
    assert (outcome.code, report["version"], report["verdict"]) == (0, 1, "passes")
    assert list(verdicts(outcome).values()) == ["passes"] * 6
    assert report["looked_up"] is None
    assert (report["false_alarm_rate"], report["too_long"]) == (0.001, ["line 2"])
    assert report["accuracy"]["questions"] == 5
    assert report["accuracy"]["deployment"] == {"right": 1, "cut_short": 5}


@pytest.mark.parametrize("setting", ["temperature", "top_p", "top_k"])
def test_a_setting_that_is_lost_after_the_first_token_fails(verify, setting):
    outcome = verify("--json", lost=[setting])
    assert outcome.code == 1
    assert f"sampled, {setting}" in failed(outcome)
    assert setting == "temperature" or len(failed(outcome)) == 1


def test_a_mask_that_is_lost_inside_a_draft_fails_though_the_token_is_the_likelier(verify):
    outcome = verify("--json", forgets_bad_words=True)
    assert failed(outcome) == [WITH_OPTIONS]
    (found,) = json.loads(outcome.out)["checks"][-1]["differences"]
    assert (found["where"], found["position"]) == ("bad_words", 3)
    assert found["margin"] == pytest.approx(1.7)


def test_an_option_that_a_server_refuses_is_named_and_an_error_fails(verify):
    outcome = verify(refuses=("min_p", 400))
    assert (outcome.code, "does not support them: min_p." in outcome.out) == (0, True)
    assert failed(verify("--json", refuses=("min_p", 500))) == [WITH_OPTIONS]


def test_a_lost_min_p_fails_unless_the_reference_ignores_it_too(verify):
    assert failed(verify("--json", lost=["min_p"])) == [WITH_OPTIONS]
    outcome = verify(lost=["min_p"], reference={"lost": ["min_p"]})
    assert (outcome.code, "does not support them: min_p." in outcome.out) == (0, True)


def test_a_server_that_never_samples_fails_even_with_no_logprobs(verify):
    outcome = verify("--json", always_greedy=True, logprobs=False)
    assert "sampled, temperature" in failed(outcome)


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_a_near_tie_is_shown_and_passes(verify, endpoint):
    outcome = verify(f"--endpoint={endpoint}", swap=(2, 1))
    assert outcome.code == 0
    assert "line 1, token 3: ' w" in outcome.out
    assert "by a margin of 0.125 (a near tie)" in outcome.out
    assert "private" not in outcome.out + outcome.err


def test_a_clear_margin_fails_and_the_prompt_is_shown_only_when_asked_for(verify):
    outcome = verify("--json", swap=(4, 2))
    first = json.loads(outcome.out)["checks"][0]["differences"][0]
    assert failed(outcome) == ["greedy, alone", "greedy, batched", WITH_OPTIONS]
    assert (first["position"], first["margin"]) == (5, pytest.approx(1.7))
    assert "private" not in outcome.out
    assert "for the prompt 'private question 0'" in verify("--show-prompts", swap=(4, 2)).out


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"drafts": False}, "Too little was drafted"),
        ({"metrics": False}, "--assume-drafting"),
        ({"refuses": ("logprobs", 400), "swap": (2, 1)}, "Without logprobs"),
        ({"refuses": ("top_k", 429)}, "HTTP 429"),
        ({"reference": {"refuses": ("top_k", 400)}}, "The reference did not answer"),
    ],
)
def test_what_shows_nothing_is_inconclusive_and_no_pass(verify, faults, message):
    outcome = verify(**faults)
    assert outcome.code == 1
    assert "It is inconclusive" in outcome.out
    assert message in outcome.out


def test_a_server_with_no_counters_can_pass_on_the_operators_word(verify):
    assert verify("--assume-drafting", metrics=False).code == 0


def test_an_error_on_one_server_only_fails(verify):
    outcome = verify(refuses=("top_k", 500))
    assert (
        "fails         sampled, top_k: Only the reference answered: HTTP 500: no [2J" in outcome.out
    )


def test_each_server_has_its_own_key(verify):
    servers = {"key": "Bearer a", "reference": {"key": "Bearer b"}}
    assert "--reference-api-key" in verify("--api-key=a", **servers).err
    assert verify("--api-key=a", "--reference-api-key=b", **servers).code == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--url=127.0.0.1:1"], "both --url and --reference-url"),
        (["m", "--url=127.0.0.1:1", "--reference-url=127.0.0.1:2"], "either a deployment"),
        (["--url=127.0.0.1:1", "--reference-url=127.0.0.1:1/v1"], "the same server"),
        (["--url=127.0.0.1:1", "--reference-url=ftp://127.0.0.1"], "--reference-url is not"),
        (["s3://bucket/model"], "no drafter to verify"),
        ([], "No model was given"),
    ],
)
def test_wrong_usage_exits_2(draftgate, flags, message):
    outcome = draftgate("verify", *flags)
    assert outcome.code == 2
    assert message in outcome.err


def answer(*tokens):
    """Each token is its text and its lead over the second choice, which is `other`."""
    return Completion("", [Token(t, -1, [(t, -1), ("other", -1 - lead)]) for t, lead in tokens])


@pytest.mark.parametrize(
    ("candidate", "reference", "margin"),
    [
        ([("a", 1), ("unlisted", 0)], [("a", 1), ("b", 3)], 3),
        ([("a", 1)], [("a", 1), ("b", 3)], 3),
        ([("a", 1), ("past the end", 2)], [("a", 1)], 2),
        # They parted at the first byte of a character.
        ([("", 0.25), ("\u4e2d", 5)], [("", 0.25), ("\u6587", 5)], 0.25),
    ],
)
def test_the_margin_in_awkward_places(candidate, reference, margin):
    found = difference(
        answer(*candidate), answer(*reference), Prompt([], "line 1"), VerifyOptions()
    )
    assert (found.position, found.margin) == (2, margin)


@pytest.mark.parametrize(("lead", "near_tie"), [(3.1, True), (1, False), (5, False)])
def test_a_margin_allows_for_the_penalties(lead, near_tie):
    candidate = answer(("a", 9), ("a", 9), ("a", lead))
    reference = Completion("", [*candidate.tokens[:2], Token("b", -1 - lead, [("a", -1)])])
    prompt = Prompt([], "line 1", extra={"frequency_penalty": 1, "presence_penalty": 1})
    assert difference(candidate, reference, prompt, VerifyOptions()).near_tie == near_tie


def test_a_tie_does_not_change_the_ranks():
    top = [("b", -1), ("a", -1), ("c", -2)]
    assert sorted(Token(text, logprob, top).rank for text, logprob in top) == [0, 1, 2]


@pytest.mark.parametrize("test", [sampled.same_ranks, sampled.same_outcomes])
def test_honest_p_values_are_as_rare_as_they_say(test, monkeypatch):
    monkeypatch.setattr(sampled, "_SHUFFLES", 40)
    draw = random.Random(0)

    def server():
        # Each stratum has a distribution of its own.
        ranks = ((n % 4, int(draw.expovariate(1 / (1 + n % 4)))) for n in range(32))
        return [sampled.Observation(stratum, str(rank), rank) for stratum, rank in ranks]

    p_values = [test(server(), server()) for _ in range(300)]
    assert 15 <= sum(p <= 0.1 for p in p_values) <= 45


def test_samples_that_never_vary_give_no_p_value():
    same = [sampled.Observation("prompt", "a", 0)] * 8
    assert sampled.same_ranks(same, same) is sampled.same_outcomes(same, same) is None


BOTH = ("lookup", "prediction")


def test_a_lookup_is_given_repeats_and_predictions_and_its_tokens_are_counted(verify):
    report = json.loads(verify("--json", sources=BOTH).out)
    assert [check["verdict"] for check in report["checks"]] == ["passes"] * 10
    # Three greedy and 16 sampled answers, of which the toy drafts seven tokens twice over.
    assert report["looked_up"]["prediction_verified"] == 19 * 7 * 2
    assert report["looked_up"]["lookup_accepted"] > 0


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("miscopies", "greedy, repeating the prompt"),
        ("trusts_predictions", "sampled, with predictions"),
        ("lookup_errors", "lookup errors"),
    ],
)
def test_a_fault_that_only_the_lookup_has_fails(verify, fault, check):
    outcome = verify("--json", sources=BOTH, **{fault: 1})
    assert (outcome.code, failed(outcome)) == (1, [check])


def test_a_source_that_drafted_nothing_is_not_said_to_be_covered(verify):
    outcome = verify(sources=("lookup",))
    assert outcome.code == 1
    assert "inconclusive  greedy, with predictions" in outcome.out
    assert "Drafts from predictions are not covered" in outcome.out
    assert "No prediction token was verified" in outcome.out


def test_predictions_are_right_nearly_right_and_wrong():
    prompts, text = [Prompt([], "line 1", extra={"tools": []})], " ".join(map(str, range(40)))
    case = cases_for(prompts, VerifyOptions(lookup=True))[PREDICTED]
    asked = [prompt.extra for prompt in with_predictions(case, {"line 1": text}).prompts]
    right, near, wrong = (SequenceMatcher(a=text, b=one["prediction"]["content"]) for one in asked)
    assert wrong.ratio() < 0.5 < 0.8 < near.ratio() < right.ratio() == 1
    assert {"insert", "delete"} <= {step[0] for step in near.get_opcodes()}
    assert all("tools" in one for one in asked)


@pytest.mark.parametrize(
    ("flags", "started", "covered"),
    [
        ([], "request", True),
        (["--spec-lookup=shared"], "shared", True),
        (["--spec-lookup=request", "--spec-tokens=2"], "request", True),
        (["--spec-lookup=off"], "off", False),
        (["--spec-tokens=2"], None, False),
        (['--speculative-config={"draft_sample_method": "probabilistic"}'], None, False),
    ],
)
def test_the_lookup_that_a_deployment_runs_stays_on_at_the_pinned_k(
    draftgate, world, checkpoints, write, flags, started, covered
):
    world.drafters = {"ngram": Drafting(0.5, {})}
    flags = [*flags, "--spec-method=ngram", "--max-tokens=8", "--json"]
    workload = write("Why?", "w.txt")
    outcome = draftgate("verify", checkpoints / "qwen3", f"--workload={workload}", *flags)
    assert outcome.code == 0, outcome.out + outcome.err
    assert world.starts[0][0]["drafter"].get("lookup") == started
    assert (PREDICTED in verdicts(outcome)) == covered
    assert (json.loads(outcome.out)["looked_up"] is not None) == covered


TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def compare(draftgate, serve, write):
    """Gives the outcome, and the chat requests that each of the two toys had."""

    def compare(records, *flags, toys=None):
        toys = toys or (Toy(1), Toy(2, drafts=False))
        servers = [f"--url={serve(toys[0].app())}", f"--reference-url={serve(toys[1].app())}"]
        workload = write("\n".join(map(json.dumps, records)), "log.jsonl")
        outcome = draftgate("verify", *servers, f"--workload={workload}", "--max-tokens=4", *flags)
        return outcome, *([body for body in toy.bodies if "messages" in body] for toy in toys)

    return compare


def logged(text, **fields):
    return {"body": {"messages": [{"role": "user", "content": text}], **fields}}


def test_a_sample_keeps_its_tools_but_not_its_own_sampling(compare):
    fields = {"tools": TOOLS, "seed": 1, "top_k": 1, "presence_penalty": 1, "max_tokens": 99}
    records = [logged(f"q{number}", **fields) for number in range(50)]
    outcome, sent, _ = compare(records, "--requests=4", "--seed=3")
    assert outcome.code == 0
    assert outcome.out.splitlines()[:3] == [
        "Sample: 4 of 50 requests, drawn with seed 3.",
        "Taken from the records: tools (4).",
        "Overridden: length (4), presence_penalty (4), seed (4), top_k (4).",
    ]
    assert all(body["tools"] == TOOLS and body["max_tokens"] <= 4 for body in sent)
    assert not any(body.keys() & {"seed", "presence_penalty"} for body in sent)
    assert {body.get("top_k") for body in sent} == {None, 2}


def test_both_servers_get_a_later_turn_with_the_references_answer(compare):
    toys = Toy(1), Toy(2, drafts=False, ends_with=" as the reference says")
    _, *sent = compare([{"turns": ["one", "two"]}], toys=toys)
    ours, theirs = ({json.dumps(body["messages"]) for body in bodies} for bodies in sent)
    question, answer, later = json.loads(max(ours, key=len))
    assert ours == theirs
    assert (question["content"], later["content"]) == ("one", "two")
    assert answer["content"].endswith(" as the reference says")


@pytest.mark.parametrize(("arguments", "verdict"), [("[1]", "passes"), ("[2]", "inconclusive")])
def test_tool_calls_are_compared_where_there_are_no_logprobs(compare, arguments, verdict):
    toys = Toy(1, logprobs=False, calls=arguments), Toy(2, logprobs=False, calls="[1]")
    outcome, _, _ = compare([logged("q", tools=TOOLS)], "--json", toys=toys)
    assert verdicts(outcome)["greedy, alone"] == verdict


def test_the_seed_still_reaches_the_deployment(draftgate, world, checkpoints):
    world.drafters = {"ngram": Drafting(0.5, {})}
    flags = ["--spec-method=ngram", "--workload=chat", "--max-tokens=2", "--seed=7", "--json"]
    outcome = draftgate("verify", checkpoints / "qwen3", *flags)
    assert outcome.code == 0, outcome.err
    assert json.loads(outcome.out)["sample"]["seed"] == 7
    assert [start[0]["engine"]["seed"] for start in world.starts] == [7, 7]


def test_the_help_gives_the_floor_of_samples(draftgate):
    assert "minimum 64" in " ".join(draftgate("verify", "--help").out.split())
    assert "at least 64" in draftgate("verify", "--samples=63").err
