"""Each fault is shown in the installed vLLM, beside its patch."""

import contextlib
import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers import utils
from vllm.platforms import current_platform
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.worker_base import WorkerBase

from app.cli.preflight import preflight
from app.config import load_deployment
from app.cpu.draft_model.skipping import backfills
from app.cpu.patches import gemm, sampler
from app.engine.engine import Engine
from app.engine.frontend import stats
from app.errors import DraftgateError, UsageError
from app.patching.patch import Patch
from app.speculation.settings import HookSettings
from app.speculation.worker.worker import Worker
from drafters.releases import RELEASES
from testkit.tiny_model import write_tiny_model
from tests.engine.releases import on_v2, sources
from tests.support import ENVIRON, ROOT


@pytest.fixture(scope="module", autouse=True)
def _kernels_as_in_a_worker():
    current_platform.import_kernels()
    current_platform.register_triton_kernel_overrides()


def test_each_draft_token_gets_the_temperature_of_its_request():
    given = (torch.tensor([0.71, 0.33, 0.0]), torch.tensor([2, 2, 5], dtype=torch.int32), 5, 0, 1)
    expected = torch.tensor([0.71, 0.71, 1, 1, 1])
    torch.use_deterministic_algorithms(True)  # Memory that is never written then holds NaN.
    try:
        assert rejection_sampler.expand_batch_to_tokens(*given).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)
    assert sampler.expand_batch_to_tokens(*given).equal(expected)


def test_top_k_on_a_step_with_no_draft():
    request = SimpleNamespace(
        all_greedy=False, temperature=torch.ones(1), top_k=torch.tensor([5]), top_p=None
    )
    given = (torch.empty(0, 100), torch.tensor([0], dtype=torch.int32), request)
    with pytest.raises(RuntimeError, match="max"):
        rejection_sampler.apply_sampling_constraints(*given)
    assert sampler.apply_sampling_constraints(*given).shape == (0, 100)


@pytest.fixture
def dispatch(monkeypatch):
    monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", lambda layer, _: None)
    gemm.apply()
    return utils.dispatch_cpu_unquantized_gemm


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 4, 33])
def test_the_packed_gemm_is_right_to_the_last_place(dispatch, dtype, rows):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(576, 200, dtype=dtype), torch.randn(rows, 576, dtype=dtype)
    exact = x.double() @ layer.weight.double().T + layer.bias.double()
    dispatch(layer, remove_weight=True)
    assert layer.weight.numel() == 0
    product = layer.cpu_linear(x, layer.weight, layer.bias.detach())
    torch.testing.assert_close(product, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize(("dtype", "value"), [(torch.bfloat16, -1e5), (torch.float32, 0.1)])
def test_weights_that_float16_cannot_hold_are_left_to_vllm(dispatch, dtype, value):
    layer = torch.nn.Linear(8, 8, dtype=dtype).requires_grad_(False)
    layer.weight[3, 3] = value
    dispatch(layer, remove_weight=True)
    assert not hasattr(layer, "cpu_linear")


def lack(monkeypatch, names):
    monkeypatch.setattr(
        Patch, "obstacle", lambda p: f"{p.name} is gone" if p.name in names else None
    )


@pytest.fixture
def start(tmp_path, monkeypatch):
    """An engine that loads nothing, on a vLLM that lacks what the named patches need."""
    target = write_tiny_model(tmp_path / "tiny")

    def start(lacking, *flags, method="ngram"):
        lack(monkeypatch, lacking)
        words = [str(target), f"--spec-method={method}", *flags]
        deployment = preflight(load_deployment(words, {}))
        with contextlib.closing(Engine(deployment, listens=False)) as engine:
            return engine, HookSettings.of(engine._config).worker_patches

    return start


def test_a_speed_patch_that_is_left_out_is_not_reported_as_on(start, caplog):
    engine, patches = start([])
    assert (engine.baseline, "skip_drafter_v1" in patches) == ("k0_drafter_off", True)
    engine, patches = start(["skip_drafter_v1"])
    assert (engine.baseline, "skip_drafter_v1" in patches) == ("k0_drafter_running", False)
    assert "because skip_drafter_v1 is gone" in caplog.text


def test_nothing_relies_on_a_draft_model_being_skipped_if_it_is_not(start, tmp_path):
    def started(lacking):
        engine, patches = start(lacking, f"--spec-model={tmp_path / 'tiny'}", method="draft-model")
        return engine.baseline, backfills(engine._config), "quick_draft" in patches

    assert started([]) == ("k0_drafter_off", True, True)
    assert started(["skip_drafter_v1"]) == ("k0_drafter_running", False, False)


def test_the_api_process_imports_without_the_target_of_a_speed_patch(monkeypatch):
    monkeypatch.delattr("vllm.v1.spec_decode.dynamic.utils.build_dynamic_sd_schedule_lookup")
    fresh = importlib.util.module_from_spec(stats.__spec__)
    stats.__spec__.loader.exec_module(fresh)
    assert vars(fresh).keys() == vars(stats).keys()


def test_without_the_steering_patch_k_is_fixed_and_auto_is_refused(start, caplog):
    engine, _ = start(["steering"])
    assert (str(engine.drafter), engine.baseline) == ("ngram, K=4", "unmeasured")
    assert "K stays at 4, because steering is gone" in caplog.text
    with pytest.raises(UsageError, match="K cannot be auto here, because steering is gone"):
        start(["steering"], "--spec-tokens=auto")


@pytest.mark.parametrize("name", ["prompt_limit", "process_start", "cpu_sampler"])
def test_without_a_safety_patch_nothing_starts(start, name):
    with pytest.raises(DraftgateError, match=f"cannot serve safely, because {name} is gone"):
        start([name])


class TheirWorker(WorkerBase):
    def __init__(self, vllm_config, rank):
        self.rank = rank


def test_our_worker_extends_the_users_and_patches_only_a_vllm_that_has_the_targets(monkeypatch):
    applied, config = [], SimpleNamespace(additional_config={})
    HookSettings(f"{__name__}.TheirWorker", worker_patches=["cpu_sampler"]).store(config)
    monkeypatch.setattr(sampler, "apply", lambda: applied.append(1))
    worker = Worker(vllm_config=config, rank=3)
    assert (isinstance(worker, TheirWorker), worker.rank, applied) == (True, 3, [1])
    lack(monkeypatch, ["cpu_sampler"])
    with pytest.raises(RuntimeError, match="cpu_sampler is gone"):
        Worker(vllm_config=config, rank=3)


def test_a_report_travels_between_processes_on_the_newest_vllm():
    script = """
import pickle
from vllm.v1.outputs import ModelRunnerOutput
from app.speculation.lookup.messages import LookupReport
from app.speculation.messages import report_of, with_report
sent = with_report(ModelRunnerOutput(["a"], [[7]]), LookupReport(failure="KeyError"))
got = pickle.loads(pickle.dumps(sent))
print(got.req_ids, got.sampled_token_ids, report_of(got, LookupReport).failure)
"""
    environ = ENVIRON | on_v2(sources(f"{RELEASES[-1]}.0"))
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environ)
    assert printed.endswith(b"['a'] [[7]] KeyError\n")
