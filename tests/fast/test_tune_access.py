"""The deployment that `tune` writes opens no more than the user's own file did."""

import json

import pytest
import yaml

from app.config import Deployment, load_deployment
from app.config.deployment import Server
from app.config.export import with_drafter
from app.config.own_file import OwnFile, read_own_file
from app.errors import UsageError
from tests.fast.world import Drafting

IMAGE = {"HOST": "0.0.0.0", "RECORD": "traffic", "SHARE_CACHE": "1", "API_KEY": "s3cret"}


@pytest.fixture
def quick(tune, world):
    world.drafters = {"ngram": Drafting(0.7, {1: 0.05, 8: 0.05})}
    return lambda *flags: tune("--k=2", "--spec-lookup=off", *flags, candidates=["ngram"])


@pytest.fixture
def in_the_image(monkeypatch):
    for name, value in IMAGE.items():
        monkeypatch.setenv(f"DRAFTGATE_{name}", value)


def served(tune, *flags, **environ):
    return load_deployment([f"--config={tune.out / 'deployment.yaml'}", *flags], environ)


@pytest.mark.usefixtures("in_the_image")
def test_the_images_variables_stay_out_of_the_file_and_are_named(quick, tune):
    outcome = quick()
    assert (outcome.code, served(tune).server) == (0, Server())
    assert "if you want them: --host, --share-cache, --record." in outcome.out


@pytest.mark.usefixtures("in_the_image")
def test_a_run_that_was_saved_without_its_own_file_resumes_with_it(quick, tune, world, write):
    config = write("server: {host: 10.0.0.1}", "own.yaml")
    world.interrupt_at = 6
    stopped = quick(f"--config={config}")
    assert (stopped.code, bool(stopped.results["runs"])) == (130, True)
    del stopped.results["own_file"]
    (tune.out / "results.json").write_text(json.dumps(stopped.results))
    assert "Resuming" in quick(f"--config={config}").err
    assert served(tune).server == Server(host="10.0.0.1")


def test_a_file_that_had_a_key_is_not_served_without_one(quick, tune, write):
    quick("--config", write("engine: {api_key: s3cret}\nserver: {host: 0.0.0.0}", "own.yaml"))
    assert not any("s3cret" in path.read_text() for path in tune.out.rglob("*.*"))
    with pytest.raises(UsageError, match="set DRAFTGATE_API_KEY"):
        served(tune)
    keyed = served(tune, DRAFTGATE_API_KEY="sk-new")
    assert (keyed.server.host, keyed.engine["api_key"]) == ("0.0.0.0", "sk-new")
    assert served(tune, "--api-key=sk-new").server.host == "0.0.0.0"


OPEN = {"host": "0.0.0.0", "record": "traffic", "share_cache": True, "max_n": 999}
SHUT = {"api_key_file": "keys", "close_metrics": True, "close_adapters": True, "max_n": 2}
NEUTRAL = {"port": 9, "skip_check": True, "log_format": "json"}


@pytest.mark.parametrize("source", ["flags", "variables"])
@pytest.mark.parametrize(
    ("own", "given", "written"),
    [
        ({}, OPEN, {}),
        ({}, {"no_auth": True}, {}),
        ({}, SHUT | NEUTRAL, SHUT | NEUTRAL),
        (OPEN, {}, OPEN),
        (OPEN, SHUT, OPEN | SHUT),
        (SHUT, OPEN | {"api_key_file": "more", "close_metrics": False}, SHUT),
        (
            OPEN,
            {"host": "::1", "record": "off", "share_cache": False},
            OPEN | {"host": "::1", "record": None, "share_cache": False},
        ),
        ({"record": "a"}, {"record": "b", "record_max_bytes": 9}, {"record": "a"}),
        ({}, {"learn": "a", "learn_share": 0.5}, {}),
        ({"learn": "a"}, {"learn": "off", "learn_share": 0}, {"learn": None, "learn_share": 0}),
        ({"max_n": "many"}, {"max_n": 2}, {"max_n": 2}),
    ],
)
def test_a_setting_is_taken_over_only_if_it_opens_nothing(write, source, own, given, written):
    argv, environ = ["m"], {"DRAFTGATE_CONFIG": write(yaml.safe_dump({"server": own}))}
    if source == "flags":
        argv += [f"--{name}={value}" for name, value in given.items()]
    else:
        environ |= {f"DRAFTGATE_{name.upper()}": str(value) for name, value in given.items()}
    confined = read_own_file(argv, environ).confine(load_deployment(argv, environ))
    assert confined.server.model_dump(exclude_unset=True) == written


def test_a_setting_that_is_added_later_stays_out(monkeypatch):
    class Later(Server):
        open_door: bool = False

    monkeypatch.setattr("app.config.own_file.Server", Later)
    deployment = Deployment(server=Later(open_door=True))
    assert not OwnFile().confine(deployment).server.open_door
    assert OwnFile(server={"open_door": True}).confine(deployment).server.open_door


HEAD = {"method": "eagle3", "model": "head"}


@pytest.mark.parametrize(
    ("own", "flags", "winner", "kept"),
    [
        ({"model": "m", "drafter": HEAD}, [], {"num_speculative_tokens": 2}, True),
        ({"model": "m", "drafter": HEAD}, ["--learn=other"], {}, True),
        ({"model": "m", "drafter": {"model": "head"}}, [], HEAD, True),
        ({"model": "m", "drafter": {"method": "mtp"}}, [], {}, True),
        ({"preset": "qwen3-8b-dflash"}, [], {}, True),
        ({"model": "head"}, ["m"], HEAD, True),
        ({"model": "m", "drafter": HEAD}, [], {"model": "new"}, False),
        ({"model": "m", "drafter": HEAD}, ["--spec-model=new"], {}, False),
        ({"model": "m", "drafter": HEAD}, ["other-target"], {}, False),
        ({"model": "m", "drafter": HEAD}, [], {"method": "ngram", "model": None}, False),
        ({"model": "m"}, [], {"method": "none"}, False),
        ({"model": "m"}, [], {"method": "mtp"}, False),
    ],
)
def test_a_learning_folder_stays_only_with_its_own_drafter(write, own, flags, winner, kept):
    argv = ["--config", write(yaml.safe_dump(own | {"server": {"learn": "learnt"}})), *flags]
    deployment = with_drafter(load_deployment(argv, {}), **winner)
    assert read_own_file(argv, {}).confine(deployment).server.learn == ("learnt" if kept else None)


def test_a_winner_that_is_another_drafter_does_not_learn_and_says_so(quick, tune, write, tmp_path):
    outcome = quick("--config", write(f"server: {{learn: {tmp_path / 'learnt'}}}", "own.yaml"))
    assert (outcome.code, served(tune).server) == (0, Server())
    assert "leaves out `learn`" in outcome.out
    assert not (tmp_path / "learnt").exists()
