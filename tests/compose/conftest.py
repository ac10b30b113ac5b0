"""A clone that Compose runs under a real Docker engine, with a tiny model and stand-in images."""

import os
import subprocess
import sys

import httpx
import pytest

from app.measure.launch.launcher import free_port
from testkit.tiny_model import write_tiny_model
from tests.compose import stand_ins
from tests.deploy.tools import BIN
from tests.engine.installing import repository

DEPLOYMENT = """\
version: 1
model: deploy/tiny
drafter: {method: ngram}
engine: {served_model_name: tiny, kv_cache_memory_bytes: 64M}
"""
STAND_INS = f"""\
services:
  prometheus: {{image: {stand_ins.PROMETHEUS}, pull_policy: never}}
  grafana: {{profiles: [no-image]}}
"""
ROUTER_STAND_INS = f"""\
  router: {{build: !reset null, image: {stand_ins.ROUTER}, pull_policy: never}}
  proxy: {{image: {stand_ins.NGINX}, pull_policy: never}}
"""


class Clone:
    def __init__(self, folder, router):
        self.folder = repository(folder)
        write_tiny_model(folder / "deploy/tiny")
        (folder / "deploy/tiny/model.safetensors").chmod(0o644)
        (folder / "deploy/tiny.yaml").write_text(DEPLOYMENT)
        (folder / "stand-ins.yml").write_text(STAND_INS + ROUTER_STAND_INS * router)
        files = ["docker-compose.yml", "deploy/compose/cpu.yml"]
        files += ["deploy/compose/router.yml"] * router + ["stand-ins.yml"]
        ports = {"GATEWAY_PORT": free_port(), "PROMETHEUS_PORT": free_port()}
        self.http, self.prometheus = (
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
            for port in ports.values()
        )
        self.configure(
            **ports,
            COMPOSE_FILE=":".join(files),
            # The user's engine may be running the real project.
            COMPOSE_PROJECT_NAME=f"draftgate-test-{ports['GATEWAY_PORT']}",
            BASE_IMAGE=stand_ins.BASE,
            DRAFTGATE_CONFIG="deploy/tiny.yaml",
            DRAFTGATE_RECORD="traffic",
            OMP_NUM_THREADS=1,
        )

    def configure(self, **variables):
        with (self.folder / ".env").open("a") as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items())

    def compose(self, *words, code=0):
        # Without the developer's variables, which Compose would read.
        environ = {k: v for k, v in os.environ.items() if k.startswith(("DOCKER_", "PATH", "HOME"))}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(
            [BIN / "docker-compose", *words], cwd=self.folder, env=environ, **output
        )
        assert done.returncode == code, done.stdout[-4000:]
        return done.stdout

    def query(self, expression):
        answer = self.prometheus.get("/api/v1/query", params={"query": expression})
        return answer.raise_for_status().json()["data"]["result"]


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    if sys.version_info[:2] != (3, 11):
        pytest.fail("The stand-ins have Python 3.11, so make .venv with that.", pytrace=False)
    with stand_ins.images(tmp_path_factory.mktemp("images")):
        yield


@pytest.fixture(scope="module")
def clone(request, images, tmp_path_factory):
    """After `up --wait`, with the router's file if the module sets `ROUTER`."""
    clone = Clone(tmp_path_factory.mktemp("clone"), request.module.ROUTER)
    try:
        clone.compose("up", "--detach", "--wait", "--wait-timeout=600")
        yield clone
    finally:
        print(clone.compose("logs", "--tail=60"))
        clone.compose("down", "--volumes")
