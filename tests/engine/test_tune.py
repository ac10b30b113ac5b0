"""`tune` and `verify` on real engines, which they start themselves."""

import json
import os
import re
import shutil
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import yaml

from testkit.process import leftovers
from testkit.servers import PEER, ServerSetup
from tests.engine.gateway import FAULTS, PLUGINS, TARGET, eventually
from tests.support import DRAFTGATE, ENVIRON, OFFLINE

SMALL = ["--max-model-len=256", "--kv-cache-memory-bytes", str(64 << 20)]


def test_a_run_survives_a_kill_and_a_crash_and_writes_the_file_that_it_confirmed(
    tiny_model, tmp_path, write
):
    # Every step takes the same time, so the drafter, a copy of it, is sure to win.
    write("", "paced")
    (tmp_path / "app").mkdir()  # The operator's own, which is not ours.
    write("raise SystemExit('the wrong app')", "app/__init__.py")
    workload = write(f"Why?\n{'x' * 250}\nHow so?\n", "prompts.txt")
    command = [DRAFTGATE, "tune", "--api-key=s3cret", "--dtype=float32", "-tp", "1", tiny_model]
    command += [*SMALL, FAULTS, "--no-enable-log-requests", "--uds=unused", "--out=out"]
    command += [f"--candidate=draft-model:{tiny_model}", "--candidate=ngram,no_such_option=1"]
    command += [f"--workload={workload}", "--k=1,2,4", "--concurrency=1,2", "--requests=2"]
    command += ["--max-tokens=12", "--repeats=2", "--spec-lookup=off", "--in-order", "--json"]
    image = {"DRAFTGATE_HOST": "0.0.0.0", "DRAFTGATE_RECORD": "traffic"}
    options = {"cwd": tmp_path, "env": ENVIRON | image | {"PYTHONPATH": PLUGINS}, "text": True}

    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as first:
        assert any("Run 8," in line for line in first.stderr)
        engine = psutil.Process(first.pid).children(recursive=True)
        os.kill(first.pid, signal.SIGKILL)
    assert len(engine) > 1
    eventually(lambda: not leftovers(engine))

    second = subprocess.run(command, capture_output=True, **options)
    assert second.returncode == 0, second.stderr
    assert "Resuming after" in second.stderr
    results = json.loads(second.stdout)
    winner, crashed = results["candidates"]
    assert winner["status"] == "confirmed", results["recommendation"]
    assert winner["verification"]["verdict"] == "passes"
    assert (crashed["status"], "no_such_option" in crashed["reason"]) == ("failed", True)
    stages = [start["stage"] for start in results["starts"]]
    assert stages == ["sweep", "sweep", "confirm", "baseline"]
    assert [start["k0_is_baseline"] for start in results["starts"][:2]] == [True, True]
    assert results["prompts"]["sample"] == "2 of 3 requests, the first in order"
    assert results["prompts"]["too_long"] == ["line 2"]
    assert len({run["output_tokens"] for run in results["runs"]}) == 1
    # K really moved: a drafter that is always right yields K + 1 tokens a step.
    swept = {p["tokens"]: p["tokens_per_step"] for p in results["points"] if p["stage"] == "sweep"}
    assert swept[1] <= 2 < 3 < swept[4]
    drafted = {p["tokens"]: p["drafted_share"] for p in results["points"]}
    assert drafted[0] == 0 < 0.5 < drafted[4]

    out = tmp_path / "out"
    written = yaml.safe_load((out / "deployment.yaml").read_text())
    assert written["engine"].pop("uds") == "unused"
    assert ("server" in written, (tmp_path / "traffic").exists()) == (False, False)
    assert written == yaml.safe_load(sorted(out.glob("logs/*draft-model*.yaml"))[-1].read_text())
    assert (written["model"], written["engine"]["tensor_parallel_size"]) == (str(tiny_model), 1)
    assert not any("s3cret" in path.read_text() for path in out.rglob("*.*"))


def test_a_winner_that_samples_wrongly_is_rejected(tiny_model, tmp_path, write):
    write("", "paced")
    write("", "lose-sampling")
    command = [DRAFTGATE, "tune", tiny_model, "--dtype=float32", *SMALL, FAULTS, "--out=out"]
    # With an engine option of its own, its K=0 cannot stand in for the baseline.
    command += [f"--candidate=draft-model:{tiny_model},lookup=request,max_num_seqs=32"]
    command += [f"--workload={write('Why?', 'w.txt')}"]
    command += ["--k=4", "--rate=16", "--requests=16", "--max-tokens=16", "--repeats=3"]
    command += ["--objective=latency", "--budget=1h", "--json"]
    options = {"cwd": tmp_path, "env": ENVIRON | {"PYTHONPATH": PLUGINS}, "text": True}
    outcome = subprocess.run(command, capture_output=True, **options)
    assert outcome.returncode == 1, outcome.stderr
    results = json.loads(outcome.stdout)
    (candidate,) = results["candidates"]
    assert candidate["status"] == "rejected", results["recommendation"]
    stages = [start["stage"] for start in results["starts"] if start["rounds"]]
    assert stages == ["baseline", "sweep", "confirm", "baseline"]
    assert {(point["concurrency"], point["rate"]) for point in results["points"]} == {(None, 16)}
    assert "It failed the check 'sampled" in candidate["reason"]
    assert candidate["verification"]["looked_up"] is not None
    assert results["recommendation"]["candidate"] == "no drafter"
    assert "method: none" in (tmp_path / "out/deployment.yaml").read_text()


def test_verify_starts_a_deployment_and_its_reference_in_turn(
    draftgate, tiny_model, write, monkeypatch, tmp_path
):
    # A run that passes would remove the engines' logs.
    keep = SimpleNamespace(rmtree=lambda logs: shutil.move(logs, tmp_path / "logs"))
    monkeypatch.setattr("app.cli.verify.shutil", keep)
    file = {
        "model": str(tiny_model),
        "drafter": {"method": "draft-model", "model": str(tiny_model)},
        "engine": {"max_model_len": 256, "kv_cache_memory_bytes": 64 << 20, "seed": 7},
    }
    workload = write('{"question": "1 + 1?", "answer": "#### 2"}', "w.jsonl")
    flags = ["--config", write(yaml.safe_dump(file)), "--workload", workload, "--max-tokens=16"]
    before = set(psutil.Process().children(recursive=True))
    outcome = draftgate("verify", *flags)
    assert outcome.code == 0, outcome.out + outcome.err
    assert "greedy, K on auto" in outcome.out
    assert "Drafts from the text: " in outcome.out
    assert "Drafts from predictions: " in outcome.out
    assert "Accuracy on 1 questions" in outcome.out
    logs = tmp_path.glob("logs/*.log")
    seeds = {re.search(r"LLM engine .* seed=(\d+)", log.read_text())[1] for log in logs}
    assert len(seeds - {"7"}) == 2  # Else every run would draw the same samples.
    assert not leftovers(set(psutil.Process().children(recursive=True)) - before)


def verify_servers(draftgate, url, reference):
    urls = [f"--url={url}", f"--reference-url={reference.url}"]
    outcome = draftgate("verify", *urls, "--requests=2", "--max-tokens=40", "--json")
    return {check["name"]: check for check in json.loads(outcome.out)["checks"]}


def test_ngram_drafts_on_the_probes_and_passes(draftgate, ngram, plain):
    checks = verify_servers(draftgate, ngram.url, plain)
    assert not any(check["verdict"] == "fails" for check in checks.values())
    assert [checks[name]["verdict"] for name in checks if "sampled" in name] == ["passes"] * 3


def test_each_sampled_check_fails_if_its_setting_is_lost(draftgate, ngram, plain):
    with ngram.fault("lose-sampling"):
        checks = verify_servers(draftgate, ngram.url, plain)
    assert checks["greedy, batched"]["differences"] == []
    assert [checks[name]["verdict"] for name in checks if "sampled" in name] == ["fails"] * 3


def test_sampled_drafts_pass_and_fail_if_they_are_verified_wrongly(draftgate, draft_model, plain):
    def verdicts():
        checks = verify_servers(draftgate, draft_model.url, plain)
        return {checks[name]["verdict"] for name in checks if "sampled" in name}

    assert "sampled_drafts_v1" in draft_model.log
    assert verdicts() == {"passes"}
    with draft_model.fault("lose-draws"):
        assert "fails" in verdicts()


def test_a_stock_vllm_that_samples_wrongly_fails(draftgate, plain, tmp_path):
    if not plain.http.get("/version").json()["version"].startswith("0.32"):
        pytest.skip("the fault is known in vLLM 0.32")
    flags = ["--dtype=float32", "--enforce-eager", "--max-model-len=1024", "--spec-method=ngram"]
    flags += ["--spec-tokens=3", f"--kv-cache-memory-bytes={256 << 20}"]
    with ServerSetup(TARGET, TARGET, 0, flags, OFFLINE).start(PEER, tmp_path) as stock:
        checks = verify_servers(draftgate, stock.url, plain)
    assert checks["greedy, batched"]["differences"] == []
    assert any(checks[name]["verdict"] == "fails" for name in checks if "sampled" in name)
