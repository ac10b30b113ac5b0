"""One scrape of a gateway's `/metrics`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ...errors import DraftgateError
from ..client.endpoint import Endpoint
from ..client.stream import describe_error

_SPLIT_BY = ("source", "k", "position", "checkpoint", "outcome", "state", "at", "counter")


@dataclass(frozen=True)
class Snapshot:
    """Draftgate's series without their prefix, as `name` or `name/label value`."""

    labels: dict[str, str] = field(default_factory=dict)
    gauges: dict[str, float] = field(default_factory=dict)
    counters: Counter[str] = field(default_factory=Counter)
    # The latest counts of each key's name or each kind, as in `groups["search"]["decode_steps"]`.
    groups: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @classmethod
    def parse(cls, text: str) -> "Snapshot | None":
        """Return None if the server is not Draftgate."""
        snapshot = cls()
        try:
            families = list(text_string_to_metric_families(text))
        except ValueError:
            return None
        for family in families:
            for sample in family.samples if family.name.startswith("draftgate_") else ():
                name = sample.name.removeprefix("draftgate_").removesuffix("_total")
                snapshot._add(name, family.type, sample.labels, sample.value)
        complete = "decode_steps" in snapshot.counters and {"model", "method"} <= {*snapshot.labels}
        return snapshot if complete else None

    def _add(self, name: str, kind: str, labels: dict[str, str], value: float) -> None:
        if name == "latest_by_group":
            self.groups[labels["group"]][labels["counter"]] = int(value)
            return
        self.labels.update(labels)
        name += "".join(f"/{labels[label]}" for label in _SPLIT_BY if label in labels)
        if kind == "gauge":
            self.gauges[name] = value
        elif kind == "counter":
            self.counters[name] += value  # type: ignore[assignment]

    @property
    def latest(self) -> Counter[str]:
        """How much the counters have grown over the latest traffic."""
        series = (one for one in self.gauges.items() if one[0].startswith("latest/"))
        return Counter({name.removeprefix("latest/"): value for name, value in series})

    def restarted_since(self, earlier: "Snapshot") -> bool:
        return self.counters["decode_steps"] < earlier.counters["decode_steps"]


async def scrape(gateway: Endpoint, by: str | None = None) -> Snapshot:
    url = f"{gateway.root}/metrics"
    try:
        async with gateway.client() as client:
            response = await client.get(url, params={"by": by} if by else None)
    except httpx.HTTPError as error:
        cause = describe_error(error)
        raise DraftgateError(f"Cannot reach {url}: {cause}. Check --url.") from error
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise DraftgateError(f"{url} needs a key. Give it with --api-key or DRAFTGATE_API_KEY.")
    if (snapshot := Snapshot.parse(response.text) if response.is_success else None) is None:
        raise DraftgateError(
            f"{url} has none of Draftgate's metrics (HTTP {response.status_code}). "
            "Point --url at the gateway itself, not at a router or another server."
        )
    return snapshot
