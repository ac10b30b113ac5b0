"""The wheel and the source archive, as a user who has an `app` package of their own gets them."""

import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.engine.installing import environment_with_vllm, pip_install, run
from tests.support import ENVIRON, ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "--directory", folder]
    run(*build, "--target=sdist", cwd=ROOT)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "source", filter="data")
    run(*build, "--target=wheel", cwd=next((folder / "source").iterdir()))
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_and_no_app(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert {name.partition("/")[0] for name in names} == {"draftgate", "drafters"}
    sources = (path for path in (ROOT / "app").rglob("*.*") if "__pycache__" not in path.parts)
    assert {f"draftgate/{path.relative_to(ROOT / 'app')}" for path in sources} <= names


def test_it_runs_in_a_folder_that_holds_an_app(wheel, tmp_path, checkpoints):
    environment = environment_with_vllm(tmp_path / "venv")
    assert pip_install(environment, wheel) == ["draftgate"]
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text("raise SystemExit('This is not Draftgate.')")
    check = ["check", checkpoints / "qwen3", "--spec-method=ngram", "--platform=rocm"]
    environ = {name: value for name, value in ENVIRON.items() if name != "PYTHONPATH"}
    for command in (["bin/draftgate"], ["bin/python", "-m", "draftgate"]):
        words = [environment / command[0], *command[1:], *check]
        result = subprocess.run(words, cwd=tmp_path, env=environ, capture_output=True, text=True)
        assert (result.returncode, "ngram" in result.stdout) == (0, True), result.stderr


def test_no_module_names_the_package_app():
    """That name does not exist where it is installed."""
    for path in (ROOT / "app").rglob("*.py"):
        for sign in ("from app ", "from app.", "import app\n", "import app.", '"app.', '"app"'):
            assert sign not in path.read_text(), path
