"""The V2 runner's kernels for the lookup and for sampled drafts, without an engine."""

import json
import subprocess
import sys

import pytest

from tests.engine.releases import on_v2
from tests.support import ENVIRON, ROOT


def run(module, *arguments, **variables):
    environ = {name: value for name, value in ENVIRON.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_kernel_drafts_what_the_host_does():
    covered = run("app.speculation.lookup.kernels.selftest", "parity", "80", TRITON_INTERPRET="1")
    ways = [f"text {text} {way}" for text in range(3) for way in ("continues", "overrules")]
    events = ["skipped step", "prefill", "place reused", "ring wrapped", "placeholder"]
    assert {name for name, count in covered.items() if count} == {*ways, *events}


def test_a_drafts_top_k_and_top_p_keep_the_tokens_that_vllm_keeps():
    ours, theirs = run("tests.engine.truncation_check", TRITON_INTERPRET="1")
    assert ours == theirs
    assert [len(row) < 50 for row in ours] == [False, False, True, True, True, True, False]


@pytest.mark.parametrize("gpu", ["gfx942", "sm90"])
def test_the_kernels_compile(gpu):
    sizes = run("tests.engine.kernel_compilation", gpu, PYTHONPATH=on_v2()["PYTHONPATH"])
    assert sizes.keys() == {"index_requests", "share_answer", "merge_drafts"} | {
        "truncate_rows",
        "walk_rows",
    }
    assert all(sizes.values())
