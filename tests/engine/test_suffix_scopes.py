"""The corpus of `suffix` on each runner, without an engine. test_teams.py has one."""

import numpy as np
import pytest

from app.cpu.patches.suffix_scopes import ScopedTrees
from drafters.releases import RELEASES
from testkit.h100.install import IMAGE_VERSION
from tests.engine.releases import on_v2, sources
from tests.engine.test_lookup_kernel import run

SCRIPT = "tests.engine.suffix_corpus"


def test_on_v1_the_scopes_share_one_limit_and_no_answer():
    arctic = pytest.importorskip("arctic_inference.suffix_decoding")
    trees = ScopedTrees(arctic.SuffixDecodingCache(8, 3), lambda req_id: int(req_id[0]))
    prompt = np.array([1], np.int32)

    def drafted(req_id, answer):
        trees.start_request(req_id, prompt)
        draft = trees.speculate(req_id, [11, 12], 2, 4.0, 0.1)
        trees.add_active_response(req_id, answer)
        trees.stop_request(req_id)
        return draft.token_ids

    assert drafted("1a", [11, 12, 13, 14]) == drafted("2a", [11, 12, 23, 24]) == []
    assert drafted("1b", [5]) == [13, 14]
    assert drafted("2b", [5]) == [23, 24]
    assert drafted("1c", [5]) == []
    for scope in range(3, 9):
        drafted(f"{scope}a", [5])
    assert (list(trees.cached_requests), list(trees._caches)) == (["6a", "7a", "8a"], [6, 7, 8])


def test_on_v2_a_request_is_drafted_only_from_its_scope():
    assert run(SCRIPT, **on_v2(sources(f"{RELEASES[-1]}.0"))) == {
        "same and other": [[12, 13, 14], []],
        "each its own": [[12, 13, 14], [22, 23, 24]],
        "heir and evicted": [[], []],
        "heir, evicted and other": [[32, 33, 34], [], [22, 23, 24]],
    }


def test_on_v2_the_kernel_compiles_for_gpus():
    paths = on_v2(sources(IMAGE_VERSION))["PYTHONPATH"]
    sizes = run(SCRIPT, "gfx942", "sm90", PYTHONPATH=paths)
    assert [gpu for gpu in sizes if sizes[gpu]["_suffix_finalize_kernel"]] == ["gfx942", "sm90"]
