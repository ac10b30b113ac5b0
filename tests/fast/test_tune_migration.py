"""`results.json` as earlier releases wrote it: with no lookup, and with unpaired runs."""

import json

import pytest
import yaml

from app.measure.tune.candidates import CandidatePlanner
from app.measure.tune.folder import OutputFolder, read_results
from app.measure.tune.report.files import deployment_file
from app.measure.tune.report.page import report_file
from app.measure.tune.report.text import summary
from app.speculation.policy import k_values_up_to
from drafters.fit.check import Report
from tests.fast.test_tune_pairing import CHEAP, COSTS, FLAGS, assert_finds_the_best
from tests.fast.world import Drafting
from tests.support import ROOT

STORED = ROOT / "tests/fast/stored/results-1.json"


def test_results_of_format_version_1_open_whole():
    stored, results = json.loads(STORED.read_text()), read_results(STORED)
    opened = json.loads(results.model_dump_json(exclude_unset=True))
    # Without what the migration adds, and the counters that are newer, it is the stored file.
    del opened["starts"][len(stored["starts"]) :]
    for old, new in zip(stored["runs"], opened["runs"], strict=True):
        assert results.starts[new.pop("start")].candidate == old["candidate"]
        new["counters"] = {name: new["counters"][name] for name in old["counters"]}
    for old, new in zip(stored["candidates"], opened["candidates"], strict=True):
        assert new["deployment"]["drafter"].pop("lookup") == "off"
        assert json.dumps(new["deployment"]) == json.dumps(old["deployment"])
    assert json.dumps(opened["baseline"]) == json.dumps(stored["baseline"])
    assert opened == stored

    assert results.counted_runs() == results.runs
    assert yaml.safe_load(deployment_file(results))["model"] == results.baseline.model
    report = report_file(results)
    assert "Speed-up by K" in report
    assert "5 engine starts and 48 runs" in report
    # In that run, ngram's K=1 was its best.
    assert "ngram at K=1 ties, at 1.0" in "\n".join(summary(results))


def test_the_stored_run_is_still_the_one_that_its_command_plans(tmp_path, monkeypatch):
    def check(deployment, _):
        return Report(deployment.model, None, deployment.drafter.method)

    for module in ("tune.candidates", "launch.fit"):
        monkeypatch.setattr(f"app.measure.{module}.check_fit", check)
    (tmp_path / "results.json").write_bytes(STORED.read_bytes())
    saved = read_results(STORED)
    given = ["draft-model:HuggingFaceTB/SmolLM2-135M-Instruct", "ngram"]
    candidates = CandidatePlanner(saved.baseline, {}, range(1, 7), k_values_up_to).candidates(given)
    planned = saved.model_copy(update={"candidates": candidates, "runs": []})
    assert OutputFolder(tmp_path).resume(planned) == saved


def test_a_run_from_before_the_lookup_resumes_without_it(tune, world):
    world.drafters, world.interrupt_at = {"ngram": Drafting(0.7, {1: 0.02, 8: 0.9}, lookup=2)}, 10
    results = tune("--k=1,3,6", candidates=["ngram"]).results
    del results["stated_lookup"]
    for candidate in results["candidates"]:
        del candidate["deployment"]["drafter"]["lookup"]
        for name in ("lookup_to_try", "lookup_unsafe", "adds_lookup_to"):
            del candidate[name]
    (tune.out / "results.json").write_text(json.dumps(results))
    outcome = tune("--k=1,3,6", candidates=["ngram"])
    assert "Resuming after" in outcome.err
    modes = {document["drafter"].get("lookup") for document, _ in world.starts[:-1]}
    assert modes == {"off"}
    written = yaml.safe_load((tune.out / "deployment.yaml").read_text())["drafter"]
    assert (written["num_speculative_tokens"], written["lookup"]) == ("auto", "off")


@pytest.mark.parametrize("status", ["swept", "failed"])
def test_an_unfinished_unpaired_run_resumes_with_its_prompts(tune, world, status):
    """Its runs are those of the stored file, with speeds that would make ngram win."""
    world.drafters = {"eagle3": Drafting(0.7, COSTS), "ngram": Drafting(0.2, CHEAP)}
    world.interrupt_at = 4
    results = tune(*FLAGS, "--in-order", "--temperature=0").results
    stored = json.loads(STORED.read_text())
    results["settings"] = {name: results["settings"][name] for name in stored["settings"]}
    results["settings"]["workload_sha256"] = stored["settings"]["workload_sha256"]
    results["runs"] = [run for run in stored["runs"] if run["candidate"] in ("no drafter", "ngram")]
    for run in results["runs"][-9:]:
        run["figures"]["tokens_per_second"] *= 100
    del results["own"]
    results["starts"], results["candidates"][0]["status"] = stored["starts"][:2], status
    (tune.out / "results.json").write_text(json.dumps(results))

    assert "other settings" in tune(*FLAGS, "--repeats=4").err
    assert "other candidates" in tune(*FLAGS, "--k=1,2").err
    world.interrupt_at = len(world.loads) + 9
    assert "21 of them are not part of a finished round" in tune(*FLAGS).err
    outcome = tune(*FLAGS)
    assert_finds_the_best(outcome)
    assert outcome.results["candidates"][0]["status"] == status
    assert outcome.results["prompts"]["used"] == ["line 1", "line 2", "line 3", "line 4"]
    kept = zip(results["runs"], outcome.results["runs"], strict=False)
    assert all(old["seconds"] == new["seconds"] for old, new in kept)


def test_a_run_from_before_the_own_deployment_was_measured_gains_it(tune, world):
    world.drafters, world.interrupt_at = {"ngram": Drafting(0.7, CHEAP, lookup=1)}, 12
    results = tune(candidates=["ngram"]).results
    del results["own"]
    (tune.out / "results.json").write_text(json.dumps(results))
    outcome = tune("--spec-method=ngram", candidates=["ngram"])
    assert outcome.results["recommendation"]["candidate"] == "your deployment"
    assert outcome.results["starts"][0]["rounds"] == results["starts"][0]["rounds"] != []
