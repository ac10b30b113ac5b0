"""A running gateway, as a client sees it."""

import contextlib
import time

import httpx
import openai

from benchmarks.process import running
from tests.support import ENVIRON, Scrape

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY = "test-key"


class Gateway:
    def __init__(self, server):
        self.url, self.process, self._log = server.url, server.process, server.log
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=600)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.model = self.openai.models.list().data[0].id

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def scrape(self):
        return Scrape(self.http.get("/metrics").raise_for_status().text)

    def tokens(self, prompt, max_tokens, extra=None, **options):
        """The token ids of each answer. Greedy unless told otherwise."""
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
        """Else a test of speculation could pass with none having happened."""
        names = ("draftgate_accepted_tokens_total", "draftgate_verified_tokens_total")
        before = self.scrape()
        yield
        after = self.scrape()
        accepted, verified = (after.value(name) - before.value(name) for name in names)
        assert 0 < accepted < verified


@contextlib.contextmanager
def serving(command, folder, **variables):
    with running(command, folder / "log", ENVIRON | variables, cwd=folder) as server:
        gateway = Gateway(server)
        with gateway.http, gateway.openai:
            yield gateway


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def assert_gauges_agree_with_vllm(seen, **labels):
    """For a gateway whose window holds its whole life."""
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
        "speculative_tokens": [len(by_position)],
        "statistics_errors_total": [0],
    }
    ours = {n: seen.values(f"draftgate_{n}", **labels) for n in expected}
    assert ours == expected
    first = seen.value("draftgate_position_acceptance_rate", position="1")
    assert first == by_position[0] / drafts
