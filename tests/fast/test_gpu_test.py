"""`draftgate gpu-test` on toy servers, each of which can be told to go wrong."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from app.measure.client.endpoint import Endpoint
from app.measure.gpu_test import harness, online
from app.measure.gpu_test.kernels import Kernels
from app.measure.gpu_test.race import SpeedRatio, race_result
from app.measure.gpu_test.report import HIDDEN, Redactor
from app.measure.launch.launcher import EngineFailed, Gateway, Launcher
from app.utils import hardware
from tests.fast.toy import Toy
from tests.support import ENVIRON

CPU = {"rocm": None, "cuda": None, "gpus": []}
GPU = {"rocm": "7.0", "cuda": None, "gpus": [{"name": "MI300X", "memory_bytes": 192 << 30}]}
SOURCES = ("lookup", "prediction")


class Machine:
    """In place of the processes that the command starts."""

    def __init__(self, serve):
        self.serve, self.starts, self.toys, self.loads = serve, {}, {}, []
        self.faults, self.refuses_to_start, self.interrupts = {"sources": SOURCES}, (), None
        self.mode, self.ready, self.speeds, self.log = "auto", True, (10, 10), ""
        self.predicted = 1
        self.parts = {
            "device": GPU,
            "parity": {"text 0 continues": 5},
            "graph": {"text 0 continues": 5, "graphs": 2, "replays": 9},
            "timing": {"median_us": 40},
        }

    @contextlib.asynccontextmanager
    async def serving(self, deployment, log, *_, admin=False):
        self.starts[log.stem] = deployment
        log.write_text(f"{self.log}\nDraftgate is ready at here\n  Model: toy\nthe end\n")
        if log.stem in self.refuses_to_start:
            raise EngineFailed("Out of memory.")
        if log.stem == self.interrupts:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(30)
        faults = {"drafts": False} if log.stem == "no-drafter" else self.faults
        toy = self.toys[log.stem] = Toy(len(self.starts), **faults)
        yield Gateway(Endpoint(self.serve(toy.app())), log.stem, "admin", log)

    async def part(self, name, *_):
        if isinstance(found := self.parts[name], Exception):
            raise found
        return found

    async def run_load(self, endpoint, load, *_):
        speed = self.speeds[load.model == "vllm-serve"]
        self.loads.append(load)
        samples = [SimpleNamespace(text=f"{load.model} answers {p.where}") for p in load.prompts]
        failures = [] if speed else ["HTTP 500"]
        return SimpleNamespace(failures=failures, tokens_per_second=speed, samples=samples)


@pytest.fixture
def here(serve, monkeypatch, prompt_counters):
    here, speculation = Machine(serve), Gateway.speculation

    async def with_engines(gateway, pin=None):
        engines = [{"mode": here.mode, "reason": "The policy failed."}]
        lookup = {"accepted": {"prediction": here.predicted}}
        return await speculation(gateway, pin) | {"engines": engines, "lookup": lookup}

    async def is_ready(_):
        return here.ready

    monkeypatch.setattr(Launcher, "serving", here.serving)
    monkeypatch.setattr(Launcher, "serving_vllm", here.serving)
    monkeypatch.setattr(Gateway, "speculation", with_engines)
    monkeypatch.setattr(Gateway, "is_ready", is_ready)
    monkeypatch.setattr(Kernels, "_run", here.part)
    monkeypatch.setattr("app.measure.gpu_test.race.run_load", here.run_load)
    monkeypatch.setattr(online, "ON_GPU", online.ON_CPU)
    return here


@pytest.fixture
def gpu_test(draftgate, here, checkpoints, write, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def gpu_test(*flags, only=()):
        out, workload = tmp_path / "out.json", write("Why?\nHow so?\n", "w.txt")
        flags = [*flags, f"--out={out}", f"--workload={workload}", *(f"--only={n}" for n in only)]
        outcome = draftgate("gpu-test", checkpoints / "qwen3", "--spec-method=ngram", *flags)
        outcome.text = out.read_text()
        outcome.report = json.loads(outcome.text)
        outcome.verdicts = {name: one["verdict"] for name, one in outcome.report["stages"].items()}
        outcome.others = {name: v for name, v in outcome.verdicts.items() if v != "passes"}
        return outcome

    return gpu_test


def test_a_sound_machine_passes_on_three_starts_that_share_the_gpu(gpu_test, here):
    outcome = gpu_test("--spec-tokens=2")
    assert (outcome.code, len(outcome.verdicts), outcome.others) == (0, 8, {})
    assert "It passes on MI300X." in outcome.out
    assert list(here.starts) == ["no-drafter", "auto", "vllm-serve"]
    assert all(one.engine["gpu_memory_utilization"] < 0.5 for one in here.starts.values())
    assert here.starts["vllm-serve"].drafter.num_speculative_tokens == 2
    assert here.toys["auto"].tokens == "auto"  # For the race, after the pin.
    auto = outcome.report["processes"]["auto"]
    assert auto["banner"] == ["Draftgate is ready at here", "  Model: toy"]
    assert auto["log_tail"][-1] == "the end"
    assert {"draftgate", "torch", "triton", "driver"} <= outcome.report["versions"].keys()


@pytest.mark.parametrize(
    ("stage", "faults", "verdict"),
    [
        ("fixed-k", {"lost": ["top_p"]}, "fails"),
        ("fixed-k", {"drafts": False}, "inconclusive"),
        ("auto", {"swap": (2, 2)}, "fails"),
        ("auto", {"drafts": False}, "inconclusive"),
        ("lookup", {"miscopies": True}, "fails"),
        ("lookup", {"sources": ()}, "inconclusive"),
    ],
)
def test_wrong_output_or_no_draft_is_not_a_pass(gpu_test, here, stage, faults, verdict):
    here.faults |= faults
    outcome = gpu_test(only=[stage])
    assert (outcome.code, outcome.others) == (1, {stage: verdict})


def test_a_policy_that_fell_back_fails(gpu_test, here):
    here.mode = "fallback"
    assert "fails         auto: The policy failed." in gpu_test(only=["auto"]).out


def test_where_auto_cannot_start_a_fixed_k_is_still_verified(gpu_test, here):
    here.refuses_to_start = ["auto"]
    outcome = gpu_test()
    assert outcome.others == dict.fromkeys(["auto", "lookup", "race"], "fails")
    assert list(here.starts) == ["no-drafter", "auto", "fixed-k"]
    assert outcome.report["processes"]["auto"]["log_tail"]


def test_a_gateway_that_died_is_started_again_for_the_next_stage(gpu_test, here):
    here.ready = False
    gpu_test(only=["auto", "race"])
    assert list(here.starts) == ["no-drafter", "auto", "auto-again", "vllm-serve"]


def test_with_no_reference_the_output_is_inconclusive_and_the_race_runs(gpu_test, here):
    here.refuses_to_start = ["no-drafter"]
    outcome = gpu_test(only=["auto", "race"])
    assert (outcome.code, outcome.others) == (1, {"auto": "inconclusive"})
    assert "Out of memory." in outcome.out


@pytest.mark.parametrize(
    ("speeds", "verdict", "code"),
    [((20, 10), "passes", 0), ((9, 10), "passes", 0), ((7, 10), "fails", 1)],
)
def test_the_verdict_and_the_exit_code_follow_the_race(gpu_test, here, speeds, verdict, code):
    here.speeds = speeds
    outcome = gpu_test("--turns=3", only=["race"])
    assert (outcome.verdicts["race"], outcome.code) == (verdict, code)
    (heat,) = outcome.report["stages"]["race"]["figures"]["heats"]
    assert (heat["draftgate"], heat["vllm_serve"]) == ([speeds[0]] * 3, [speeds[1]] * 3)
    assert heat["ratio"] == pytest.approx(speeds[0] / speeds[1])
    assert [load.model for load in here.loads] == ["auto", "vllm-serve", "vllm-serve", "auto"] * 2
    assert not any(prompt.extra for load in here.loads for prompt in load.prompts)


def test_a_failed_request_fails_the_race(gpu_test, here):
    here.speeds = 10, 0
    assert gpu_test(only=["race"]).others == {"race": "fails"}


@pytest.mark.parametrize(("predicted", "verdict"), [(1, "passes"), (0, "inconclusive")])
def test_the_offline_race_predicts_the_gateways_own_answers(
    draftgate, here, tmp_path, monkeypatch, predicted, verdict
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    here.predicted, out = predicted, tmp_path / "out.json"
    draftgate("gpu-test", "--offline", "--only=race", "--turns=2", f"--out={out}")
    race = json.loads(out.read_text())["stages"]["race"]
    assert race["verdict"] == verdict, race["message"]
    heats = [(heat["concurrency"], heat["prediction"]) for heat in race["figures"]["heats"]]
    assert heats == [(n, prediction) for n in (1, 16, 128) for prediction in (False, True)]
    sent = [load.prompts[0].extra.get("prediction", {}).get("content") for load in here.loads[4:8]]
    assert sent == [None, None, "8b answers prompt 1", "8b answers prompt 1"]


def test_a_race_too_noisy_to_tell_is_inconclusive():
    speed = SpeedRatio.of(1, [20, 5, 10], [10, 10, 10], prediction=False)
    assert (speed.ratio, speed.low, speed.high) == pytest.approx((1, 0.1787, 5.595), rel=1e-3)
    assert race_result([speed], 3).verdict == "inconclusive"


def test_each_kernel_stage_can_fail_alone(gpu_test, here):
    here.parts |= {"parity": {}, "graph": KeyError("ours"), "timing": {"median_us": 101}}
    outcome = gpu_test(only=["kernels", "graph", "timing", "race"])
    assert outcome.others == {"kernels": "inconclusive", "graph": "fails", "timing": "fails"}
    assert "Traceback" in outcome.text
    assert "Traceback" not in outcome.out + outcome.err


def test_a_cpu_says_what_it_skipped_and_skipping_all_is_no_pass(gpu_test, here, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda: {"gpus": []})
    here.parts["device"] = CPU
    outcome = gpu_test(only=["kernels", "graph", "timing"])
    assert outcome.others == dict.fromkeys(["device", "graph", "timing"], "skipped")
    assert (outcome.code, "It passes. No GPU was tested." in outcome.out) == (0, True)
    assert gpu_test(only=["timing"]).code == 1


@pytest.mark.parametrize(("build", "cards"), [({"rocm": "7.0"}, []), ({}, ["MI300X"])])
def test_a_gpu_that_torch_does_not_see_fails(gpu_test, here, monkeypatch, build, cards):
    monkeypatch.setattr(hardware, "describe", lambda: {"gpus": cards})
    here.parts["device"] = CPU | build
    assert gpu_test(only=["kernels"]).others == {"device": "fails"}


def test_with_no_vllm_the_kernels_are_still_tried(gpu_test, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    outcome = gpu_test(only=["kernels", "auto"])
    assert (outcome.others, "vLLM is not installed" in outcome.text) == ({"auto": "fails"}, True)


def test_an_interrupted_run_leaves_its_file(gpu_test, here):
    here.interrupts = "auto"
    outcome = gpu_test(only=["kernels", "auto", "race"])
    assert (outcome.code, outcome.report["passes"]) == (130, False)
    assert outcome.others == {"auto": "not run", "race": "not run"}
    assert outcome.report["processes"]["auto"]["log_tail"]


def test_the_file_holds_no_secret(gpu_test, here, write):
    secrets = ['s3cret"é', "s3cret-2", "s3cret-3", "s3cret-4"]
    names = ["HF_TOKEN", "DRAFTGATE_API_KEY", "VLLM_API_KEY"]
    os.environ.update(zip(names, secrets, strict=False), VLLM_ROCM_USE_AITER="1")
    here.log = " ".join(secrets) + "\n" + "x" * 1994 + secrets[1]
    outcome = gpu_test("--config", write("engine: {hf_token: s3cret-4}"), only=["race"])
    assert "s3cret" not in outcome.text + outcome.out + outcome.err
    assert outcome.report["processes"]["auto"]["log_tail"][0] == " ".join([HIDDEN] * 4)
    assert outcome.report["environment"]["VLLM_ROCM_USE_AITER"] == "1"


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("token {}.", "hf_" + "aB3" * 11),
        ("api_key=['{}']", "0f" * 16),
        ("Authorization: Bearer {}", "a.b-c"),
        ("https://{}@proxy.example/", "me:pw"),
        ("https://cdn.example/x?X-Amz-Signature={}&a=1", "abc%2Fdef0"),
    ],
)
def test_a_secret_that_we_were_not_told_is_known_by_its_shape(line, secret):
    assert Redactor({}).text(line.format(secret)) == line.format(HIDDEN)


def test_a_count_of_tokens_is_no_secret():
    assert Redactor({"VLLM_MAX_TOKENS": "8192"}).text("tokens=8192") == "tokens=8192"


def test_a_stage_past_the_time_limit_is_inconclusive_and_says_how_to_run_it(gpu_test, monkeypatch):
    async def hang(_):
        await asyncio.sleep(600)

    monkeypatch.setattr(harness, "_STOP_SECONDS", 0)
    monkeypatch.setattr(Kernels, "parity", hang)
    outcome = gpu_test("--time-limit=2s", only=["kernels"])
    assert (outcome.code, outcome.others) == (1, {"kernels": "inconclusive"})
    assert "--only kernels" in outcome.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--offline Qwen/Qwen3-8B", "takes no model"),
        ("--offline --only=auto", "no stage auto with --offline"),
        ("--only=eagle3", "no stage eagle3 without --offline"),
    ],
)
def test_offline_has_its_own_stages_and_models(draftgate, line, message):
    outcome = draftgate("gpu-test", *line.split())
    assert (outcome.code, message in outcome.err) == (2, True)


def test_bad_input_is_one_line(draftgate, here, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    outcome = draftgate("gpu-test", f"--out={tmp_path}/none/out.json")
    assert (outcome.code, outcome.err.count("\n"), "Cannot write" in outcome.err) == (1, 1, True)
    outcome = draftgate("gpu-test", checkpoints / "qwen3", f"--out={tmp_path}/out.json")
    assert (outcome.code, here.starts) == (2, {})
    assert "has no drafter" in outcome.err.splitlines()[-1]


def test_the_kernel_stages_import_no_vllm():
    script = "import sys; from app.speculation.lookup.kernels import replay, selftest\n"
    script += "print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], env=ENVIRON).split()
    assert (b"triton" in imported, b"vllm" in imported) == (True, False)


def test_the_driver_is_read_from_the_kernel(tmp_path):
    assert hardware.gpu_driver(tmp_path) is None
    (tmp_path / "sys/module/amdgpu").mkdir(parents=True)
    (tmp_path / "sys/module/amdgpu/version").write_text("6.14.14\n")
    assert hardware.gpu_driver(tmp_path) == "amdgpu 6.14.14"
