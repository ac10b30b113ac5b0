"""Images in the place of those that Compose would pull. None of them needs a registry.

All are Debian 12, with its own Prometheus and nginx. The gateway's base has this environment's
packages, and so the CPU vLLM. The router has the release that Compose pins. Grafana has none.
"""

import contextlib
import json
import subprocess
import sysconfig

from tests.deploy.tools import BIN
from tests.support import ROOT

# `make test-compose` writes these two.
DEBIAN, WHEELS = ROOT / "build/stand-in.tar", ROOT / "build/wheels"
BASE, PROMETHEUS, ROUTER, NGINX = (
    f"draftgate-stand-in/{name}" for name in ("vllm", "prometheus", "router", "nginx")
)
# Every image that is made from the stand-ins inherits it, and no other is removed.
LABEL = "draftgate.stand-in=true"
PACKAGES = "/usr/local/lib/python3.11/dist-packages"
PATH = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ROUTER_SCRIPT = "#!/usr/bin/python3\nfrom vllm_router.launch_router import main\nmain()\n"


def docker(*words, **options):
    done = subprocess.run(["docker", *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def derive(debian, name, *changes, packages=None, program=None, top=None):
    container = docker("create", debian, "true")
    try:
        if packages:
            pack = ["tar", "--create", "--exclude=*draftgate*", "--directory", packages, "."]
            with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
                docker("cp", "-", f"{container}:{PACKAGES}", stdin=tar.stdout)
        if program:
            docker("cp", program, f"{container}:/usr/local/bin/")
        if top:
            docker("cp", top, f"{container}:/")
        docker("commit", *(f"--change={change}" for change in (PATH, *changes)), container, name)
    finally:
        docker("rm", container)


def starting(*command):
    return f"ENTRYPOINT {json.dumps(command)}", "CMD []"


@contextlib.contextmanager
def images(folder):
    debian = docker("import", f"--change=LABEL {LABEL}", DEBIAN)
    try:
        # pip builds with the packages that are there, and so needs no network.
        offline = "ENV PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 HF_HUB_OFFLINE=1"
        offline += " PIP_FIND_LINKS=/wheels"
        ours = sysconfig.get_path("purelib")
        derive(debian, BASE, offline, *starting("vllm", "serve"), packages=ours, top=WHEELS)
        flags = ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]
        # As in the real image, it is not root, and so must be let read the metrics key.
        (storage := folder / "prometheus").mkdir()
        storage.chmod(0o777)
        derive(debian, PROMETHEUS, "USER nobody", *starting("prometheus", *flags), top=storage)
        derive(debian, NGINX, *starting("nginx", "-g", "daemon off;"))
        (script := folder / "vllm-router").write_text(ROUTER_SCRIPT)
        script.chmod(0o755)
        (routers,) = BIN.parent.glob("python/lib/python*/site-packages")
        derive(debian, ROUTER, "USER 10001", packages=routers, program=script)
        yield
    finally:
        docker("image", "prune", "--all", "--force", f"--filter=label={LABEL}")
