import pytest
import yaml

from tests.deploy.tools import tool
from tests.support import ROOT

CHART = "deploy/kubernetes"
ALERTS = ROOT / "deploy/prometheus/alerts.yml"
EVERYTHING = {
    "deployment": {"version": 1, "model": 'a: "b" #c', "drafter": {"method": "ngram"}},
    "gpus": {"resource": "nvidia.com/gpu", "count": 2},
    "apiKeySecret": "keys",
    "adminKeySecret": "admin",
    "hubTokenSecret": "hub",
    "modelsClaim": "models",
    "cacheClaim": "kernels",
    "environment": {"DRAFTGATE_MAX_BODY_BYTES": 100_000_000, "DRAFTGATE_SPEC_TOKENS": 2},
    "drainSeconds": 600,
    "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "25%"},
    "serviceMonitor": {"labels": {"release": "prometheus"}},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "alerts": ALERTS.read_text(),
}
VALUES = {
    "defaults": {},
    "everything": EVERYTHING,
    "cpu": {"gpus": {"count": 0}, "serviceMonitor": {"enabled": False}},
}


def render(values, operator=True):
    kinds = ["--api-versions=monitoring.coreos.com/v1/ServiceMonitor"] * operator
    text = tool("helm", "template", "one", CHART, "--values=-", *kinds, text=yaml.safe_dump(values))
    return {one["kind"]: one for one in yaml.safe_load_all(text)}


def pod_of(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def validate(objects, folder):
    """Against the schemas of Kubernetes' own kinds, in the oldest release that we name."""
    own = [one for one in objects.values() if "coreos" not in one["apiVersion"]]
    (folder / "all.yaml").write_text(yaml.safe_dump_all(own))
    return tool("kubernetes-validate", "--strict", "-k", "1.32", folder / "all.yaml")


@pytest.fixture(params=VALUES.values(), ids=VALUES)
def objects(request):
    return render(request.param)


def test_the_chart_is_valid(objects, tmp_path):
    tool("helm", "lint", "--strict", CHART)
    assert validate(objects, tmp_path).count("passed for resource") == 4
    pod_of(objects)[1]["readinesProbe"] = {}
    with pytest.raises(AssertionError, match="readinesProbe"):
        validate(objects, tmp_path)


def test_the_pod_starts_the_gateway_and_outlasts_its_drain(objects, accepted, tmp_path):
    pod, container = pod_of(objects)
    (tmp_path / "deployment.yaml").write_text(objects["ConfigMap"]["data"]["deployment.yaml"])
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
    command = [word.replace(mounts["config"], str(tmp_path)) for word in container["args"]]
    environment = {one["name"]: one.get("value", "secret") for one in container["env"]}
    _, args = accepted(command, environment, tmp_path)
    assert args.model in ("Qwen/Qwen3-8B", EVERYTHING["deployment"]["model"])
    assert (args.host, args.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    unlist = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= unlist + args.shutdown_timeout + 20


def test_every_selector_finds_its_object(objects):
    pod = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"] == pod
    assert objects["PodDisruptionBudget"]["spec"]["selector"] == {"matchLabels": pod}
    if monitor := objects.get("ServiceMonitor"):
        service = objects["Service"]
        assert monitor["spec"]["selector"] == {"matchLabels": service["metadata"]["labels"]}
        assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_by_default_a_pod_has_an_amd_gpu_and_probes_and_none_is_lost_in_an_update():
    objects = render({})
    _, container = pod_of(objects)
    assert container["resources"]["limits"] == {"amd.com/gpu": 1}
    probes = [container[f"{name}Probe"] for name in ("startup", "readiness", "liveness")]
    assert [probe["httpGet"]["path"] for probe in probes] == ["/ready", "/ready", "/health"]
    assert objects["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert "ServiceMonitor" in objects


def test_another_drafter_rolls_the_pods():
    old, new = (
        render({"deployment": f"preset: qwen3-8b-{method}"})["Deployment"]["spec"]["template"]
        for method in ("dspark", "dflash")
    )
    assert old != new


def test_the_alerts_arrive_whole():
    rules = render(EVERYTHING)["PrometheusRule"]
    assert rules["spec"] == yaml.safe_load(ALERTS.read_text())
    assert rules["metadata"]["labels"]["release"] == "prometheus"


@pytest.mark.parametrize(
    ("values", "source"),
    [({}, {"emptyDir": {}}), (EVERYTHING, {"persistentVolumeClaim": {"claimName": "kernels"}})],
)
def test_compiled_kernels_outlive_a_pod_in_a_claim(values, source):
    pod, container = pod_of(render(values))
    assert {"name": "cache", "mountPath": "/cache"} in container["volumeMounts"]
    assert {"name": "cache", **source} in pod["volumes"]


def test_the_default_deployment_is_that_of_compose():
    deployment = render({})["ConfigMap"]["data"]["deployment.yaml"]
    assert yaml.safe_load(deployment) == yaml.safe_load((ROOT / "deploy/rocm.yaml").read_text())


@pytest.mark.parametrize(
    ("values", "operator", "made"),
    [({}, False, False), ({}, True, True), ({"enabled": True}, False, True)],
)
def test_a_service_monitor_is_made_only_where_it_can_be_or_on_request(values, operator, made):
    assert ("ServiceMonitor" in render({"serviceMonitor": values}, operator)) == made


@pytest.mark.parametrize(
    ("name", "hardware"), [("defaults", "rocm"), ("everything", "cuda"), ("cpu", "cpu")]
)
def test_the_images_tag_follows_the_hardware(name, hardware):
    assert pod_of(render(VALUES[name]))[1]["image"] == f"draftgate:0.1.0-{hardware}"
