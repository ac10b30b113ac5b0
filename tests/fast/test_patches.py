"""The declared patches, against the source of each supported vLLM. No engine starts."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from app.cpu import patches as cpu
from app.engine import patches as frontend
from app.errors import DraftgateError
from app.patching.patch import usable
from app.patching.targets import Target
from app.speculation import patches as speculation
from drafters.releases import RELEASES, installed_version, nearest_release
from tests.engine.releases import sources
from tests.support import ROOT

PATCHES = frontend.PATCHES | speculation.PATCHES | cpu.PATCHES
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


def without_target(name):
    return replace(PATCHES[name], targets=[Target("vllm.logger", ["gone"])])


def test_a_safety_patch_that_cannot_apply_stops_the_start():
    with pytest.raises(DraftgateError, match=r"prompt_limit needs gone in vllm\.logger.*upgrade"):
        usable([without_target("prompt_limit")])


def test_a_speed_patch_that_cannot_apply_warns_and_is_left_out(caplog):
    assert usable([PATCHES["seeds"], without_target("cpu_gemm")]) == [PATCHES["seeds"]]
    assert "slower, because the patch cpu_gemm needs gone" in caplog.text


@pytest.mark.parametrize("code", [one.code for one in PATCHES.values() if one.code])
def test_the_code_that_a_worker_imports_by_name_exists(code):
    module, _, name = code.rpartition(".")
    assert Target(f"app.{module}", [name]).missing() == []


def test_the_manual_names_each_patch_and_no_other():
    page = (ROOT / "docs/patches.md").read_text()
    cells = re.findall(r"(?m)^\| (`[^|]+) \|", page)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(PATCHES)


def test_the_declarations_import_no_vllm():
    script = "import sys, tests.fast.test_patches; sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
