"""Reading a checkpoint from a folder, or from a stand-in for the hub."""

import hashlib
import http.server
import json
import re
import subprocess
import sys
import threading

import pytest

from tests.support import DRAFTGATE, ENVIRON, ROOT, as_saved

COMMIT = "1" * 40


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is cut short, after 0 bytes"),
        (b'{"hidden_size": 128, "model_ty', "is cut short"),
        (b'{"text_config": {"hidden_size": 128}', "is cut short"),
        (b'{\n"hidden_size": 128,\n}', "not valid JSON, at line 3"),
        (b"[1]", "not a JSON object"),
        (b"\xff\xfe\xfd", "not JSON text"),
        (b'{"hidden_size": "wide"}', "gives hidden_size as 'wide'"),
        (None, "has no config.json"),
    ],
)
def test_a_broken_config_gets_its_own_message(check, tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    checked = check(tmp_path)
    assert checked.code == 1
    assert message in checked.said("error")


@pytest.mark.parametrize("way", as_saved(""))
def test_a_config_reads_the_same_however_it_was_saved(check, checkpoints, edited, way):
    config = edited("eagle3") / "config.json"
    config.write_bytes(as_saved(json.dumps(json.loads(config.read_text()), indent=1))[way])
    checked = check(checkpoints / "qwen3", "--spec-model", config.parent)
    assert (checked.report["verdict"], checked.report["method"]) == ("fits", "eagle3")
    assert ("byte-order mark" in checked.said("warning")) == (way in ("bom", "utf-16"))


def test_a_download_that_stopped_is_an_error(check, checkpoints, edited):
    weights = edited("eagle3") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    checked = check(checkpoints / "qwen3", "--spec-model", weights.parent)
    assert "shorter than its header says" in checked.said("error")


def test_what_cannot_be_read_is_not_refused(check, tmp_path):
    (tmp_path / "params.json").write_text("{}")
    for model in (tmp_path, "s3://bucket/model", "model.gguf"):
        checked = check(model)
        assert (checked.code, checked.report["verdict"]) == (0, "not checked")
    assert "does not exist" in check(tmp_path / "missing").said("error")


def test_for_a_named_release_it_imports_no_vllm_and_runs_no_code(checkpoints, edited, tmp_path):
    drafter = edited("dflash", auto_map={"AutoConfig": "own.Config"})
    (drafter / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    argv = ["check", checkpoints / "qwen3", "--spec-model", drafter, "--trust-remote-code"]
    argv.append("--vllm-version=0.35")
    command = [sys.executable, "-X", "importtime", DRAFTGATE, *argv]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "auto, from 0 to 3. The drafter takes 1 to 3." in result.stdout
    assert not imported & {"vllm", "torch", "transformers", "huggingface_hub"}
    assert not (tmp_path / "ran").exists()


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the tiny checkpoints as `open/NAME` and `gated/NAME`, at the revisions main and v2."""

    def do_GET(self):
        path, api = self.path.partition("?")[0], self.path.startswith("/api/")
        if asked := re.search(r"/status/(\d+)", path):
            return self.refuse(int(asked[1]))
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        kind, revision, *file = rest or ["revision", "main"]
        folder = self.server.root / name
        if not folder.is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if owner == "gated" and self.headers.get("Authorization") != "Bearer hf_key":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if revision not in ("main", "v2", COMMIT):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":  # As a mirror's may, its index names a commit that it lacks.
            index = {"id": name, "sha": COMMIT if revision == COMMIT else "f" * 40}
            index["siblings"] = [{"rfilename": p.name} for p in folder.iterdir()]
            return self.answer(200, json.dumps(index).encode())
        if api:
            files = [
                {"type": "file", "path": p.name, "size": 1, "oid": ""} for p in folder.iterdir()
            ]
            return self.answer(200, json.dumps(files).encode())
        if not folder.joinpath(*file).exists():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        data = folder.joinpath(*file).read_bytes()
        tag = {"ETag": hashlib.sha1(data).hexdigest()}
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self.answer(206, data[first : last + 1], tag)
        self.server.downloads.append(f"{revision}/{file[-1]}")
        return self.answer(200, data, tag)

    do_HEAD = do_GET

    def refuse(self, status):
        """The hub's client tells a bad token from a private repository by these words."""
        words = {"X-Error-Message": "Invalid credentials in Authorization header"}
        self.answer(status, b"", words if status == 401 else {})

    def answer(self, status, body, headers=None):
        self.send_response(status)
        common = {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        for name, value in (common | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoints, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.downloads = checkpoints, []
        environ = {k: v for k, v in ENVIRON.items() if not k.startswith("HF_")}
        environ |= {"HF_HOME": str(tmp_path), "no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"

        def check(*argv, **variables):
            command = [DRAFTGATE, "check", "--vllm-version=0.35", *argv]
            result = subprocess.run(
                command, env=environ | variables, capture_output=True, text=True
            )
            assert "Traceback" not in result.stderr
            return result.returncode, result.stdout

        server.check, server.environ = check, environ
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_hub_is_read_at_the_revision_and_no_weights_are_downloaded(hub):
    pair = ["open/qwen3", "--revision=v2", "--spec-model=open/dflash"]
    code, text = hub.check(*pair)
    assert (code, "from the headers" in text) == (0, True)
    assert "v2/config.json" in hub.downloads
    assert not [name for name in hub.downloads if "safetensors" in name]

    hub.downloads.clear()
    code, text = hub.check(*pair, HF_HUB_OFFLINE="1")
    assert (code, "from the config" in text, hub.downloads) == (0, True, [])
    assert "HF_HUB_OFFLINE is set" in hub.check("open/mimo", HF_HUB_OFFLINE="1")[1]


def test_each_refusal_of_the_hub_gets_its_own_message(hub):
    for argv, code, message in [
        (["open/nothing"], 1, "no folder or Hugging Face repository called open/nothing"),
        (["open/qwen3", "--revision=v9"], 1, "has no revision 'v9'"),
        (["gated/qwen3"], 0, "is gated"),
        (["gated/qwen3", "--hf-token", "hf_key"], 0, "512 tokens"),
    ]:
        outcome = hub.check(*argv)
        assert (outcome[0], message in outcome[1]) == (code, True), outcome
    assert "512 tokens" in hub.check("gated/mimo", HF_TOKEN="hf_key")[1]


def test_an_unreachable_hub_is_not_checked(hub):
    hub.shutdown()
    hub.server_close()
    code, text = hub.check("open/qwen3")
    assert (code, "Cannot reach open/qwen3" in text) == (0, True)


def test_a_download_takes_the_commit_of_the_files_and_not_that_of_the_index(hub):
    code = "from scripts.models import *; download(name := 'open/qwen3'); "
    code += "print(local_copy(name).name, hub_confirms(name))"
    said = subprocess.check_output([sys.executable, "-c", code], env=hub.environ, cwd=ROOT)
    assert said.decode().split() == [COMMIT, "False"]
    assert f"{COMMIT}/model.safetensors" in hub.downloads


# Each of the other ways to the hub. The client's waits between its attempts are left out.
FETCH = """
import sys, time
from app.errors import DraftgateError
from app.workloads import hub
from scripts import models

time.sleep = lambda _: None
hub.DATA_SETS["gsm8k"] = (sys.argv[1], "test.jsonl")
for fetch in (models.weight_bytes, models.download, lambda _: hub.download("gsm8k")):
    try:
        fetch(sys.argv[1])
    except DraftgateError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("status", "cause", "cure"),
    [
        (401, "does not accept the token", "a valid one"),
        (403, "denies access", "a token that may read it"),
        (404, "does not have", "Check the name"),
        (429, "limits the rate", "Wait a few minutes"),
        (503, "a fault of its own", "Try again later"),
        (451, "refused the request", "Check HF_ENDPOINT"),
    ],
)
def test_an_answer_of_the_hub_is_not_called_a_network_fault(hub, status, cause, cure):
    code, checked = hub.check(f"status/{status}")
    assert code == 0
    command = [sys.executable, "-c", FETCH, f"status/{status}"]
    fetched = subprocess.check_output(command, env=hub.environ, cwd=ROOT, text=True).splitlines()
    assert len(fetched) == 3
    for text in (" ".join(checked.split()), *fetched):
        assert re.search(f"{cause}.*HTTP {status}.*{cure}", text), text
        assert "network" not in text
