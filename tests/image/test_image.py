"""The base is a stand-in: Debian, with this environment's packages and so the CPU vLLM."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from testkit.tiny_model import write_tiny_model
from tests.engine.gateway import starting
from tests.image.wheels import write_trainer_wheels
from tests.support import ROOT

pytestmark = pytest.mark.timeout(3600)

PACKAGES = "usr/local/lib/python3.11/dist-packages"
# What a container runtime does, with the host's network. Usage: sh -c ENTER sh ROOT USER FOLDER ...
ENTER = """
root=$1 user=$2 folder=$3; shift 3
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
exec chroot --userspec="$user" "$root" env --chdir="$folder" "$@"
"""
FIND_TRAINER = "from draftgate.training.environment import trainer_python; print(trainer_python())"


def run(*command, check=True):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0 or not check, result.stdout[-4000:]
    return result


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """With a store of its own, which is removed at the end."""
    if os.geteuid() or not (shutil.which("buildah") and shutil.which("debootstrap")):
        pytest.fail("Install buildah and debootstrap, and run this as root.", pytrace=False)
    if sys.version_info[:2] != (3, 11):
        pytest.fail("The stand-in has Python 3.11, so make .venv with that.", pytrace=False)
    store = tmp_path_factory.mktemp("buildah")

    def buildah(*words, **options):
        return run("buildah", f"--root={store}/root", f"--runroot={store}/run", *words, **options)

    yield buildah
    buildah("rm", "--all")
    buildah("rmi", "--all", "--force")


def mounted(buildah, image):
    container = buildah("from", "--quiet", "--pull-never", image).stdout.split()[-1]
    return container, Path(buildah("mount", container).stdout.split()[-1])


@pytest.fixture(scope="module")
def base(buildah):
    container, root = mounted(buildah, "scratch")
    extras = "--include=python3,python3-dev,libnuma1,libgomp1,g++,procps"
    run("debootstrap", "--variant=minbase", extras, "bookworm", root)
    ours = shutil.ignore_patterns("*draftgate*")
    shutil.copytree(sysconfig.get_path("purelib"), root / PACKAGES, ignore=ours, dirs_exist_ok=True)
    # pip builds with the packages that are there, and so needs no network.
    offline = ["--env=PIP_NO_INDEX=1", "--env=PIP_NO_BUILD_ISOLATION=0"]
    write_trainer_wheels(root / "wheels")
    offline.append("--env=PIP_FIND_LINKS=/wheels")
    path = "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    buildah("config", *offline, path, '--entrypoint=["vllm", "serve"]', container)
    buildah("commit", "--quiet", "--rm", "--format=docker", container, "stand-in")
    return "localhost/stand-in"


def build(buildah, base, context, **options):
    flags = ["--isolation=chroot", "--format=docker", "--pull-never", "--tag=draftgate"]
    flags += [f"--build-arg=BASE_IMAGE={base}", f"--file={context}/Dockerfile.rocm"]
    return buildah("bud", *flags, context, **options)


def test_the_image_serves_as_process_1_without_root_and_drains(buildah, base, tmp_path):
    build(buildah, base, ROOT)
    config = json.loads(buildah("inspect", "--type=image", "draftgate").stdout)["Docker"]["config"]
    _, root = mounted(buildah, "localhost/draftgate")
    write_tiny_model(root / "models/tiny")

    def inside(*command):
        enter = ["unshare", "--pid", "--mount", "--kill-child", "sh", "-ec", ENTER, "sh", root]
        variables = [*config["Env"], "DRAFTGATE_HOST=127.0.0.1"]
        return [*enter, config["User"], config["WorkingDir"], "-i", *variables, *command]

    shutil.rmtree(root / "wheels")  # Nothing can be installed from here on.
    trainer = run(*inside("python3", "-c", FIND_TRAINER)).stdout.strip()
    assert trainer.startswith("/usr/share/draftgate/")
    assert not (root / "cache/draftgate").exists()
    run(*inside(trainer, "-c", "import speculators, draftgate.training.trainer.__main__"))

    flags = ["/models/tiny", "--spec-model=/models/tiny", "--spec-tokens=2"]
    serve = inside("DRAFTGATE_PORT={port}", *config["Entrypoint"], *flags)
    weights = root / "models/tiny/model.safetensors"
    weights.chmod(0o600)
    with starting(serve, tmp_path) as one:
        assert one.process.wait(600) == 1
        assert "let this user read it" in one.log.splitlines()[-1]

    weights.chmod(0o644)
    with starting(serve, tmp_path) as one:
        port = f"DRAFTGATE_PORT={one.url.rpartition(':')[2]}"
        health = inside(port, *config["Healthcheck"]["Test"][1:])
        assert run(*health, check=False).returncode == 1
        one.server.wait_for("/ready")
        run(*health)
        run(*inside("touch", "/models/written", "/cache/written", "/data/written"))
        assert "ok     drafts" in run(*inside("draftgate", "smoke", "--url", one.url)).stdout

        (first,) = psutil.Process(one.process.pid).children()
        status = Path(f"/proc/{first.pid}/status").read_text()
        assert f"NSpid:\t{first.pid}\t1\n" in status
        assert first.uids().real == 10001
        request = {"model": one.model, "prompt": "a", "max_tokens": 400, "temperature": 0}
        with one.openai.completions.create(**request, stream=True) as stream:
            text = next(stream).choices[0].text
            first.send_signal(signal.SIGTERM)
            text += "".join(chunk.choices[0].text for chunk in stream)
        assert len(text) == 400
        assert one.process.wait(60) == 0
