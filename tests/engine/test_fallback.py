"""If a start fails with `auto` or the lookup on by default, it is tried again without them."""

import json
import re

from tests.engine.gateway import ADMIN_KEY, serving, starting
from tests.engine.installing import run
from tests.engine.test_start_and_stop import VARIABLES, command, last_line
from tests.support import DRAFTGATE

CAUSE = "no kernel takes a changing K"


def test_the_gateway_serves_with_a_fixed_k_and_says_why_everywhere(tmp_path, tiny_model):
    (tmp_path / "fail-when-steered").touch()
    serve = command(tiny_model, "--spec-method=ngram")
    with serving(serve, tmp_path, DRAFTGATE_ADMIN_KEY=ADMIN_KEY, **VARIABLES) as gateway:
        with gateway.must_accept_and_reject():
            gateway.tokens("abcabcabc", 200)
        assert sum("EngineCore" in str(child.cmdline()) for child in gateway.children()) == 1
        said = f"It runs without `auto` and the lookup, because its first start failed.*{CAUSE}"
        assert re.search(f"The gateway starts once more. {said}", gateway.log)
        assert re.search(
            f"Drafter: ngram, K=4\n(    .*: +off .*\n){{4}}  Warning: {said}", gateway.log
        )
        assert gateway.total("draftgate_start_fallback", dropped="auto,lookup") == 1
        assert re.search(f"Warning: +{said}", run(DRAFTGATE, "status", "--url", gateway.url))
        status = json.loads(run(DRAFTGATE, "status", "--url", gateway.url, "--json"))
        assert CAUSE in status["fallback"]["cause"]
        pin = {"headers": {"x-api-key": ADMIN_KEY}, "json": {"num_speculative_tokens": 2}}
        assert "failed to start that way" in gateway.http.put("/admin/speculation", **pin).text
        gateway.process.terminate()
        assert gateway.process.wait(120) == 0


def test_what_was_asked_for_by_name_still_fails_with_the_cause(tmp_path, tiny_model):
    (tmp_path / "fail-when-steered").touch()
    named = command(
        tiny_model, "--spec-method=ngram", "--spec-tokens=auto", "--spec-lookup=request"
    )
    with starting(named, tmp_path, **VARIABLES) as gateway:
        assert CAUSE in last_line(gateway, 1)
        assert "once more" not in gateway.log
