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
