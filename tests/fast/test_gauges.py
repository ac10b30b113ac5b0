import math

import pytest
from prometheus_client import generate_latest

from app.config.fallback import Fallback
from app.metrics import Counts, Metrics, SpeculationMetrics
from tests.support import ROOT, Scrape

GAUGES = ("acceptance_rate", "tokens_per_step", "mean_accepted_length")


def step(drafted, accepted):
    """One request's decode step at K=3."""
    by_position = [[int(position < n) for position in range(3)] for n in (drafted, accepted)]
    return Counts(1, accepted + 1, int(drafted > 0), drafted, accepted, *by_position)


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def metrics(clock):
    return SpeculationMetrics({"model": "m", "method": "ngram"}, 3, 60, clock)


def scrape(collector):
    return Scrape(generate_latest(collector).decode())


def test_the_gauges_match_a_case_worked_out_on_paper(metrics):
    # 8 verified and 4 accepted in 4 drafts; with the step that had none, 9 tokens in 5 steps.
    for drafted, accepted in [(3, 3), (3, 1), (1, 0), (1, 0), (0, 0)]:
        metrics.record(step(drafted, accepted))
    seen = scrape(metrics)
    assert [seen.value(f"draftgate_{name}") for name in GAUGES] == [4 / 8, 9 / 5, 1 + 4 / 4]
    assert seen.values("draftgate_position_acceptance_rate") == [2 / 4, 1 / 2, 1 / 2]
    assert seen.values("draftgate_position_verified_tokens_total") == [4, 2, 2]
    assert seen.value("draftgate_position_accepted_tokens_total", position="1") == 2
    assert seen.value("draftgate_speculative_tokens", model="m", method="ngram") == 3


def test_old_steps_leave_the_gauges_and_stay_in_the_counters(metrics, clock):
    metrics.record(step(3, 3))
    clock.now += 40
    metrics.record(step(3, 0))
    assert scrape(metrics).value("draftgate_acceptance_rate") == 0.5
    clock.now += 40
    assert scrape(metrics).value("draftgate_acceptance_rate") == 0
    assert scrape(metrics).value("draftgate_accepted_tokens_total") == 3


def test_a_window_with_no_data_reads_nan(metrics, clock):
    metrics.record(step(3, 3))
    clock.now += 61
    seen = scrape(metrics)
    values = [seen.value(f"draftgate_{name}") for name in GAUGES]
    values += seen.values("draftgate_position_acceptance_rate")
    assert list(map(math.isnan, values)) == [True] * 6


def test_every_error_is_counted_and_only_the_first_is_logged(metrics, caplog):
    for message in ("First.", "Second."):
        try:
            raise ZeroDivisionError
        except ZeroDivisionError:
            metrics.record_error(message)
    assert scrape(metrics).value("draftgate_statistics_errors_total") == 2
    assert caplog.messages == ["First. Later errors are only counted."]
    assert "ZeroDivisionError" in caplog.text


def test_a_model_name_stays_text_in_a_label():
    name = 'a"b\\c\nd{e="f"} 1'
    seen = scrape(Metrics(name, "none", 0, 60).registry)
    assert {sample.labels["model"] for sample in seen.samples} == {name}


def test_every_series_is_in_the_manual():
    manual = (ROOT / "docs/metrics.md").read_text()
    names = [family.name for family in Metrics("m", "ngram", 3, 60).registry.collect()]
    assert len(names) > 10
    assert [name for name in names if f"`{name}" not in manual] == []


def test_without_a_lookup_every_draft_is_the_models(metrics):
    metrics.record(step(3, 2))
    seen = scrape(metrics)
    assert seen.values("draftgate_source_draft_tokens_total") == [3, 0, 0]
    assert seen.value("draftgate_source_accepted_tokens_total", source="model") == 2
    assert seen.value("draftgate_lookup_active") == 0


def test_the_engines_sources_are_added_up_and_positions_reach_the_greatest_width():
    def engine(active):
        counts = {"model": 4, "lookup": 10, "prediction": 30}
        lookup = {"active": active, "errors": int(not active), "spared_steps": 1}
        lookup |= {"drafted": counts, "accepted": {name: n // 2 for name, n in counts.items()}}
        steering = {"num_spec_tokens": 2, "auto": True, "errors": 0, "steps": [0, 0, 1]}
        steering["first_tokens"] = [3, 2]
        return steering | {"seconds": 0, "seconds_at_zero": 0, "busy_seconds": 0, "lookup": lookup}

    metrics = SpeculationMetrics({"model": "m", "method": "ngram"}, 2, 60, max_k=2, max_width=15)
    assert len(scrape(metrics).values("draftgate_position_verified_tokens_total")) == 15
    metrics.record_steering([engine(True), engine(False)])
    assert metrics.first_tokens == (6, 4)
    seen = scrape(metrics)
    assert seen.values("draftgate_source_draft_tokens_total") == [8, 20, 60]
    assert seen.value("draftgate_source_accepted_tokens_total", source="prediction") == 30
    assert seen.value("draftgate_lookup_errors_total") == 1
    assert seen.value("draftgate_lookup_active") == 0
    assert seen.values("draftgate_steps_total") == [0, 0, 2]


@pytest.mark.parametrize("dropped", [(), ("auto", "lookup")])
def test_a_fallback_is_exported_with_what_it_dropped(dropped):
    metrics = Metrics("m", "ngram", 3, 60)
    metrics.export_fallback(Fallback(dropped, "It failed.") if dropped else None)
    value = scrape(metrics.registry).value("draftgate_start_fallback", dropped=",".join(dropped))
    assert value == bool(dropped)
