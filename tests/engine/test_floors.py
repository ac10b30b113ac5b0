"""The dependencies in pyproject.toml are enough, even at their floors (the oldest allowed).

test_start_and_stop.py serves at the floors.
"""

import ast
import subprocess
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.engine.floors import at_the_floors, declared
from tests.support import ENVIRON, ROOT

# pydantic pins pydantic_core. The other third-party packages are vLLM or come with it.
UNDECLARED = {
    "drafters",
    "vllm",
    "torch",
    "triton",
    "numba",
    "tokenizers",
    "msgspec",
    "pydantic_core",
}
# The trainer has an environment of its own, which `app.training.environment` declares.
UNDECLARED |= {"speculators", "transformers", "safetensors"}
# Between them, these modules of tests/fast use each dependency.
WITHOUT_VLLM = ["app", "bench", "check_sources", "deployment_file", "report", "workloads"]


def imported():
    for path in [*ROOT.glob("app/**/*.py"), *ROOT.glob("drafters/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_package_that_is_imported_is_declared():
    providers = packages_distributions()
    modules = set(imported()) - sys.stdlib_module_names - UNDECLARED
    needed = {canonicalize_name(providers[module][0]) for module in modules}
    assert needed <= {canonicalize_name(Requirement(line).name) for line in declared()}


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the floors have wheels for 3.11 only")
def test_what_needs_no_vllm_works_at_the_floors(tmp_path):
    environ = ENVIRON | {"PYTHONPATH": at_the_floors(tmp_path, beside_vllm=False)}
    environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    tests = [f"tests/fast/test_{name}.py" for name in WITHOUT_VLLM]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", *tests]
    result = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
