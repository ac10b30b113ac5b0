"""`serve --learn` on tiny models. Each test of `Story` continues from the one before it."""

import contextlib
import json
import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.learning.folder import KEPT, LearningFolder
from app.training.environment import trainer_python
from testkit.h100.install import IMAGE_VERSION
from testkit.process import leftovers
from tests.checkpoints import write_checkpoints
from tests.engine import swaps
from tests.engine.gateway import ADMIN_KEY, KEY, eventually, serving, wait_until
from tests.engine.releases import AS_ON_GPU, on_v2, sources
from tests.engine.test_train import WITHOUT_TORCHVISION
from tests.support import DRAFTGATE, ENVIRON, ROOT

FLAGS = ["--dtype=float32", "--max-model-len=128", "--kv-cache-memory-bytes=64M", "--port={port}"]
FLAGS += ["--max-num-seqs=16", "--max-spec-tokens=3", "--spec-lookup=off"]
FLAGS += ["--learn=learnt", "--learn-share=1", "--learn-buffer-bytes=16MiB"]
PRIVATE_KEY = "a-key-that-is-kept-out"
SWAPS = "draftgate_drafter_swaps_total"
CAPTURED = "draftgate_learning_captured_tokens_total"
_letters = random.Random(0)


def prompts(count, length=8):
    return ["".join(_letters.choices("abcdefgh ", k=length)) for _ in range(count)]


UNSEEN = prompts(16, 32)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    trainer_python()  # It is installed now, and not within a gateway's time to start.
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@contextlib.contextmanager
def learning(folder, target, *flags, **variables):
    folder.mkdir(exist_ok=True)
    command = [DRAFTGATE, "serve", target, *FLAGS, *flags]
    with serving(command, folder, DRAFTGATE_ADMIN_KEY=ADMIN_KEY, **variables) as gateway:
        yield gateway


def state(gateway):
    samples = gateway.scrape().samples
    return next(s.labels["state"] for s in samples if s.name.endswith("_state") and s.value)


def answers(gateway):
    return gateway.tokens(UNSEEN, 24), gateway.tokens(UNSEEN[0], 24, temperature=0.8, seed=3)


def acceptance(gateway):
    """The share of first draft tokens that are accepted, on prompts that are never learnt from."""
    names = [f"draftgate_position_{verb}_tokens_total" for verb in ("accepted", "verified")]
    is_steered = gateway.speculation()["choices"]  # On V1, a hybrid model's K is fixed.
    if is_steered:
        gateway.pin(2)
    before = [gateway.total(name, position="1") for name in names]
    gateway.tokens(UNSEEN, 24, extra_headers={"X-Draftgate-Record": "off"})
    accepted, verified = (
        gateway.total(n, position="1") - b for n, b in zip(names, before, strict=True)
    )
    if is_steered:
        gateway.pin("auto")
    return accepted / verified


@contextlib.contextmanager
def traffic(gateway):
    ended = threading.Event()

    def send():
        while not ended.is_set():
            gateway.tokens(prompts(16, 32), 24)

    with ThreadPoolExecutor(1) as client:
        sending = client.submit(send)
        try:
            yield
        finally:
            ended.set()
        sending.result()


def await_promotions(gateway, count):
    def is_done():
        errors = gateway.total("draftgate_learning_errors_total")
        assert errors == errors_before, gateway.log[-3000:]
        return gateway.total(SWAPS, outcome="promoted") >= count

    errors_before = gateway.total("draftgate_learning_errors_total")
    with traffic(gateway):
        assert any(wait_until(is_done) for _ in range(4))


def trainer_of(gateway):
    (trainer,) = (one for one in gateway.children() if "learn" in one.cmdline())
    return trainer


def index_of(folder):
    return LearningFolder(str(folder / "learnt")).read()


class Story:
    """A new head, from nothing."""

    def __init__(self, stack, folder, target):
        self.stack, self.folder, self.target = stack, folder, target
        (folder / "keys").write_text(f"{KEY} name=open\n{PRIVATE_KEY} name=private learn=off\n")
        self.gateway = self.start(folder, "--record=traffic")
        self.first_k = self.gateway.total("draftgate_speculative_tokens")

    def start(self, folder, *flags):
        flags = [*flags, f"--learn={self.folder}/learnt", f"--api-key-file={self.folder}/keys"]
        return self.stack.enter_context(learning(folder, self.target, *flags))


@pytest.fixture(scope="module")
def story(tiny, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Story(stack, tmp_path_factory.mktemp("story"), tiny / "qwen3")


in_story = pytest.mark.xdist_group("engine/test_learning/story")


@in_story
def test_a_request_or_a_key_that_opts_out_is_not_captured(story):
    gateway = story.gateway
    eventually(lambda: state(gateway) == "waiting")
    for headers in ({"X-Draftgate-Record": "off"}, {"Authorization": f"Bearer {PRIVATE_KEY}"}):
        gateway.tokens(prompts(4), 100, extra_headers=headers)
    # Requests reach the trainer in order, so the count would have the longer ones by now.
    gateway.tokens(prompts(1), 24)
    eventually(lambda: gateway.total(CAPTURED))
    assert 8 + 24 - 5 < gateway.total(CAPTURED) < 8 + 24


@in_story
def test_a_new_head_starts_at_k_0_learns_and_changes_no_answer(story):
    gateway = story.gateway
    before, expected = acceptance(gateway), answers(gateway)
    assert story.first_k == 0
    await_promotions(gateway, 1)
    assert acceptance(gateway) > before
    assert answers(gateway) == expected

    checkpoint = swaps.shown(gateway)["checkpoint"]
    eventually(lambda: index_of(story.folder).current.checkpoint == checkpoint)
    status = [DRAFTGATE, "status", "--json", f"--url={gateway.url}", f"--api-key={KEY}"]
    assert json.loads(subprocess.check_output(status, env=ENVIRON))["checkpoint"] == checkpoint
    (recording,) = (story.folder / "traffic").glob("*.jsonl")
    eventually(lambda: f'"drafter_checkpoint":"{checkpoint}"' in recording.read_text())
    # Nothing but weights, their config and the index has reached the folder.
    files = {one.name for one in (story.folder / "learnt").rglob("[!.]*") if one.is_file()}
    assert files <= {"learning.json", "config.json", "config.py", "model.safetensors"}


@in_story
def test_after_the_trainer_is_killed_serving_goes_on_and_so_does_learning(story):
    gateway, expected = story.gateway, answers(story.gateway)
    trainer_of(gateway).kill()
    eventually(lambda: state(gateway) == "failed")
    assert gateway.total("draftgate_learning_errors_total") == 1
    assert "The trainer was killed" in gateway.log
    assert answers(gateway) == expected
    eventually(lambda: state(gateway) == "waiting")


@in_story
def test_the_operators_swap_is_kept_and_its_undo_too(story, tmp_path):
    gateway = story.gateway
    learnt, command = swaps.shown(gateway), [DRAFTGATE, "swap", "--json", f"--url={gateway.url}"]
    other = swaps.edited(story.folder / learnt["model"], tmp_path / "other", forget)

    def swap(argument):
        variables = ENVIRON | {"DRAFTGATE_ADMIN_KEY": ADMIN_KEY}
        checkpoint = json.loads(subprocess.check_output([*command, argument], env=variables))
        assert index_of(story.folder).current.checkpoint == checkpoint["checkpoint"]
        return checkpoint["checkpoint"]

    assert swap(other) != learnt["checkpoint"] == swap("--undo")
    assert len(list((story.folder / "learnt").glob("checkpoint-*"))) == KEPT


@in_story
def test_a_replica_follows_and_takes_over_from_a_learner_that_is_killed(story, tmp_path):
    learner, replica = story.gateway, story.start(tmp_path)
    learnt = swaps.shown(learner)["checkpoint"]
    assert swaps.shown(replica)["checkpoint"] == learnt  # It has resumed from the folder.
    assert acceptance(replica) == acceptance(learner)
    eventually(lambda: state(replica) == "following")

    # The learner goes back to the untrained weights, and the replica then learns from those.
    worse = swaps.put(learner, undo=True).json()["checkpoint"]
    eventually(lambda: swaps.shown(replica)["checkpoint"] == worse != learnt)
    processes = learner.children()
    os.kill(learner.process.pid, signal.SIGKILL)
    eventually(lambda: not leftovers(processes))
    await_promotions(replica, 2)
    eventually(lambda: index_of(story.folder).current.checkpoint not in (worse, learnt))


CASES = {
    "a published eagle3, as on a GPU": ("qwen3", ["--spec-model=eagle3", "--async-scheduling"]),
    "a new dspark, as on a GPU": ("qwen3", ["--spec-method=dspark", "--async-scheduling"]),
    "a published dflash": ("qwen3", ["--spec-model=dflash"]),
    "mtp": ("qwen3_5", ["--spec-method=mtp"]),
    "a draft model, with two engines": ("qwen3", ["--spec-model=qwen2", "-dp=2"]),
}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("case", "target", "flags"),
    [
        pytest.param(
            case, *rest, id=case, marks=pytest.mark.xdist_group(f"engine/test_learning/{case}")
        )
        for case, rest in CASES.items()
    ],
)
def test_each_method_learns_and_changes_no_answer(tiny, tmp_path, write, case, target, flags):
    if "draft model" in case:  # Of the MiMo checkpoint, only the Qwen2 model is wanted.
        folder = swaps.edited(tiny / "mimo", tiny / "qwen2", drop_mtp)
        config = json.loads((folder / "config.json").read_text())
        config |= {"architectures": ["Qwen2ForCausalLM"], "num_nextn_predict_layers": 0}
        (folder / "config.json").write_text(json.dumps(config))
    write(WITHOUT_TORCHVISION if case == "mtp" else "", "sitecustomize.py")
    variables = {"PYTHONPATH": os.pathsep.join([ENVIRON["PYTHONPATH"], str(tmp_path)])}
    if "GPU" in case:
        variables = on_v2(sources(IMAGE_VERSION), AS_ON_GPU)
    flags = [flag.replace("model=", f"model={tiny}/") for flag in flags]
    with learning(tmp_path, tiny / target, *flags, **variables) as gateway:
        assert ("SteeredAsyncScheduler" in gateway.log) == ("GPU" in case)
        before, expected = acceptance(gateway), answers(gateway)
        await_promotions(gateway, 1)
        assert acceptance(gateway) > before
        assert answers(gateway) == expected


def forget(tensors):
    """With its layers' rows in another order, a head is as good as one that never learnt."""
    for name in [name for name in tensors if "proj" in name or name == "fc.weight"]:
        tensors[name] = tensors[name].roll(1, dims=0)


def drop_mtp(tensors):
    for name in [name for name in tensors if "mtp" in name]:
        del tensors[name]


@pytest.mark.xdist_group("engine/test_learning/rollback")
def test_it_outlives_a_full_disk_and_undoes_a_bad_promotion(tiny, tmp_path):
    paths = os.pathsep.join([ENVIRON["PYTHONPATH"], str(ROOT / "tests/engine/spoiling")])
    flags = [f"--spec-model={tiny}/eagle3", "--spec-tokens=2"]
    with learning(tmp_path, tiny / "qwen3", *flags, PYTHONPATH=paths) as gateway:
        first, expected = swaps.shown(gateway)["checkpoint"], answers(gateway)
        with traffic(gateway):
            eventually(lambda: "No space left on device" in gateway.log)
            assert gateway.total("draftgate_learning_errors_total") == 1
            assert any(
                wait_until(lambda: gateway.total(SWAPS, outcome="rolled_back")) for _ in "12"
            )
        assert f"is now {first} ({tiny}/eagle3), rolled back" in gateway.log
        assert answers(gateway) == expected
        await_promotions(gateway, 2)  # The trainer goes on from the weights that serve.
        assert gateway.total(SWAPS, outcome="rolled_back") == 1
