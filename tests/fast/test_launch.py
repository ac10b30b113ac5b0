"""How `tune` and `verify` start `draftgate serve`."""

import psutil
import yaml

from app.config import Deployment
from app.measure.launch.launcher import Launcher, _stop
from tests.support import ENVIRON


def test_a_childs_file_neither_records_nor_opens_anything(tmp_path):
    server = {"record": "traffic", "host": "0.0.0.0", "share_cache": True, "max_n": 3}
    deployment = Deployment(model="m", server=server)
    process = Launcher({}, ENVIRON, 1, 1)._start(deployment, tmp_path / "log", 0, {})
    _stop(process, tmp_path / "log")
    assert yaml.safe_load((tmp_path / "log.yaml").read_text())["server"] == {"max_n": 3}


def test_a_child_gets_no_learning_folder_from_its_file_or_a_variable(tmp_path):
    folder, log = str(tmp_path / "learnt"), tmp_path / "log"
    deployment = Deployment(model="m", server={"learn": folder, "learn_share": 0.5})
    launcher = Launcher({}, {**ENVIRON, "DRAFTGATE_LEARN": folder}, 1, 1)
    process = launcher._start(deployment, log, 0, {})
    environ = psutil.Process(process.pid).environ()
    _stop(process, log)
    assert ("PATH" in environ, "DRAFTGATE_LEARN" in environ) == (True, False)
    assert "server" not in yaml.safe_load((tmp_path / "log.yaml").read_text())


def test_each_start_has_a_new_seed_and_the_same_file(tmp_path):
    deployment, log, seeds = Deployment(model="m", engine={"seed": 7}), tmp_path / "log", set()
    for _ in range(3):
        process = Launcher({}, ENVIRON, 1, 1)._start(deployment, log, 0, {})
        _stop(process, log)
        seeds |= {word for word in process.args if word.startswith("--seed=")}
        assert yaml.safe_load((tmp_path / "log.yaml").read_text())["engine"] == {"seed": 7}
    assert len(seeds) == 3


def test_a_secret_reaches_the_child_but_not_its_command_line(tmp_path):
    # The child refuses this key as it reads its flags, which shows that they came.
    secrets = {"hf_token": "s3cret-1", "loader": {"secret": "s3cret-2"}, "api-key": "${s3cret}"}
    deployment, log = Deployment(model="m"), tmp_path / "log"
    process = Launcher(secrets, ENVIRON, 1, 1)._start(deployment, log, 0, {})
    command = psutil.Process(process.pid).cmdline()
    assert process.wait(120) == 2
    _stop(process, log)
    assert "draftgate.cli.child" in command
    assert "--api-key: this is a placeholder" in log.read_text()
    assert "s3cret" not in str(command) + log.read_text() + (tmp_path / "log.yaml").read_text()


def test_a_stop_waits_for_the_orphans_of_a_gateway_that_has_crashed(tmp_path):
    (tmp_path / "crash.py").write_text(
        "import subprocess; subprocess.Popen(['sh', '-c', 'sleep 1; echo the last words'])"
    )
    launcher, log = Launcher({}, ENVIRON | {"PYTHONPATH": str(tmp_path)}, 1, 1), tmp_path / "log"
    process = launcher._spawn(["crash"], log, 0, {})
    process.wait(120)
    _stop(process, log)
    assert "the last words" in log.read_text()
