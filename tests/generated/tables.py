"""Random long tables and layouts. Training, DataFrames and files must have the windows that pandas finds."""

import dataclasses
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from keras import layers, ops

import keras_gated as kg
import serving
from tests.generated.harness import Case, pick
from tests.serving.tables import spill

# pandas's frequency and first time for each kind of steps. The two in Berlin cross a change of the clocks.
CALENDARS = {
    "count": None,
    "minutes": ("15min", "2023-12-31 22:00"),
    "hours": ("h", pd.Timestamp("2024-10-26 20:00", tz="Europe/Berlin")),
    "days": ("D", "2024-02-20"),
    "local days": ("D", pd.Timestamp("2024-03-25", tz="Europe/Berlin")),
    "business days": ("B", "2024-12-20"),
    "weeks": ("W-MON", "2023-11-20"),
    "months": ("MS", "2023-06-01"),
    "month ends": ("ME", "2023-06-30"),
    "quarters": ("QE", "2019-09-30"),
}
SPELLINGS = {"iso": "%Y-%m-%d %H:%M:%S", "words": "%d %b %Y %H:%M"}
PARTS = ["year", "month", "day", "hour", "minute"]
LIBRARIES = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}
FILES = ("in.csv", "in.parquet", "folder")


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class TableCase(Case):
    """A table of a feature `a`, a known column `b`, a static `kind` and a target `y`.

    Attributes:
        ids: How many columns name a series.
        gaps, holes: Whether some rows are absent, and whether some targets are missing.
        trained_from, served_from: The forms of the table for training and for a file job.
        has_steps: Without a horizon, whether the model answers each step.
        is_served: Whether to train and export too, or to check the windows alone.
    """

    ids: int = 1
    series: int = 2
    calendar: str = "count"
    spelling: str = "typed"
    window: int = 0
    horizon: int = 0
    stride: int = 0
    future: bool = False
    static: bool = False
    gaps: bool = False
    holes: bool = False
    shuffled: bool = False
    has_steps: bool = False
    trained_from: str = "pandas"
    served_from: str = "in.parquet"
    written_to: str = "out.parquet"
    on_disk: bool = False
    is_served: bool = False

    @classmethod
    def draw(cls, random):
        for is_served in (True, *[False] * 5):
            window, horizon = pick(random, 0, 1, 3, 5), pick(random, 0, 1, 2, 4)
            flags = ("static", "gaps", "holes", "shuffled", "has_steps", "on_disk")
            yield cls(
                seed=int(random.integers(1000)),
                ids=pick(random, 0, 1, 2),
                series=int(random.integers(2, 6)),
                calendar=pick(random, *CALENDARS),
                spelling=pick(random, "typed", "typed", "parts", *SPELLINGS),
                window=window,
                horizon=horizon,
                stride=pick(random, 0, 1, 2, 7) if window or horizon else 0,
                future=bool(horizon and random.random() < 0.5),
                trained_from=pick(random, *LIBRARIES, *FILES),
                served_from=pick(random, *FILES),
                written_to=pick(random, "out.parquet", "out.csv", "out.jsonl"),
                is_served=is_served,
                **{flag: bool(random.random() < 0.5) for flag in flags},
            )

    @property
    def id_columns(self):
        return ["shop", "item"][: self.ids]

    @property
    def time_columns(self):
        return PARTS if self.spelling == "parts" and self.is_naive else ["at"]

    @property
    def is_naive(self):
        return self.calendar not in ("count", "hours", "local days")

    def frame(self, random):
        """In order. `step` counts the calendar's steps, and the rows of the future have no `a` or `y`."""
        calendar, parts = CALENDARS[self.calendar], []
        times = pd.date_range(calendar[1], periods=60, freq=calendar[0]) if calendar else np.arange(60) * 5
        for index in range(self.series if self.ids else 1):
            steps = np.arange(random.integers(22, 30)) + random.integers(4)
            part = pd.DataFrame(
                random.normal(size=(len(steps) + self.horizon, 3)).round(3), columns=list("aby")
            )
            part["step"] = np.arange(len(part)) + steps[0]
            part["is_future"] = part["step"] > steps[-1]
            part.loc[part["is_future"], ["a", "y"]] = np.nan
            part.loc[[3, 9, 10] if self.holes else [], "y"] = np.nan
            part = part.drop([random.integers(4, 12)] if self.gaps else [])
            shop, item = (f"00{index // 2}", index % 2) if self.ids == 2 else (f"00{index}", 0)
            parts.append(part.assign(shop=shop, item=item, kind="pq"[index % 2], series=index))
        frame = pd.concat(parts, ignore_index=True)
        frame["at"] = times[frame["step"]]
        if self.is_naive and self.spelling == "parts":
            return frame.assign(**{name: getattr(frame["at"].dt, name).astype(int) for name in PARTS})
        return (
            frame.assign(at=frame["at"].dt.strftime(SPELLINGS[self.spelling]))
            if self.is_naive and self.spelling in SPELLINGS
            else frame
        )

    def windows(self, frame, stride):
        """The oracle: each window's rows and those of its horizon. With no stride, a run has its last."""
        frame, found = frame[~frame["is_future"]], []
        runs = (frame["step"].diff() != 1).cumsum() if self.horizon else frame["series"]
        for _, run in frame.groupby([frame["series"], runs]):
            stops = range(self.window or 1, len(run) - self.horizon + 1, stride or 1)
            for stop in stops if stride else stops[-1:]:
                found.append(
                    (run[stop - self.window if self.window else 0 : stop], run[stop : stop + self.horizon])
                )
        return found

    def inputs(self, past, future):
        x = {"past": past[["b", "a"]].to_numpy("float32")}
        x |= {"known": future[["b"]].to_numpy("float32")} if self.future else {}
        return x | ({"kind": past["kind"].iloc[0]} if self.static else {})

    def model(self):
        keras.utils.set_random_seed(self.seed)
        inputs = {"past": keras.Input((self.window or None if self.seed % 2 else None, 2))}
        h = kg.GRU(3, return_sequences=self.has_steps and not self.horizon)(inputs["past"])
        if self.static:
            inputs["kind"] = keras.Input((), dtype="string")
            kind = layers.Embedding(3, 3)(layers.StringLookup(vocabulary=["p", "q"])(inputs["kind"]))
            h += kind if len(h.shape) == 2 else ops.expand_dims(kind, 1)
        if self.future:
            inputs["known"] = keras.Input((self.horizon, 1))
            h = kg.GRU(3, return_sequences=True)(inputs["known"], initial_state=h)
        elif self.horizon:
            h = layers.Reshape((self.horizon, 2))(layers.Dense(2 * self.horizon)(h))
        return keras.Model(inputs, layers.Dense(1)(h))

    def saved(self, frame, form, folder, random):
        """The table as a user has it."""
        if self.shuffled and not (self.gaps and self.calendar == "count"):
            frame = frame.sample(frac=1, random_state=random)
        table = frame[[*self.id_columns, *self.time_columns, *"yab", "kind"]].reset_index(drop=True)
        if form in LIBRARIES:
            return LIBRARIES[form](table)
        (path := folder / str(random.integers(10**9)) / form).parent.mkdir()
        if form == "folder":
            path.mkdir()
            table[:9].to_parquet(path / "0.parquet"), table[9:].to_parquet(path / "1.parquet.gzip")
        else:
            table.to_csv(path, index=False) if form == "in.csv" else table.to_parquet(path)
        return path

    def check(self):
        if self.calendar == "local days" and "in.csv" in (self.trained_from, self.served_from):
            return self.but(trained_from="polars", served_from="folder").check()  # CSV keeps no zone
        random = np.random.default_rng(self.seed)
        with (
            tempfile.TemporaryDirectory() as folder,
            pytest.MonkeyPatch.context() as patch,
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="keras")
            if self.on_disk:
                spill(patch)
            frame = self.frame(random)
            dataset = kg.TableDataset(
                self.saved(frame, self.trained_from, Path(folder), random),
                id_column=self.id_columns,
                time_column=self.time_columns,
                features={"past": ["b", "a"]} | ({"kind": ["kind"]} if self.static else {}),
                future_features={"known": ["b"]} if self.future else None,
                targets=["y"],
                window=self.window or None,
                horizon=self.horizon or None,
                stride=self.stride or None,
            )
            windows = self.windows(frame, self.stride or bool(self.window))
            self.check_batches(dataset, windows)
            if self.is_served:
                self.check_losses(model := self.model(), dataset, windows)
                kg.export_onnx(model, path := Path(folder, "model.onnx"), table=dataset)
                self.check_served(model, path, frame, random)
        keras.backend.clear_session(free_memory=False)
        return "served" if self.is_served else "windows"

    def check_batches(self, dataset, windows):
        found = []
        for x, y, *weights in dataset:
            for row in range(len(y)):
                targets = np.where(weights[0][row], y[row, :, 0], np.nan) if weights else y[row, :, 0]
                found.append(
                    str([np.asarray(x[name]).tolist()[row] for name in sorted(x)] + [targets.tolist()])
                )
        expected = []
        for past, future in windows:
            x, targets = (
                self.inputs(past, future),
                (future if self.horizon else past)["y"].to_numpy("float32"),
            )
            flat = [x[name].encode() if name == "kind" else x[name].tolist() for name in sorted(x)]
            expected += [] if np.isnan(targets).all() else [str([*flat, targets.tolist()])]
        assert sorted(found) == sorted(expected)

    def outputs(self, model, windows):
        run = keras.tree.map_structure
        records = [self.inputs(*window) for window in windows]
        by_length, found = pd.Series([len(past) for past, _ in windows]), [None] * len(windows)
        for _, group in by_length.groupby(by_length):
            batch = run(
                lambda *rows: ops.convert_to_tensor(np.array(rows)), *(records[i] for i in group.index)
            )
            for index, y in zip(group.index, np.array(model(batch)), strict=True):
                found[index] = y.ravel()
        return found

    def check_losses(self, model, dataset, windows):
        errors = [
            np.square((future if self.horizon else past)["y"].to_numpy()[-len(y) :] - y)
            for (past, future), y in zip(windows, self.outputs(model, windows), strict=True)
        ]
        by_step, errors = (
            np.nanmean(np.concatenate(errors)),
            np.array([(np.nansum(each) / len(each), np.isfinite(each).mean()) for each in errors]),
        )
        # Keras's own metrics count each record once, however long it is, less its share of missing targets.
        by_record = np.divide(*errors.sum(0))
        model.compile(loss="mae", weighted_metrics=["mse"])
        for runner, expected in (
            (model, by_record),
            (kg.Trainer(model), by_step),
        ):
            np.testing.assert_allclose(
                runner.evaluate(dataset, verbose=0, return_dict=True)["mse"], expected, 1e-4
            )

    def check_served(self, model, path, frame, random):
        known, predictor = frame[~frame["is_future"]], serving.Predictor(path)
        runs = [(None, self.windows(frame, self.stride or bool(self.window)))]
        if self.horizon:
            last = [
                (
                    rows[-self.window :]
                    if self.window
                    else rows[rows["step"].diff().ne(1).cumsum().pipe(lambda n: n == n.max())],
                    frame[frame["is_future"] & (frame["series"] == key)],
                )
                for key, rows in known.groupby("series")
            ]
            runs = [(None, last), (3, self.windows(frame, 3))]
        times = self.time_columns if self.window or self.horizon or self.has_steps else []
        for stride, windows in runs:
            given = frame if self.future or self.seed % 3 == 0 else known
            rows = []
            for (past, future), y in zip(windows, self.outputs(model, windows), strict=True):
                part = (future if self.horizon else past[-len(y) :])[self.id_columns + times]
                rows.append(part.assign(y=y))
            expected = pd.concat(rows)
            library = pick(random, *LIBRARIES)
            table = self.saved(given, library, path.parent, random)
            found = predictor.predict_table(table, stride=stride)
            assert type(found) is type(table)
            self.compare(found if library == "pandas" else found.to_pandas(), expected)
            source, output = (
                self.saved(given, self.served_from, path.parent, random),
                path.with_name(self.written_to),
            )
            serving.predict_file(path, source, output, serving.ReadOptions(stride=stride))
            readers = {".csv": lambda p: pd.read_csv(p, dtype=str), ".parquet": pd.read_parquet}
            read = readers.get(
                output.suffix, lambda p: pd.read_json(p, lines=True, dtype=False, convert_dates=False)
            )
            self.compare(read(output), expected)

    def compare(self, found, expected):
        def in_order(frame):
            frame = frame[expected.columns].astype({"y": float})
            if "at" in frame and self.calendar != "count":
                frame["at"] = pd.to_datetime(frame["at"], format="mixed", utc=True).dt.as_unit("s")
            keys = list(expected.columns[:-1])
            return frame.astype(dict.fromkeys(keys, str)).sort_values([*keys, "y"]).reset_index(drop=True)

        pd.testing.assert_frame_equal(in_order(found), in_order(expected), atol=2e-5)
