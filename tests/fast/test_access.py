"""Who is served with no key: no stranger of a container, and nobody the series of a key."""

import json
import re
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Request
from starlette.testclient import TestClient

from app import asgi
from app.config import load_deployment
from app.config.deployment import Server
from app.config.keys import lacks_required_key
from app.errors import UsageError
from app.keys.access import Access
from app.keys.file import digest_of, read_key_file
from app.keys.metrics_key import MetricsKeyFile
from app.keys.ring import KeyRing
from app.metrics import Metrics
from app.server.admission import AdmissionQueue
from app.server.app import create_app
from tests.fast.test_app import Backend, connect
from tests.support import ROOT, Scrape, as_saved

(_ENV,) = re.findall(r"(?m)^ENV ((?:.*\\\n)*.*)", (ROOT / "Dockerfile.rocm").read_text())
IMAGE = dict(re.findall(r"(\w+)=(\S+)", _ENV))
KEY_VARIABLES = ("DRAFTGATE_API_KEY", "DRAFTGATE_API_KEY_FILE", "VLLM_API_KEY")


@pytest.fixture
def in_image(monkeypatch):
    for name in filter(lambda name: name.startswith("DRAFTGATE_"), IMAGE):
        monkeypatch.setenv(name, IMAGE[name])


def test_the_image_does_not_start_with_no_key(draftgate, in_image):
    outcome = draftgate("serve", "some/model")
    assert outcome.code == 2
    assert "DRAFTGATE_API_KEY" in outcome.err
    assert "--no-auth" in outcome.err


def test_check_warns_of_that_and_passes(check, checkpoints, in_image):
    checked = check(checkpoints / "qwen3")
    assert (checked.code, "--no-auth" in checked.said("warning")) == (0, True)
    assert "--no-auth" not in check(checkpoints / "qwen3", "--no-auth").said("warning")


@pytest.mark.parametrize(
    ("flags", "file", "environ", "refused"),
    [
        ("", "", {}, True),
        ("", "", {"DRAFTGATE_ADMIN_KEY": "a", "DRAFTGATE_METRICS_KEY_FILE": "m"}, True),
        ("", "no_auth: true", {"DRAFTGATE_NO_AUTH": "false"}, True),
        ("", "", {"DRAFTGATE_PUBLISHED_ON": "192.0.2.1"}, True),
        ("", "", {"DRAFTGATE_HOST": "::"}, True),
        ("--no-auth", "", {}, False),
        ("", "no-auth: yes", {}, False),
        ("", "server: {no_auth: true}", {}, False),
        ("", "", {"DRAFTGATE_NO_AUTH": "1"}, False),
        ("--api-key k", "", {}, False),
        ("", "api_key: k", {}, False),
        *(("", "", {name: "k"}, False) for name in KEY_VARIABLES),
        ("--host 0.0.0.0", "", {}, False),
        ("--uds gateway.sock", "", {}, False),
        ("", "", {"DRAFTGATE_HOST": "localhost"}, False),
        ("", "", {"DRAFTGATE_PUBLISHED_ON": "[::1]"}, False),
    ],
)
def test_a_container_needs_a_key_or_the_users_word(write, flags, file, environ, refused):
    argv, environ = ["--config", write(f"model: m\n{file}"), *flags.split()], IMAGE | environ
    assert lacks_required_key(load_deployment(argv, environ), environ) == refused


def test_outside_a_container_any_host_is_the_users_own():
    environ = {"DRAFTGATE_HOST": "0.0.0.0"}
    assert not lacks_required_key(load_deployment(["m"], environ), environ)


@pytest.mark.parametrize("name", KEY_VARIABLES)
def test_an_empty_key_variable_never_opens_the_gateway(name):
    with pytest.raises(UsageError, match=f"^{name}: the key is empty"):
        load_deployment(["m"], {name: ""})
    assert load_deployment(["m", "--api-key=k"], {name: ""}).engine_flags == ("--api-key=k",)
    assert load_deployment(["m", "--no-auth"], {name: ""}).server.no_auth


def test_the_image_reports_no_usage():
    assert IMAGE["VLLM_NO_USAGE_STATS"] == "1"


@pytest.fixture
def gateway(write, tmp_path):
    def gateway(**settings):
        ring, queue = KeyRing([], "admin"), AdmissionQueue(8)
        ring.load(read_key_file(write("client name=search", "keys")))
        queue.phase = "ready"
        metrics_key = MetricsKeyFile(tmp_path / "metrics-key")
        metrics_key.path.write_text("scraper\n")
        metrics, server = Metrics("m", "none", 0, 60), Server(**settings)
        metrics.count("search", "greedy", {"decode_steps": 7})
        app = create_app(
            Backend(), queue, metrics, server, Access(server, ring, "admin", metrics_key)
        )
        client = TestClient(app)
        client.get("/v1/share/1", headers={"x-api-key": "client"}).raise_for_status()
        return lambda path, key: client.get(path, headers={"Authorization": f"Bearer {key}"})

    return gateway


@pytest.mark.parametrize("key", ["", "wrong"])
def test_a_stranger_sees_the_gauges_and_nothing_of_any_key(gateway, key):
    text = gateway()("/metrics?by=key", key).text
    assert Scrape(text).value("draftgate_ready") == 1
    assert "search" not in text
    assert "key_name" not in text
    closed = gateway(close_metrics=True)
    assert closed("/metrics", key).status_code == 401
    assert Scrape(closed("/metrics", "client").text).value("draftgate_refusals_total", reason="key")


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("key", ["client", "admin", "scraper"])
def test_a_key_opens_the_series_of_the_keys(gateway, closed, key):
    seen = Scrape(gateway(close_metrics=closed)("/metrics?by=key", key).text)
    assert seen.value("draftgate_latest_by_group", group="search", counter="decode_steps") == 7
    assert seen.value("draftgate_key_requests_total", key_name="search", outcome="completed") == 1


def test_the_metrics_key_opens_nothing_else_and_no_auth_takes_no_key_away(gateway):
    get = gateway(no_auth=True)
    for path in ("/v1/share/1", "/admin/speculation", "/docs"):
        assert [get(path, key).status_code for key in ("scraper", "")] == [401, 401]


def test_the_metrics_key_follows_its_file(gateway, tmp_path):
    get, path = gateway(close_metrics=True), tmp_path / "metrics-key"
    for saved in as_saved("new\n").values():
        path.write_bytes(saved)
        assert [get("/metrics", key).status_code for key in ("new", "scraper")] == [200, 401]
    for spoil in (lambda: path.write_text("\n"), path.unlink):
        spoil()
        assert [get("/metrics", key).status_code for key in ("new", "")] == [401, 401]


def test_gateways_that_start_together_agree_on_one_random_metrics_key(tmp_path):
    def start(name):
        file = MetricsKeyFile(tmp_path / name)
        file.create()
        return file.read()

    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(start, ["key"] * 16))
    assert len(key) >= 40
    assert key != start("other")
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["key", "other"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("key", "", "is empty"),
        ("key", "s3cret\nb", "one line"),
        ("key", "sha256:abc", "hash"),
        ("no/key", None, "Cannot make"),
    ],
)
def test_a_wrong_metrics_key_refuses_the_start(draftgate, monkeypatch, tmp_path, name, text, words):
    if text is not None:
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("DRAFTGATE_METRICS_KEY_FILE", str(tmp_path / name))
    outcome = draftgate("serve", "some/model")
    assert (outcome.code, words in outcome.err, "s3cret" in outcome.err) == (2, True, False)


def test_status_reads_closed_metrics_with_the_metrics_key(serve, draftgate, monkeypatch, tmp_path):
    file = MetricsKeyFile(tmp_path / "key")
    file.create()
    parts = AdmissionQueue(8), Metrics("m", "none", 0, 60), Server(close_metrics=True)
    access = Access(parts[-1], KeyRing(["k"]), metrics_key=file)
    url = serve(create_app(Backend(log_requests=False), *parts, access))
    monkeypatch.setenv("DRAFTGATE_API_KEY", f"sha256:{digest_of('k').hex()}")
    assert draftgate("status", f"--url={url}").code == 1
    monkeypatch.setenv("DRAFTGATE_METRICS_KEY_FILE", str(file.path))
    assert json.loads(draftgate("status", f"--url={url}", "--json").out)["model"] == "m"


class Telling(Backend):
    def attach(self, app):
        @app.get("/v1/learns")
        @app.get("/admin/drafter")
        def learns(request: Request):
            return asgi.context_of(request.scope).key_learns


@pytest.mark.parametrize(
    ("bearer", "other", "learns"),
    [("open", "", True), ("shy", "", False), ("open", "shy", False), ("shy", "open", False)],
)
def test_either_key_of_a_request_keeps_it_out_of_learning(write, bearer, other, learns):
    ring = KeyRing([])
    ring.load(read_key_file(write("open\nshy learn=off")))
    headers = {"Authorization": f"Bearer {bearer}", "x-api-key": other}
    assert connect(Telling(), ring).get("/v1/learns", headers=headers).json() is learns


@pytest.mark.parametrize("keys", [[], ["client"]])
def test_only_the_admin_key_opens_the_drafters_route(keys):
    client = connect(Telling(), keys, "admin")
    answers = [
        client.get("/admin/drafter", headers={"x-api-key": key}) for key in ("", "client", "admin")
    ]
    assert [answer.status_code == 401 for answer in answers] == [True, True, False]
