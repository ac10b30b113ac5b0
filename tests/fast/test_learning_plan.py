"""What `--learn` starts from, what `check` says of it, and its folder."""

import json
import shutil
from pathlib import Path

import pytest

from app.config import load_deployment
from app.errors import DraftgateError, UsageError
from app.learning import folder as folders
from app.learning.folder import KEPT, Index, LearningFolder
from app.learning.plan import begin, plan_learning
from tests.checkpoints import write_checkpoints

STORED = Path(__file__).with_name("stored") / "learning-1.json"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def plan(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny)
    return lambda *line: plan_learning(load_deployment([*line, f"--learn={tmp_path}/learnt"], {}))


def promote(folder, index, checkpoint, digest):
    folder.add(index, folder.copy_in(index, checkpoint), digest, None)


def test_with_no_drafter_it_plans_a_new_head_and_writes_nothing(plan, tmp_path):
    planned = plan("qwen3")
    assert (planned.lacks_head, planned.index.method) == (True, "eagle3")
    assert planned.deployment.trainer_bytes == planned.needs.device_bytes > 1 << 30
    assert plan("qwen3", "--spec-method=DSpark").index.method == "dspark"
    assert not (tmp_path / "learnt").exists()


def test_a_follower_sets_no_memory_aside(plan):
    assert plan("qwen3", "--spec-model=eagle3", "--learn-share=0").deployment.trainer_bytes is None


def test_a_start_resumes_from_the_last_checkpoint_with_or_without_the_origin(plan, tiny):
    begun = begin(plan("qwen3", "--spec-model=eagle3", "--spec-tokens=2"))
    assert begun.deployment.drafter.model == str(tiny / "eagle3")
    promote(begun.folder, begun.index, tiny / "eagle3", "a")
    for line in (["--spec-model=./eagle3"], []):
        drafter = begin(plan("qwen3", "--spec-tokens=2", *line)).deployment.drafter
        assert (drafter.method, drafter.fixed_tokens) == ("eagle3", 2)
        assert drafter.model == str(begun.folder.path / "checkpoint-000000")
    with pytest.raises(UsageError, match=r"has learnt from .*eagle3.*names .*dflash.*new folder"):
        plan("qwen3", "--spec-model=dflash")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (["qwen3", "--spec-method=ngram"], "ngram cannot learn"),
        (["qwen3", "--spec-method=none"], "none cannot learn"),
        (["mimo", "--spec-method=mtp"], "only the MTP layers of Qwen3-Next"),
        (["qwen3", "--learn-buffer-bytes=1MiB"], "holds only 1,024 tokens"),
        (["qwen3", "--learn-share=10"], "less than or equal to 1"),
        (["qwen3", "-sc", '{"model": "dspark", "enable_adaptive_verification": true}'], "adaptive"),
        (["./nowhere"], "does not exist"),
    ],
)
def test_what_cannot_learn_is_refused_with_its_cause(plan, line, cause):
    with pytest.raises(DraftgateError, match=cause):
        plan(*line)


def test_check_shows_the_trainers_memory(draftgate, tiny, tmp_path):
    line = ["check", str(tiny / "qwen3"), f"--learn={tmp_path}/learnt", "--vllm-version=0.34"]
    assert "GiB of one device's memory" in draftgate(*line).out
    needs = json.loads(draftgate(*line, "--json", "--learn-buffer-bytes=8MiB").out)[
        "trainer_memory"
    ]
    assert needs["buffer_tokens"] == (8 << 20) // (4 * 128 * 2)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("notes.txt", "", "has files, but no learning.json"),
        ("learning.json", "{", "is damaged"),
        ("learning.json", '{"version": 2}', "from a later release"),
        ("learning.json", STORED.read_text().replace("checkpoint-0", "../0"), "is damaged"),
    ],
)
def test_a_folder_that_is_not_ours_is_refused_and_left_alone(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=cause):
        LearningFolder(str(tmp_path)).read()
    assert (tmp_path / name).read_text() == text


def test_version_1_of_the_index_opens_whole(tmp_path):
    shutil.copyfile(STORED, tmp_path / "learning.json")
    index = LearningFolder(str(tmp_path)).read()
    assert index.current.name == "checkpoint-000001"
    assert index.model_dump(mode="json") == json.loads(STORED.read_text())


def test_only_one_gateway_leads(tmp_path):
    first, second = LearningFolder(str(tmp_path)), LearningFolder(str(tmp_path))
    assert [one.try_to_lead() for one in (first, second, first)] == [True, False, True]
    first._learner_lock.close()
    assert second.try_to_lead()
    second._learner_lock.close()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("syncs", range(5))
def test_a_kill_at_any_point_of_a_promotion_leaves_a_whole_checkpoint(
    tmp_path, tiny, monkeypatch, syncs
):
    folder, index = LearningFolder(str(tmp_path)), Index(target="t", method="eagle3", origin=None)
    for digest in "abcd":
        promote(folder, index, tiny / "eagle3", digest)
    calls = iter(range(syncs, -1, -1))

    def sync(path):
        if not next(calls):
            raise Killed

    with monkeypatch.context() as patched:
        patched.setattr(folders, "_sync", sync)
        with pytest.raises(Killed):
            promote(folder, index, tiny / "dflash", "e")
    index = folder.read()
    source = tiny / {"d": "eagle3", "e": "dflash"}[index.current.checkpoint] / "model.safetensors"
    assert Path(folder.serving(index), source.name).read_bytes() == source.read_bytes()

    folder.new_scratch()
    promote(folder, index, tiny / "eagle3", "f")
    assert len([one for one in tmp_path.iterdir() if one.is_dir()]) == KEPT
