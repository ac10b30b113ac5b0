"""`draftgate gpu-test` on real engines, with a tiny model as its own drafter."""

import json
import math
import subprocess

import pytest

from tests.support import DRAFTGATE, ENVIRON


def test_every_stage_runs_on_three_starts(tiny_model, tmp_path, write):
    command = [DRAFTGATE, "gpu-test", tiny_model, f"--spec-model={tiny_model}", "--turns=2"]
    deployment = f"drafter: {{method: draft-model}}\nengine: {{kv_cache_memory_bytes: {64 << 20}}}"
    command += ["--config", write(deployment), "--workload", write("Why?\nHow so?\n", "w.txt")]
    # As Compose sets it. It is not the deployment to test.
    environ = ENVIRON | {"DRAFTGATE_PRESET": "qwen3-8b-dspark", "HF_TOKEN": "s3cret"}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)

    text = (tmp_path / "gpu-test.json").read_text()
    report = json.loads(text)
    stages, processes = report["stages"], report["processes"]
    for name in ("kernels", "auto", "lookup", "fixed-k"):
        assert stages[name]["verdict"] == "passes", done.stderr
    # Which server wins depends on the machine's load. So the verdict and the exit code are checked
    # against the reported speeds, and tests/fast has a race that is won and one that is lost.
    (heat,) = stages["race"]["figures"]["heats"]
    speeds = zip(heat["draftgate"], heat["vllm_serve"], strict=True)
    first, second = (math.log(ours / stock) for ours, stock in speeds)
    # Student's t is 12.7062 at one degree of freedom.
    mean, half_width = (first + second) / 2, 12.7062 * abs(first - second) / 2
    interval = [math.exp(mean + sign * half_width) for sign in (-1, 0, 1)]
    assert [heat["low"], heat["ratio"], heat["high"]] == pytest.approx(interval, rel=1e-3)
    verdict = "passes" if heat["low"] >= 0.8 else "fails" if heat["high"] < 0.8 else "inconclusive"
    assert stages["race"]["verdict"] == verdict
    assert (done.returncode, report["passes"]) == ((0, True) if verdict == "passes" else (1, False))

    assert not any("looked_up" in check for check in stages["fixed-k"]["figures"]["checks"])
    started = [name for name, one in processes.items() if "seconds_to_ready" in one]
    assert started == ["no-drafter", "auto", "vllm-serve"]
    assert processes["auto"]["banner"][0].startswith("Draftgate is ready")
    rival = str(processes["vllm-serve"]["log_tail"])
    assert "SpeculativeConfig(method='draft_model'" in rival
    assert "EngineDeadError" not in rival
    assert "s3cret" not in text + done.stdout + done.stderr


def test_offline_verifies_a_method_on_checkpoints_of_its_own_and_says_what_needs_a_gpu(tmp_path):
    command = [DRAFTGATE, "gpu-test", "--offline", "--only=eagle3", "--only=dspark", "--only=race"]
    command += ["--time-limit=30m"]  # Other tests share the cores.
    environ = ENVIRON | {"HF_HOME": str(tmp_path / "empty")}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)

    stages = json.loads((tmp_path / "gpu-test.json").read_text())["stages"]
    verdicts = [stages[name]["verdict"] for name in ("eagle3", "dspark", "race")]
    assert (done.returncode, verdicts) == (0, ["passes", "skipped", "skipped"]), done.stderr
