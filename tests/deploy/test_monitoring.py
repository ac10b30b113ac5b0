"""A real Prometheus, with the shipped files, scrapes two real gateways.

One has two engines, and the other splits its model over two workers and closes its metrics.
"""

import contextlib
import json
import math
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from scripts import dashboard
from testkit.process import started
from tests.deploy.tools import BIN
from tests.engine.gateway import (
    KEY,
    assert_gauges_agree_with_vllm,
    eventually,
    starting,
    wait_until,
)
from tests.support import DRAFTGATE, ENVIRON, ROOT

PANELS = [one for one in json.loads(dashboard.PATH.read_text())["panels"] if one["type"] != "row"]
QUERIES = {panel["title"]: [target["expr"] for target in panel["targets"]] for panel in PANELS}
# The prompts are long enough to share a block of the prefix cache.
PROMPTS = [f"{'The same beginning. ' * 8}{n}{'abc' * n}" for n in range(1, 9)]


class Prometheus:
    def __init__(self, url):
        self.url = url
        self.after_load = None

    def get(self, route, **params):
        return httpx.get(f"{self.url}/api/v1/{route}", params=params).raise_for_status().json()

    def values(self, query, at=None, **variables):
        """Run a query, with its variables filled in as Grafana would."""
        variables = {"model": ".*", "method": ".*", "instance": ".*"} | variables
        query = re.sub(r"\$(\w+)", lambda m: variables.get(m[1], "5m"), query)
        result = self.get("query", query=query, time=at or time.time())["data"]["result"]
        return [float(one["value"][1]) for one in result]


@pytest.fixture(scope="module")
def etc(tmp_path_factory):
    """Prometheus' folder, with an empty one in the place of the volume for the metrics key."""
    folder = shutil.copytree(ROOT / "deploy/prometheus", tmp_path_factory.mktemp("p") / "etc")
    (folder / "metrics-key").mkdir()
    return folder


@pytest.fixture(scope="module")
def gateways(tmp_path_factory, tiny_model, etc):
    ngram = {"method": "ngram", "max_speculative_tokens": 3}
    ngram |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    files = {
        "ngram": {"drafter": ngram, "engine": {"data_parallel_size": 2}},
        "draft-model": {
            "drafter": {"model": str(tiny_model), "num_speculative_tokens": 2},
            "engine": {"tensor_parallel_size": 2},
            "server": {"close_metrics": True},
        },
    }
    variables = {"DRAFTGATE_METRICS_WINDOW": "3600"}
    variables["DRAFTGATE_METRICS_KEY_FILE"] = str(etc / "metrics-key/key")
    with contextlib.ExitStack() as stack:
        gateways = {}
        for method, file in files.items():
            folder = tmp_path_factory.mktemp(method)
            (folder / "file.yaml").write_text(json.dumps({"version": 1, **file}))
            command = [DRAFTGATE, "serve", tiny_model, "--config=file.yaml", "--port={port}"]
            (folder / "keys").write_text(f"{KEY} name=search")
            command += ["--served-model-name=tiny", "--api-key-file=keys"]
            command += ["--kv-cache-memory-bytes=64M"]
            gateways[method] = stack.enter_context(starting(command, folder, **variables))
        for gateway in gateways.values():
            gateway.server.wait_for("/ready")
        yield gateways


def load(gateway):
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        list(clients.map(lambda prompt: gateway.tokens(prompt, 48), PROMPTS))
    assert httpx.get(f"{gateway.url}/v1/models").status_code == 401


@pytest.fixture(scope="module")
def prometheus(etc, gateways):
    targets = [gateway.url.removeprefix("http://") for gateway in gateways.values()]
    (etc / "targets.yml").write_text(json.dumps([{"targets": targets}]))
    command = [BIN / "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += ["--web.listen-address=127.0.0.1:{port}"]
    with started(command, etc / "log", ENVIRON, etc) as server:
        server.wait_for("/-/ready")
        prometheus = Prometheus(server.url)

        def both_have_grown():
            for gateway in gateways.values():
                load(gateway)
            growth = prometheus.values('increase(draftgate_requests_total{status="401"}[5m]) > 2')
            return len(growth) == len(gateways)

        def speed_up_is_known():
            load(gateways["ngram"])
            return prometheus.values("increase(draftgate_estimated_seconds_total[5m]) > 0")

        eventually(both_have_grown)
        wait_until(speed_up_is_known)  # If it never is, only the tests that read it fail.
        tokens = sum(one.total("draftgate_decode_tokens_total") for one in gateways.values())
        eventually(lambda: prometheus.values("sum(draftgate_decode_tokens_total)") == [tokens])
        prometheus.after_load = time.time()
        yield prometheus


@pytest.mark.parametrize("title", QUERIES)
def test_each_query_of_a_panel_returns_data_and_follows_the_variables(prometheus, gateways, title):
    # N-gram has no weights, and so no checkpoint.
    method = "draft-model" if title == "Replicas, by checkpoint" else "ngram"
    instance = gateways[method].url.removeprefix("http://")
    for query in QUERIES[title]:
        for chosen in ({}, {"model": "tiny", "method": method, "instance": instance}):
            values = prometheus.values(query, prometheus.after_load, **chosen)
            assert values
            if "learning_acceptance_length" in query:  # Neither gateway learns, so none scores.
                assert all(map(math.isnan, values))
            elif title == "GPU-hours saved":  # A loss is negative.
                assert all(abs(value) < 1 for value in values)
            else:
                assert all(0 <= value < math.inf for value in values)
        for variable in ("model", "method", "instance"):
            others = prometheus.values(query, prometheus.after_load, **{variable: "another"})
            assert others == ([0] if title == "Ready replicas" else [])


def test_the_dashboard_adds_the_replicas_up(prometheus):
    def panel(title, method=".*"):
        (value,) = prometheus.values(QUERIES[title][0], prometheus.after_load, method=method)
        return value

    methods = ("ngram", "draft-model")
    speeds = [panel("Throughput", method) for method in methods]
    assert min(speeds) > 0
    assert panel("Throughput") == pytest.approx(sum(speeds))
    steps = sum(panel("Throughput", m) / panel("Tokens per step", m) for m in methods)
    assert panel("Tokens per step") == pytest.approx(sum(speeds) / steps)
    assert panel("Acceptance rate", "ngram") < panel("Acceptance rate") < 1
    assert (panel("K", "draft-model"), panel("Ready replicas")) == (2, 2)
    assert panel("Replicas on auto") == 1
    assert (panel("Replicas, by learning state"), panel("Replicas, by checkpoint")) == (2, 1)
    assert 1 < panel("Acceptance length", "draft-model") <= 3
    shares = prometheus.values(QUERIES["Steps at each K"][0], prometheus.after_load)
    assert (len(shares), sum(shares)) == (4, pytest.approx(1))


def test_a_keys_drafts_are_those_of_the_engines_that_served_it(prometheus, gateways):
    for gateway in gateways.values():
        for kind in ("verified", "accepted"):
            own = gateway.total(f"draftgate_key_{kind}_tokens_total", key_name="search")
            assert own == gateway.total(f"draftgate_{kind}_tokens_total") > 0


def test_prometheus_sees_the_names_of_keys_and_a_stranger_does_not(prometheus, gateways):
    assert len(prometheus.values('draftgate_key_output_tokens_total{key_name="search"} > 0')) == 2
    opened, closed = (httpx.get(f"{gateway.url}/metrics") for gateway in gateways.values())
    assert "draftgate_ready" in opened.text
    assert "search" not in opened.text
    assert closed.status_code == 401


def test_the_gauges_of_two_engines_add_up(prometheus, gateways):
    seen = gateways["ngram"].scrape()
    drafted, accepted, steps = (
        seen.values(f"vllm:{name}")
        for name in (
            "spec_decode_num_draft_tokens_total",
            "spec_decode_num_accepted_tokens_total",
            "inter_token_latency_seconds_count",
        )
    )
    assert len(accepted) == 2
    assert min(accepted) > 0
    tokens = sum(seen.values("vllm:generation_tokens_total"))
    tokens -= sum(seen.values("vllm:time_to_first_token_seconds_count"))
    assert seen.value("draftgate_accepted_tokens_total") == sum(accepted)
    assert seen.value("draftgate_acceptance_rate") == sum(accepted) / sum(drafted)
    assert seen.value("draftgate_tokens_per_step") == tokens / sum(steps)


def test_a_split_model_has_two_workers_and_is_counted_once(prometheus, gateways):
    gateway = gateways["draft-model"]
    assert sum("Worker_TP" in child.name() for child in gateway.children()) == 2
    assert_gauges_agree_with_vllm(gateway.scrape())


def test_the_rules_read_series_that_a_gateway_has(prometheus):
    (group,) = prometheus.get("rules")["data"]["groups"]
    names = {
        n for rule in group["rules"] for n in re.findall(r"draftgate[_:][\w:]+", rule["query"])
    }
    assert len(names) > 8
    # The first needs a gateway that has been decoding for a tenth of the last five minutes, the
    # second one that has never served, and the third one that learns. `test_alerts` has them all.
    for name in names - {"draftgate:speedup:rate5m", "draftgate:first_start", "draftgate:new_head"}:
        eventually(lambda name=name: prometheus.values(name))
    assert not prometheus.values("draftgate:first_start or draftgate:new_head")
    (group,) = prometheus.get("rules")["data"]["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_smoke_passes_on_a_whole_stack_and_names_a_missing_part(prometheus, gateways, draftgate):
    url = gateways["draft-model"].url
    smoke = ["smoke", "--url", url, "--api-key", KEY, "--prometheus", prometheus.url, "--wait=0"]
    outcome = draftgate(*smoke)
    assert outcome.code == 0, outcome.out
    names = ("ready", "access", "chat", "batch", "drafts", "prometheus")
    assert [line.split()[:2] for line in outcome.out.splitlines()] == [["ok", n] for n in names]
    outcome = draftgate(*smoke, "--grafana", prometheus.url)
    assert (outcome.code, outcome.out.splitlines()[-1].split()[:2]) == (1, ["failed", "grafana"])
    assert "with draft-model" in draftgate("status", "--url", url, "--api-key", KEY).out
    outcome = draftgate("smoke", "--url", url)
    assert outcome.code == 1
    assert "--api-key" in outcome.err
