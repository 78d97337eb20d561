"""The distance from one step of a series to the next, in numbers, seconds or units of the calendar."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.signature import Spacing

_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY, _MONTH = 86_400, 2_629_746  # seconds
_MONTHLY = ("month", "month end", "business month start", "business month end")


def find(earlier: np.ndarray, later: np.ndarray, kind: pa.DataType) -> Spacing | None:
    """The spacing that most pairs of neighbouring times have, if there is one."""
    if not len(earlier):
        return None
    distances, counts = np.unique(later - earlier, return_counts=True)
    usual = distances[counts.argmax()].item()
    if pa.types.is_timestamp(kind):
        seconds = usual / _TICKS[kind.unit]
        candidates = [Spacing(unit, round(seconds / _MONTH)) for unit in _MONTHLY]
        candidates += [
            Spacing("day", round(seconds / _DAY)),
            Spacing("second", seconds),
            Spacing("business day", 1),
        ]
    else:
        candidates = [Spacing("number", usual if isinstance(usual, int) else float(f"{usual:.12g}"))]
    hits = {s: np.count_nonzero(follows(earlier, later, kind, s)) for s in candidates if s.size}
    best = max(hits, key=hits.__getitem__, default=None)
    return best if best and 2 * hits[best] >= len(earlier) else None


def follows(earlier: np.ndarray, later: np.ndarray, kind: pa.DataType, spacing: Spacing) -> np.ndarray:
    """Whether each later time is one step after the earlier one."""
    expected = after(earlier, kind, spacing)
    return (
        np.abs(expected - later) <= 1e-4 * spacing.size if expected.dtype.kind == "f" else expected == later
    )


def describe_gap(earlier: object, later: object, spacing: Spacing | None) -> str:
    """Why a model cannot take two neighbouring rows, and the remedy."""
    return f"{later} is not {spacing} after {earlier}, as the model's steps are. Add the missing rows."


def after(times: np.ndarray, kind: pa.DataType, spacing: Spacing, steps: int | np.ndarray = 1) -> np.ndarray:
    """The times so many steps later. Days and months are those of the times' own zone."""
    if pa.types.is_timestamp(kind) == (spacing.unit == "number"):
        found, trained = ("dates", "numbers") if spacing.unit == "number" else ("numbers", "dates")
        raise ServingError(f"The table's times are {found}, but the model was trained on {trained}.")
    if spacing.unit == "number":
        return times + steps * (int(spacing.size) if spacing.size % 1 == 0 else spacing.size)
    if spacing.unit == "second":
        return times + steps * round(spacing.size * _TICKS[kind.unit])
    local = pc.local_timestamp(pa.array(times).view(kind)).view(pa.int64()).to_numpy() if kind.tz else times
    days, time_axis = np.divmod(local, day := _DAY * _TICKS[kind.unit])
    local = (
        _days_after(days.astype("M8[D]"), spacing.unit, steps * int(spacing.size)).astype(int) * day
        + time_axis
    )
    if not kind.tz:
        return local
    naive = pa.array(local).view(pa.timestamp(kind.unit))
    return (
        pc.assume_timezone(naive, kind.tz, ambiguous="earliest", nonexistent="latest")
        .view(pa.int64())
        .to_numpy()
    )


def _days_after(days: np.ndarray, unit: str, count: int | np.ndarray) -> np.ndarray:
    if unit == "day":
        return days + np.asarray(count, "m8[D]")
    if unit == "business day":
        return np.busday_offset(days, count, roll="backward")
    months = days.astype("M8[M]")
    later = months + np.asarray(count, "m8[M]")
    first, last = (
        later.astype("M8[D]"),
        (later + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D"),
    )
    if unit == "business month start":
        return np.busday_offset(first, 0, roll="forward")
    if unit == "business month end":
        return np.busday_offset(last, 0, roll="backward")
    return last if unit == "month end" else np.minimum(first + (days - months), last)
