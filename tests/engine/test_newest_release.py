"""What is new in the newest vLLM, on one engine: DFlash2, KV checksums and endpoint plug-ins."""

import pytest

from drafters.releases import RELEASES
from tests.checkpoints import write_checkpoints
from tests.engine import lookups
from tests.engine.gateway import moving, serving
from tests.engine.releases import AS_ON_GPU, on_v2, sources
from tests.support import DRAFTGATE, ENVIRON


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = write_checkpoints(tmp_path_factory.mktemp("gateway"))
    (folder / "dflash2").rename(folder / "qwen3/head")
    command = [DRAFTGATE, "serve", "qwen3", "--spec-method=dflash2", "-sc.subfolder=head"]
    command += ["--dtype=float32", "--max-model-len=128", "--max-num-seqs=4", "--async-scheduling"]
    variables = moving(ENVIRON | on_v2(sources(f"{RELEASES[-1]}.0"), AS_ON_GPU))
    variables["VLLM_PLUGINS"] = "as_on_gpu,notes"
    with serving([*command, "--port={port}"], folder, **variables) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def undrafted(gateway):
    gateway.pin(0)
    return gateway.tokens(lookups.PROMPT, lookups.LENGTH)[0]


def test_dflash2_drafts_from_a_subfolder_with_k_moving_and_changes_nothing(gateway, undrafted):
    answer = lookups.ask(gateway)
    assert answer.tokens == undrafted
    assert 0 < answer.accepted["model"] < answer.drafted["model"]
    assert gateway.total("draftgate_speculation_auto", method="dflash2") == 1


def test_the_lookup_is_wider_than_dflash2_whose_convolutions_keep_their_block(gateway):
    assert gateway.speculation()["lookup"]["widths"][-1] > 3
    gateway.passes(3)
    assert gateway.server.log.with_name("block-size").read_text() == "4"


def test_dflash2_draws_with_the_targets_noise_and_changes_no_seeded_answer(gateway):
    """At this temperature the noise chooses the token, so a greedy draft would hardly ever hit."""
    options = {"prompt": ["abcd", "x", "42", "cc b"], "max_tokens": 24, "temperature": 2, "seed": 3}
    gateway.pin(0)
    undrafted = gateway.tokens(**options)
    gateway.pin(1)
    before = gateway.total("draftgate_accepted_tokens_total")
    assert gateway.tokens(**options) == undrafted
    assert gateway.total("draftgate_accepted_tokens_total") - before >= 8


def test_the_lookups_report_arrives_inside_an_output_with_checksums(gateway, undrafted):
    with gateway.fault("checksums"):
        predicted = lookups.predict(gateway).predicted
    assert predicted.tokens == undrafted
    assert predicted.accepted["prediction"] > len(undrafted) / 4


def test_an_endpoint_plugin_is_started_and_stopped(gateway):
    notes = gateway.server.log.with_name("plugin-notes")
    assert notes.read_text().split() == ["start"]
    gateway.process.terminate()
    assert gateway.process.wait(120) == 0
    assert notes.read_text().split() == ["start", "stop"]
