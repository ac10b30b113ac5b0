"""The programs that `make test-deploy` installs."""

import json
import shutil
import subprocess

from tests.support import ENVIRON, ROOT

BIN = ROOT / "build/tools/bin"


def tool(name, *arguments, cwd=ROOT, text=None, **variables):
    # The developer's variables are left out, because Compose would read them.
    environ = {name: ENVIRON[name] for name in ENVIRON.keys() & {"PATH", "HOME"}} | variables
    result = subprocess.run(
        [BIN / name, *arguments], cwd=cwd, env=environ, input=text, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compose(folder, *overrides, dotenv="", **shell):
    """The services, as Compose resolves them in a clone with this .env and these variables."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    ignored = shutil.ignore_patterns("secrets")
    shutil.copytree(ROOT / "deploy", folder / "deploy", ignore=ignored, dirs_exist_ok=True)
    if overrides:
        files = ["docker-compose.yml", *(f"deploy/compose/{name}.yml" for name in overrides)]
        dotenv += f"\nCOMPOSE_FILE={':'.join(files)}\n"
    if dotenv:
        (folder / ".env").write_text(dotenv, newline="")
    resolved = tool("docker-compose", "config", "--format=json", cwd=folder, **shell)
    services = json.loads(resolved.replace("$$", "$"))["services"]
    for service in services.values():
        if variables := service.get("environment"):  # A container does not get one that is null.
            service["environment"] = {k: v for k, v in variables.items() if v is not None}
    return services
