"""`make dashboard`: write Grafana's dashboard. Each ratio divides two sums of counters."""

import json
from pathlib import Path
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    DataSourceRef,
    HeatmapCellLayout,
    LegendDisplayMode,
    StackingMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode

PATH = Path(__file__).parent.parent / "deploy/grafana/dashboards/draftgate.json"

Panel = TypeVar("Panel", stat.Panel, timeseries.Panel, heatmap.Panel)

_SOURCE = DataSourceRef("prometheus", "${source}")
_SELECTED = 'model=~"$model",method=~"$method",instance=~"$instance"'
_SHOWN_KEYS = 20
_NOT_PROBES = 'route!~"/health|/ready|/metrics"'


def _series(name: str, matchers: str = "", *, rate: bool = False) -> str:
    ours = not name.startswith("vllm:")
    labels = ",".join(filter(None, [_SELECTED if ours else 'instance=~"$instance"', matchers]))
    series = f"{'draftgate_' * ours}{name}{{{labels}}}"
    series = f"rate({series}[$__rate_interval])" if rate else series
    # vLLM's series have no `method` label, so they are filtered by a join with one of ours.
    return series if ours else f"{series} and on (job, instance) {_series('ready')}"


def _rate(name: str, by: str = "", matchers: str = "") -> str:
    return f"sum{f' by ({by}) ' if by else ''}({_series(name, matchers, rate=True)})"


def _ratio(part: str, whole: str, by: str = "") -> str:
    return f"{_rate(f'{part}_total', by)} / {_rate(f'{whole}_total', by)}"


def _nonempty_ratio(part: str, whole: str, by: str) -> str:
    """Drops the series whose denominator is 0, such as a position that no draft reached."""
    return f"{_rate(f'{part}_total', by)} / ({_rate(f'{whole}_total', by)} > 0)"


def _panel(panel: Panel, title: str, unit: str, description: str, queries: dict[str, str]) -> Panel:
    for letter, (legend, expression) in zip("ABCD", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        panel.with_target(query.datasource(_SOURCE).range())
    return panel.title(title).unit(unit).description(description).datasource(_SOURCE)


def _stat(title: str, unit: str, description: str, expression: str) -> stat.Panel:
    unknown = model.DashboardSpecialValueMapOptions(
        model.SpecialValueMatch.NULL_AND_NAN, model.ValueMappingResult(text="none")
    )
    return (
        _panel(stat.Panel(), title, unit, description, {title: expression})
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .mappings([model.SpecialValueMap(options=unknown)])
        .color_mode(BigValueColorMode.NONE)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue"))
        .span(6)
        .height(5)
    )


def _timeseries(
    title: str, unit: str, description: str, queries: dict[str, str]
) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    return (
        _panel(timeseries.Panel(), title, unit, description, queries)
        .legend(legend)
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
        .min(0)
        .span(8)
        .height(8)
    )


def _percentiles(title: str, description: str, histogram: str) -> timeseries.Panel:
    buckets = _rate(f"vllm:{histogram}_seconds_bucket", "le")
    queries = {f"p{n}": f"histogram_quantile({n / 100}, {buckets})" for n in (50, 95, 99)}
    return _timeseries(title, "s", description, queries)


def _overview() -> list[stat.Panel]:
    return [
        _stat(
            "Throughput",
            "suffix: tokens/s",
            "Tokens decoded each second, over all the chosen replicas. Compare it at equal load.",
            _rate("decode_tokens_total"),
        ),
        _stat(
            "Acceptance rate",
            "percentunit",
            "The share of draft tokens that the target kept. It falls as K rises. "
            "On the V2 runner, a few percent is normal for n-gram and suffix.",
            _ratio("accepted_tokens", "verified_tokens"),
        ),
        _stat(
            "Tokens per step",
            "suffix: tokens",
            "It is 1 with no drafter. A step with a draft takes longer, so the speed-up is less "
            "than this, and near 1 the drafter only costs.",
            _ratio("decode_tokens", "decode_steps"),
        ).decimals(2),
        _stat(
            "K",
            "suffix: tokens",
            "The most tokens that the drafter makes in a step. Of several replicas, the highest.",
            f"max({_series('speculative_tokens')})",
        ),
    ]


def _savings() -> list[stat.Panel]:
    def grown(name: str) -> str:
        return f"sum by (job, instance) (increase({_series(name)}[$__range]))"

    estimated, gpus = grown("estimated_seconds_total"), _series("engine_gpus")
    saved = f"({grown('baseline_seconds_total')} - {estimated})"
    each = f"clamp_min(max by (job, instance) (max_over_time({gpus}[$__range])), 1)"
    return [
        _stat(
            "GPU-hours saved",
            "suffix: hours",
            "How much longer the GPUs would have worked with no speculation, in the chosen time "
            "range. It is negative for a loss. An engine on a CPU counts as one GPU.",
            f"sum({saved} * {each}) / 3600",
        )
        .decimals(2)
        .span(12),
        _stat(
            "Time that this covers",
            "percentunit",
            "The share of the engines' working time whose speed-up is known. The rest is prefill, "
            "or decoding that has not been compared with K=0.",
            f"clamp_max(sum({estimated}) / sum({grown('busy_seconds_total')}), 1)",
        ).span(12),
    ]


def _kinds() -> list[timeseries.Panel]:
    def by_kind(part: str, whole: str) -> dict[str, str]:
        return {"{{kind}}": _nonempty_ratio(f"kind_{part}", f"kind_{whole}", "kind")}

    return [
        _timeseries(
            "Tokens decoded, by kind",
            "suffix: tokens/s",
            "A request has the first kind that fits: prediction, tools, schema, sampled or greedy. "
            "Its tokens count when it ends.",
            {"{{kind}}": _rate("kind_decode_tokens_total", "kind")},
        ),
        _timeseries(
            "Tokens per step, by kind",
            "suffix: tokens",
            "A kind near 1 gains nothing from drafting. `draftgate status --by kind` says why.",
            by_kind("decode_tokens", "decode_steps"),
        ),
        _timeseries(
            "Acceptance rate, by kind",
            "percentunit",
            "Sampled requests are the hardest to draft for, and predictions the easiest.",
            by_kind("accepted_tokens", "verified_tokens"),
        ).max(1),
    ]


def _steering() -> list[timeseries.Panel]:
    steps = _rate("steps_total", "k")
    return [
        _timeseries(
            "Speed-up, estimated",
            "suffix: times",
            "Decoding against K=0 at the same load, less the drafter's own time at K=0. Under 1, "
            "drafting loses. It is empty for a fixed K.",
            {
                "against {{baseline}}": f"{_rate('baseline_seconds_total', 'baseline')} / "
                f"({_rate('estimated_seconds_total', 'baseline')} > 0)"
            },
        )
        .no_value("unknown")
        .decimals(2),
        _timeseries(
            "Steps at each K",
            "percentunit",
            "K should fall as the load rises. Thin bands are probes. It is empty for a fixed K "
            "without the admin route.",
            {"K={{k}}": f"{steps} / ignoring (k) group_left {_rate('steps_total')}"},
        )
        .stacking(common.StackingConfig().mode(StackingMode.NORMAL))
        .fill_opacity(60)
        .max(1),
        _timeseries(
            "Replicas on auto",
            "short",
            "Those whose K follows the load. One drops out when K is pinned through "
            "/admin/speculation, or when the policy fails.",
            {
                "auto": f"sum({_series('speculation_auto')})",
                "policy errors": f"sum({_series('policy_errors_total')})",
            },
        ).decimals(0),
    ]


def _drafts() -> list[heatmap.Panel | timeseries.Panel]:
    by_position = _panel(
        heatmap.Panel(),
        "Acceptance by position",
        "percentunit",
        "Of the drafts that were this long, the share whose token here was kept. Rows above K are "
        "the lookup's. If those just below are near 0, lower K.",
        {
            "{{position}}": _nonempty_ratio(
                "position_accepted_tokens", "position_verified_tokens", "position"
            )
        },
    )
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Viridis")
    return [
        by_position.calculate(False)
        .color(colours.steps(50).min(0).max(1))
        .cell_values(heatmap.CellValues().unit("percentunit"))
        .filter_values(heatmap.FilterValueRange().le(-1))  # Grafana would hide a rate of 0.
        .rows_frame(heatmap.RowsHeatmapOptions().layout(HeatmapCellLayout.UNKNOWN))
        .y_axis(heatmap.YAxisConfig().axis_label("position").unit("none"))
        .tooltip(heatmap.HeatmapTooltip().mode(TooltipDisplayMode.SINGLE))
        .max_data_points(120)
        .span(8)
        .height(8),
        _timeseries(
            "Wasted draft tokens",
            "suffix: tokens/s",
            "Drafted, verified and thrown away. They cost little on an idle GPU, and take the "
            "place of real tokens on a full one.",
            {
                "wasted": f"{_rate('verified_tokens_total')} - {_rate('accepted_tokens_total')}",
                "accepted": _rate("accepted_tokens_total"),
            },
        ),
        _timeseries(
            "Tokens per step, by method",
            "suffix: tokens",
            "Compares two drafters that serve the same traffic, as during a swap.",
            {"{{method}}": _ratio("decode_tokens", "decode_steps", "method")},
        ),
    ]


def _sources() -> list[timeseries.Panel]:
    return [
        _timeseries(
            "Accepted tokens, by source",
            "suffix: tokens/s",
            "What the drafter, the lookup and clients' predictions each add. The last two grow "
            "where answers repeat their input.",
            {"{{source}}": _rate("source_accepted_tokens_total", "source")},
        )
        .stacking(common.StackingConfig().mode(StackingMode.NORMAL))
        .fill_opacity(60),
        _timeseries(
            "Acceptance rate, by source",
            "percentunit",
            "The share of each source's draft tokens that the target kept. Judge the drafter by "
            "the line for model.",
            {
                "{{source}}": _nonempty_ratio(
                    "source_accepted_tokens", "source_draft_tokens", "source"
                )
            },
        ).max(1),
        _timeseries(
            "Replicas with the lookup",
            "short",
            "One drops out when the lookup fails, or when a K pinned through /admin/speculation "
            "turns it off.",
            {
                "on": f"sum({_series('lookup_active')})",
                "lookup errors": f"sum({_series('lookup_errors_total')})",
            },
        ).decimals(0),
    ]


def _learning() -> list[timeseries.Panel]:
    def scored(at: str) -> str:
        # Only the learner has a score, and `max` passes over the NaN of the other replicas.
        matcher = f'at="{at}"'
        return f"max({_series('learning_acceptance_length', matcher)})"

    stacked = common.StackingConfig().mode(StackingMode.NORMAL)
    return [
        _timeseries(
            "Acceptance length",
            "suffix: tokens",
            "The tokens that a step with a draft gives. Live follows K and counts the lookup's "
            "drafts too. The scores are the trainer's, of the drafter alone on fresh requests, so "
            "compare them with each other. They are empty without --learn.",
            {
                "live": f"1 + {_ratio('accepted_tokens', 'drafts')}",
                "scored": scored("now"),
                "first score": scored("first"),
            },
        )
        .min(1)
        .decimals(2),
        _timeseries(
            "Swaps in the last hour",
            "short",
            "Summed over the replicas. A rejected candidate had no clear gain, which is routine. "
            "One that was rolled back lowered the live acceptance.",
            {
                "{{outcome}}": "round(sum by (outcome) "
                f"(increase({_series('drafter_swaps_total')}[1h])))"
            },
        ).decimals(0),
        _timeseries(
            "The trainer's share",
            "percentunit",
            "The part of the device's time that the trainer takes. It should average no more than "
            "--learn-share, and is 0 on a replica that only follows.",
            {"{{instance}}": _rate("learning_seconds_total", "instance")},
        ),
        _timeseries(
            "Replicas, by learning state",
            "short",
            "Of the replicas that share a folder, one trains and the others follow. It waits for "
            "traffic, and pauses when it has stopped gaining. Serving goes on if it has failed.",
            {"{{state}}": f"sum by (state) ({_series('learning_state')}) > 0"},
        )
        .stacking(stacked)
        .fill_opacity(60)
        .decimals(0),
        _timeseries(
            "Replicas, by checkpoint",
            "short",
            "The hash of the drafter's weights in use. Replicas that share a folder should agree "
            "soon after a swap. It is empty for a drafter with no weights.",
            {"{{checkpoint}}": f"sum by (checkpoint) ({_series('drafter_info')})"},
        )
        .stacking(stacked)
        .fill_opacity(60)
        .no_value("none")
        .decimals(0),
        _timeseries(
            "Tokens for learning",
            "suffix: tokens/s",
            "Those captured from requests, and those that the trainer went through. With none "
            "captured, the drafter has nothing new to learn from.",
            {
                "captured": _rate("learning_captured_tokens_total"),
                "trained": _rate("learning_trained_tokens_total"),
            },
        ),
    ]


def _latency() -> list[timeseries.Panel]:
    return [
        _percentiles(
            "Time to first token",
            "Waiting and prefill. A drafter does not shorten it, and a queue lengthens it.",
            "time_to_first_token",
        ),
        _percentiles(
            "Time per output token",
            "Each request's mean, after its first token. This is what a drafter should lower.",
            "request_time_per_output_token",
        ),
        _percentiles(
            "Time per request",
            "From arrival to the last token. It follows the length of the answers too.",
            "e2e_request_latency",
        ),
    ]


def _capacity() -> list[timeseries.Panel]:
    return [
        _timeseries(
            "Queue",
            "short",
            "Sequences that the gateway has admitted, and those that the engine is running or has "
            "waiting. If some are always waiting, add a replica.",
            {
                "admitted": f"sum({_series('queue_length')})",
                "running": f"sum({_series('vllm:num_requests_running')})",
                "waiting": f"sum({_series('vllm:num_requests_waiting')})",
            },
        ),
        _timeseries(
            "KV cache in use",
            "percentunit",
            "Each replica's fullest engine. Near 100%, requests wait or are computed again.",
            {"{{instance}}": f"max by (instance) ({_series('vllm:kv_cache_usage_perc')})"},
        ).max(1),
        _timeseries(
            "Prefix-cache hits",
            "percentunit",
            "The share of prompt tokens that needed no prefill. It is low unless prompts begin "
            "alike.",
            {"hits": _ratio("vllm:prefix_cache_hits", "vllm:prefix_cache_queries")},
        ).max(1),
    ]


def _failures() -> list[timeseries.Panel]:
    failed = f'status=~"[45]..",{_NOT_PROBES}'
    return [
        _timeseries(
            "Errors",
            "reqps",
            "Requests by status, refusals included. 4xx is the client's doing, 499 a client that "
            "left, 503 a full or stopped server, and 500 a fault.",
            {"{{status}}": _rate("requests_total", "status", failed)},
        ).no_value("none"),
        _timeseries(
            "Refusals",
            "reqps",
            "Requests that the gateway turned away, by the limit or check that they met.",
            {"{{reason}}": _rate("refusals_total", "reason")},
        ),
        _timeseries(
            "Ready replicas",
            "short",
            "Those that take traffic. It dips by one at a time in a rolling update.",
            {"ready": f"sum({_series('ready')}) or vector(0)"},
        ).decimals(0),
    ]


def _keys() -> list[timeseries.Panel]:
    def busiest(query: str) -> str:
        return f"topk({_SHOWN_KEYS}, {query})"

    def tokens(kind: str) -> str:
        return busiest(_rate(f"key_{kind}_tokens_total", "key_name"))

    def for_busiest(part: str, whole: str) -> str:
        ratio = _nonempty_ratio(f"key_{part}_tokens", f"key_{whole}_tokens", "key_name")
        return f"{ratio} and {tokens('output')}"

    return [
        _timeseries(
            "Output tokens, by key",
            "suffix: tokens/s",
            f"The {_SHOWN_KEYS} busiest names. A request's tokens count when it ends.",
            {"{{key_name}}": tokens("output")},
        ),
        _timeseries(
            "Prompt tokens, by key",
            "suffix: tokens/s",
            "As in the responses' usage, so those that the prefix cache held count too.",
            {"{{key_name}}": tokens("prompt")},
        ),
        _timeseries(
            "Requests, by key",
            "reqps",
            "By outcome. A key is limited at its own limit, and refused when the gateway is full "
            "or not ready.",
            {
                "{{key_name}}: {{outcome}}": busiest(
                    f"{_rate('key_requests_total', 'key_name, outcome')} > 0"
                )
            },
        ),
        _timeseries(
            "Output that was drafted, by key",
            "percentunit",
            "Accepted draft tokens as a share of the output. The higher it is, the more that "
            "key's traffic gains from drafting.",
            {"{{key_name}}": for_busiest("accepted", "output")},
        ).max(1),
        _timeseries(
            "Acceptance rate, by key",
            "percentunit",
            "A key that is far below the others sends text that the drafter does not know.",
            {"{{key_name}}": for_busiest("accepted", "verified")},
        ).max(1),
        _timeseries(
            "Key files",
            "short",
            "A replica that refuses its key file keeps the last good keys, and its log names the "
            "line. It is empty with no key file.",
            {
                "loaded": f"sum({_series('key_file_ok')})",
                "refused": f"sum(1 - {_series('key_file_ok')})",
            },
        ).decimals(0),
    ]


def _variable(name: str, narrowed_by: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .query(f"label_values(draftgate_ready{{{narrowed_by}}}, {name})")
        .datasource(_SOURCE)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def render() -> str:
    board = (
        dashboard.Dashboard("Draftgate")
        .uid("draftgate")
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
        .with_variable(_variable("model", ""))
        .with_variable(_variable("method", 'model=~"$model"'))
        .with_variable(_variable("instance", 'model=~"$model",method=~"$method"'))
    )
    for title, panels in (
        ("Is speculation paying?", [*_overview(), *_savings()]),
        ("Steering", _steering()),
        ("Drafts", _drafts()),
        ("Sources", _sources()),
        ("Kinds of request", _kinds()),
        ("Learning", _learning()),
        ("Latency", _latency()),
        ("Capacity", _capacity()),
        ("Errors and refusals", _failures()),
        ("Keys", _keys()),
    ):
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, built_panel in enumerate(built.panels or (), start=1):
        built_panel.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    PATH.write_text(render())
