"""Models of fixed length, one series with no id, and sliding windows."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serving import ReadOptions, ServingError, cli, predict_file
from tests.serving import models
from tests.serving.models import assert_close, sequences
from tests.serving.tables import expected, long_rows, read_rows, run, write_csv, write_parquet


def write_long(path, rows, header=("id", "time", "a", "b", "c")):
    if path.suffix == ".csv":
        return write_csv(path, rows, header)
    pq.write_table(pa.table(list(zip(*rows, strict=True)), list(header)), path)
    return path


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
@pytest.mark.parametrize(("shape", "features"), [((24, 3), "abc"), ((24, 1), "a"), ((24,), "a"), ((24,), "")])
def test_a_model_of_fixed_length_reads_a_long_table(tmp_path, name, shape, features):
    export = models.fixed(tmp_path / "model.onnx", shape, tuple(features))
    records = sequences([24, 23, 24], shape=(len(features) or 1,))
    path = write_long(tmp_path / name, long_rows("klm", records), ["id", "time", *(features or "a")])
    assert_close(run(export, path, rejects=tmp_path / "bad.csv"), expected(export, "km", records[::2]))
    (bad,) = read_rows(tmp_path / "bad.csv")
    assert bad["id"] == "l" and "has shape (23," in bad["cause"]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_one_series_needs_no_id(classifier, tmp_path, name):
    (x,) = sequences([6])
    rows = [("left" if t % 2 else "right", t, *values) for _, t, *values in long_rows("k", [x])]
    path = write_long(tmp_path / name, [row[1:] for row in rows], ["Time", *"abc"])
    assert_close(run(classifier, path), expected(classifier, [0], [x]))
    write_long(path, rows, ["side", "time", *"abc"])
    with pytest.raises(ServingError, match="--id-column 'side'"):
        run(classifier, path)
    assert_close(run(classifier, path, id_column=""), expected(classifier, [0], [x]))


@pytest.mark.parametrize(("size", "stride"), [(5, 1), (5, 3), (2, 9), (40, 1)])
def test_windows_have_their_id_and_end_time(classifier, tmp_path, sorted_where, size, stride):
    records = dict(zip("kl", sequences([40, 57]), strict=True))
    day = [datetime(2024, 1, 1) + timedelta(days=t) for t in range(57)]
    rows = sorted((key, day[t], *values) for key, t, *values in long_rows(records, records.values()))
    path = write_long(tmp_path / "in.parquet", rows[:1] + rows[:0:-1])
    predict_file(classifier.path, path, tmp_path / "out.parquet", ReadOptions(window=size, stride=stride))
    wanted = {
        (key, day[stop - 1]): classifier.reference(x[stop - size : stop])
        for key, x in records.items()
        for stop in range(size, len(x) + 1, stride)
    }
    results = read_rows(tmp_path / "out.parquet")
    assert [(row["id"], row["time"]) for row in results] == list(wanted)
    assert_close([row["y"] for row in results], list(wanted.values()))


def test_a_bad_cell_spoils_only_its_windows(fixed, tmp_path, sorted_where):
    (x,) = sequences([100])
    rows = [[f"{t}.5", *step] for t, step in enumerate(x)]
    rows[30][2] = ""
    source = write_csv(tmp_path / "in.csv", rows, ["time", *"abc"])
    files = [
        str(fixed.path),
        str(source),
        "-o",
        str(tmp_path / "out.csv"),
        "--rejects",
        str(tmp_path / "bad.csv"),
    ]
    assert cli.main(["predict", *files, "--window", "24", "--stride", "10"]) == 0
    results = {row["time"]: [float(row["y_0"])] for row in read_rows(tmp_path / "out.csv")}
    assert_close(results, {f"{t + 23}.5": fixed.reference(x[t : t + 24]) for t in (0, 40, 50, 60, 70)})
    bad = [(row["time"], row["place"]) for row in read_rows(tmp_path / "bad.csv")]
    assert bad == [(time, "in.csv, line 32") for time in ("33.5", "43.5", "53.5")]


def test_a_short_sequence_or_a_row_with_no_time_is_rejected_whole(classifier, tmp_path, sorted_where):
    rows = [*long_rows("klm", sequences([2, 30, 3])), ("l", "", 1, 2, 3)]
    assert list(run(classifier, write_csv(tmp_path / "in.csv", rows), tmp_path / "bad.csv", window=3)) == [
        "m"
    ]
    causes = {row["id"]: row["cause"] for row in read_rows(tmp_path / "bad.csv")}
    assert len(causes) == 2 and "fewer than the window" in causes["k"] and "'time' is empty" in causes["l"]


def test_windows_of_a_row_a_sequence(fixed, tmp_path):
    records = sequences([30, 26])
    records[1][0, 0] = np.nan
    source, output = write_parquet(tmp_path / "in.parquet", ["k", "l"], records), tmp_path / "out.jsonl"
    report = predict_file(
        fixed.path, source, output, ReadOptions(window=24, stride=2), rejects=tmp_path / "bad.csv"
    )
    wanted = {("k", t + 23): fixed.reference(records[0][t : t + 24]) for t in (0, 2, 4, 6)}
    wanted["l", 25] = fixed.reference(records[1][2:])
    assert_close({(row["id"], row["time"]): row["y"] for row in read_rows(output)}, wanted)
    assert report.rejected == 1
    for options, cause in [
        ({"window": 12}, "fixed shape"),
        ({"stride": 2}, "--window"),
        ({"window": 0}, "1 or"),
    ]:
        with pytest.raises(ServingError, match=cause):
            run(fixed, source, **options)
