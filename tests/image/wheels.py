"""The trainer's packages as files, so that a build on a stand-in base needs no network."""

import subprocess
import sys
from importlib.metadata import distributions

from app.training.environment import trainer_python


def write_trainer_wheels(folder):
    """Those that the trainer needs beyond this environment's packages, which the base has."""
    (own,) = trainer_python().parent.parent.glob("lib/python*/site-packages")
    pins = [f"{one.name}=={one.version}" for one in distributions(path=[str(own)])]
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", f"--wheel-dir={folder}", *pins], check=True)
    return folder


if __name__ == "__main__":
    write_trainer_wheels(sys.argv[1])
