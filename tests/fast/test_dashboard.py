"""The generated Grafana dashboard, and the files that provision it."""

import json

import yaml

from scripts import dashboard
from tests.support import ROOT

BOARD = json.loads(dashboard.PATH.read_text())
PANELS = [one for one in BOARD["panels"] if one["type"] != "row"]


def test_the_committed_dashboard_is_current():
    assert dashboard.PATH.read_text() == dashboard.render(), "Run `make dashboard`."


def test_every_panel_has_a_unit_and_says_how_to_read_it():
    for panel in PANELS:
        assert panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert panel["description"].endswith("."), panel["title"]


def test_no_panel_averages_the_gauge_of_a_ratio():
    queries = " ".join(target["expr"] for panel in PANELS for target in panel["targets"])
    for gauge in ("acceptance_rate", "tokens_per_step", "mean_accepted_length"):
        assert gauge not in queries


def test_panels_fit_the_grid_and_do_not_overlap():
    places = [panel["gridPos"] for panel in BOARD["panels"]]
    cells = [
        (at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23


def test_grafana_is_told_where_the_dashboard_and_prometheus_are():
    def read(name):
        return yaml.safe_load((ROOT / name).read_text())

    grafana = read("docker-compose.yml")["services"]["grafana"]
    outside, inside, _ = grafana["volumes"][0].split(":")
    (provider,) = read("deploy/grafana/provisioning/dashboards/draftgate.yml")["providers"]
    assert ROOT / provider["options"]["path"].replace(inside, outside) == dashboard.PATH.parent
    (source,) = read("deploy/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    interval = read("deploy/prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert (source["url"], source["jsonData"]) == (
        "http://prometheus:9090",
        {"timeInterval": interval},
    )
