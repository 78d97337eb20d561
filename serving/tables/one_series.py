"""Picks one series' history and forecasts out of a table and its results, for a plot."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from serving.errors import ServingError
from serving.tables import labels
from serving.tables.database import Database
from serving.tables.numbers import Numbers
from serving.tables.options import ReadOptions, options_as_arguments
from serving.tables.table import from_memory, to_arrow
from serving.tables.times import TimeColumn

_CALENDAR = ("year", "month", "day", "hour", "minute", "second", "date", "time")


@dataclass(frozen=True)
class ForecastSeries:
    """One target of one series.

    Attributes:
        known_times, known: Its true values, in order.
        times: Those of the forecasts' rows.
        lines: Their values by quantile, in percent. A point forecast is the 50.
        parts: The rows of each forecast.
    """

    title: str
    target: str
    known_times: np.ndarray
    known: np.ndarray
    times: np.ndarray
    lines: dict[float, np.ndarray]
    parts: list[np.ndarray]

    @classmethod
    def of(cls, table: Any, forecasts: Any, series: Any, target: str | None) -> ForecastSeries:
        """The results have ids, any origin, the time and then values, which tells the columns apart."""
        table, forecasts = to_arrow(table), to_arrow(forecasts)
        if not len(forecasts):
            raise ServingError("There are no forecasts to draw.")
        names = [name for name in forecasts.column_names if name != "step"]
        # Read back from a text file, the values have lost their type.
        values = [name for name in names if forecasts[name].type == pa.float32()]
        values = values or [name for name in names if pa.types.is_floating(forecasts[name].type)]
        stems = {name: re.sub(r"_q[\d.]+$", "", name) for name in values or names[-1:]}
        target = target or next(iter(stems.values()))
        stems |= {target: target} if target in names else {}
        if target not in stems.values() or target not in table.column_names:
            raise ServingError(
                f"The table and its forecasts {names} do not both have {target!r}. Give `target`."
            )
        origins = [
            name for name in names if name.partition("_")[0] == "origin" and name not in table.column_names
        ]
        keys = [name for name in names if name not in stems and name in (*table.column_names, "time")]
        keys.sort(key=lambda name: name.lower() in _CALENDAR or pa.types.is_temporal(forecasts[name].type))
        times = (
            keys[-len(origins) :] if origins else [k for k in keys[:-1] if k.lower() in _CALENDAR] + keys[-1:]
        )
        ids = [name for name in keys if name not in times]
        chosen = (
            [forecasts[name][0].as_py() for name in ids]
            if series is None
            else np.array(series, object).ravel()
        )
        table, forecasts = (_rows_of(each, ids, list(chosen)) for each in (table, forecasts))
        known_times, forecast_times = _times(table, forecasts, times)
        order = np.argsort(known_times)
        is_new = [
            np.diff(labels.to_storage(forecasts[n].combine_chunks()).dictionary_encode().indices) != 0
            for n in origins
        ]
        return cls(
            ", ".join(map(str, chosen)),
            target,
            known_times[order],
            table[target].cast(pa.float64()).to_numpy()[order],
            forecast_times,
            {float(n[len(target) + 2 :] or 50): forecasts[n].to_numpy() for n in stems if stems[n] == target},
            np.split(np.arange(len(forecasts)), np.flatnonzero(np.any(is_new, 0)) + 1),
        )


def _rows_of(table: pa.Table, ids: list[str], key: list[Any]) -> pa.Table:
    if len(key) != len(ids):
        raise ServingError(f"`series` needs a value for each of {ids}.")
    for name, value in zip(ids, key, strict=True):
        table = table.filter(table[name].cast(labels.plain_type(table[name].type)).to_numpy() == value)
    if not len(table):
        raise ServingError(f"There is no series {key} by {ids}.")
    return table


def _times(table: pa.Table, forecasts: pa.Table, names: list[str]) -> list[np.ndarray]:
    has_numbers = [
        "time" in t.column_names and pa.types.is_integer(t["time"].type) for t in (table, forecasts)
    ]
    if names == ["time"] and has_numbers == [False, True]:  # the rows were counted as steps
        return [np.arange(len(table)), forecasts["time"].to_numpy()]
    known = table.select(names)
    both = from_memory(pa.concat_tables([known, forecasts.select(names).cast(known.schema)]))
    column = TimeColumn(both, names, Numbers(both, names, None), ReadOptions(), None, Database(None))
    with options_as_arguments():
        reading = column.readings[0]
    parts = [reading.read(column.joined(rows.cells), rows.numbers) for rows in both.batches(names)]
    return np.split(pa.concat_arrays(parts).cast(reading.kind).to_numpy(zero_copy_only=False), [len(table)])
