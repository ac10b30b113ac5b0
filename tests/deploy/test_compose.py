import re
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from app.config.keys import lacks_required_key
from app.config.layers import METRICS_KEY_VARIABLE, PUBLISHED_VARIABLE
from app.errors import UsageError
from app.server.banner import exposure_warning
from tests.deploy.tools import compose, tool
from tests.support import ROOT

BASES = {
    (): "docker.io/vllm/vllm-openai-rocm:v{}",
    ("nvidia",): "docker.io/vllm/vllm-openai:v{}",
    ("cpu",): "docker.io/vllm/vllm-openai-cpu:v{}-x86_64",
}
COMBINATIONS = [(*hardware, *router) for hardware in BASES for router in ((), ("router",))]
COMBINATIONS.append(("router", "router-8"))
EXAMPLE = (ROOT / ".env.example").read_text()
DOCKERFILE = (ROOT / "Dockerfile.rocm").read_text()
(VERSION,) = re.findall(r"^ARG VLLM_VERSION=(.+)$", DOCKERFILE, re.MULTILINE)


@pytest.fixture(params=COMBINATIONS, ids=lambda names: "+".join(names) or "rocm")
def overrides(request):
    return request.param


@pytest.fixture
def services(tmp_path, overrides):
    return compose(tmp_path, *overrides)


def gateways(services):
    return {name: one for name, one in services.items() if name.startswith("gateway")}


def started_by(accepted, gateway, folder):
    return accepted(gateway["command"], gateway["environment"], folder)


def base_image(arguments):
    """The image that FROM names with these build arguments. A shell expands them as Docker does."""
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)$", DOCKERFILE, re.MULTILINE))
    assert arguments.keys() <= defaults.keys()
    (base,) = re.findall(r"^FROM (.+)$", DOCKERFILE, re.MULTILINE)
    lines = [f"{name}={value}" for name, value in (defaults | arguments).items()]
    script = "\n".join([*lines, f"printf %s {base}"])
    return subprocess.check_output(["sh", "-uc", script], env={}, text=True)


def seconds(duration):
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(n) * units[unit] for n, unit in re.findall(r"(\d+)([hms])", duration))


def test_every_override_is_in_a_combination():
    files = {path.stem for path in (ROOT / "deploy/compose").iterdir()}
    assert files == {name for names in COMBINATIONS for name in names}


def test_the_gateways_start_and_have_time_to_drain(services, overrides, accepted, tmp_path, caplog):
    assert len(gateways(services)) == 1 + ("router" in overrides) + 6 * ("router-8" in overrides)
    for gateway in gateways(services).values():
        deployment, args = started_by(accepted, gateway, tmp_path)
        cpu = "cpu" in overrides
        assert args.model == ("HuggingFaceTB/SmolLM2-1.7B-Instruct" if cpu else "Qwen/Qwen3-8B")
        assert deployment.drafter.model
        assert (args.host, args.port, args.tensor_parallel_size) == ("0.0.0.0", 8000, 1)
        assert seconds(gateway["stop_grace_period"]) >= args.shutdown_timeout + 20 > 20
    assert "not a Draftgate variable" not in caplog.text


def test_the_default_is_the_whole_product(tmp_path, accepted):
    deployment, args = started_by(accepted, compose(tmp_path)["gateway"], tmp_path)
    # With neither set, `auto` and the lookup are on, and a start that fails falls back.
    assert (deployment.drafter.num_speculative_tokens, deployment.drafter.lookup) == (None, None)
    assert args.max_model_len is None
    assert (args.reasoning_parser, args.tool_call_parser) == ("qwen3", "hermes")
    assert args.enable_auto_tool_choice


def test_the_router_reaches_each_of_eight_gateways_on_its_own_gpu(tmp_path):
    services = compose(tmp_path, "router", "router-8")
    gpus = [one["environment"]["CUDA_VISIBLE_DEVICES"] for one in gateways(services).values()]
    assert gpus == list("01234567")
    assert services["router"]["command"][1:] == [f"http://{n}:8000" for n in gateways(services)]


@pytest.mark.parametrize(("dotenv", "warned"), [("", False), ("GATEWAY_BIND=0.0.0.0", True)])
def test_only_a_published_gateway_warns_that_it_has_no_key(tmp_path, dotenv, warned):
    published = compose(tmp_path, dotenv=dotenv)["gateway"]["environment"][PUBLISHED_VARIABLE]
    with socket.socket() as listener:
        listener.bind(("0.0.0.0", 0))
        assert bool(exposure_warning(listener, False, published)) == warned


@pytest.mark.parametrize("router", [(), ("router",), ("router", "router-8")], ids=len)
@pytest.mark.parametrize(
    ("dotenv", "refused"),
    [
        ("", False),
        ("GATEWAY_BIND=0.0.0.0", True),
        ("GATEWAY_BIND=0.0.0.0\nDRAFTGATE_PUBLISHED_ON=127.0.0.1", True),
        ("GATEWAY_BIND=0.0.0.0\nDRAFTGATE_API_KEY=k", False),
        ("GATEWAY_BIND=0.0.0.0\nDRAFTGATE_API_KEY_FILE=deploy/secrets/keys", False),
        ("GATEWAY_BIND=0.0.0.0\nDRAFTGATE_NO_AUTH=true", False),
    ],
)
def test_a_published_gateway_needs_a_key_or_no_auth(tmp_path, accepted, router, dotenv, refused):
    for gateway in gateways(compose(tmp_path, *router, dotenv=dotenv)).values():
        deployment, _ = started_by(accepted, gateway, tmp_path)
        assert lacks_required_key(deployment, gateway["environment"]) == refused


def test_a_key_comes_from_the_shell_too_and_an_empty_one_refuses_the_start(tmp_path, accepted):
    def keys(**sources):
        return started_by(accepted, compose(tmp_path, **sources)["gateway"], tmp_path)[1].api_key

    assert (keys(), keys(DRAFTGATE_API_KEY="k")) == (None, ["k"])
    for empty in ({"DRAFTGATE_API_KEY": ""}, {"dotenv": "DRAFTGATE_API_KEY=${UNSET:-}"}):
        with pytest.raises(UsageError, match="DRAFTGATE_API_KEY: the key is empty"):
            keys(**empty)


def mounts(service):
    return {Path(volume["target"]): volume["source"] for volume in service["volumes"]}


def test_prometheus_reads_the_metrics_key_that_the_gateways_write(services):
    (job,) = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())[
        "scrape_configs"
    ]
    read = Path("/etc/prometheus", job["authorization"]["credentials_file"])
    for gateway in gateways(services).values():
        written = Path(gateway["environment"][METRICS_KEY_VARIABLE])
        assert written.name == read.name
        assert mounts(gateway)[written.parent] == mounts(services["prometheus"])[read.parent]


def test_recordings_have_their_own_volume_and_the_older_one_is_still_there(services):
    (example,) = re.findall(r"DRAFTGATE_RECORD=(.+)", EXAMPLE)
    for gateway in gateways(services).values():
        mounted, folder = mounts(gateway), Path(gateway["working_dir"])
        assert mounted[Path(example).parent] == mounted[folder] == "data"
        assert mounted[folder / "deploy"] == mounted[Path("/etc/draftgate/deploy")]
        assert mounted[Path("/cache")] == "compile-cache"


def test_one_line_has_every_gateway_learn_in_one_volume(tmp_path, overrides, accepted):
    (line,) = re.findall(r"DRAFTGATE_LEARN=.+", EXAMPLE)
    for gateway in gateways(compose(tmp_path, *overrides, dotenv=line)).values():
        deployment, _ = started_by(accepted, gateway, tmp_path)
        assert mounts(gateway)[Path(deployment.server.learn).parent] == "data"


def test_each_gateway_gets_its_hardware_and_no_other(services, overrides):
    hardware = tuple(name for name in overrides if not name.startswith("router"))
    workflow = yaml.safe_load((ROOT / ".github/workflows/images.yml").read_text())
    published = [
        base_image({"VLLM_IMAGE": row["image"], "TAG_SUFFIX": row["suffix"]})
        for row in workflow["jobs"]["publish"]["strategy"]["matrix"]["include"]
    ]
    for gateway in gateways(services).values():
        base = base_image(gateway["build"]["args"])
        assert base == BASES[hardware].format(VERSION)
        assert base in published
        devices = [device["source"] for device in gateway.get("devices", [])]
        assert devices == ([] if hardware else ["/dev/kfd", "/dev/dri"])
        assert ({"video", "render"} <= set(gateway.get("group_add", []))) == (not hardware)
        assert ("nvidia" in str(gateway.get("deploy"))) == ("nvidia" in hardware)


@pytest.mark.parametrize("hardware", BASES)
@pytest.mark.parametrize("given", ["example.com/mine:1", ""])
def test_a_base_image_in_dotenv_wins_unless_it_is_empty(tmp_path, hardware, given):
    services = compose(tmp_path, *hardware, "router", dotenv=f"BASE_IMAGE={given}")
    bases = [base_image(gateway["build"]["args"]) for gateway in gateways(services).values()]
    assert bases == [given or BASES[hardware].format(VERSION)] * 2


def test_the_images_vllm_is_given_once():
    names = ["Dockerfile.rocm", "docker-compose.yml", ".github/workflows/images.yml"]
    paths = [ROOT / name for name in (*names, "docs/deployment.md")]
    given = [
        line
        for path in (*paths, *(ROOT / "deploy/compose").iterdir())
        for line in path.read_text().splitlines()
        if VERSION in line or re.search(r"vllm-openai[\w-]*:v?\d|VLLM_VERSION[=:] ?.?\d", line)
    ]
    assert given == [f"ARG VLLM_VERSION={VERSION}"]


def test_services_are_pinned_restarted_and_on_loopback(services):
    published = []
    for service in services.values():
        assert service["restart"] == "unless-stopped"
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        published += [(port["host_ip"], port["published"]) for port in service.get("ports", [])]
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or Path(volume["source"]).exists()
    assert sorted(published) == [("127.0.0.1", port) for port in ("3000", "8000", "9090")]


@pytest.mark.parametrize(("router", "public"), [((), {"gateway"}), (("router",), {"proxy"})])
def test_gateway_bind_publishes_only_the_clients_way_in(tmp_path, router, public):
    services = compose(tmp_path, *router, dotenv="GATEWAY_BIND=0.0.0.0")
    assert {name for name, one in services.items() if "0.0.0.0" in str(one.get("ports"))} == public


def test_prometheus_scrapes_every_gateway(services):
    mounted = {volume["target"]: volume["source"] for volume in services["prometheus"]["volumes"]}
    (group,) = yaml.safe_load(Path(mounted["/etc/prometheus/targets.yml"]).read_text())
    assert group["targets"] == [f"{name}:8000" for name in gateways(services)]


def test_the_example_as_it_stands_changes_nothing(tmp_path):
    assert compose(tmp_path) == compose(tmp_path, dotenv=EXAMPLE)


@pytest.mark.parametrize("line", re.findall(r"^#(\w+=.+)$", EXAMPLE, re.MULTILINE))
def test_each_line_of_the_example_is_accepted(tmp_path, accepted, line, caplog):
    for gateway in gateways(compose(tmp_path, dotenv=line)).values():
        _, args = started_by(accepted, gateway, tmp_path)
        assert (args.host, args.port) == ("0.0.0.0", 8000)
    assert "not a Draftgate variable" not in caplog.text


@pytest.mark.parametrize("number", [104, 993, 2000])
def test_a_render_group_is_added_whether_it_is_listed_or_not(tmp_path, number):
    for gateway in gateways(compose(tmp_path, "router", dotenv=f"RENDER_GID={number}")).values():
        assert number in [int(group) for group in gateway["group_add"] if group.isdigit()]


@pytest.mark.parametrize("saved", ["{}\n", "\ufeff{}\r\n\r\n", "{}"], ids=["lf", "windows", "bare"])
def test_one_line_swaps_the_drafter(tmp_path, accepted, saved):
    services = compose(tmp_path, dotenv=saved.format("DRAFTGATE_PRESET=qwen3-8b-dflash"))
    deployment, _ = started_by(accepted, services["gateway"], tmp_path)
    assert (deployment.model, deployment.drafter.method) == ("Qwen/Qwen3-8B", "dflash")
    assert deployment.drafter.num_speculative_tokens == 11
    assert "reasoning_parser" not in deployment.engine


@pytest.mark.parametrize("hardware", BASES)
def test_a_preset_that_the_file_overrides_gets_a_warning(tmp_path, accepted, caplog, hardware):
    services = compose(tmp_path, *hardware, dotenv="DRAFTGATE_PRESET=qwen3-8b-dflash")
    started_by(accepted, services["gateway"], tmp_path)
    assert ("both overridden by deploy/cpu-draft" in caplog.text) == (hardware == ("cpu",))


def test_each_secret_reaches_only_its_service(tmp_path, accepted):
    dotenv = "DRAFTGATE_API_KEY='k$ey #1'\nHF_TOKEN=hub-token\nGRAFANA_PASSWORD=pass-word\n"
    services = compose(tmp_path, "router", dotenv=dotenv)
    holders = {
        secret: {name for name, service in services.items() if secret in str(service)}
        for secret in ("k$ey #1", "hub-token", "pass-word")
    }
    both = {"gateway", "gateway-2"}
    assert holders == {"k$ey #1": both, "hub-token": both, "pass-word": {"grafana"}}
    assert started_by(accepted, services["gateway"], tmp_path)[1].api_key == ["k$ey #1"]


def test_the_workflows_are_valid():
    workflows = list((ROOT / ".github/workflows").iterdir())
    assert tool("actionlint", "-shellcheck=", *workflows) == ""
