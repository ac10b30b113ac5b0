"""`draftgate tune` on made-up engines. tests/engine/test_tune.py has real ones."""

import csv
import io
import shutil

import pytest
import yaml

from app.config import load_deployment
from app.measure.tune.folder import OutputFolder, read_results
from app.measure.tune.report.files import table_file
from tests.fast.world import Drafting

EAGLE = "eagle3 eagle3"
FILES = ("deployment.yaml", "results.json", "results.csv", "report.html")
CHEAP, DEAR = {1: 0.05, 8: 0.05}, {1: 0.5, 8: 0.5}


@pytest.fixture(autouse=True)
def _drafters(world):
    world.drafters = {"eagle3": Drafting(0.7, {1: 0.25, 8: 0.26}), "ngram": Drafting(0.2, CHEAP)}


def chosen(outcome):
    recommendation = outcome.results["recommendation"]
    return recommendation["candidate"], recommendation["tokens"]


def statuses(outcome):
    return [one["status"] for one in outcome.results["candidates"] if not one["adds_lookup_to"]]


def methods(world):
    """The method of each start, except those with the lookup: test_tune_lookup.py has them."""
    drafters = (document["drafter"] for document, _ in world.starts)
    return [one["method"] for one in drafters if one.get("lookup", "off") == "off"]


def test_the_best_setting_is_confirmed_with_the_file_that_is_written(tune, world):
    outcome = tune("--k=1,2,3,4,5,6,8,12")
    assert (outcome.code, chosen(outcome)) == (0, (EAGLE, 2))
    assert methods(world) == ["ngram", "eagle3", "eagle3", "none"]
    written = yaml.safe_load((tune.out / "deployment.yaml").read_text())
    confirmed, admin = world.starts[-2]
    assert (written, admin) == ({k: v for k, v in confirmed.items() if v}, False)
    served = load_deployment(["--config", str(tune.out / "deployment.yaml")], {})
    assert served.drafter.num_speculative_tokens == 2

    gain = outcome.results["recommendation"]["speedup"]
    assert gain["low"] < 2.19 / (1.5 * 1.52) ** 0.5 < gain["high"] < gain["low"] * 1.03
    assert "Use eagle3 eagle3 at K=2: it gives 1.45" in outcome.out
    assert "The plan for" in outcome.err
    assert " left." in outcome.err
    assert outcome.results["versions"]["vllm"]


def test_values_predicted_to_lose_are_pruned_and_predicted(tune):
    outcome = tune("--k=1,2,3,4,5,6,8,12")
    eagle = outcome.results["candidates"][1]
    assert [one["tokens"] for one in eagle["omitted"]] == [4, 5, 6, 8]
    points = {
        (p["tokens"], p["concurrency"]): p
        for p in outcome.results["points"]
        if (p["candidate"], p["stage"]) == (EAGLE, "sweep")
    }
    assert [points[k, 1]["repeats"] for k in (2, 6, 12)] == [3, 0, 1]
    assert points["auto", 1]["repeats"] >= 1
    truth = Drafting(0.7, {1: 0.25}).speedup(6, 1)
    assert points[6, 1]["speedup"]["value"] == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize("fault", [{"crashes": 2}, {"faults": {"lost": ["top_k"]}}])
def test_what_was_pruned_behind_a_leader_is_run_if_the_leader_is_out(
    tune, world, checkpoints, fault
):
    vars(world.drafters["eagle3"]).update(fault)
    candidates = [f"eagle3:{checkpoints / 'eagle3'}", "ngram"]
    outcome = tune("--k=1,2,8", "--samples=64", candidates=candidates)
    assert chosen(outcome) == ("ngram", 1)
    assert methods(world).count("ngram") == 3  # Two sweeps, and the start that confirms it.


def test_every_run_has_the_same_prompts_and_lengths_and_a_cache_of_its_own(tune, world):
    outcome = tune("--in-order")
    batches = [
        bodies for bodies in world.loads if bodies[0]["max_tokens"] == 7 and len(bodies) == 8
    ]
    assert len(batches) == sum(run["concurrency"] == 8 for run in outcome.results["runs"])
    for bodies in batches:
        asked = [(body["messages"][0]["content"], body["max_tokens"]) for body in bodies]
        assert (
            asked == [("private", 7), ("private x", 9), ("private xx", 10), ("private xxx", 11)] * 2
        )
    salted = [(b["cache_salt"], b["messages"][0]["content"]) for load in world.loads for b in load]
    assert len(set(salted)) == len(salted)
    assert "left out and not cut: 1 (line 5)" in outcome.out
    assert not any("private" in (tune.out / name).read_text() for name in FILES[:3])
    assert "private x" not in (tune.out / "report.html").read_text() + outcome.out + outcome.err


def test_the_default_candidates_are_the_deployments_own_and_ngram(tune, checkpoints):
    outcome = tune(f"--spec-model={checkpoints / 'eagle3'}", "--max-spec-tokens=2", candidates=())
    planned = [(one["name"], one["tokens"]) for one in outcome.results["candidates"]]
    assert planned[:3] == [
        ("your deployment", ["auto"]),
        (EAGLE, [1, 2, "auto"]),
        ("ngram", [1, 2, "auto"]),
    ]


def test_the_baseline_is_the_answer_when_all_lose(tune, world):
    world.drafters = {"eagle3": Drafting(0.2, DEAR), "ngram": Drafting(0, CHEAP)}
    outcome = tune()
    assert (outcome.code, chosen(outcome)) == (0, ("no drafter", 0))
    assert methods(world) == ["ngram", "eagle3"]
    assert "Serve without speculation: the best candidate" in outcome.out
    assert "no drafter" not in outcome.out + outcome.err
    assert "method: none" in (tune.out / "deployment.yaml").read_text()


@pytest.mark.parametrize(("noise", "winner"), [(0.0005, "ngram"), (0.1, "no drafter")])
def test_a_gain_inside_the_noise_is_a_tie(tune, world, noise, winner):
    world.drafters, world.noise = {"ngram": Drafting(0.08, CHEAP)}, noise
    assert chosen(tune(candidates=["ngram"]))[0] == winner


def test_of_two_drafters_that_tie_the_one_with_no_checkpoint_wins(tune, world):
    world.drafters = {"eagle3": Drafting(0.705, CHEAP), "ngram": Drafting(0.7, CHEAP)}
    world.noise = 0.02
    assert chosen(tune("--k=1,4", "--spec-lookup=off"))[0] == "ngram"


def test_auto_wins_where_no_one_k_suits_every_load(tune, world):
    world.drafters = {"ngram": Drafting(0.7, {1: 0.02, 8: 0.9})}
    outcome = tune("--k=1,3,6", candidates=["ngram"])
    drafter = yaml.safe_load((tune.out / "deployment.yaml").read_text())["drafter"]
    assert (drafter["num_speculative_tokens"], drafter["max_speculative_tokens"]) == ("auto", 6)
    checks = outcome.results["candidates"][0]["verification"]["checks"]
    assert "greedy, K on auto" in [check["name"] for check in checks]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--objective=latency"], (0, EAGLE, None, "speed per request")),
        (["--latency-limit=200"], (0, EAGLE, 8, "throughput within the limit")),
        (["--latency-limit=60"], (0, EAGLE, 1, "with a concurrency of 1")),
        (["--latency-limit=40"], (0, EAGLE, 1, "the baseline exceeds the limit")),
        (["--latency-limit=5"], (1, None, None, "No setting is within the limit")),
        (["--first-token-limit=0.5"], (1, None, None, "No setting is within the limit")),
    ],
)
def test_objectives(tune, flags, expected):
    outcome = tune(*flags)
    result = outcome.results["recommendation"]
    assert (outcome.code, result["candidate"], result["concurrency"]) == expected[:3]
    assert expected[3] in result["sentence"]
    assert (tune.out / "deployment.yaml").exists() == (outcome.code == 0)


@pytest.mark.parametrize("start", [1, 2])
def test_a_crash_is_recorded_and_the_rest_go_on(tune, world, start):
    world.drafters["eagle3"].crashes = start
    outcome = tune()
    assert (outcome.code, chosen(outcome)[0]) == (0, "ngram")
    assert statuses(outcome) == ["confirmed", "failed"]
    assert "The engine ended" in outcome.out


def test_a_winner_that_changes_the_output_is_never_recommended(tune, world):
    world.drafters["eagle3"].faults = {"lost": ["top_k"]}
    outcome = tune("--samples=64")
    assert (chosen(outcome)[0], statuses(outcome)) == ("ngram", ["confirmed", "rejected"])
    assert "It failed the check 'sampled, top_k'" in outcome.out


def test_with_nothing_left_to_compare_it_exits_1(tune, world):
    world.drafters["ngram"].crashes = 1
    outcome = tune(candidates=["ngram"])
    assert (outcome.code, chosen(outcome)) == (1, ("no drafter", 0))


@pytest.mark.parametrize("loads", [4, 13, 40, -7, -2])
def test_an_interrupted_run_resumes_and_keeps_its_runs(tune, world, loads):
    def keys(outcome):
        names = ("candidate", "stage", "tokens", "concurrency", "repeat")
        return [tuple(run[name] for name in names) for run in outcome.results["runs"]]

    if loads < 0:
        tune()
        loads += len(world.loads)
        shutil.rmtree(tune.out)
        world.loads.clear()
    world.interrupt_at = loads
    stopped = tune()
    assert (stopped.code, world.running, stopped.results["recommendation"]) == (130, 0, None)
    assert "to resume" in stopped.err
    assert "other settings" in tune("--repeats=4").err
    resumed = tune()
    assert resumed.code == 0
    assert chosen(resumed) in [(EAGLE, 2), (EAGLE, "auto")]  # Here `auto` is K=2 at every load.
    assert resumed.results["runs"][: len(keys(stopped))] == stopped.results["runs"]
    assert len(set(keys(resumed))) == len(keys(resumed))


def test_a_budget_leaves_time_to_confirm_and_says_what_it_left_out(tune, world):
    outcome = tune("--budget=400s", "--samples=64", "--k=1,2,3,4,5,6")
    assert world.now <= 400
    assert "confirmed" in statuses(outcome)
    assert "no room" in outcome.out


def test_nothing_is_overwritten_unasked(tune):
    tune.out.mkdir()
    (tune.out / "deployment.yaml").write_text("mine")
    assert "deployment.yaml already exists" in tune().err
    assert tune("--overwrite").code == 0
    assert (tune.out / "previous-1/deployment.yaml").read_text() == "mine"
    before = {name: (tune.out / name).read_bytes() for name in FILES}
    again = tune()
    assert (again.code, "a finished run" in again.err) == (2, True)
    assert before == {name: (tune.out / name).read_bytes() for name in FILES}
    with OutputFolder(tune.out).locked():
        assert "Another command is using" in tune("--overwrite").err


@pytest.mark.parametrize(("flags", "name"), [([], "logs"), (["--overwrite"], "previous-1")])
def test_a_folder_that_cannot_be_made_is_named(tune, world, flags, name):
    tune.out.mkdir()
    (tune.out / name).symlink_to("nowhere")
    if flags:
        (tune.out / "results.csv").write_text("mine")
    outcome = tune(*flags)
    assert (outcome.code, world.starts) == (2, [])
    assert f"Cannot make the folder {tune.out / name}" in outcome.err


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "Upgrade Draftgate"), ("[]", "is not a file that")]
)
def test_results_that_cannot_be_read_are_left_alone(tune, text, message):
    tune.out.mkdir()
    (tune.out / "results.json").write_text(text)
    assert message in tune().err
    assert (tune.out / "results.json").read_text() == text


def test_no_file_holds_a_secret(tune, write, monkeypatch):
    monkeypatch.setenv("DRAFTGATE_API_KEY", "s3cret-1")
    engine = {
        "hf_token": "s3cret-2",
        "model_loader_extra_config": {"aws_secret_access_key": "s3cret-3"},
        "otlp_traces_endpoint": "http://me:s3cret-4@127.0.0.1",
        "hf_overrides": {"eos_token": "a"},
    }
    outcome = tune("--config", write(yaml.safe_dump({"engine": engine})))
    texts = [outcome.out, outcome.err, *((tune.out / name).read_text() for name in FILES)]
    assert not any("s3cret" in text for text in texts)
    assert "--api-key, --hf-token" in outcome.out
    assert yaml.safe_load(texts[2])["engine"] == {"hf_overrides": {"eos_token": "a"}}


def test_a_name_stays_text_in_a_spreadsheet(tune):
    tune()
    results = read_results(tune.out / "results.json")
    results.points[0].candidate = '=HYPERLINK("x"),\n'
    row = next(csv.DictReader(io.StringIO(table_file(results))))
    assert (row["candidate"], row["concurrency"]) == ('\'=HYPERLINK("x"),\n', "1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--candidate=ngarm"], "Did you mean 'ngram'"),
        (["--candidate=owner/name"], "must begin with a method"),
        (["--candidate=eagle3"], "needs a checkpoint"),
        (["--candidate=ngram:owner/name"], "takes no checkpoint"),
        (["--candidate=ngram,num_speculative_tokens=3"], "Use --k"),
        (["--candidate=ngram,hf_token=x"], "hf_token is a secret"),
        (["--objective=latency", "--latency-limit=5"], "Drop --objective"),
        (["--spec-model=https://me:pw@127.0.0.1/m"], "has a secret in it"),
        (["--candidate=ngram,lookup=on"], "Set lookup to request, shared or off"),
        (["--candidate=ngram,max_lookup_tokens=0"], "max_lookup_tokens is not valid"),
        (["--budget=30"], "a time such as"),
        (["--requests=8,8,8"], "one for each"),
        (["--repeats=1"], "at least 2"),
        (["--max-tokens=1"], "never drafted"),
        (["--k=200"], "at most 128"),
        (["--concurency=4"], "Did you mean '--concurrency'"),
    ],
)
def test_wrong_usage_exits_2_before_any_engine_starts(tune, world, flags, message):
    outcome = tune(*flags)
    assert (outcome.code, world.starts, tune.out.exists()) == (2, [], False)
    assert message in outcome.err


def test_the_baseline_alone_is_nothing_to_compare(tune):
    outcome = tune(candidates=["none"])
    assert (outcome.code, "The only candidate is the baseline" in outcome.err) == (2, True)
