"""Each test here needs an engine of its own."""

import json
import re
import signal
import sys

import psutil

from tests.engine.gateway import TARGET, eventually, serving
from tests.engine.installing import OFFLINE, environment_with_vllm, pip_install, repository, run
from tests.support import DRAFTGATE, ROOT

SMALL = ["--port={port}", "--max-num-seqs=4"]


def children(gateway):
    return psutil.Process(gateway.process.pid).children(recursive=True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_make_run_prints_a_curl_line_that_works(tmp_path):
    command = ["make", "-C", ROOT, "run", f"MODEL={TARGET}", f"ARGS={' '.join(SMALL)}"]
    with serving(command, tmp_path) as gateway:
        assert f"ready at {gateway.url}\n" in gateway.log
        assert "Drafter: ngram, K=4" in gateway.log
        answer = json.loads(run("sh", "-c", re.search("Try: +(curl .*)", gateway.log)[1]))
    assert "def reverse" in answer["choices"][0]["message"]["content"]


def test_the_wheel_serves_and_sigterm_lets_a_stream_finish(tmp_path, tiny_model):
    source = repository(tmp_path / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *OFFLINE, source, cwd=tmp_path)
    environment = environment_with_vllm(tmp_path / "venv")
    assert pip_install(environment, *tmp_path.glob("*.whl")) == ["draftgate"]
    requires = run(environment / "bin/python", "-m", "pip", "show", "draftgate")
    assert not re.search("^Requires:.*(vllm|torch)", requires, re.MULTILINE)

    command = environment / "bin/draftgate"
    with serving(
        [command, "serve", tiny_model, *SMALL, "--shutdown-timeout=99"], tmp_path
    ) as gateway:
        flags = ["--url", gateway.url, "--workload=chat", "--max-tokens=4"]
        assert "0 of 24" in run(command, "bench", *flags, cwd=tmp_path)
        started = children(gateway)
        request = {"model": gateway.model, "prompt": "a", "max_tokens": 500, "temperature": 0}
        stream = gateway.openai.completions.create(**request, stream=True)
        next(stream)
        gateway.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert gateway.process.wait(120) == 0
        eventually(lambda: all(map(has_ended, started)))
        assert "Traceback" not in gateway.log


def test_the_gateway_exits_1_when_its_engine_dies(tmp_path, tiny_model):
    with serving([DRAFTGATE, "serve", tiny_model, *SMALL], tmp_path) as gateway:
        (core,) = (
            child for child in children(gateway) if "EngineCore" in " ".join(child.cmdline())
        )
        core.kill()
        assert gateway.process.wait(120) == 1
        assert "draftgate serve: The engine died." in gateway.log
