import contextlib
import json
import shutil
import socket
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import uvicorn

from app.measure.launch.launcher import Launcher
from app.measure.verify.cases import VerifyOptions
from tests.checkpoints import write_checkpoints
from tests.fast.world import World


@dataclass
class Checked:
    code: int
    report: dict

    def said(self, level):
        return "\n".join(f["message"] for f in self.report["findings"] if f["level"] == level)


@pytest.fixture
def check(draftgate):
    def check(*argv):
        outcome = draftgate("check", "--vllm-version=0.36", *argv, "--json")
        assert outcome.out, outcome.err
        return Checked(outcome.code, json.loads(outcome.out))

    return check


@pytest.fixture
def serve():
    """Run an app to the test's end, and give its URL."""

    def serve(app):
        # After a stall on a loaded machine, uvicorn's default of 5 s would close a connection just
        # as the client uses it again.
        timeouts = {"timeout_keep_alive": 3600, "timeout_graceful_shutdown": 1}
        runner = uvicorn.Server(uvicorn.Config(app, log_config=None, **timeouts))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, runner, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def edited(checkpoints, tmp_path_factory):
    """A copy of a tiny checkpoint, with other values in its config."""

    def edited(name, **changes):
        folder = shutil.copytree(checkpoints / name, tmp_path_factory.mktemp("copy") / "model")
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return edited


@pytest.fixture
def prompt_counters(monkeypatch):
    """A toy's counters are never behind."""
    monkeypatch.setattr("app.measure.verify.collect._SOURCES_LAG_SECONDS", 0)


@pytest.fixture
def world(serve, monkeypatch, prompt_counters):
    world = World(serve)
    monkeypatch.setattr(Launcher, "serving", world.serving)
    monkeypatch.setattr("app.measure.tune.measure.run_load", world.run_load)
    clock = SimpleNamespace(monotonic=lambda: world.now)
    monkeypatch.setattr("app.measure.tune.schedule.time", clock)
    return world


@pytest.fixture
def few_samples(monkeypatch):
    """Sampling is slow. A test of a sampled fault or of a budget passes --samples=64."""
    monkeypatch.setattr(VerifyOptions, "samples", 16)


@pytest.fixture
def tune(draftgate, world, few_samples, checkpoints, write, tmp_path):
    """`draftgate tune` on made-up engines, with its results."""
    lines = [f"private {'x' * number}" for number in range(4)]
    workload, out = write("\n".join([*lines, "x" * 999]), "w.txt"), tmp_path / "out"

    def tune(*flags, candidates=("ngram", f"eagle3:{checkpoints / 'eagle3'}")):
        given = [f"--candidate={candidate}" for candidate in candidates]
        load = ["--concurrency=1,8", "--requests=2,8", "--max-tokens=12", f"--workload={workload}"]
        outcome = draftgate("tune", checkpoints / "qwen3", *given, *load, f"--out={out}", *flags)
        saved = out / "results.json"
        outcome.results = json.loads(saved.read_text()) if saved.exists() else None
        return outcome

    tune.out = out
    return tune
