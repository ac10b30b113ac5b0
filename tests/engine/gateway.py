"""A running gateway, as a client sees it."""

import contextlib
import functools
import math
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil

from testkit.process import started
from tests.support import ENVIRON, ROOT, Scrape

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "test-key"
# A PYTHONPATH with the tests' own middleware and worker extensions.
PLUGINS = os.pathsep.join(filter(None, [f"{ROOT}/tests/engine/plugins", ENVIRON.get("PYTHONPATH")]))
ADMIN_KEY = "test-admin-key"
# In SmolLM2, <filename> is one token, as <think> is in a reasoning model.
REASONING = {"reasoning_start_str": "<filename>", "reasoning_end_str": " Now answer.<gh_stars>"}
FAULTS = "--worker-extension-cls=faults.Extension"


def moving(variables=ENVIRON):
    """Add the variables that turn the admin route on and make `auto` change K in every step."""
    paths = filter(None, [variables.get("PYTHONPATH"), f"{ROOT}/tests/engine/moving"])
    return variables | {"PYTHONPATH": os.pathsep.join(paths), "DRAFTGATE_ADMIN_KEY": ADMIN_KEY}


class Gateway:
    def __init__(self, server):
        self.server, self.url, self.process = server, server.url, server.process
        headers, verify = {"Authorization": f"Bearer {KEY}"}, server.tls or False
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=600, verify=verify)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=verify),
        )

    @functools.cached_property
    def model(self):
        return self.openai.models.list().data[0].id

    @property
    def log(self):
        return self.server.log.read_text(errors="replace")

    def probes(self):
        return self.http.get("/health").status_code, self.http.get("/ready").status_code

    def total(self, name, **labels):
        """Sum a metric. Parsing only its own lines is many times quicker than a whole scrape."""
        lines = self.http.get("/metrics").raise_for_status().text.split("\n")
        own = "".join(f"{line}\n" for line in lines if line.startswith(name))
        return math.fsum(Scrape(own).values(name, **labels))

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @contextlib.contextmanager
    def fault(self, name):
        """Turn on a switch of plugins/faults.py, moving/ or as_on_gpu/ for the block."""
        switch = self.server.log.with_name(name)
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()

    def together(self, ask, inputs):
        """Call `ask` on each input so that the requests share their steps. It needs FAULTS."""
        with ThreadPoolExecutor(len(inputs)) as clients, self.fault("pause"):
            answers = [clients.submit(ask, one) for one in inputs]
            eventually(lambda: self.total("draftgate_queue_length") == len(inputs))
        return [answer.result() for answer in answers]

    def passes(self, tokens):
        """How often each attention layer runs for one request at that K. It needs `moving`."""
        with self.fault("note-layers"):
            self.pin(tokens)
            self.tokens("Hello there", 8)
            self.pin("auto")
            return Counter(self.server.log.with_name("note-layers").read_text().split())

    def scrape(self):
        return Scrape(self.http.get("/metrics").raise_for_status().text)

    def speculation(self, method="GET", **options):
        headers = {"x-api-key": ADMIN_KEY}
        response = self.http.request(method, "/admin/speculation", headers=headers, **options)
        return response.raise_for_status().json()

    def pin(self, tokens):
        return self.speculation("PUT", json={"num_speculative_tokens": tokens})

    def tokens(self, prompt, max_tokens, extra=None, **options):
        """The token ids of each answer. Decoding is greedy unless the options say otherwise."""
        response = self.openai.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=max_tokens,
            extra_body={"return_token_ids": True, "ignore_eos": True, **(extra or {})},
            **{"temperature": 0, **options},
        )
        return [choice.token_ids for choice in response.choices]

    @contextlib.contextmanager
    def must_accept_and_reject(self):
        """Without this check, a test of speculation could pass though nothing was drafted."""
        names = ("draftgate_accepted_tokens_total", "draftgate_verified_tokens_total")
        before = self.scrape()
        yield
        after = self.scrape()
        accepted, verified = (after.value(name) - before.value(name) for name in names)
        assert 0 < accepted < verified


class Reference(Gateway):
    """A baseline gateway, whose greedy or seeded answers are computed once for all drafters."""

    def __init__(self, server):
        super().__init__(server)
        self._answers = {}

    def tokens(self, prompt, max_tokens, extra=None, **options):
        settings = {"temperature": 0, "seed": None, **options, **(extra or {})}
        key = repr((prompt, max_tokens, settings))
        if key not in self._answers or (settings["temperature"] and settings["seed"] is None):
            self._answers[key] = super().tokens(prompt, max_tokens, extra, **options)
        return self._answers[key]


@contextlib.contextmanager
def starting(command, folder, tls=None, port=None, client=Gateway, **variables):
    """A variable that is None is unset."""
    environ = {name: value for name, value in (ENVIRON | variables).items() if value is not None}
    with started(command, folder / "log", environ, folder, tls, port) as server:
        gateway = client(server)
        with gateway.http, gateway.openai:
            yield gateway


@contextlib.contextmanager
def serving(command, folder, tls=None, **variables):
    with starting(command, folder, tls, **variables) as gateway:
        gateway.server.wait_for("/ready")
        yield gateway


def wait_until(condition):
    """Whether the condition came true within two minutes."""
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def eventually(condition):
    assert wait_until(condition), "The condition did not come true in two minutes."


def assert_gauges_agree_with_vllm(seen, k=None, padded=False, **labels):
    """Compare our metrics with vLLM's, in a scrape whose window holds the gateway's whole life.

    Give `k` if K is below max K. Where drafts are `padded`, vLLM also counts a draft that
    is all padding.
    """
    drafts, drafted, accepted = (
        seen.value(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    by_position = seen.values("vllm:spec_decode_num_accepted_tokens_per_pos_total")
    steps = seen.value("vllm:inter_token_latency_seconds_count")
    tokens = seen.value("vllm:generation_tokens_total")
    tokens -= seen.value("vllm:time_to_first_token_seconds_count")

    expected = {
        "drafts_total": [drafts],
        "verified_tokens_total": [drafted],
        "accepted_tokens_total": [accepted],
        "position_accepted_tokens_total": by_position,
        "decode_steps_total": [steps],
        "decode_tokens_total": [tokens],
        "acceptance_rate": [accepted / drafted],
        "mean_accepted_length": [1 + accepted / drafts],
        "tokens_per_step": [tokens / steps],
        "speculative_tokens": [k or len(by_position)],
        "statistics_errors_total": [0],
    }
    ours = {n: seen.values(f"draftgate_{n}", **labels) for n in expected}
    assert ours == expected
    first = seen.value("draftgate_position_acceptance_rate", position="1")
    reached = seen.value("draftgate_position_verified_tokens_total", position="1")
    assert first == by_position[0] / reached
    assert reached <= drafts if padded else reached == drafts
    assert sum(seen.values("draftgate_position_verified_tokens_total")) == drafted
