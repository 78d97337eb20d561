"""`TableDataset`."""

import copy
import datetime
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_gated.common import arguments
from keras_gated.compat import private
from keras_gated.tables.matching import Matcher
from keras_gated.tables.samples import Samples
from keras_gated.tables.steps import Selection, StepReader, Steps
from serving.tables import windows
from serving.tables.options import Names, ReadOptions, options_as_arguments
from serving.tables.windows import Spans
from serving.types import DataFrame

Columns = Names | Mapping[str, Names] | None


_BLOCK_BYTES = 2**21


class TableDataset(keras.utils.PyDataset, private.DataAdapter):
    """Training data from a long table, for `model.fit` and `Trainer`. Give it to `export_onnx` as `table=`.

    The batches take the shapes and types of the model that reads them. An input without a time axis is
    static, and one of strings gets its columns as text. Missing targets get no weight. Rows are held once,
    however many windows share them.

    Args:
        table: A pandas, Polars or Arrow table, or the path of a CSV or Parquet file, with a row for each
            step in any order.
        id_column: The column or columns that name each series. By default `id`, or else there is one series.
        time_column: The column or columns of the time. By default `time`. "" means that the rows are in
            order.
        features: The columns that the model reads over the window: a list, or a dict of lists by input. With
            a horizon, the default is the targets.
        future_features: Likewise, the columns that are known in advance, which it reads over the horizon.
        targets: The columns to predict: a list, or a dict of lists by output. Text is encoded as classes.
        window: The steps that the model reads. By default, a whole series.
        horizon: The steps after the window to predict. They must be evenly spaced, and no window then jumps a
            gap. Without one, the target is each step's value, or the last step's if the output has no steps.
        stride: The steps from one window to the next, by default 1.
        batch_size: The windows in a batch, unless `fit` is given another number.
        **options: How to read the table: `time_format`, `dates`, `decimal`, `encoding` and `columns`, as in
            `serving.ReadOptions`.
    """

    _samples: Samples | None
    _model: keras.Model | None
    _class_weight: Any = None
    batch_size = 32
    _plan: tuple[np.ndarray, np.ndarray] | None

    def __init__(
        self,
        table: DataFrame | str | os.PathLike[str],
        id_column: Names | None = None,
        time_column: Names | None = None,
        features: Columns = None,
        future_features: Columns = None,
        targets: Columns = None,
        window: int | None = None,
        horizon: int | None = None,
        stride: int | None = None,
        batch_size: int = 32,
        **options: Any,
    ) -> None:
        super().__init__()
        horizon = 0 if horizon is None else arguments.count("horizon", horizon)
        self.batch_size = arguments.count("batch_size", batch_size)
        wanted = Selection.all_of("targets", targets)
        if features is None and horizon:
            features = [name for selection in wanted for name in selection.columns]
        past, future = (
            Selection.all_of("features", features),
            Selection.all_of("future_features", future_features),
        )
        if not (past and wanted):
            raise ValueError("Name the columns that the model reads in `features`, and its `targets`.")
        if future and not horizon:
            raise ValueError("`future_features` are read over the horizon. Give a `horizon`.")
        if stride and not (window or horizon):
            raise ValueError("`stride` is the distance between windows. Give a `window`.")
        if leaks := {c for s in future for c in s.columns} & {c for s in wanted for c in s.columns}:
            raise ValueError(
                f"{sorted(leaks)} cannot be both a target and known in advance. Put it in `features`."
            )
        with options_as_arguments():
            read = ReadOptions(id_column, time_column, window=window, stride=stride, **options)
        self._matcher = Matcher([*past, *future, *wanted], int(window or 0), horizon)
        self._reader = StepReader(table, self._matcher.selections, read, horizon)
        steps = self._reader.read(self._reader.dtypes)
        self._stride, self._since = int(stride or bool(window)), None
        self._cut(steps.runs, np.zeros_like(steps.runs.starts), "The table")

    @property
    def classes(self) -> list[str]:
        """The values of the first target that is text, in the order of their indices."""
        return list(next(iter(self._steps.classes.values()), ()))

    @property
    def selections(self) -> list[Selection]:
        return list(self._matcher.selections)

    def split(self, time: str | float | datetime.date | np.datetime64) -> tuple[TableDataset, TableDataset]:
        """Return a dataset whose targets all lie before a time, and one whose targets lie from it on.

        The second one's windows reach back before that time, as they would in serving.
        """
        with options_as_arguments():
            since = self._steps.time_column.parse(time)
        (starts, stops), horizon = self._runs, self._matcher.horizon
        middles = starts + windows.count(self._steps.time < since, self._runs).astype(int)
        before, after = copy.copy(self), copy.copy(self)
        before._cut(Spans(starts, np.minimum(stops, middles)), self._earliest, f"The table before {time}")
        after._since = since if self._since is None else max(since, self._since)
        after._cut(
            self._runs, np.maximum(self._earliest, middles + (not horizon)), f"The table from {time} on"
        )
        return before, after

    def samples_for(self, model: keras.Model | None) -> Samples:
        """The windows in the form that a model takes. The last result is kept."""
        if self._samples is None or self._model is not model:
            self._samples = Samples(self._reader, self._matcher, self._spans, self._since, model)
            self._model, self._plan = model, None
        return self._samples

    @property
    def num_batches(self) -> int:
        self._follow_caller()
        return len(self._planned()[1]) - 1

    def __len__(self) -> int:
        return self.num_batches

    def on_epoch_begin(self) -> None:
        self._follow_caller()
        self._plan = None if self._shuffle else self._plan

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        bounds = self._planned()[1]
        index = range(len(bounds) - 1)[index]
        return self._batch_of(bounds[index], bounds[index + 1])

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(self.num_batches))

    # Keras's loops ask for these. As Python slows TensorFlow's steps, it gets many batches at a time.

    def get_tf_dataset(self) -> Any:
        self._follow_caller()
        if not self._matcher.window:
            return private.py_dataset_adapter(self, self._class_weight).get_tf_dataset()
        size = self._size * np.clip(_BLOCK_BYTES // self.samples_for(self._model).bytes_of(self._size), 1, 64)
        blocks = _Blocks(self._batch_of, len(self._planned()[0]), int(size))
        return private.py_dataset_adapter(blocks, self._class_weight).get_tf_dataset().rebatch(self._size)

    def get_numpy_iterator(self) -> Any:
        return private.py_dataset_adapter(self, self._class_weight).get_numpy_iterator()

    def get_jax_iterator(self, **options: Any) -> Any:
        return private.py_dataset_adapter(self, self._class_weight).get_jax_iterator(**options)

    def get_torch_dataloader(self) -> Any:
        return private.py_dataset_adapter(self, self._class_weight).get_torch_dataloader()

    def _batch_of(self, start: int, stop: int) -> tuple[Any, ...]:
        return self.samples_for(self._model).batch(self._planned()[0][start:stop])

    @property
    def _steps(self) -> Steps:
        return self._reader.latest

    def _cut(self, runs: Spans, earliest: np.ndarray, what: str) -> None:
        _, window, horizon = self._matcher
        self._runs, self._earliest = Spans(runs.starts, np.maximum(runs.starts, runs.stops)), earliest
        self._spans = windows.cut(self._runs, window, horizon, self._stride, earliest)
        if not len(self._spans.stops):
            longest = (self._runs.stops - np.maximum(runs.starts, earliest - (window or 1))).max()
            gaps = f" without a gap in steps of {self._steps.layout.spacing}" if horizon else ""
            raise ValueError(
                f"{what} has no window: that takes {(window or 1) + horizon} steps{gaps}, and the longest "
                f"run has {max(longest, 0)}."
            )
        self._samples = self._model = self._plan = None
        self._size, self._shuffle = self.batch_size, False

    def _follow_caller(self) -> None:
        """Keras tells a dataset nothing of the model that reads it, so this finds the running `fit`."""
        if call := private.running_loop(self):
            if call.has_targets:
                raise ValueError("A `TableDataset` has its own targets and weights. Leave `y` and those out.")
            self._class_weight = call.class_weight
            self.samples_for(call.model)
            settings = call.batch_size or self.batch_size, call.shuffle
            if settings != (self._size, self._shuffle):
                (self._size, self._shuffle), self._plan = settings, None

    def _planned(self) -> tuple[np.ndarray, np.ndarray]:
        """The order of the windows, and where its batches begin."""
        samples = self.samples_for(self._model)
        if self._plan is None:
            order = np.arange(len(samples), dtype=np.min_scalar_type(len(samples)))
            if self._shuffle:
                np.random.default_rng(np.random.randint(2**31)).shuffle(order)  # the faster generator
            if self._matcher.window:
                self._plan = order, np.append(np.arange(0, len(order), self._size), len(order))
            else:
                self._plan = _of_equal_lengths(order, samples.lengths(), self._size, may_sort=self._shuffle)
        return self._plan


class _Blocks(keras.utils.PyDataset):
    """So many windows, `size` at a time."""

    def __init__(self, take: Callable[[int, int], Any], count: int, size: int) -> None:
        super().__init__()
        self._take, self._starts = take, range(0, count, size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        return self._take(self._starts[index], self._starts[index] + self._starts.step)


def _of_equal_lengths(
    order: np.ndarray, lengths: np.ndarray, size: int, may_sort: bool
) -> tuple[np.ndarray, np.ndarray]:
    """`model.fit` cannot keep padding out of a model, so a batch has series of one length.

    Keras takes a length for fixed if the first two batches agree on it, so they do not, if any do not.
    """
    order = order[np.argsort(lengths[order], kind="stable")] if may_sort else order
    groups = np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)
    batches = [[group[start : start + size] for start in range(0, len(group), size)] for group in groups]
    if groups[1:] and may_sort:
        batches.append(batches[0][1:])
    batches[0] = batches[0] if not groups[1:] else batches[0][:1] if may_sort else groups[:1]
    flat = [batch for each in batches for batch in each]
    if may_sort:
        flat[2:] = [flat[2 + index] for index in np.random.permutation(len(flat[2:]))]
    return np.concatenate(flat), np.cumsum([0, *map(len, flat)])
