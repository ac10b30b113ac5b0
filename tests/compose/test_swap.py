"""Two gateways behind the router, and the manual's commands for a swap of the drafter."""

import pytest

from testkit.fuzz.answers import plain_request
from tests.deploy.test_router import PROMPT, assert_none_failed, traffic
from tests.engine.gateway import eventually

pytestmark = pytest.mark.timeout(1800)
ROUTER = True


def test_the_drafter_is_swapped_under_load_and_no_request_fails(clone):
    def served_by(method):
        labels = f'method="{method}",route="/v1/completions"'
        return len(clone.query(f"draftgate_requests_total{{{labels}}} > 2"))

    body = plain_request("/v1/completions", "tiny", PROMPT, 1)
    eventually(lambda: clone.http.post("/v1/completions", json=body).is_success)
    with traffic(clone) as clients:
        eventually(lambda: served_by("ngram") == 2)
        # On a busy machine K=0 is best, and that alert then begins its six hours of waiting.
        assert clone.query('max_over_time(ALERTS{alertname!="DraftgateDrafterUnused"}[1h])') == []
        clone.configure(DRAFTGATE_SPEC_METHOD="draft-model", DRAFTGATE_SPEC_MODEL="deploy/tiny")
        for gateway in ("gateway", "gateway-2"):
            clone.compose("up", "--detach", "--no-deps", "--wait", gateway)
        eventually(lambda: served_by("draft-model") == 2)
    assert_none_failed(clients)
