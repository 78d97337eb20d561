"""The `strptime` formats that a time could be written in, worked out from one example."""

import re
from collections.abc import Iterator, Sequence

from serving.names import canonical

MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()  # noqa: SIM905

_PARTS = {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H", "minute": "%M", "second": "%S"}
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
# Dates that are numbers too, and that sort differently as numbers. Every cell must have the pattern.
LIKE_NUMBERS = {
    "%d%m%Y": f"^([1-9]|{_DAY}){_MONTH}{_YEAR}$",
    "%m%d%Y": f"^([1-9]|{_MONTH}){_DAY}{_YEAR}$",
    "%d%m%y": rf"^{_DAY}{_MONTH}\d\d$",
    "%m%d%y": rf"^{_MONTH}{_DAY}\d\d$",
    "%m%Y": f"^{_MONTH}{_YEAR}$",
    "%m.%Y": rf"^(0?[1-9]|1[0-2])\.{_YEAR}$",
    "%Y.%m": rf"^{_YEAR}\.(0?[1-9]|1[0-2])$",
    "%d.%m": rf"^{_DAY}\.{_MONTH}$",
}
ORDINAL = r"(\d)(st|nd|rd|th)\b"

# Quarters, for which %q stands, and ISO 8601's weeks.
_PERIODS = {
    r"\d{4}(\W?[Qq])\d": r"%Y\1%q",
    r"([Qq])\d(\W?)\d{4}": r"\1%q\2%Y",
    r"\d{4}(\W?[Ww])\d\d?": r"%G\1%V",
}

_ZONE = r"(?P<before_zone>\s*(UTC|GMT)?)(?P<zone>[+-]\d\d(:?\d\d)?)"
_TOKEN = re.compile(
    rf"(?P<clock>(?P<colons>\d\d?:\d\d(?P<seconds>:\d\d((?P<mark>[.,])\d+)?)?)(?P<half>\s*[ap]m\b)?({_ZONE})?)"
    r"|(?P<number>\d+)|(?P<word>[^\W\d_]+)|(?P<space>\s+)|.",
    re.IGNORECASE | re.DOTALL,
)
_PACKED = re.compile(rf"\d{{8}}(?P<gap>[T _-])(\d{{4}}|(?P<seconds>\d{{6}}))(?P<z>Z)?({_ZONE})?")
# The orders that a date's parts come in, by their number. Nobody writes the year, the day and then the month.
_ORDERS = {0: [""], 1: [], 2: ["dm", "md", "my", "ym"], 3: ["dmy", "mdy", "ymd"]}


def candidates(example: str, dates: str | None, columns: Sequence[str], is_number: bool) -> list[str]:
    """Return the formats that have the example's layout. `dates` is "day-first", "month-first" or None."""
    if columns[1:] and re.fullmatch(r"[\d ]+", example):  # only their names tell bare numbers apart
        parts = [_PARTS.get(canonical(name), "") for name in columns]
        return [" ".join(parts)] if all(parts) else []
    if is_number:
        is_packed = re.fullmatch(rf"{_YEAR}{_MONTH}(\d\d){{0,4}}", example)
        return ["%Y%m%d%H%M%S"[: len(example) - 2]] if is_packed else []
    for pattern, name in _PERIODS.items():
        if period := re.fullmatch(pattern, example):
            return [period.expand(name)]
    if packed := _PACKED.fullmatch(example):
        return [
            f"%Y%m%d{packed['gap']}%H%M{'%S' if packed['seconds'] else ''}{packed['z'] or ''}{_zone(packed)}"
        ]
    tokens = list(_TOKEN.finditer(re.sub(ORDINAL, r"\1", example)))
    fields = [token for token in tokens if token["number"] or _names(token, MONTHS, "%b", "%B")]
    date, rest = fields[:3], fields[3:]  # as in 1.2.2024 10.05, a clock need not have colons
    clocks = sum(bool(token["clock"]) for token in tokens) + bool(rest)
    if clocks > 1 or len(rest) > 3 or not (date or clocks):
        return []
    has_weekday = any(_names(token, WEEKDAYS, "%a", "%A") for token in tokens)
    found: dict[str, str] = {}
    for order in _ORDERS[len(date)]:
        if "d" in order or not (has_weekday or (order and clocks)):  # those two need a day
            roles = dict(zip(fields, [*order, "H", "M", "S"], strict=False))
            found |= dict.fromkeys(_spellings(tokens, roles), order)
    wanted = {"day-first": "dm", "month-first": "md"}.get(dates or "", "")
    named = any(token["word"] for token in date)
    chosen = [name for name, order in found.items() if order.startswith(wanted) and not named]
    # 01-Feb-24 is never the year 2001.
    return chosen or [name for name in found if not re.search("%y.*%[bB].*%d", name)]


def is_whole_date(name: str) -> bool:
    """Whether a format has a century and a part of the year. Six digits are too like other numbers."""
    return bool(re.search("%[YG]", name) and re.search("%[mbBqV]", name)) and name != "%Y%m"


def may_count_other_periods(name: str) -> bool:
    """Whether a letter, as in 2023H2 or 2023-P07, suggests that what was read as a month is none."""
    return "%m" in name and "%d" not in name and bool(re.search("(?<!%)[A-LN-Za-ln-z]", name))


def iso_format(example: str) -> str:
    """The format of an ISO 8601 time, for writing others like it."""
    date, clock = "%Y-%m-%d", example[11:]
    if not clock:
        return date
    seconds = ":%S.%f" if "." in clock else ":%S" if clock[5:6] == ":" else ""
    zone = "Z" if clock.endswith("Z") else "%z" if re.search("[+-]", clock) else ""
    return f"{date}{example[10]}%H:%M{seconds}{zone}"


def spanning_columns(names: Sequence[str]) -> str:
    """The columns whose names suggest that together they are the time, as --time-column takes them."""
    spelled = {canonical(name): name for name in names}
    found = [spelled[part] for part in (*_PARTS, "time") if part in spelled]
    if "date" in spelled:
        found = [
            spelled["date"],
            *(name for name in found if canonical(name) not in ("year", "month", "day")),
        ]
    return ",".join(found) if found[1:] else ""


def shortenings(name: str) -> list[str]:
    """A format, and the same without the fraction, seconds or clock that writers leave out at 0."""
    forms = [name]
    for ending in (r"(?<=%S)[.,]%f", r":%S", r"\W*(T|at )?%[HI]:%M( ?%p)?$"):
        forms.append(re.sub(ending, "", forms[-1]))
    return [form for form in dict.fromkeys(forms) if form]


def _spellings(tokens: list[re.Match[str]], roles: dict[re.Match[str], str]) -> Iterator[str]:
    if not tokens:
        yield ""
        return
    for code in _codes(tokens[0], roles.get(tokens[0])):
        yield from (code + rest for rest in _spellings(tokens[1:], roles))


def _codes(token: re.Match[str], role: str | None) -> list[str]:
    """The ways to write a token in a format, where it is the given part of a date."""
    if token["clock"]:
        fraction = f"{token['mark']}%f" if token["mark"] else ""
        rest = f":%M{':%S' if token['seconds'] else ''}{fraction}"
        half = token["half"] and f"{' ' * token['half'][0].isspace()}%p"
        return [f"%I{rest}{half}{_zone(token)}" if half else f"%H{rest}{_zone(token)}"]
    if role is None:
        return _names(token, WEEKDAYS, "%a", "%A") or [" " if token["space"] else token[0].replace("%", "%%")]
    if token["word"]:
        return _names(token, MONTHS, "%b", "%B") if role == "m" else []
    if role == "y":
        return {2: ["%y"], 4: ["%Y"]}.get(len(token[0]), [])
    return [f"%{role}"] if len(token[0]) <= 2 else []


def _names(token: re.Match[str], names: list[str], short: str, full: str) -> list[str]:
    word = token[0].lower()
    spellings = (short, [name[:3] for name in names]), (full, names)
    return [code for code, words in spellings if word in words]


def _zone(match: re.Match[str]) -> str:
    return f"{match['before_zone']}%z" if match["zone"] else ""
