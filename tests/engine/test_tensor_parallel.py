"""Two tensor-parallel workers on the image's V2 runner. They must verify the same drafts."""

import pytest

from testkit.h100.install import IMAGE_VERSION
from tests.checkpoints import write_checkpoints
from tests.engine import lookups, swaps
from tests.engine.gateway import moving, serving
from tests.engine.releases import AS_ON_GPU, on_v2, sources
from tests.support import DRAFTGATE, ENVIRON


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = write_checkpoints(tmp_path_factory.mktemp("gateway"))
    (folder / "note-drafts").touch()
    command = [DRAFTGATE, "serve", "qwen3", "--spec-method=eagle", "--spec-model=eagle", "-tp=2"]
    command += ["--dtype=float32", "--max-model-len=128", "--max-num-seqs=4", "--async-scheduling"]
    command += ["--max-spec-tokens=3", "--max-lookup-tokens=8", "--port={port}"]
    variables = moving(ENVIRON | on_v2(sources(IMAGE_VERSION), AS_ON_GPU))
    with serving(command, folder, **variables) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def undrafted(gateway):
    gateway.pin(0)
    return gateway.tokens(lookups.PROMPT, lookups.LENGTH)[0]


def assert_the_ranks_had_the_same_drafts(gateway):
    first, second = (gateway.server.log.with_name(f"drafts-{rank}").read_text() for rank in (0, 1))
    shared = min(len(first), len(second))  # One rank may be a step ahead.
    assert first[:shared] == second[:shared]
    assert len(set(first[:shared].splitlines())) > 5


def test_both_ranks_verify_the_lookups_drafts(gateway, undrafted):
    alone, predicted = lookups.predict(gateway)
    assert alone.tokens == predicted.tokens == undrafted
    assert alone.accepted["model"] > 0 < predicted.accepted["prediction"]
    assert_the_ranks_had_the_same_drafts(gateway)


def test_both_ranks_take_a_swap_or_neither_does(gateway, undrafted):
    folder = gateway.server.log.parent
    other = swaps.scrambled(folder / "eagle", folder / "other")
    with gateway.fault("note-tensors"), gateway.fault("fail-swap-on-rank-1"):
        assert swaps.put(gateway, model=str(other)).status_code == 400
    assert [notes["after"] == notes["before"] for notes in swaps.noted(gateway)] == [True, True]

    def ask():
        assert gateway.tokens(lookups.PROMPT, 12) == [undrafted[:12]]

    ranks = swaps.assert_swaps_change_only_the_drafter(gateway, folder / "eagle", other, ask)
    assert len(ranks) == 2
    assert_the_ranks_had_the_same_drafts(gateway)


@pytest.mark.parametrize("rank", [1, 0])
def test_an_error_in_the_lookup_of_one_rank_changes_no_token(gateway, undrafted, rank):
    """Only the first rank looks up, so only its error turns the lookup off."""
    text = "".join(lookups.VOCABULARY[token] for token in undrafted)
    with gateway.fault(f"fail-lookup-on-rank-{rank}"), gateway.fault("free-tokens"):
        during = lookups.ask(gateway, prediction=text)
    after = lookups.ask(gateway, prediction=text)
    assert during.tokens == after.tokens == undrafted
    assert after.drafted["model"] + after.drafted["prediction"] > 0
    assert gateway.speculation()["lookup"]["active"] == (rank == 1)
    assert_the_ranks_had_the_same_drafts(gateway)
