"""The registry of patches, against the source of each supported vLLM. No engine starts."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from app.errors import DraftgateError
from app.patching import registry
from app.patching.registry import PATCHES
from app.patching.targets import Target
from drafters.releases import RELEASES, installed_version, nearest_release
from tests.engine.releases import sources
from tests.support import ROOT

ENGINE = ROOT / "app/engine"
FOLDERS = {"API": "frontend", "core": "core", "worker": "worker"}
SOURCE = """\
from elsewhere import imported, other as renamed
if True:
    LIMIT: int = 1

class Runner:
    field: int

    def __init__(self):
        self.state, local = {}, 1

    async def step(self, batch, tokens, *, dummy=False):
        self.step(batch)
"""


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_every_patch_finds_its_targets(release):
    installed = release is nearest_release(installed_version())
    vllm = None if installed else sources(f"{release}.0") / "vllm"
    patches = [patch for patch in PATCHES.values() if patch.is_for(release)]
    assert {one.name: one.missing(release, vllm) for one in patches} == {
        one.name: [] for one in patches
    }


def test_a_patch_for_the_v1_runner_is_found_not_to_fit_a_release_without_one():
    vllm = sources(f"{RELEASES[-1]}.0") / "vllm"
    assert PATCHES["skip_drafter_v1"].missing(RELEASES[-1], vllm)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        *[(name, True) for name in ("imported", "renamed", "LIMIT", "Runner", "Runner.field")],
        *[(name, True) for name in ("Runner.state", "Runner.step(batch)", "Runner.step(*dummy)")],
        *[(name, False) for name in ("other", "step", "Runner.local", "Runner.stop")],
        *[(name, False) for name in ("Runner.step(tokens)", "Runner.step(batch *width)")],
    ],
)
def test_a_target_is_found_only_with_its_parameters_in_order(tmp_path, name, found):
    (tmp_path / "runner.py").write_text(SOURCE)
    missing = Target("vllm.runner", [name]).missing(tmp_path)
    assert missing == ([] if found else [f"{name} in vllm.runner"])


def test_a_missing_module_or_call_is_named(tmp_path):
    (tmp_path / "runner.py").write_text(SOURCE)
    assert Target("vllm.gone", ["Runner"]).missing(tmp_path) == ["vllm.gone"]
    target = Target("vllm.runner", texts=["self.step(", "self.stop("])
    assert target.missing(tmp_path) == ["'self.stop(' in vllm.runner"]


def test_a_safety_patch_that_cannot_apply_stops_the_start(without_target):
    without_target("log_redaction")
    with pytest.raises(DraftgateError, match=r"log_redaction needs gone in vllm\.logger.*upgrade"):
        registry.check_unconditional()


def test_a_speed_patch_that_cannot_apply_warns_and_is_left_out(without_target, caplog):
    without_target("cpu_gemm")
    assert registry.checked(["seeds", "cpu_gemm"]) == ["seeds"]
    assert "slower, because the patch cpu_gemm needs gone" in caplog.text


@pytest.fixture
def without_target(monkeypatch):
    def remove(name):
        patch = replace(PATCHES[name], targets=[Target("vllm.logger", ["gone"])])
        monkeypatch.setitem(PATCHES, name, patch)
        registry.obstacle.cache_clear()

    yield remove
    registry.obstacle.cache_clear()


def test_the_registry_and_the_modules_are_the_same_patches():
    declared = {
        ENGINE / f"{(one.module or f'patches.{FOLDERS[one.process]}.{name}').replace('.', '/')}.py"
        for name, one in PATCHES.items()
    }
    assert [path for path in declared if not path.exists()] == []
    assert set(ENGINE.glob("patches/*/[!_]*.py")) <= declared


def test_the_manual_lists_each_patch_as_it_is_declared():
    rows = re.findall(r"(?m)^\| `(\w+)` \| (\w+) \| (\w+) \| ([^|]+) \|", docs())
    expected = []
    for name, patch in PATCHES.items():
        fitting = [str(release) for release in RELEASES if patch.is_for(release)]
        releases = "all" if len(fitting) == len(RELEASES) else ", ".join(fitting)
        expected.append((name, patch.process, patch.kind, releases))
    assert rows == expected


def docs():
    return (ROOT / "docs/patches.md").read_text()


def test_the_registry_imports_no_vllm():
    script = "import sys; from app.engine.patches import registry; registry.check_unconditional(); "
    script += "sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
