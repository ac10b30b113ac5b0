"""`draftgate gpu-test` on real engines, with a tiny model as its own drafter."""

import json
import subprocess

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
    # Two turns of a tiny model settle no race.
    (heat,) = stages["race"]["figures"]["heats"]
    assert 0 < heat["low"] < heat["ratio"] < heat["high"]
    assert done.returncode == (stages["race"]["verdict"] != "passes")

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
