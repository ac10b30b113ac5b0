"""The trainer's virtual environment, which keeps `speculators` out of the user's own.

It reads the user's packages after its own, and so uses their build of torch for this GPU.

The image's build runs this module before Draftgate is installed, so it may import only `errors`.
"""

import compileall
import fcntl
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions, version
from pathlib import Path

from ..errors import DraftgateError

logger = logging.getLogger(__name__)

# Their own requirements would bring PyPI's torch, torchvision and torchaudio, all built for CUDA.
_WITHOUT_REQUIREMENTS = ["speculators==0.9.0", "hs-connectors==0.9.0", "accelerate>=1.10,<2"]
# What those import, with their bounds. None of these needs torch.
_WITH_REQUIREMENTS = [
    "datasets>=4,<=5.1.0",
    "loguru>=0.7.2",
    "numpy>=2,<=2.5.4",
    "openai>=2",
    "psutil",
    "pydantic-settings>=2",
    "rich",
    "transformers>=5,<=5.19.0",
    "typer>=0.12",
]


def trainer_python() -> Path:
    """Use the image's environment. With none that fits, build one in the cache on first use."""
    if os.path.exists((prebuilt := _prebuilt_folder()) / "installed"):
        return prebuilt / "bin/python"
    packages = _user_packages()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftgate")
    folder = cache / _name(packages)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "installed").exists():
                logger.info("Installing speculators in %s. This is done once.", folder)
                _build(folder, packages)
                (folder / "installed").touch()
    except OSError as error:
        raise DraftgateError(
            f"Cannot make the trainer's environment in {cache}: {error.strerror}. "
            "Point XDG_CACHE_HOME at a folder that you may write in."
        ) from error
    return folder / "bin/python"


def prebuild() -> None:
    """Build the environment beside this Python, where every user finds it."""
    folder = _prebuilt_folder()
    if (folder / "installed").exists():
        return
    try:
        _build(folder, _user_packages())
    except DraftgateError as error:
        # The log goes with the failed layer, so it is shown.
        log = folder.with_suffix(".log")
        sys.exit(f"{log.read_text() if log.exists() else ''}{error}")
    # The image's user cannot write bytecode here, and would compile it at every start.
    compileall.compile_dir(folder, quiet=2)
    (folder / "installed").touch()


def _user_packages() -> list[str]:
    return [path for path in sys.path if path.endswith("-packages")]


def _prebuilt_folder() -> Path:
    """Its name leaves the packages' paths out, because those differ from user to user."""
    return Path(sys.prefix, "share/draftgate", _name([]))


def _name(packages: list[str]) -> str:
    """It changes with the requirements, Python, torch and transformers."""
    made_of = packages, _WITHOUT_REQUIREMENTS, _WITH_REQUIREMENTS
    key = repr([*made_of, sys.version, version("torch"), version("transformers")])
    return f"trainer-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def _build(folder: Path, packages: list[str]) -> None:
    venv.create(folder, clear=True, symlinks=True)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    lines = (f"import site; site.addsitedir({path!r})\n" for path in packages)
    (own / "user.pth").write_text("".join(lines))
    python, log = str(folder / "bin/python"), folder.with_suffix(".log")
    install = [python, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check"]
    # Some of vLLM's images have only uv. Looking for pip's module would make setuptools warn.
    if not list(distributions(name="pip")):
        if shutil.which("uv") is None:
            raise DraftgateError("The trainer is installed with pip or uv. Install either.")
        install = ["uv", "pip", "install", "--python", python]
    with log.open("wb") as output:
        for arguments in (_WITH_REQUIREMENTS, ["--no-deps", *_WITHOUT_REQUIREMENTS]):
            if subprocess.run([*install, *arguments], stdout=output, stderr=output).returncode:
                raise DraftgateError(
                    f"speculators could not be installed, and {log} says why. "
                    "Check the network, or name a mirror of PyPI in PIP_INDEX_URL."
                )


if __name__ == "__main__":
    prebuild()
