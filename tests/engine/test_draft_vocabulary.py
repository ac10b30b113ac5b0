"""A draft vocabulary from the traffic, in the CPU's 8-bit pass and on a GPU's path."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from app.speculation.vocabulary.plan import DEFAULT_SIZE, pays
from app.speculation.vocabulary.rows import KeptRows, RecentTokens
from drafters.checkpoint.checkpoint import HfConfig
from testkit.h100.install import IMAGE_VERSION
from testkit.tiny_model import write_tiny_model
from tests.checkpoints import write_checkpoints
from tests.engine.gateway import moving, serving
from tests.engine.releases import AS_ON_GPU, on_v2, sources
from tests.support import DRAFTGATE, ENVIRON

SIZE = 48
# The first has more different tokens than the vocabulary has room for.
FLOOD, SHORT = list(range(20, 100)), [12, 13, 14, 15]


def test_the_kept_rows_are_the_latest_tokens_and_then_the_lowest_ids():
    recent, head = RecentTokens(10, torch.device("cpu")), torch.arange(10.0)[:, None]
    kept = KeptRows(lambda: [head], recent.last_seen, 4)
    address = kept.tensors[0].data_ptr()

    def drafted_from(*steps):
        for tokens in steps:
            recent.note(torch.tensor(tokens, dtype=torch.int32))
        kept.refresh()
        (logits,) = kept.spread(kept.tensors[0].T)
        return {token: value for token, value in enumerate(logits.tolist()) if value > -torch.inf}

    assert drafted_from([7, 5]) == {0: 0, 1: 1, 5: 5, 7: 7}
    head *= 2  # As a swap does.
    assert drafted_from([8], [5, 2], [10**6]) == {2: 4, 5: 10, 8: 16, 9: 18}
    assert kept.tensors[0].data_ptr() == address


def test_by_default_only_a_head_that_is_large_beside_the_target_is_cut():
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 40}
    target = HfConfig(sizes | {"num_hidden_layers": 64})
    # Qwen3.5's own MTP, and Qwen3-0.6B as a draft model.
    assert pays((248320 - DEFAULT_SIZE) * 5120, target)
    assert not pays((151936 - DEFAULT_SIZE) * 1024, target)


def write_llama(folder):
    """Like the other tiny checkpoints, it answers only in tokens that `FLOOD` lacks."""
    file = write_tiny_model(folder) / "model.safetensors"
    tensors = load_file(file)
    rows = tensors["lm_head.weight"][SHORT[:2]]
    tensors["lm_head.weight"] = head = torch.zeros_like(tensors["lm_head.weight"])
    head[SHORT] = torch.cat([rows, -rows])  # So one of them always has a logit above 0.
    save_file(tensors, folder / "new")
    (folder / "new").replace(file)
    return folder


@pytest.fixture(params=["draft-model", "mtp on V2"])
def gateway(request, tmp_path):
    llama = write_llama(tmp_path / "llama")
    line, variables = [llama, f"--spec-model={llama}"], ENVIRON
    if request.param == "mtp on V2":
        line = [write_checkpoints(tmp_path) / "mimo", "--async-scheduling"]
        variables = ENVIRON | on_v2(sources(IMAGE_VERSION), AS_ON_GPU)
    line += [f"--spec-method={request.param.split()[0]}", f"--draft-vocab-size={SIZE}"]
    line += ["--dtype=float32", "--max-model-len=128", "--max-num-seqs=4", "--max-spec-tokens=2"]
    command = [DRAFTGATE, "serve", *line, "--max-lookup-tokens=2", "--port={port}"]
    with serving(command, tmp_path, **moving(variables)) as gateway:
        yield gateway


def test_it_drafts_only_tokens_that_it_has_seen_and_changes_no_answer(gateway):
    def ask(prompt):
        before = gateway.total("draftgate_accepted_tokens_total")
        tokens = gateway.tokens(prompt, 16), gateway.tokens(prompt, 4, temperature=1, seed=1)
        return tokens, gateway.total("draftgate_accepted_tokens_total") - before

    gateway.pin(0)
    short, flood = ask(SHORT)[0], ask(FLOOD)[0]
    gateway.tokens(SHORT, 20)  # After this many steps, the next prompt brings a refresh at once.
    gateway.pin(1)
    before = gateway.total("draftgate_accepted_tokens_total")
    assert gateway.tokens(FLOOD, 16) == flood[0]
    unseen = gateway.total("draftgate_accepted_tokens_total") - before
    (first, _), (again, seen) = ask(SHORT), ask(SHORT)
    assert first == again == short
    assert unseen <= 2 < 4 <= seen
    assert "stays whole" not in gateway.log
