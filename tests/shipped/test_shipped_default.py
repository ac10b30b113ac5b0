"""The settings of deploy/rocm.yaml with real weights and the real policy, as a GPU runs them.

That is the image's vLLM on the V2 runner, scheduled asynchronously. Its kernels run in Triton's
interpreter. The target is SmolLM2-135M, with the EAGLE-3 head in HEAD or one that is trained first.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from app.workloads import read_workload
from scripts import models
from testkit.h100.install import IMAGE_VERSION
from tests.engine.gateway import ADMIN_KEY, TARGET, serving
from tests.engine.lookups import ACCEPTED, DRAFTED, SOURCES
from tests.engine.releases import AS_ON_GPU, on_v2, sources
from tests.support import DRAFTGATE, ENVIRON, ROOT

pytestmark = pytest.mark.timeout(3600)

# Tokens that SmolLM2 does not use take the names that the shipped parsers look for.
MARKERS = {"<filename>": "<think>", "<gh_stars>": "</think>"}
MARKERS |= {"<jupyter_code>": "<tool_call>", "<jupyter_output>": "</tool_call>"}
# float32, because in bfloat16 the width of a step can tip a near tie between two tokens.
ON_A_CPU = ["--dtype=float32", "--kv-cache-memory-bytes=1G", "--max-num-seqs=4"]


@pytest.fixture
def target(tmp_path):
    models.download(TARGET)
    folder = shutil.copytree(models.local_copy(TARGET), tmp_path / "target")
    for file in folder.glob("*.json"):
        text = file.read_text()
        for unused, marker in MARKERS.items():
            text = text.replace(f'"{unused}"', f'"{marker}"')
        file.write_text(text)
    return folder


@pytest.fixture
def head(target, tmp_path):
    if given := os.environ.get("HEAD"):
        return Path(given).absolute()
    train = [DRAFTGATE, "train", target, *ON_A_CPU, "--workload=chat", "--budget=10m", "--no-tune"]
    subprocess.run([*train, f"--out={tmp_path / 'trained'}"], env=ENVIRON, check=True)
    return tmp_path / "trained/drafter"


def answers(gateway, requests):
    """The first half one at a time, and the others together."""

    def ask(request):
        body = {"temperature": 0, "max_tokens": 96, "return_token_ids": True, **request}
        answer = gateway.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return answer["choices"][0]["token_ids"]

    half = len(requests) // 2
    with ThreadPoolExecutor(half) as clients:
        return [*map(ask, requests[:half]), *clients.map(ask, requests[half:])]


def test_the_tokens_are_those_with_no_drafter_and_every_source_has_drafts_accepted(
    target, head, tmp_path
):
    requests = []
    for chat, edit in zip(read_workload("chat")[:4], read_workload("code-edit"), strict=False):
        old_code = {"type": "content", "content": edit.text[edit.text.index("```") :]}
        requests += [
            {"messages": chat.messages},
            {"messages": edit.messages, "prediction": old_code},
        ]
    command = [DRAFTGATE, "serve", target, f"--config={ROOT}/deploy/rocm.yaml", "--port={port}"]
    command += [*ON_A_CPU, "--async-scheduling"]
    variables = on_v2(sources(IMAGE_VERSION), AS_ON_GPU) | {"DRAFTGATE_ADMIN_KEY": ADMIN_KEY}

    with serving([*command, "--spec-method=none"], tmp_path, **variables) as gateway:
        expected = answers(gateway, requests)
    drafter = ["--spec-method=eagle3", f"--spec-model={head}"]
    with serving([*command, *drafter], tmp_path, **variables) as gateway:
        assert answers(gateway, requests) == expected
        report, seen = gateway.pin("auto"), gateway.scrape()
        assert gateway.http.get("/version").json()["version"].startswith(IMAGE_VERSION)
        assert "SteeredAsyncScheduler" in gateway.log

    print(f"{sum(map(len, expected))} tokens. Steps by K: {seen.values('draftgate_steps_total')}")
    assert [engine["mode"] for engine in report["engines"]] == ["auto"]
    assert seen.value("draftgate_start_fallback") == report["lookup"]["errors"] == 0
    for source in SOURCES:
        accepted, drafted = (seen.value(name, source=source) for name in (ACCEPTED, DRAFTED))
        print(f"{source}: {accepted:g} of {drafted:g} draft tokens accepted")
        assert 0 < accepted < drafted
