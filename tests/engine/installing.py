"""Install Draftgate as a user would: into an environment that already has a vLLM."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

from tests.support import ENVIRON, ROOT

OFFLINE = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]


def run(*command, cwd=None):
    environ = {k: v for k, v in ENVIRON.items() if not k.startswith("GIT_")}
    result = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def repository(folder):
    """The working tree, committed to a new repository."""
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--no-verify", "-m", "test", cwd=folder)
    return folder


def environment_with_vllm(folder):
    """Every package of ours but Draftgate, linked and not copied."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "draftgate" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return folder


def pip_install(environment, requirement):
    """The names of what pip installed. With no index, a need to replace a package is an error."""
    pip = [environment / "bin/python", "-m", "pip", "install", "--quiet", "--report=-", *OFFLINE]
    return [item["metadata"]["name"] for item in json.loads(run(*pip, requirement))["install"]]
