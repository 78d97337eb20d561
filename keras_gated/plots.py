"""Pictures of `trace`, `gradient_flow` and forecasts. Needs matplotlib: the extra `plots`."""

from __future__ import annotations  # `inspect.signature` would look up the names that are not imported

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serving.types import DataFrame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Values = Mapping[str, np.ndarray]


def gates(
    values: Values,
    tokens: Sequence[object] | None = None,
    *,
    row: int = 0,
    names: Sequence[str] | None = None,
) -> Figure:
    """Draw a heat map of units against steps for each gate and state of a dense layer.

    Args:
        values: One layer's entry in the result of `trace`.
        tokens: A label for each step.
        row: Which sequence of the batch to draw.
        names: Which gates and states to draw. The default is all.
    """
    chosen = _choose(values, names, row, ranks=(2,), other="gate_maps")
    steps = len(next(iter(chosen.values())))
    if tokens is not None and len(tokens) != steps:
        raise ValueError(f"There are {steps} steps but {len(tokens)} tokens.")
    width = min(max(6, 0.16 * steps), 16) if tokens is not None else 8
    figure, axes = _subplots(len(chosen), 1, (width, 0.6 + 1.3 * len(chosen)), sharex=True)
    for (name, array), (axis,) in zip(chosen.items(), axes, strict=True):
        figure.colorbar(
            axis.imshow(array.T, aspect="auto", interpolation="nearest", **_colours(array)), pad=0.01
        )
        axis.set_ylabel(f"{name}\n(units)")
    if tokens is None:
        axis.set_xlabel("step")
    else:
        labels = [str(token).replace("\n", "↵") for token in tokens]
        axis.set_xticks(
            range(steps), labels, rotation=90 if max(map(len, labels)) > 1 else 0, parse_math=False
        )
    return figure


def gate_maps(
    values: Values,
    *,
    row: int = 0,
    names: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    channel: int | None = None,
) -> Figure:
    """Draw each gate and state of a 2-D convolutional layer with channels last, as a strip of frames.

    Args:
        values, row, names: As in `gates`.
        steps: Which steps to draw. The default is up to eight, evenly spaced.
        channel: Which channel to draw. The default is the mean of all.
    """
    chosen = _choose(values, names, row, ranks=(4,), other="gates")
    count = len(next(iter(chosen.values())))
    shown = list(np.linspace(0, count - 1, min(count, 8)).round().astype(int) if steps is None else steps)
    figure, axes = _subplots(len(chosen), len(shown), (1.2 * len(shown) + 1.2, 1.2 * len(chosen) + 0.3))
    for (name, array), strip in zip(chosen.items(), axes, strict=True):
        frames = array[shown].mean(-1) if channel is None else array[shown][..., channel]
        for frame, axis in zip(frames, strip, strict=True):
            image = axis.imshow(frame, **_colours(frames, stretch=True))
            axis.set(xticks=[], yticks=[])
        strip[0].set_ylabel(name)
        figure.colorbar(image, ax=list(strip), pad=0.01, aspect=8)
    for step, axis in zip(shown, axes[0], strict=True):
        axis.set_title(f"step {step}", fontsize="medium")
    return figure


def gradient_flow(flows: Values) -> Figure:
    """Draw results of `gradient_flow`. A falling line is a vanishing gradient, a rising one explodes."""
    figure, ((axis,),) = _subplots(1, 1, (7, 4))
    for name, norms in flows.items():
        axis.semilogy(np.where(norms > 0, norms, np.nan), label=name)
    axis.set(xlabel="steps before the last", ylabel="norm of the gradient at the state")
    axis.grid(alpha=0.3)
    axis.legend()
    return figure


def forecast(
    table: DataFrame,
    forecasts: DataFrame,
    series: object = None,
    *,
    target: str | None = None,
    history: int | None = None,
) -> Figure:
    """Draw one series' known values, its forecast, and the interval between the outermost quantiles.

    Args:
        table: The long table, with the target's true values.
        forecasts: What `Predictor.predict_table` made of it. A backtest gives a line for each origin.
        series: Its id, or a tuple for an id of several columns. The default is the first.
        target: The column to draw. The default is the first.
        history: How many steps to draw before the first forecast. The default is four horizons, or at least
            48.
    """
    from serving.tables.one_series import ForecastSeries

    one = ForecastSeries.of(table, forecasts, series, target)
    shown = max(4 * len(one.parts[0]), 48) if history is None else history
    first = max(np.searchsorted(one.known_times, one.times.min()) - shown, 0)
    figure, ((axis,),) = _subplots(1, 1, (9, 3.5))
    axis.plot(one.known_times[first:], one.known[first:], color="0.2", label=one.target)
    low, high = min(one.lines), max(one.lines)
    middle = min(one.lines, key=lambda quantile: abs(quantile - 50))
    for index, part in enumerate(one.parts):
        times, label = one.times[part], "_" if index else ""  # matplotlib leaves such labels out
        axis.plot(
            times,
            one.lines[middle][part],
            color="C0",
            marker="." if len(part) < 13 else "",
            label=f"{label}forecast",
        )
        if low < high:
            interval = one.lines[low][part], one.lines[high][part]
            axis.fill_between(
                times, *interval, color="C0", alpha=0.25, lw=0, label=f"{label}{low:g}% to {high:g}%"
            )
    if one.times.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        axis.xaxis.set_major_formatter(ConciseDateFormatter(axis.xaxis.get_major_locator()))
    axis.set_title(one.title, parse_math=False)
    axis.grid(alpha=0.3)
    axis.legend()
    return figure


def _subplots(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, Any]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install keras-gated with the extra `plots`.") from error
    return pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", **options)


def _choose(
    values: Values, names: Sequence[str] | None, row: int, ranks: tuple[int, ...], other: str
) -> Values:
    if any(isinstance(value, Mapping) for value in values.values()):
        if len(values) > 1:
            raise ValueError(f"Choose one layer of the trace: {list(values)}.")
        (values,) = values.values()  # type: ignore[assignment]
    if unknown := set(names or ()) - set(values):
        raise ValueError(f"The layer has no {sorted(unknown)}. It has {list(values)}.")
    chosen = {name: values[name][row] for name in names or values}
    if any(array.ndim not in ranks for array in chosen.values()):
        raise ValueError(f"These values have the wrong number of axes for this plot. Try `plots.{other}`.")
    return chosen


def _colours(array: np.ndarray, stretch: bool = False) -> dict[str, Any]:
    """Gates run from dark to light; signed values are white at zero."""
    low, high = np.nanmin(array), np.nanmax(array)
    if low >= 0 and high <= 1:
        return {"cmap": "viridis", "vmin": low if stretch else 0, "vmax": high if stretch else 1}
    return {"cmap": "RdBu_r", "vmin": -max(-low, high), "vmax": max(-low, high)}
