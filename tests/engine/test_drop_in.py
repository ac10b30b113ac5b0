"""An operator's own `vllm serve` command line, on a copy installed from a git URL."""

import json
import re

import httpx
import openai
import psutil
import pytest

from tests.engine.gateway import KEY, PLUGINS, eventually, serving
from tests.engine.installing import environment_with_vllm, pip_install, repository
from tests.support import ENVIRON

FLAT_YAML = """\
port: 1
max-model-len: 128
max-num-seqs: 4
dtype: float32
served-model-name: [tiny, alias]
disable-log-stats: true
enable-request-id-headers: true
"""
GAUGES = ["acceptance_rate", "tokens_per_step", "mean_accepted_length", "speculative_tokens"]
COUNTERS = ["decode_steps", "decode_tokens", "drafts", "verified_tokens", "accepted_tokens"]
# Only token 10 may be generated. Prefill gives token 1. "30 10" has not occurred before, so a step
# with no draft gives token 2. From then on "10 10" drafts "10 20 30", of which the first is
# accepted: three such steps give two tokens each.
NGRAM_ON_PAPER = {
    "drafter": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2},
    "request": ([10, 10, 10, 20, 30], 8, {"allowed_token_ids": [10]}),
    "counters": [4, 7, 3, 9, 3],
    "gauges": [3 / 9, 7 / 4, 2, 3],
    "positions": [1, 0, 0],
}
# A model that drafts for itself is always right: after prefill, three steps of four tokens.
ITSELF_ON_PAPER = {
    "drafter": {"method": "draft-model", "model": "model", "num_speculative_tokens": 3},
    "request": ("abc", 13),
    "counters": [3, 12, 3, 9, 9],
    "gauges": [1, 4, 4, 3],
    "positions": [1, 1, 1],
}
# Triton's interpreter, in `make test-vllm`, runs neither vLLM's n-gram kernel nor its top-k one.
INTERPRETED = "TRITON_INTERPRET" in ENVIRON
PAPER = ITSELF_ON_PAPER if INTERPRETED else NGRAM_ON_PAPER


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("elsewhere")
    environment = environment_with_vllm(folder / "venv")
    url = f"git+{repository(tmp_path_factory.mktemp('repository')).as_uri()}"
    assert pip_install(environment, url) == ["draftgate"]
    (folder / "app").mkdir()  # The operator has a package of this name too.
    (folder / "app/__init__.py").write_text("raise SystemExit('This is not Draftgate.')")
    (folder / "model").symlink_to(tiny_model)
    (folder / "vllm.yaml").write_text(FLAT_YAML)
    command = [
        environment / "bin/python",
        "-m",
        "draftgate",
        "serve",
        "model",
        "--config",
        "vllm.yaml",
    ]
    command += ["--port", "{port}", "--api-key", "other-key", KEY]
    command += ["--speculative-config", json.dumps(PAPER["drafter"])]
    command += ["--max_model_len=96", "--allowed-origins", '["https://app.example"]']
    command += ["--middleware", "operators_own.Middleware", "--metrics-window=3600"]
    command += ["--worker-extension-cls", "operators_own.Extension"]
    (folder / "keys").write_text("# Team A\r\nfrom-the-file\r\n", encoding="utf-8-sig")
    variables = {"DRAFTGATE_API_KEY_FILE": "keys", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    # The other tests' engines set these two, and a user does not.
    variables |= {"OMP_NUM_THREADS": None, "TORCHDYNAMO_DISABLE": None}
    with serving(command, folder, PYTHONPATH=PLUGINS, **variables) as gateway:
        gateway.before_any_request = gateway.scrape()
        yield gateway


@pytest.fixture(scope="module")
def after_first_request(gateway):
    """The tests that use this come before any other that sends a request."""
    gateway.tokens(*PAPER["request"])
    return gateway.scrape()


def test_the_gauges_match_a_case_worked_out_on_paper_under_disable_log_stats(after_first_request):
    seen = after_first_request
    labels = {"model": "tiny", "method": PAPER["drafter"]["method"]}
    assert [seen.value(f"draftgate_{n}_total", **labels) for n in COUNTERS] == PAPER["counters"]
    assert [seen.value(f"draftgate_{name}", **labels) for name in GAUGES] == PAPER["gauges"]
    assert seen.values("draftgate_position_acceptance_rate", **labels) == PAPER["positions"]


def test_the_warm_up_drafted_and_is_in_no_exported_figure(gateway):
    # Without a draft this line would be a warning. A random model need not repeat itself, so only
    # one that drafts for itself is sure to accept. `make run` shows acceptance with n-gram.
    tally = re.search("Warm-up: ([0-9]+) of ([0-9]+) draft tokens were accepted", gateway.log)
    accepted, verified = map(int, tally.groups())
    assert accepted <= verified > 0
    assert accepted > 0 or not INTERPRETED
    counted = re.compile(r"(vllm:|draftgate_).*(tokens|steps|drafts|queries|success)_total")
    samples = [s for s in gateway.before_any_request.samples if counted.fullmatch(s.name)]
    assert len(samples) > 15
    assert [sample for sample in samples if sample.value] == []


def test_the_log_line_matches_the_case_on_paper(gateway, after_first_request):
    eventually(lambda: "route=/v1/completions" in gateway.log)
    line = next(line for line in gateway.log.splitlines() if "route=/v1/completions" in line)
    fields = dict(word.split("=") for word in line.split())
    prompt, tokens = PAPER["request"][:2]
    assert (fields["prompt_tokens"], fields["output_tokens"]) == (str(len(prompt)), str(tokens))
    figures = [float(fields[name]) for name in GAUGES[:2]]
    assert figures == pytest.approx(PAPER["gauges"][:2], abs=1e-3)
    assert 0 < float(fields["first_token_ms"]) < float(fields["duration_ms"])


def test_an_error_in_the_statistics_never_ends_the_engine(gateway):
    expected = gateway.tokens("abab", 8)
    gateway.http.get("/own/break-statistics")
    assert gateway.tokens("abab", 8) == expected
    gateway.http.get("/own/mend-statistics")
    before = gateway.scrape()
    assert gateway.tokens("abab", 8) == expected
    tokens = "draftgate_decode_tokens_total"
    assert gateway.scrape().value(tokens) - before.value(tokens) == 7
    assert before.value("draftgate_statistics_errors_total") > 1
    assert gateway.log.count("ZeroDivisionError") == 1


def test_it_is_the_installed_copy_that_serves(gateway):
    assert "/venv/lib/" in gateway.http.get("/own/package").json()


def test_the_file_applies_and_the_flags_beat_it(gateway):
    models = gateway.openai.models.list()
    assert [(model.id, model.max_model_len) for model in models] == [("tiny", 96), ("alias", 96)]
    assert len(gateway.http.get("/v1/models").headers.get_list("x-request-id")) == 1


def test_it_listens_on_loopback_only(gateway):
    sockets = psutil.Process(gateway.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_the_key_closes_every_route_but_three(gateway):
    routes = gateway.http.get("/own/routes").json()
    assert ["GET", "/docs"] in routes
    assert ["POST", "/v1/load_lora_adapter"] in routes
    routes += [("OPTIONS", "/v1/completions"), ("GET", "/health/%2e%2e/v1/models")]
    with httpx.Client(base_url=gateway.url) as stranger:
        answered = {
            path for method, path in routes if stranger.request(method, path).status_code != 401
        }
    assert len(routes) > 10
    assert answered == {"/health", "/ready", "/metrics"}
    with pytest.raises(openai.AuthenticationError):
        gateway.openai.with_options(api_key="wrong").models.list()


def test_each_key_opens_it_in_either_header_and_none_is_logged(gateway):
    for key in (KEY, "other-key", "from-the-file"):
        for headers in ({"Authorization": f"Bearer {key}"}, {"x-api-key": key}):
            assert httpx.get(f"{gateway.url}/v1/models?key={key}", headers=headers).is_success
        assert key not in gateway.log + gateway.http.get("/metrics").text


def test_a_browser_preflight_needs_no_key(gateway):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    response = httpx.options(f"{gateway.url}/v1/completions", headers=headers)
    assert response.headers["access-control-allow-origin"] == "https://app.example"
    refused = httpx.get(f"{gateway.url}/v1/models", headers={"Origin": "https://app.example"})
    assert refused.headers["access-control-allow-origin"] == "https://app.example"


def test_the_operator_keeps_their_worker_extension_beside_our_patches(gateway):
    assert gateway.http.get("/own/greet").json() == ["hello from the worker"]
    if not INTERPRETED:  # Without our patch, this request would end the engine.
        assert len(gateway.tokens("xyz", 4, {"top_k": 5}, temperature=1)[0]) == 4
