"""What the real vLLM makes of `auto` before any weights load, and its real `AsyncScheduler`.

A CPU never schedules asynchronously, so a stand-in for the model answers here, one step late.
"""

import asyncio
import contextlib
import json
import os
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from app.cli.preflight import preflight
from app.config import load_deployment
from app.engine import engine as engine_module
from app.engine.engine import Engine
from app.errors import UsageError
from app.speculation import controller as controller_module
from app.speculation.cache_room import CacheRoom
from app.speculation.settings import LookupSettings, SampledDraftSettings
from tests.checkpoints import write_checkpoints


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def make(root):
    def make(*flags, admin=False, model=None):
        words = [str(model or root / "qwen3"), "--port=0", "--dtype=float32", *map(str, flags)]
        with contextlib.closing(Engine(preflight(load_deployment(words, {})), admin)) as engine:
            return engine

    return make


def scheduler_of(engine):
    return str(engine._config.scheduler_config.scheduler_cls).rpartition(".")[2]


@pytest.mark.parametrize(
    ("flags", "admin", "scheduler", "shown", "built_for"),
    [
        ([], False, "CpuScheduler", "K=auto (0 to 6)", 6),
        (["--max-spec-tokens=2"], False, "CpuScheduler", "K=auto (0 to 2)", 2),
        (["--spec-tokens=2"], False, "ReportingScheduler", "K=2", 2),
        (["--spec-tokens=2"], True, "CpuScheduler", "K=2", 2),
        (["--spec-tokens=2", "--max-spec-tokens=5"], True, "CpuScheduler", "K=2", 5),
        (["-dp", "2"], False, "CpuScheduler", "K=auto (0 to 6)", 6),
    ],
)
def test_k_is_steered_only_if_it_may_move(make, root, flags, admin, scheduler, shown, built_for):
    engine = make(f"--spec-model={root / 'eagle3'}", "--spec-lookup=off", *flags, admin=admin)
    speculative = engine._config.speculative_config
    assert scheduler_of(engine) == scheduler
    assert str(engine.drafter).endswith(shown)
    assert speculative.num_speculative_tokens == built_for
    declared = {row[2] for row in speculative.num_speculative_tokens_per_batch_size or ()}
    assert declared == (set() if scheduler == "ReportingScheduler" else set(range(built_for + 1)))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["-sc.num_speculative_tokens_per_batch_size", "[[1,8,2]]"], "already sets K"),
        (["--scheduler-cls=vllm.v1.core.sched.scheduler.Scheduler"], "--scheduler-cls"),
        (["-dp", "2", "--hf-overrides", "MOE"], "deadlock"),
    ],
)
def test_where_it_is_unsafe_auto_is_refused_and_the_default_is_fixed(make, caplog, flags, reason):
    experts = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 4}
    flags = [json.dumps(experts) if flag == "MOE" else flag for flag in flags]
    flags += ["-sc.method", "ngram", "--skip-check"]
    with pytest.raises(UsageError, match=f"--spec-tokens: K cannot be auto here.*{reason}"):
        make(*flags, "--spec-tokens=auto")
    engine = make(*flags, admin=True)
    assert scheduler_of(engine) == "ReportingScheduler"
    assert str(engine.drafter) == "ngram, K=4"
    assert "K stays at 4, because" in caplog.text


@pytest.mark.parametrize(("given", "used"), [(None, "7260"), ("9000", "9000"), ("300", "300")])
def test_vllm_ends_no_step_before_the_stall_timeout(make, monkeypatch, caplog, given, used):
    if given:
        monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", given)
    make("--stall-timeout=7200")
    assert os.environ["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] == used
    assert ("can end a step before --stall-timeout" in caplog.text) == (given == "300")


UP_TO_6 = list(range(7))


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], LookupSettings(False, 6, [*UP_TO_6, 15, 31], False)),
        (
            ["--spec-lookup=shared", "--max-lookup-tokens=9"],
            LookupSettings(True, 6, [*UP_TO_6, 9], True),
        ),
        (
            ["--spec-tokens=2", "--spec-lookup=request"],
            LookupSettings(False, 2, [0, 1, 2, 15, 31], True),
        ),
        (["--max-lookup-tokens=2"], LookupSettings(False, 6, UP_TO_6, False)),
        (["--max-model-len=40"], LookupSettings(False, 6, [*UP_TO_6, 10], False)),
        (
            ["--max-num-batched-tokens=16", "--max-num-seqs=16"],
            LookupSettings(False, 6, UP_TO_6, False),
        ),
        (["--spec-tokens=2"], None),
    ],
)
def test_vllm_is_built_for_the_lookups_widths(make, root, flags, settings):
    engine = make(f"--spec-model={root / 'eagle3'}", *flags)
    assert LookupSettings.of(engine._config) == settings
    assert ("lookup=" in str(engine.drafter)) == (settings is not None)
    if settings:
        speculative = engine._config.speculative_config
        assert scheduler_of(engine) == "CpuScheduler"
        assert engine.drafter.max_k == settings.max_k
        assert speculative.num_speculative_tokens == settings.widths[-1]
        table = speculative.num_speculative_tokens_per_batch_size
        assert sorted(row[2] for row in table) == settings.widths


def test_a_block_drafter_keeps_its_width_on_the_v1_runner(make, root):
    settings = LookupSettings.of(make(f"--spec-model={root / 'dflash'}")._config)
    assert settings.widths[-1] == settings.max_k


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["-sc.draft_sample_method", "probabilistic"], "probabilistic"),
        (["--scheduler-cls=vllm.v1.core.sched.scheduler.Scheduler"], "--scheduler-cls"),
    ],
)
def test_an_unsafe_lookup_is_refused_and_the_default_is_off(make, root, caplog, flags, reason):
    flags = [*flags, "-sc.method", "eagle3", "-sc.model", root / "eagle3", "--skip-check"]
    with pytest.raises(UsageError, match=f"--spec-lookup: The lookup cannot run here.*{reason}"):
        make(*flags, "--spec-lookup=request")
    with caplog.at_level("INFO"):
        assert LookupSettings.of(make(*flags)._config) is None
    assert caplog.text.count("The lookup is off, because") == 1


def test_the_admin_route_says_why_there_is_no_lookup(make):
    engine = make("--spec-method=ngram", "--spec-tokens=3")
    lookup = asyncio.run(engine.speculation.describe())["lookup"]
    assert (lookup["mode"], lookup["active"]) == ("off", False)
    assert "a fixed K" in lookup["reason"]
    assert lookup["drafted"] == {"model": 0, "lookup": 0, "prediction": 0}


@pytest.mark.parametrize(
    ("flags", "sampled"),
    [
        ([], True),
        (["-sc.num_speculative_tokens", "2"], True),
        (["-sc.draft_sample_method", "greedy"], False),
        (["-sc.draft_sample_method", "probabilistic"], False),
        (["-sc.use_local_argmax_reduction", "true"], False),
    ],
)
def test_drafts_are_sampled_unless_the_deployment_says_how(make, root, flags, sampled):
    engine = make("-sc.method", "eagle3", "-sc.model", root / "eagle3", *flags)
    assert (SampledDraftSettings.of(engine._config) is not None) == sampled


def test_a_lookup_without_a_drafter_is_refused(make):
    with pytest.raises(UsageError, match=r"--spec-lookup: .*--spec-method ngram"):
        make("--spec-lookup=request", "--skip-check")


class Accelerator:
    """Runs the steps in order. A step costs 10 ms, 0.4 ms a token, and 0.3 ms for each pass."""

    def __init__(self, scheduler):
        self.scheduler, self.now = scheduler, 0.0
        self.random, self.queue, self.asked = random.Random(0), deque(), None
        self.generated = {}

    def add(self, count, length):
        parameters = SamplingParams(max_tokens=length, ignore_eos=True)
        for number in range(len(self.generated), len(self.generated) + count):
            self.generated[str(number)] = 0
            self.scheduler.add_request(Request(str(number), [5] * 8, parameters, None))

    def run(self):
        """As `step_with_batch_queue` does. Gives the K of each step."""
        drafted = []
        while self.scheduler.has_requests() or self.queue:
            while len(self.queue) < 2 and self.scheduler.has_requests():
                self.queue.append(self.scheduler.schedule())
                self.assert_the_drafter_has_its_slots(self.queue[-1])
            step = self.queue.popleft()
            for outputs in self.scheduler.update_from_output(step, self.execute(step)).values():
                for output in outputs.outputs:
                    self.generated[output.request_id] += len(output.new_token_ids)
            if step.num_scheduled_tokens:
                drafted.append(step.num_spec_tokens_to_schedule)
        return drafted

    def assert_the_drafter_has_its_slots(self, step):
        for req_id in step.num_scheduled_tokens:
            (blocks,) = self.scheduler.kv_cache_manager.get_block_ids(req_id)
            end = self.scheduler.requests[req_id].num_computed_tokens
            assert 16 * len(blocks) >= min(128, end + step.num_spec_tokens_to_schedule)

    def execute(self, step):
        req_ids, sampled = list(step.num_scheduled_tokens), []
        for req_id in req_ids:
            width, accepted = len(step.scheduled_spec_decode_tokens.get(req_id, ())), 0
            assert width <= (self.asked or 0)  # The model has no other drafts to put in.
            while accepted < width and self.random.random() < 0.7:
                accepted += 1
            sampled.append([7] * (accepted + 1))
        if req_ids:
            drafted, self.asked = self.asked or 0, step.num_spec_tokens_to_schedule
            # The V2 runner gives a step's output before it drafts, so that time is the next step's.
            seconds = 0.01 + 0.0004 * step.total_num_scheduled_tokens + 0.0003 * drafted
            self.now += seconds * self.random.gauss(1, 0.05)
        rows = {req_id: row for row, req_id in enumerate(req_ids)}
        return ModelRunnerOutput(req_ids=req_ids, req_id_to_index=rows, sampled_token_ids=sampled)


@pytest.fixture
def accelerator(make, root, monkeypatch):
    def as_on_a_gpu(args, create=engine_module._create_config):
        config = create(args)
        config.scheduler_config.async_scheduling = True
        return config

    def accelerator(blocks=4096):
        flags = ["--no-enable-prefix-caching", "--max-model-len=128", "--max-num-seqs=256"]
        config = make(f"--spec-model={root / 'eagle3'}", *flags, "--spec-lookup=off")._config
        config.cache_config.num_gpu_blocks = blocks
        layer = FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32)
        scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], layer)]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=16,
        )
        assert isinstance(scheduler, AsyncScheduler)
        model = Accelerator(scheduler)
        clock = SimpleNamespace(perf_counter=lambda: model.now)
        monkeypatch.setattr(controller_module, "time", clock)
        return model

    monkeypatch.setattr(engine_module, "_create_config", as_on_a_gpu)
    return accelerator


@pytest.mark.parametrize("k", [0, 3, 6])
def test_no_draft_preempts_a_request_that_fits_the_cache_without_it(accelerator, k, monkeypatch):
    def preemptions():
        model = accelerator(blocks=1 + 2 * 24)  # vLLM keeps one block for itself.
        model.scheduler.pin(k)
        model.add(24, 24)
        requests, drafted = list(model.scheduler.requests.values()), model.run()
        assert set(model.generated.values()) == {24}
        assert (max(drafted), model.scheduler.counters()["errors"]) == (k, 0)
        return sum(request.num_preemptions for request in requests)

    assert preemptions() == 0
    monkeypatch.setattr(CacheRoom, "fit", lambda *_: 6)
    assert preemptions() > 0


def test_auto_follows_the_load_under_asynchronous_scheduling(accelerator):
    model = accelerator()
    scheduler = model.scheduler
    scheduler.pin(None)

    def commonest_k(concurrency, waves):
        drafted = []
        for _ in range(waves):
            model.add(concurrency, 100)
            drafted += model.run()
            model.now += 60  # An idle minute is no step.
        return max(set(drafted), key=drafted.count)

    assert commonest_k(1, 8) >= 4
    assert commonest_k(256, 2) == 0
    assert commonest_k(1, 2) >= 4
    assert set(model.generated.values()) == {100}
    assert scheduler.counters()["errors"] == 0
    report = scheduler.describe()
    learnt = {(row["batch_size"], row["num_speculative_tokens"]): row for row in report["table"]}
    assert learnt[256, 0]["step_ms"] == pytest.approx(10 + 0.4 * 256, rel=0.1)
    assert learnt[1, 5]["step_ms"] == pytest.approx(10 + 0.4 * 6 + 0.3 * 5, rel=0.1)
    assert report["acceptance_by_position"][0] == pytest.approx(0.7, abs=0.1)
