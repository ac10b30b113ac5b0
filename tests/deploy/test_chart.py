from base64 import b64decode
from pathlib import Path

import pytest
import yaml

from app.cli import tune
from app.config.keys import lacks_required_key
from app.keys.file import read_key_file
from tests.deploy.cluster import cluster_with
from tests.deploy.tools import tool
from tests.support import ROOT

CHART = "deploy/kubernetes"
ALERTS = ROOT / "deploy/prometheus/alerts.yml"
EVERYTHING = {
    "deployment": {"version": 1, "model": 'a: "b" #c', "drafter": {"method": "ngram"}},
    "gpus": {"resource": "nvidia.com/gpu", "count": 2},
    "apiKeySecret": "keys",
    "metricsKeySecret": "scraper",
    "adminKeySecret": "admin",
    "hubTokenSecret": "hub",
    "modelsClaim": "models",
    "cacheClaim": "kernels",
    "dataClaim": "recordings",
    "environment": {"DRAFTGATE_MAX_BODY_BYTES": 100_000_000, "DRAFTGATE_SPEC_TOKENS": 2},
    "drainSeconds": 600,
    "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "25%"},
    "serviceMonitor": {"labels": {"release": "prometheus"}},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "alerts": ALERTS.read_text(),
}
IN_A_CLUSTER = {
    "podLabels": {"team": 7, "app.kubernetes.io/name": "mine"},
    "podAnnotations": {"sidecar.istio.io/inject": False, "note": 'a: "b" #c'},
    "serviceAccount": {"create": True, "annotations": {"role": "reader"}},
    "priorityClassName": "high",
    "runtimeClassName": "nvidia",
    "envFrom": [{"secretRef": {"name": "storage"}}],
    "extraVolumes": [{"name": "adapters", "persistentVolumeClaim": {"claimName": "lora"}}],
    "extraVolumeMounts": [{"name": "adapters", "mountPath": "/adapters", "readOnly": True}],
    "autoscaling": {"enabled": True, "maxReplicas": 5},
    "environment": {"DRAFTGATE_RECORD": "/data/traffic"},
    "tune": {"enabled": True, "args": ["--budget=2h", "--since=1d"]},
}
VALUES = {
    "in a cluster": IN_A_CLUSTER,
    "defaults": {},
    "everything": EVERYTHING,
    "cpu": {"gpus": {"count": 0}, "serviceMonitor": {"enabled": False}},
    "open and recording": {"noAuth": True, "environment": {"DRAFTGATE_RECORD": "traffic"}},
    "learning": {"learn": {"enabled": True}},
}


def render(values, operator=True, flags=()):
    kinds = ["--api-versions=monitoring.coreos.com/v1/ServiceMonitor"] * operator
    command = ["template", "one", CHART, "--values=-", *kinds, *flags]
    text = tool("helm", *command, text=yaml.safe_dump(values))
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
    own = objects.keys() - {"ServiceMonitor", "PrometheusRule"}
    assert validate(objects, tmp_path).count("passed for resource") == len(own) >= 4
    pod_of(objects)[1]["readinesProbe"] = {}
    with pytest.raises(AssertionError, match="readinesProbe"):
        validate(objects, tmp_path)


def environment_of(container):
    return {one["name"]: one.get("value", "secret") for one in container["env"]}


def started_by(accepted, objects, folder):
    _, container = pod_of(objects)
    (folder / "deployment.yaml").write_text(objects["ConfigMap"]["data"]["deployment.yaml"])
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    command = [word.replace(mounts["config"], str(folder)) for word in container["args"]]
    return accepted(command, environment_of(container), folder)


def test_the_pod_starts_the_gateway_and_outlasts_its_drain(objects, accepted, tmp_path):
    pod, container = pod_of(objects)
    mounts = {mount["name"] for mount in container["volumeMounts"]}
    assert mounts == {volume["name"] for volume in pod["volumes"]}
    deployment, args = started_by(accepted, objects, tmp_path)
    assert not lacks_required_key(deployment, environment_of(container))
    assert args.model in ("Qwen/Qwen3-8B", EVERYTHING["deployment"]["model"])
    assert (args.host, args.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    unlist = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= unlist + args.shutdown_timeout + 20


def test_every_selector_finds_its_object(objects):
    pod = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    pod.pop("team", None)  # A selector cannot be changed, so it must not have the user's labels.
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


def mounted_at(objects, path):
    """The volume that holds a path of the container, and the folder in it that is mounted."""
    pod, container = pod_of(objects)
    over = [
        one for one in container["volumeMounts"] if f"{path}/".startswith(one["mountPath"] + "/")
    ]
    mount = max(over, key=lambda one: len(one["mountPath"]))
    (volume,) = [one for one in pod["volumes"] if one["name"] == mount["name"]]
    return volume, mount.get("subPath")


def secret_in(objects, variable):
    """The name of the Secret, and its entry, that the variable's file comes from."""
    (path,) = [one["value"] for one in pod_of(objects)[1]["env"] if one["name"] == variable]
    return mounted_at(objects, path)[0]["secret"]["secretName"], path.rpartition("/")[2]


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"deployment": "model: m\n# api_key: k\nserver: {no_auth: false, api_key_file: null}"},
        {"environment": {"OPENAI_API_KEY": "k", "DRAFTGATE_API_KEY": ""}},
    ],
)
def test_given_no_key_the_chart_makes_a_random_one(values, write):
    def key():
        objects = render(values)
        name, entry = secret_in(objects, "DRAFTGATE_API_KEY_FILE")
        assert name == objects["Secret"]["metadata"]["name"]
        (made,) = read_key_file(write(b64decode(objects["Secret"]["data"][entry]))).keys.values()
        return made.text

    first, second = key(), key()
    assert first != second
    assert len(first) > 40


@pytest.mark.parametrize(
    "values",
    [
        {"noAuth": True},
        {"apiKeySecret": "mine"},
        {"environment": {"DRAFTGATE_NO_AUTH": True}},
        {"environment": {"DRAFTGATE_API_KEY": "k"}},
        {"environment": {"VLLM_API_KEY": "k"}},
        {"deployment": "model: m\nAPI-Key-File: /models/keys"},
        {"deployment": {"model": "m", "engine": {"api_key": ["k"]}}},
        {"deployment": "model: m\nserver:\n  no_auth: yes"},
    ],
)
def test_the_chart_makes_no_key_against_the_users_choice(values):
    objects = render(values)
    assert "keys" not in objects["Secret"]["data"]
    assert ("DRAFTGATE_API_KEY_FILE" in str(pod_of(objects))) == ("apiKeySecret" in values)


def test_an_upgrade_keeps_the_keys_that_the_chart_made(tmp_path):
    installed = render({})["Secret"]
    for data in (installed["data"], installed["data"] | {"keys": ""}):
        with cluster_with(installed | {"data": data}, tmp_path) as kubeconfig:
            flags = ["--dry-run=server", "--disable-openapi-validation", "--take-ownership"]
            upgraded = render({"replicas": 3}, False, [*flags, f"--kubeconfig={kubeconfig}"])
        assert upgraded["Secret"]["data"] == data


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_the_service_monitor_sends_the_gateways_metrics_key(values):
    objects = render(values)
    name, entry = secret_in(objects, "DRAFTGATE_METRICS_KEY_FILE")
    (endpoint,) = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["authorization"] == {"credentials": {"name": name, "key": entry}}
    assert name == "scraper" if values else objects["Secret"]["data"][entry]


def recording(folder, **values):
    return {"environment": {"DRAFTGATE_RECORD": folder}, **values}


@pytest.mark.parametrize(
    ("values", "path", "claim", "folder"),
    [
        (recording("/data/traffic"), "/data/traffic", "one-draftgate-data", None),
        (recording("/data/traffic", dataClaim="mine"), "/data/traffic", "mine", None),
        (recording("/cache/traffic"), "/cache/traffic", "one-draftgate-data", "traffic"),
        (recording("~/traffic"), "/cache/traffic", "one-draftgate-data", "traffic"),
        (recording("/cache/traffic", cacheClaim="older"), "/cache/traffic", "older", None),
        (
            {"deployment": "server: {record: ./a}"},
            "/etc/draftgate/a",
            "one-draftgate-data",
            "traffic",
        ),
        ({"deployment": "drafter: {model: /data/d}"}, "/data/d", "one-draftgate-data", None),
    ],
)
def test_a_recording_or_a_trained_drafter_outlives_its_pod(values, path, claim, folder):
    objects = render(values)
    volume, mounted = mounted_at(objects, path)
    assert (volume["persistentVolumeClaim"]["claimName"], mounted) == (claim, folder)
    if claim == "one-draftgate-data":
        metadata = objects["PersistentVolumeClaim"]["metadata"]
        assert (metadata["name"], metadata["annotations"]) == (
            claim,
            {"helm.sh/resource-policy": "keep"},
        )
    else:
        assert "PersistentVolumeClaim" not in objects


def learning(folder, **values):
    return {"environment": {"DRAFTGATE_LEARN": folder}, **values}


@pytest.mark.parametrize(
    ("values", "path", "claim", "folder"),
    [
        (VALUES["learning"], "/data/learnt", "one-draftgate-data", None),
        (VALUES["learning"] | {"dataClaim": "mine"}, "/data/learnt", "mine", None),
        (VALUES["learning"] | learning("/data/b"), "/data/b", "one-draftgate-data", None),
        (learning("/models/a", modelsClaim="weights"), "/models/a", "weights", None),
        (learning("/models/a"), "/models/a", "one-draftgate-data", "learnt"),
        (
            recording("traffic", deployment="model: m\nserver: {learn: a}"),
            "/etc/draftgate/a",
            "one-draftgate-data",
            "learnt",
        ),
    ],
)
def test_the_replicas_learn_in_one_folder_that_outlives_them(
    values, path, claim, folder, accepted, tmp_path
):
    objects = render(values)
    deployment, _ = started_by(accepted, objects, tmp_path)
    assert str(Path("/etc/draftgate", deployment.server.learn)) == path
    volume, mounted = mounted_at(objects, path)
    assert (volume["persistentVolumeClaim"]["claimName"], mounted) == (claim, folder)
    if claim == "one-draftgate-data":
        assert objects["PersistentVolumeClaim"]["spec"]["accessModes"] == ["ReadWriteMany"]


@pytest.mark.parametrize(
    "values", [{}, recording("off"), learning("off"), {"deployment": "record: off"}]
)
def test_a_gateway_that_stores_nothing_waits_for_no_volume(values):
    assert "persistentvolumeclaim" not in str(render(values)).lower()


@pytest.mark.parametrize("kind", ["Deployment", "Job"])
def test_a_clusters_own_settings_reach_each_pod(kind):
    objects = render(IN_A_CLUSTER)
    metadata, pod = (objects[kind]["spec"]["template"][part] for part in ("metadata", "spec"))
    (container,) = pod["containers"]
    assert metadata["labels"]["team"] == "7"
    assert metadata["annotations"]["sidecar.istio.io/inject"] == "false"
    assert metadata["annotations"]["note"] == 'a: "b" #c'
    assert pod["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"]
    assert (pod["priorityClassName"], pod["runtimeClassName"]) == ("high", "nvidia")
    assert container["envFrom"] == IN_A_CLUSTER["envFrom"]
    assert pod["volumes"][-1:] == IN_A_CLUSTER["extraVolumes"]
    assert container["volumeMounts"][-1:] == IN_A_CLUSTER["extraVolumeMounts"]
    selected = objects["Service"]["spec"]["selector"].items() <= metadata["labels"].items()
    assert selected == (kind == "Deployment")


def test_the_autoscaler_alone_sets_the_replicas():
    objects = render(IN_A_CLUSTER)
    scaler, deployment = objects["HorizontalPodAutoscaler"]["spec"], objects["Deployment"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (2, 5)
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] == "draftgate_queue_length"
    assert "replicas" not in deployment["spec"]
    with pytest.raises(AssertionError, match="maxReplicas is below"):
        render(IN_A_CLUSTER | {"replicas": 6})


def test_the_job_tunes_on_the_recording_and_is_renamed_when_it_changes():
    job = render(IN_A_CLUSTER)["Job"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    args, rest = tune._parser().parse_known_args(container["args"])
    assert (args.workload, args.budget, args.out.parent) == (
        "/data/traffic",
        7200,
        Path("/data/tuned"),
    )
    assert rest == ["--config=/etc/draftgate/config/deployment.yaml"]
    assert container["resources"]["limits"] == {"amd.com/gpu": 1}
    names = [
        render(IN_A_CLUSTER | change)["Job"]["metadata"]["name"]
        for change in ({"replicas": 3}, {"priorityClassName": "low"})
    ]
    assert names[0] == job["metadata"]["name"] != names[1]
    assert "PersistentVolumeClaim" in render({"tune": {"enabled": True, "workload": "chat"}})
    with pytest.raises(AssertionError, match="tune has no workload"):
        render({"tune": {"enabled": True}})
