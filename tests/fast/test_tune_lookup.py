"""`draftgate tune` tries the lookup, on made-up engines."""

import pytest
import yaml

from app.config import load_deployment
from tests.fast.world import Drafting

EAGLE, CHEAP = "eagle3 eagle3", {1: 0.05, 8: 0.05}


@pytest.fixture(autouse=True)
def _drafters(world):
    world.drafters = {
        "eagle3": Drafting(0.7, {1: 0.25, 8: 0.26}, lookup=1.5),
        "ngram": Drafting(0.2, CHEAP),
    }


def looked_up(world):
    drafters = (document["drafter"] for document, _ in world.starts)
    return [(d["method"], d["lookup"]) for d in drafters if d.get("lookup", "off") != "off"]


def written(tune):
    return yaml.safe_load((tune.out / "deployment.yaml").read_text())["drafter"]


def test_only_the_leader_gets_the_lookup_and_it_is_written_as_it_was_verified(tune, world):
    outcome = tune()
    assert looked_up(world) == [("eagle3", "request")] * 2  # Its sweep, and its fresh start.
    assert written(tune) == world.starts[-2][0]["drafter"]
    assert (written(tune)["lookup"], written(tune)["num_speculative_tokens"]) == ("request", 2)
    verification = outcome.results["candidates"][-1]["verification"]
    assert verification["verdict"] == "passes"
    assert verification["looked_up"]["prediction_verified"] > 0
    report = (tune.out / "report.html").read_text()
    for text in (outcome.out, report):
        assert f"{EAGLE}: with the lookup it gives 1.50" in text
        assert "The lookup drafted 50% of the output" in text
    assert "Drafts from predictions:" in report


def test_the_best_model_drafter_gets_it_too_where_ngram_leads(tune, world):
    world.drafters["ngram"] = Drafting(0.5, CHEAP)
    assert tune().results["recommendation"]["candidate"] == f"{EAGLE} + lookup"
    assert [method for method, _ in looked_up(world)] == ["ngram", "eagle3", "eagle3"]


def test_auto_that_won_without_the_lookup_is_served_without_it(tune, world):
    world.drafters = {"ngram": Drafting(0.7, {1: 0.02, 8: 0.9})}
    tune("--k=1,3,6", candidates=["ngram"])
    served = load_deployment(["--config", str(tune.out / "deployment.yaml")], {}).drafter
    assert (served.num_speculative_tokens, served.lookup) == ("auto", "off")


@pytest.mark.parametrize(("flags", "mode"), [([], "off"), (["--spec-lookup=request"], "request")])
def test_a_tie_goes_to_the_lookup_only_if_it_was_asked_for(tune, world, flags, mode):
    world.drafters["eagle3"].lookup, world.noise = 1, 0.01
    tune(*flags)
    assert written(tune)["lookup"] == mode


def test_an_explicit_off_is_respected(tune, world):
    tune("--spec-lookup=off")
    assert (looked_up(world), written(tune)["lookup"]) == ([], "off")


def test_shared_is_tried_if_set_and_no_prompt_meets_its_own_answer(tune, world):
    tune("--spec-lookup=shared", "--max-lookup-tokens=9")
    assert (written(tune)["lookup"], written(tune)["max_lookup_tokens"]) == ("shared", 9)
    salted = [(b["cache_salt"], b["messages"][0]["content"]) for load in world.loads for b in load]
    assert len(set(salted)) == len(salted)


def test_it_is_not_tried_where_it_is_unsafe(tune, world, checkpoints):
    candidate = f"eagle3:{checkpoints / 'eagle3'},draft_sample_method=probabilistic"
    outcome = tune(candidates=[candidate])
    assert (outcome.code, looked_up(world)) == (0, [])
    assert "the lookup was not tried. The lookup cannot run here" in outcome.out


def test_a_candidate_that_sets_it_is_swept_with_it_and_nothing_is_pruned(tune, world):
    world.drafters["ngram"].lookup = 1.5
    (candidate,) = tune("--k=1,6,12", candidates=["ngram,lookup=request"]).results["candidates"]
    assert (candidate["status"], candidate["omitted"]) == ("confirmed", [])
    assert looked_up(world) == [("ngram", "request")] * 2


@pytest.mark.parametrize("fault", ["miscopies", "lookup_errors"])
def test_a_faulty_lookup_leaves_its_drafter_in_the_running(tune, world, fault):
    world.drafters["eagle3"].lookup_faults = {fault: 1}
    results = tune().results
    assert results["candidates"][-1]["status"] == "rejected"
    assert (results["recommendation"]["candidate"], written(tune)["lookup"]) == (EAGLE, "off")


def test_a_run_resumes_amid_the_lookup_but_not_with_another_mode(tune, world):
    tune()
    world.interrupt_at, world.loads[:] = len(world.loads) - 3, []
    stopped = tune("--overwrite").results
    assert stopped["runs"][-1]["candidate"] == f"{EAGLE} + lookup"
    assert "other lookup settings" in tune("--spec-lookup=off").err
    resumed = tune().results
    assert (len(resumed["candidates"]), written(tune)["lookup"]) == (3, "request")
    assert resumed["runs"][: len(stopped["runs"])] == stopped["runs"]
