"""When a request arrived, from a number or a date in any usual spelling."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

from dateutil import parser

from .fields import Fields, integer_of, number_of, words

TIMES = words(
    "arrived_at arrival_time start_time start_time_unix_nano started_at request_time received_at "
    "timestamp timestamp_ms time ts created_at created datetime date_time date"
)
_CURE = "Write the times as ISO 8601, like 2026-01-31T09:00:00Z."
# Hours from UTC. A name that stands for several zones, such as IST, is left out.
_ZONES = {
    **dict.fromkeys(words("UTC UT GMT Z WET"), 0),
    **{"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8},
    **{"BST": 1, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3},
    **{"SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
# dateutil would refuse or misread these spellings.
_RESPELLINGS = (
    (r"\(.*\)$| m=\S+$|^\[|\]$|@", " "),  # From JavaScript, Go, Apache and Kibana.
    (r"(GMT|UTC)(?=[+-]\d)", " "),  # dateutil would turn the sign round, as POSIX does.
    (r"([+-]\d{4}) [A-Z]+", r"\1"),
    (r"(?<=/\d{4}):", " "),
    (r"(\d{4})[年년.] ?(\d+)[月월.] ?(\d+)[日일.]?", r"\1-\2-\3 "),
    (r"\s+", " "),
)
_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST = range(3)
_ORDERS = frozenset((_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST))


class BadTime(ValueError):
    """The message is one sentence of cause and one of cure."""


class Clock:
    """01/02/2026 is read as the file's other dates are, if one such as 13/02/2026 settles it."""

    def __init__(self, whole_file: Callable[[], Iterable[list[Fields]]]) -> None:
        self._whole_file = whole_file
        # The first time that could not be read, with its place.
        self.fault: str | None = None
        self.faults = 0

    def arrival_of(self, layers: list[Fields], where: str) -> float | None:
        fault = None
        for key, value in _times(layers):
            try:
                return self._seconds(key, value)
            except BadTime as error:
                fault = fault or f'{where}: "{key}" is {str(value)[:60]!r}, {error}'
        self.fault = self.fault or fault
        self.faults += fault is not None
        return None

    def _seconds(self, key: str, value: object) -> float:
        readings = _readings(key, value)
        if len(set(readings.values())) > 1:
            readings = {order: readings[order] for order in self._orders & readings.keys()}
        if len(seconds := set(readings.values())) != 1:
            raise BadTime(f"and nothing tells its day from its month. {_CURE}")
        return seconds.pop()

    @functools.cached_property
    def _orders(self) -> frozenset[int]:
        """The orders of day, month and year in which all of the file's dates can be read."""
        orders = _ORDERS
        for layers in self._whole_file():
            for key, value in _times(layers):
                with contextlib.suppress(BadTime):
                    orders = orders.intersection(_readings(key, value))
        return orders


def _times(layers: list[Fields]) -> Iterator[tuple[str, object]]:
    for fields in reversed(layers):
        for key in TIMES:
            if (value := fields.get(key)) is None:
                continue
            if "date" in fields and re.match(r"\s*\d\d?:\d\d", str(value)):
                # A spreadsheet has the day and the time of day in two columns.
                yield key, f"{fields['date']} {value}"
                break
            yield key, value


def _readings(key: str, value: object) -> dict[int, float]:
    """Return the Unix time for each order of day, month and year in which the value can be read."""
    match value:
        case {"$date": inner} | {"$numberLong": inner}:  # MongoDB.
            return _readings(key, inner)
        case {"seconds": int(seconds), "nanos": int(nanos)}:
            value = seconds + nanos / 10**9 if abs(seconds) + abs(nanos) < 10**12 else None
    text = str(value).strip(' "')[:100]
    # 20260131090000 is a date, since it is no Unix time of this century in any unit.
    if not re.fullmatch(r"20\d{6}(\d{6})?" if "date" in key else r"20\d{12}", text):
        number = number_of(value)
        if number is not None or ((number := integer_of(value)) is not None and number < 10**20):
            return dict.fromkeys(_ORDERS, _unix_time(key, value, number))
        with contextlib.suppress(ValueError, OverflowError):  # This is far faster than dateutil.
            return dict.fromkeys(_ORDERS, _timestamp(datetime.fromisoformat(text)))
    return _spelt(text)


def _unix_time(key: str, value: object, number: float) -> float:
    if key.endswith("_ms"):
        return number / 1000
    if isinstance(value, str) and 40_000 < number < 55_000:
        if "date" in key:
            raise BadTime(f"a spreadsheet's count of days, which it saves rounded. {_CURE}")
        raise BadTime(f"which may be a spreadsheet's count of days, or seconds. {_CURE}")
    while number > 1e11:  # In seconds, that is after the year 5000: it is ms, µs or ns.
        number /= 1000
    return number


def _spelt(text: str) -> dict[int, float]:
    for pattern, spelling in _RESPELLINGS:
        text = re.sub(pattern, spelling, text).strip()
    # dateutil fills in what is missing from a default, so two defaults show a partial date.
    moment = _parse(text, datetime(2000, 1, 1))
    if moment != _parse(text, datetime(2004, 3, 2)):
        raise BadTime(f"which is not a whole date. {_CURE}")
    # dateutil would guess the order of 01/02/2026, so each order that is possible is kept.
    if not (numbers := re.search(r"(?<![\d:./-])(\d\d?)([./-])(\d\d?)\2(\d\d(?:\d\d)?)\b", text)):
        return dict.fromkeys(_ORDERS, _timestamp(moment))
    first, second, last = (int(numbers[group]) for group in (1, 3, 4))
    year = last if last > 99 else 2000 + last
    dates = {_DAY_FIRST: (year, second, first), _MONTH_FIRST: (year, first, second)}
    if last < 100 and numbers[2] == "-":
        dates[_YEAR_FIRST] = 2000 + first, second, last
    readings = {}
    for order, date in dates.items():
        with contextlib.suppress(ValueError):
            readings[order] = _timestamp(moment.replace(*date))
    return readings or dict.fromkeys(_ORDERS, _timestamp(moment))


def _parse(text: str, default: datetime) -> datetime:
    try:
        return parser.parse(text, default=default, tzinfos=_offset)
    except BadTime:
        raise
    except (ValueError, ArithmeticError):
        raise BadTime(f"which is no date. {_CURE}") from None


def _offset(name: str | None, seconds: int | None) -> int:
    if seconds is None and name and name not in _ZONES:
        raise BadTime(f"and {name} does not name one time zone. {_CURE}")
    if seconds is not None and abs(seconds) >= 24 * 3600:
        raise ValueError
    return 3600 * _ZONES.get(name or "UTC", 0) if seconds is None else seconds


def _timestamp(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
