"""The V2 runner's lookup kernels and their report, without an engine."""

import json
import subprocess
import sys

import pytest

from drafters.releases import RELEASES
from tests.engine.releases import on_v2, sources
from tests.support import ENVIRON, ROOT


def run(module, *arguments, **variables):
    environ = {name: value for name, value in ENVIRON.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_kernel_drafts_what_the_host_does():
    covered = run("app.speculation.lookup.kernels.selftest", "parity", "80", TRITON_INTERPRET="1")
    ways = [f"text {text} {way}" for text in range(3) for way in ("continues", "overrules")]
    events = ["skipped step", "prefill", "place reused", "ring wrapped", "placeholder"]
    assert {name for name, count in covered.items() if count} == {*ways, *events}


@pytest.mark.parametrize("gpu", ["gfx942", "sm90"])
def test_the_kernels_compile(gpu):
    sizes = run("tests.engine.kernel_compilation", gpu)
    assert sizes.keys() == {"index_requests", "share_answer", "merge_drafts"}
    assert all(sizes.values())


def test_a_report_travels_between_processes_on_the_newest_vllm():
    script = """
import pickle
from vllm.v1.outputs import ModelRunnerOutput
from app.speculation import messages, output
from app.speculation.lookup.report import LookupReport
report = LookupReport(failure="KeyError")
sent = output.with_report(ModelRunnerOutput(["a"], [[7]]), report)
got = pickle.loads(pickle.dumps(sent))
print(got.req_ids, got.sampled_token_ids, getattr(got, messages.REPORT).failure)
"""
    environ = ENVIRON | on_v2(sources(f"{RELEASES[-1]}.0"))
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environ)
    assert printed.endswith(b"['a'] [[7]] KeyError\n")
