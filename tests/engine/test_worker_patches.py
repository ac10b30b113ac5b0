"""Each fault is shown in the installed vLLM, beside its patch."""

import contextlib
import importlib.util
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers import utils
from vllm.platforms import current_platform
from vllm.v1.sample import rejection_sampler

from app.cli.preflight import preflight
from app.config import load_deployment
from app.cpu import controllers as cpu
from app.cpu.patches import cpu_gemm, cpu_sampler
from app.engine.engine import Engine
from app.engine.frontend import stats
from app.errors import DraftgateError, UsageError
from app.patching import registry
from app.speculation.worker import graph_widths, selection
from testkit.tiny_model import write_tiny_model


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
    assert cpu_sampler.expand_batch_to_tokens(*given).equal(expected)


def test_top_k_on_a_step_with_no_draft():
    request = SimpleNamespace(
        all_greedy=False, temperature=torch.ones(1), top_k=torch.tensor([5]), top_p=None
    )
    given = (torch.empty(0, 100), torch.tensor([0], dtype=torch.int32), request)
    with pytest.raises(RuntimeError, match="max"):
        rejection_sampler.apply_sampling_constraints(*given)
    assert cpu_sampler.apply_sampling_constraints(*given).shape == (0, 100)


@pytest.fixture
def dispatch(monkeypatch):
    monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", lambda layer, _: None)
    cpu_gemm.apply()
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


@pytest.fixture
def start(tmp_path, monkeypatch):
    """An engine that loads nothing, on a vLLM that lacks what the named patches need."""
    target = write_tiny_model(tmp_path / "tiny")

    def start(lacking, *flags, method="ngram"):
        monkeypatch.setattr(
            registry, "obstacle", lambda n: f"{n} is gone" if n in lacking else None
        )
        words = [str(target), f"--spec-method={method}", *flags]
        deployment = preflight(load_deployment(words, {}))
        with contextlib.closing(Engine(deployment, listens=False)) as engine:
            return engine, engine._config.parallel_config.worker_extension_cls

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
        return engine.baseline, cpu.controller_class(engine._config), "quick_draft" in patches

    assert started([]) == ("k0_drafter_off", cpu.SkippingController, True)
    assert started(["skip_drafter_v1"]) == ("k0_drafter_running", cpu.FilteringController, False)


@pytest.mark.parametrize("module", [graph_widths, stats], ids=lambda module: module.__name__)
def test_the_api_process_imports_without_the_target_of_a_speed_patch(monkeypatch, module):
    monkeypatch.delattr("vllm.v1.spec_decode.dynamic.utils.build_dynamic_sd_schedule_lookup")
    fresh = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(fresh)
    assert vars(fresh).keys() == vars(module).keys()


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


def test_a_worker_applies_a_patch_once_and_only_to_its_targets(monkeypatch):
    applied = []
    monkeypatch.setattr(cpu_sampler, "apply", lambda: applied.append(1))
    monkeypatch.setattr(registry, "obstacle", lambda name: "it is gone" * (name == "seeds"))
    selection._apply.cache_clear()
    for _ in range(2):
        assert getattr(selection, "cpu_sampler@") is selection.NoExtension
    assert applied == [1]
    with pytest.raises(RuntimeError, match="it is gone"):
        getattr(selection, "seeds@")
