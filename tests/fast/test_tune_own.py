"""`draftgate tune` never makes production worse: the user's own deployment, and small budgets."""

import json
import re

import pytest
import yaml

from tests.fast.world import Drafting

OWN = "your deployment"
FLAT, COSTS = {1: 0.05, 8: 0.05}, {1: 0.25, 8: 0.26}


@pytest.fixture
def own(tune, world, checkpoints):
    """Tunes a deployment that has EAGLE-3 with the defaults: `auto` and the lookup."""
    world.drafters = {"eagle3": Drafting(0.7, COSTS, lookup=1), "ngram": Drafting(0.2, FLAT)}

    def own(*flags, candidates=()):
        return tune(f"--spec-model={checkpoints / 'eagle3'}", *flags, candidates=candidates)

    return own


def written(tune):
    return yaml.safe_load((tune.out / "deployment.yaml").read_text())["drafter"]


def test_it_is_measured_first_as_it_stands_and_wins_a_tie(own, tune, world, checkpoints):
    outcome = own()
    drafter = {"method": "eagle3", "model": str(checkpoints / "eagle3")}
    assert world.starts[0][0]["drafter"] == drafter == written(tune)
    chosen = outcome.results["recommendation"]
    assert (outcome.code, chosen["candidate"], chosen["changes"]) == (0, OWN, [])
    assert "Keep your deployment: it gives 1.45" in outcome.out
    assert outcome.results["candidates"][0]["status"] == "confirmed"
    # Verification pins K, which must not turn off a lookup that is on only by default.
    assert outcome.results["candidates"][0]["verification"]["verdict"] == "passes"


@pytest.mark.parametrize(("acceptance", "stays"), [(0.715, True), (0.8, False)])
def test_another_must_be_clearly_faster_and_then_keeps_its_features(
    own, tune, world, acceptance, stays
):
    world.drafters["ngram"] = Drafting(acceptance, COSTS, lookup=1)
    chosen = own(candidates=["ngram"]).results["recommendation"]
    assert (chosen["candidate"] == OWN, chosen["lost_features"]) == (stays, [])
    if not stays:
        assert (written(tune)["num_speculative_tokens"], written(tune)["lookup"]) == (
            "auto",
            "request",
        )
        assert chosen["changes"][:2] == ["- drafter.method: eagle3", "+ drafter.method: ngram"]
        assert chosen["against_own"]["low"] > 1.1


def test_a_lookup_that_is_level_with_the_leader_is_kept(own, world):
    world.drafters["ngram"], world.noise = Drafting(0.8, COSTS, lookup=0.985), 0.02
    chosen = own(candidates=["ngram"]).results["recommendation"]
    assert (chosen["candidate"], chosen["lost_features"]) == ("ngram + lookup", [])


def test_a_feature_that_would_be_lost_is_named_everywhere(own, tune, world):
    world.drafters["eagle3"].lookup = 0.8
    outcome = own()
    assert outcome.results["recommendation"]["lost_features"] == ["lookup", "prediction"]
    assert "  + drafter.lookup: off" in outcome.out
    assert " ties" not in outcome.out  # Each candidate is well ahead of the baseline.
    files = ((tune.out / name).read_text() for name in ("report.html", "deployment.yaml"))
    for text in (outcome.out, *files):
        assert "turns off the lookup; Predicted Outputs" in text.replace("\n# ", " ")


def test_a_deployment_that_loses_gives_way_to_the_baseline(own, world):
    world.drafters = {"eagle3": Drafting(0.1, COSTS), "ngram": Drafting(0, FLAT)}
    chosen = own("--spec-tokens=3").results["recommendation"]
    assert (chosen["candidate"], chosen["lost_features"]) == ("no drafter", [])
    assert "- drafter.num_speculative_tokens: 3" in chosen["changes"]


def test_with_too_little_data_it_names_a_budget_that_is_enough(own, tune, world):
    outcome = own("--budget=1s")
    assert (outcome.code, outcome.results["recommendation"]) == (1, None)
    assert "\u00d7" not in outcome.out + outcome.err
    assert not (tune.out / "deployment.yaml").exists()
    minutes, began = int(re.search(r"With --budget (\d+)m", outcome.err)[1]), world.now
    outcome = own(f"--budget={minutes}m")
    assert (outcome.code, outcome.results["enough_seconds"]) == (0, None)
    assert 0.3 * 60 * minutes < world.now - began < 60 * minutes


@pytest.mark.parametrize("idle", [None, 0.05])
def test_each_resumption_makes_progress_however_small_its_budget(own, world, idle):
    world.drafters["eagle3"].idle, seen = idle, []
    for _ in range(8):
        outcome = own("--budget=1s", candidates=["ngram"])
        rounds = sum(len(s["rounds"]) for s in outcome.results["starts"] if s["stage"] == "sweep")
        seen.append(rounds + bool(outcome.results["recommendation"]))
        if outcome.code == 0:
            break
    assert (outcome.code, seen) == (0, sorted(set(seen)))
    assert outcome.results["recommendation"]["speedup"]["low"] > 1


def test_more_budget_brings_a_dropped_candidate_back(tune, world):
    world.drafters = {"eagle3": Drafting(0.7, COSTS), "ngram": Drafting(0.2, FLAT)}
    first = tune("--budget=250s")
    assert [one["status"] for one in first.results["candidates"][:2]] == ["confirmed", "skipped"]
    assert "Run the same command again" in first.out
    world.interrupt_at = len(world.loads) + 3
    assert (tune().code, written(tune)["method"]) == (130, "ngram")  # It can still be served.
    assert (tune().code, written(tune)["method"]) == (0, "eagle3")
    assert "ngram" in (tune.out / "previous-1/deployment.yaml").read_text()
    assert "a finished run" in tune().err


@pytest.mark.parametrize("lasting", [False, True])
def test_a_gain_beyond_the_tokens_a_step_is_measured_again_and_never_believed(tune, world, lasting):
    world.drafters, fast = {"ngram": Drafting(0.2, FLAT)}, iter(range(10**6 if lasting else 5))
    world.slowness = lambda: 0.5 if world._toy.tokens == 1 and next(fast, None) is not None else 1
    outcome = tune("--k=1", "--spec-lookup=off", candidates=["ngram"])
    runs = [run for run in outcome.results["runs"] if run["tokens"] == 1]
    assert len(runs) == 2 * 6  # Twice the repeats, at each of two loads.
    assert (outcome.results["recommendation"]["speedup"] or {"value": 1})["value"] < 1.2 * 1.06
    assert "faster than its 1.20 tokens a step allow" in outcome.out


def recording(folder, **counts):
    folder.mkdir()
    lines = []
    for name, count in counts.items():
        body = {"messages": [{"role": "user", "content": f"hello {name}"}]}
        body["temperature"] = int(name == "chat")
        line = {"version": 1, "route": "/v1/chat/completions", "key_name": name, "body": body}
        lines += [
            line | {"arrived_at": 1e9 + n, "prompts": [], "in_flight": 1 + n % 25}
            for n in range(count)
        ]
    (folder / "requests-1.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return f"--workload={folder}"


def test_each_key_and_kind_has_a_row_and_sampled_traffic_a_candidate(own, tune, tmp_path):
    outcome = own(recording(tmp_path / "traffic", chat=150, edits=48, **{"<b>": 2}))
    rows = {f"{row['by']} {row['name']}": row for row in outcome.results["groups"]}
    assert list(rows) == ["key chat", "key edits", "key <b>", "kind sampled", "kind greedy"]
    assert [row["requests"] for row in rows.values()] == [5, 2, 1, 5, 3]
    assert (rows["key <b>"]["share"], rows["key <b>"]["speedup"]) == (
        0.01,
        pytest.approx(1.45, abs=0.03),
    )
    assert re.search(r"key edits +24.0% +2 +1.4\dx", outcome.out)
    assert "<td>key &lt;b&gt;</td>" in (tune.out / "report.html").read_text()
    (sampled,) = (one for one in outcome.results["candidates"] if "probabilistic" in one["name"])
    assert sampled["deployment"]["drafter"]["draft_sample_method"] == "probabilistic"


def test_a_recordings_own_load_is_measured_too_and_a_time_ago_resumes(
    draftgate, world, checkpoints, tmp_path
):
    world.interrupt_at, world.drafters = 3, {"ngram": Drafting(0.2, dict.fromkeys((1, 4, 8), 0.05))}
    line = [checkpoints / "qwen3", recording(tmp_path / "traffic", chat=100), "--since=9999d"]
    line += [f"--out={tmp_path / 'out'}", "--max-tokens=4"]
    assert (
        "at concurrency 1 (8 requests), 4 (16 requests), 16 (64 requests), 24 (96"
        in draftgate("tune", *line).err
    )
    world.interrupt_at = 6
    assert "Resuming after" in draftgate("tune", *line).err
