"""`promtool test rules`. In each case the named alerts fire, and all the others stay quiet."""

import pytest
import yaml

from tests.deploy.tools import tool
from tests.support import ROOT

RULES = ROOT / "deploy/prometheus/alerts.yml"
MINUTES, LONG = 30, 400
UP = f"1+0x{LONG}"
COMPLETIONS = 'requests_total{route="/v1/completions",status="%d"}'
STARTED = "process_start_time_seconds"
FALLBACK = 'start_fallback{dropped="auto,lookup",cause="No."}'


def counters(steps=6000, drafts=6000, first=4800, tokens=15000, **others):
    """How much each grows in a minute."""
    return {
        "decode_steps_total": steps,
        "decode_tokens_total": tokens,
        "drafts_total": drafts,
        'position_verified_tokens_total{position="1"}': drafts,
        'position_accepted_tokens_total{position="1"}': first,
        COMPLETIONS % 200: steps // 60,
        'requests_total{route="/metrics",status="200"}': 12,
        'refusals_total{reason="queue"}': 0,
        **others,
    }


def refusing(reason, count, status):
    return counters(**{f'refusals_total{{reason="{reason}"}}': count, COMPLETIONS % status: count})


def estimated(speedup, **others):
    return counters(estimated_seconds_total=50, baseline_seconds_total=50 * speedup, **others)


def at_zero(share):
    return {'steps_total{k="0"}': 600 * share, 'steps_total{k="2"}': 600 * (1 - share)}


def beside_lookup(accepted):
    """The lookup's drafts are wide, and mostly rejected after their first tokens."""
    sources = {"model": (6000, accepted), "lookup": (90000, 8000)}
    series = {"lookup_active": "1+0"}
    for source, (drafted, kept) in sources.items():
        series[f'source_draft_tokens_total{{source="{source}"}}'] = drafted
        series[f'source_accepted_tokens_total{{source="{source}"}}'] = kept
    return counters(**series)


def learning(errors="0+0", failed="0+0", off=0, started=0, **swaps):
    outcomes = dict.fromkeys(("promoted", "rejected", "rolled_back", "manual"), "0+0") | swaps
    return {
        STARTED: f"{started}+0",
        "learning_errors_total": errors,
        'learning_state{state="off"}': f"{off}+0",
        'learning_state{state="failed"}': failed,
        **{f'drafter_swaps_total{{outcome="{name}"}}': n for name, n in outcomes.items()},
    }


def untrained(share_at_zero=0.95, **others):
    """Its probes are all rejected, and cost time."""
    probes = estimated(0.9, drafts=300, first=0, tokens=6000)
    return probes | at_zero(share_at_zero) | learning(**others)


USELESS = ["AcceptanceCollapsed", "SpeculationLosing"]
# The state is never seen as failed, as when each restart is slow and then crashes.
EVERY_45_MINUTES = " ".join(f"{n}+0x44" for n in range(9)) + " 9+0"
NO_DRAFTER = {
    name: growth
    for name, growth in counters(drafts=0, tokens=6000).items()
    if not name.startswith("position")
}
# A case gives the series that grow, the values of `up` and `draftgate_ready`, and the alerts that
# then fire. The method is eagle3, unless the case's name begins with another.
CASES = {
    "healthy": (counters(), UP, UP, []),
    "idle": (counters(0, 0, 0, 0), UP, UP, []),
    "no drafter": (NO_DRAFTER, UP, UP, []),
    "K is 0": (counters(drafts=0, first=0, tokens=6000), UP, UP, []),
    "ngram: seldom drafts, on V1": (counters(drafts=600, first=200, tokens=6100), UP, UP, []),
    # V2 verifies a draft in every step, with filler where nothing matched.
    "ngram: chat": (counters(first=170, tokens=6420), UP, UP, []),
    "suffix: chat": (counters(first=400, tokens=6700), UP, UP, []),
    "ngram: some quoting": (counters(first=700, tokens=7300), UP, UP, []),
    "ngram: no match": (counters(first=30, tokens=6060), UP, UP, ["SpeculationLosing"]),
    "suffix: no match": (counters(first=30, tokens=6060), UP, UP, ["SpeculationLosing"]),
    "ngram: no match, at no cost": (estimated(1, first=30, tokens=6060), UP, UP, []),
    "ngram: a loss": (estimated(0.8, first=170, tokens=6420), UP, UP, ["SpeculationLosing"]),
    "a trickle of bad drafts": (counters(6, 6, 0, 6), UP, UP, []),
    "collapsed": (counters(first=60, tokens=6060), UP, UP, ["AcceptanceCollapsed"]),
    "losing": (counters(first=900, tokens=7000), UP, UP, ["SpeculationLosing"]),
    "a gain": (estimated(1.6), UP, UP, []),
    "a loss at high acceptance": (estimated(0.8), UP, UP, ["SpeculationLosing"]),
    "few tokens from cheap drafts": (estimated(1.1, first=900, tokens=7000), UP, UP, []),
    "a busy half hour": (at_zero(1), UP, UP, []),
    "hours at K=0": (at_zero(0.95), UP, UP, ["DrafterUnused"]),
    "hours of both": (at_zero(0.5), UP, UP, []),
    "fallen back": ({"policy_errors_total": 1, "speculation_auto": 0}, UP, UP, ["PolicyFailed"]),
    "auto again": ({"policy_errors_total": 1, "speculation_auto": 1}, UP, UP, []),
    "pinned": ({"policy_errors_total": 0, "speculation_auto": 0}, UP, UP, []),
    "wide lookups": (beside_lookup(3000), UP, UP, []),
    "collapsed beside a lookup": (beside_lookup(30), UP, UP, ["AcceptanceCollapsed"]),
    "lookup failed": ({"lookup_errors_total": 1, "lookup_active": 0}, UP, UP, ["LookupFailed"]),
    "no lookup": ({"lookup_errors_total": 0, "lookup_active": 0}, UP, UP, []),
    "learning": (counters() | learning(promoted=1, rejected=5, manual=1), UP, UP, []),
    "a crash between scrapes": (learning("0+0x9 1+0"), UP, UP, ["LearningFailed"]),
    "a crash before the first scrape": (learning("1+0"), UP, UP, ["LearningFailed"]),
    "hours after a crash": (learning("0+0x9 1+0", "0+0x9 1 0+0"), UP, UP, []),
    "hours of crashes": (learning(EVERY_45_MINUTES), UP, UP, ["LearningFailed"]),
    "hours in one failure": (learning("0 1+0", "0 1+0"), UP, UP, ["LearningFailed"]),
    "two rollbacks": (learning(rolled_back="0 1 2+0"), UP, UP, []),
    "three rollbacks": (learning(rolled_back="0 1 2 3+0"), UP, UP, ["Rollbacks"]),
    "hours after three rollbacks": (learning(rolled_back="0 1 2 3+0"), UP, UP, []),
    "hours with a new head": (untrained(), UP, UP, []),
    "a new head beside a lookup": (beside_lookup(0) | at_zero(0.95) | learning(), UP, UP, []),
    "a new head that is made to draft": (untrained(0), UP, UP, USELESS),
    "useless after a promotion": (untrained(promoted="0 1+0"), UP, UP, USELESS),
    "useless, and not learning": (untrained(off=1), UP, UP, USELESS),
    "hours into a head's second day": (
        untrained(started=-86400),
        UP,
        UP,
        [*USELESS, "DrafterUnused"],
    ),
    "gone": ({}, "1+0x20 0+0x9", "1+0x20 stale", ["EngineDown"]),
    "dead, and kept for a look": ({}, UP, "1+0x20 0+0x9", ["EngineDown"]),
    "in a crash loop": ({}, UP, "0 0 0 1 " * 8, ["EngineDown"]),
    "restarting": ({}, "1+0x28 0 1", "1+0x28 stale 0", []),
    "back": ({}, UP, "0+0x25 1+0x4", []),
    "on a first start": ({}, "0 0 1+0x28", "_ _ 0+0x28", []),
    "just ready, after a first start": ({}, UP, "0+0x28 1 1", []),
    "hours on a first start": ({}, UP, f"0+0x{LONG}", ["EngineDown"]),
    "never reached": ({}, "0+0x30", "_", ["EngineDown"]),
    "a first start that crashed once": ({STARTED: "1+0x9 2+0"}, UP, "0+0x30", []),
    "a first start that crashes": ({STARTED: "1+0x9 2+0x9 3+0"}, UP, "0+0x30", ["EngineDown"]),
    "a first start that failed": ({FALLBACK: "1+0"}, UP, UP, ["StartFellBack"]),
    "one start": ({"start_fallback": "0+0"}, UP, UP, []),
    "queue full": (refusing("queue", 20, 503), UP, UP, ["Refusals"]),
    "wrong keys": (refusing("key", 20, 401), UP, UP, ["Refusals"]),
    "a key at its limit": (refusing("rate_limit", 5000, 429), UP, UP, []),
    "faults beside a key's flood": (
        refusing("rate_limit", 5000, 429) | {COMPLETIONS % 500: 5},
        UP,
        UP,
        ["Errors"],
    ),
    "a good key file": ({"key_file_ok": "1+0"}, UP, UP, []),
    "a broken key file": ({"key_file_ok": "1 0+0"}, UP, UP, ["KeyFileRefused"]),
    "a few refusals": (refusing("queue", 2, 503), UP, UP, []),
    "one stranger while idle": (refusing("key", 1, 401) | {COMPLETIONS % 200: 0}, UP, UP, []),
    "faults": (counters(**{COMPLETIONS % 500: 5}), UP, UP, ["Errors"]),
    "clients' mistakes": (counters(**{COMPLETIONS % 400: 50, COMPLETIONS % 499: 50}), UP, UP, []),
}


def series(name, values, method):
    name, _, labels = name.removesuffix("}").partition("{")
    name = name.replace(f"draftgate_{STARTED}", STARTED)
    own = "" if name in ("up", STARTED) else f'model="m",method="{method}",'
    return {"series": f'{name}{{job="draftgate",instance="a",{own}{labels}}}', "values": values}


@pytest.mark.parametrize("case", CASES)
def test_what_fires(tmp_path, case):
    growth, up, ready, firing = CASES[case]
    minutes = LONG if case.startswith("hours") else MINUTES
    steps = {name: n if isinstance(n, str) else f"0+{n}" for name, n in growth.items()}
    given = {f"draftgate_{name}": f"{step}x{minutes}" for name, step in steps.items()}
    given |= {"up": up, "draftgate_ready": ready.strip()}
    method = case.rpartition(":")[0] or "eagle3"
    expected = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minutes}m",
        "exp_samples": [{"labels": f'{{alertname="Draftgate{n}"}}', "value": 1} for n in firing],
    }
    test = {
        "interval": "1m",
        "input_series": [series(name, values, method) for name, values in given.items()],
        "promql_expr_test": [expected],
    }
    file = {"rule_files": [str(RULES)], "evaluation_interval": "15s", "tests": [test]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(file))
    assert "SUCCESS" in tool("promtool", "test", "rules", tmp_path / "test.yml")


def test_every_alert_has_a_case_and_a_remedy():
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    alerts = {rule["alert"] for rule in group["rules"] if "alert" in rule}
    assert alerts == {f"Draftgate{name}" for *_, firing in CASES.values() for name in firing}
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [alert for alert in alerts if f"| `{alert}` |" not in manual] == []
