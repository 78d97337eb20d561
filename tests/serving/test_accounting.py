"""Every id ends with its own result or in the rejects, and only its own fault puts it there."""

import gzip
import json
import uuid
from copy import replace

import numpy as np
import onnxruntime
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from serving import ModelError, ServingError, cli, predict_file
from serving.files import job
from tests.serving.models import WIDTH, assert_close, sequences
from tests.serving.tables import (
    expected,
    long_rows,
    read_rows,
    run,
    spill,
    write_csv,
    write_jsonl,
    write_parquet,
)

IDS, RECORDS = list("klm"), sequences([4, 2, 5])
ROWS = sorted(long_rows(IDS, RECORDS))
# The faults that each format can hold.
FORMATS = {
    "in.npy": ["nan", "inf"],
    "padded.npz": ["nan", "inf", "length"],
    "each.npz": ["nan", "inf", "width", "empty"],
    "in.jsonl": ["nan", "width", "empty"],
    "in.parquet": ["nan", "inf", "width", "empty", "null"],
    "long.parquet": ["nan", "inf", "null", "twice"],
    "long.csv": ["nan", "inf", "null", "twice", "width"],
}


def write_faulty(path, ids, records, faults, rng):
    records, lengths = [x.copy() for x in records], [len(x) for x in records]
    for x, fault in zip(records, faults, strict=True):
        if fault in ("nan", "inf"):
            x[rng.integers(len(x)), rng.integers(WIDTH)] = float(fault)
    if path.stem == "long":
        rows = []
        for key, x, fault in zip(ids, records, faults, strict=True):
            own = [[key, t, *step] for t, step in enumerate(x.tolist())]
            row = own[rng.integers(len(own))]
            row[2:] = {"null": [None, *row[3:]], "width": row[3:]}.get(fault, row[2:])
            rows += own + [row] * (fault == "twice")
        rows = [rows[i] for i in rng.permutation(len(rows))]
        if path.suffix == ".csv":
            return write_csv(path, rows)
        kinds = [pa.string(), pa.int64(), *[pa.from_numpy_dtype(records[0].dtype)] * WIDTH]
        columns = [pa.array(c).cast(kind) for c, kind in zip(zip(*rows, strict=True), kinds, strict=True)]
        return pq.write_table(pa.table(columns, ["id", "time", *"abc"]), path)
    if path.name == "in.npy":
        return np.save(path, records)
    if path.name == "padded.npz":
        block = [np.pad(x, [(0, 6 - len(x)), (0, 0)]) for x in records]
        wrong = [rng.choice([n - 1, 9]) if f == "length" else n for n, f in zip(lengths, faults, strict=True)]
        return np.savez(path, x=block, id=ids, lengths=wrong)
    records = [{"width": x[:, 1:], "empty": x[:0]}.get(f, x) for x, f in zip(records, faults, strict=True)]
    if path.name == "each.npz":
        return np.savez(path, **dict(zip(ids, records, strict=True)))
    lists = [None if fault == "null" else x.tolist() for x, fault in zip(records, faults, strict=True)]
    if path.suffix == ".jsonl":
        return path.write_bytes(
            b"\n".join(orjson.dumps({"id": k, "x": x}) for k, x in zip(ids, lists, strict=True))
        )
    kind = pa.from_numpy_dtype(records[0].dtype)
    column = pa.array(lists, pa.list_(pa.list_(pa.float64()))).cast(pa.list_(pa.list_(kind)))
    return pq.write_table(pa.table({"id": ids, "x": column}), path, row_group_size=4)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=40)
@given(data=st.data())
def test_each_id_gets_its_own_result_or_is_rejected(tagger, tmp_path_factory, name, data):
    folder, rng = tmp_path_factory.mktemp("job"), np.random.default_rng(data.draw(st.integers(0, 999)))
    faults = data.draw(st.lists(st.sampled_from([None] * 6 + FORMATS[name]), min_size=1, max_size=14))
    dtype = data.draw(st.sampled_from(["float16", "float32", "float64"]))
    lengths = [3] * len(faults) if name == "in.npy" else rng.integers(2, 5, len(faults))
    records = [x.astype(dtype) for x in sequences(lengths)]
    ids = list(range(len(faults))) if name == "in.npy" else [f"{i:03}" for i in range(len(faults))]
    write_faulty(source := folder / name, ids, records, faults, rng)
    (output := folder / data.draw(st.sampled_from(["out.parquet", "out.jsonl"]))).write_text("old")
    options = {"shard_size": data.draw(st.sampled_from([1, 2, 5, 1000]))}
    bad = [key for key, fault in zip(ids, faults, strict=True) if fault]
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans()):
            spill(patch)
        if bad and data.draw(st.booleans()):  # the run with rejects then resumes this one
            with pytest.raises(ServingError, match="|".join(rf"\(id {key!r}\)" for key in bad)):
                predict_file(tagger.path, source, output, **options)
            assert output.read_text() == "old"
        rejects = folder / "bad.jsonl" if bad or data.draw(st.booleans()) else None
        if len(bad) == len(ids):
            with pytest.raises(ServingError, match="Every record is bad"):
                predict_file(tagger.path, source, output, rejects=rejects, **options)
            assert output.read_text() == "old"
            return
        report = predict_file(tagger.path, source, output, rejects=rejects, **options)
    wanted = {key: tagger.reference(x) for key, x in zip(ids, records, strict=True) if key not in bad}
    assert (report.written, report.rejected) == (len(wanted), len(bad))
    assert_close({row["id"]: row["all"] for row in read_rows(output)}, wanted)
    assert sorted(row["id"] for row in (read_rows(rejects) if rejects else [])) == bad


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_a_reader_that_loses_a_record_publishes_nothing(classifier, tmp_path, monkeypatch, name):
    source = (
        write_csv(tmp_path / name, ROWS) if name == "in.csv" else write_parquet(tmp_path / name, IDS, RECORDS)
    )

    def lossy(*given, open_source=job.open_source):
        opened = open_source(*given)
        return replace(opened, records=(r for r in opened.records if r.origin.id != "l"))

    monkeypatch.setattr(job, "open_source", lossy)
    with pytest.raises(ServingError, match="2 written and 0 rejected account for"):
        run(classifier, source)
    assert not (tmp_path / "output.parquet").exists()


def with_remarks(path, remarks, rows=ROWS, column=5):
    lines = [list(map(str, row)) for row in [("id", "time", *"abc"), *rows]]
    for number, line in enumerate(lines, 1):
        line.insert(column, remarks.get(number, "remark" if number == 1 else ""))
    path.write_text("".join(",".join(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize("column", [0, 2, 5])
@pytest.mark.parametrize(
    "remarks",
    [{4: '"sensor swapped'}, {4: '"', 5: '"'}, {4: '"', 9: '"'}, {4: '"open', 7: '"closed"'}],
    ids=str,
)
def test_a_quote_cannot_swallow_rows(classifier, tmp_path, sorted_where, remarks, column):
    path = with_remarks(tmp_path / "in.csv", remarks, sorted(long_rows(IDS, sequences([20] * 3))), column)
    with pytest.raises(ServingError, match=r"(?i)(quote opens|the row) at line 4\b"):
        run(classifier, path, rejects=tmp_path / "bad.csv")


@pytest.mark.parametrize("column", [0, 2, 5])
def test_real_cells_of_several_lines_are_read_and_counted(classifier, tmp_path, sorted_where, column):
    remarks = {2: '"swapped,\r\nthen, at 10, checked, and, well, fine\n"', 3: '5" pipe', 4: '"say ""hi"""'}
    path = with_remarks(tmp_path / "in.csv", remarks, [*ROWS, ("n", 0, 1, "", 3)], column)
    assert_close(run(classifier, path, rejects=tmp_path / "bad.csv"), expected(classifier, IDS, RECORDS))
    assert [row["place"] for row in read_rows(tmp_path / "bad.csv")] == [f"in.csv, line {len(ROWS) + 4}"]


def test_joined_files_are_read_by_each_one_s_header(classifier, tmp_path, sorted_where):
    units = ("", "s", "m/s", "m/s2", "°C")
    second = [(c, key, t, b, a) for key, t, a, b, c in [units, *ROWS[5:]]]
    path = write_csv(tmp_path / "in.csv", [units, *ROWS[:5], ("\ufeffC", "ID", "Time", "b", "a"), *second])
    assert_close(run(classifier, path), expected(classifier, IDS, RECORDS))
    for header in (("id", "time", "a", "b", "d"), ("id", "time", "a", "b")):
        write_csv(path, [*ROWS[:5], header, *ROWS[5:]])
        with pytest.raises(ServingError, match="Line 7 is a second header"):
            run(classifier, path, rejects=tmp_path / "bad.csv")


def test_a_first_row_of_words_with_a_real_id_is_a_bad_row_and_not_units(classifier, tmp_path):
    with pytest.raises(ServingError, match=r"line 2 \(id 'k'\)"):
        run(classifier, write_csv(tmp_path / "in.csv", [("k", "soon", "x", "y", "z"), *ROWS]))


def test_gzip_in_capitals(classifier, tmp_path):
    (path := tmp_path / "IN.CSV.GZ").write_bytes(
        gzip.compress(write_csv(tmp_path / "in.csv", ROWS).read_bytes())
    )
    assert_close(run(classifier, path), expected(classifier, IDS, RECORDS))


def test_an_accent_is_one_id_however_it_is_encoded(classifier, tmp_path, sorted_where):
    spelled = {"k": "caf\u00e9", "l": "nai\u0308ve", "m": "m"}
    rows = [("cafe\u0301" if (key, t) == ("k", 0) else spelled[key], t, *values) for key, t, *values in ROWS]
    assert_close(
        run(classifier, write_csv(tmp_path / "in.csv", rows)), expected(classifier, spelled.values(), RECORDS)
    )


def test_a_pandas_index_kept_in_the_metadata(classifier, tmp_path):
    frame = pd.DataFrame({"x": [x.tolist() for x in RECORDS]}, pd.RangeIndex(1, 7, 2, name="id"))
    frame.to_parquet(path := tmp_path / "in.parquet", row_group_size=2)
    assert pq.read_schema(path).names == ["x"]
    assert_close(run(classifier, path), expected(classifier, [1, 3, 5], RECORDS))
    pd.DataFrame(RECORDS[0][::-1], pd.RangeIndex(9, 5, -1, name="time"), list("abc")).to_parquet(path)
    assert_close(run(classifier, path), expected(classifier, [0], RECORDS[:1]))


@pytest.mark.parametrize("long", [False, True])
def test_partitions_that_are_null_or_links(classifier, tmp_path, long):
    table = pa.table({"id": [*IDS, None], "x": [x.tolist() for x in [*RECORDS, RECORDS[0]]]})
    if long:
        table = pa.table(list(zip(*ROWS, (None, 0, 1.0, 2.0, 3.0), strict=True)), ["id", "time", *"abc"])
    pq.write_to_dataset(table, folder := tmp_path / "in", partition_cols=["id"])
    (folder / "id=l").rename(tmp_path / "elsewhere")
    for name, target in (("id=l", tmp_path / "elsewhere"), ("latest", "id=m"), ("id=m/loop=1", folder)):
        (folder / name).symlink_to(target)
    assert_close(run(classifier, folder, rejects=tmp_path / "bad.jsonl"), expected(classifier, IDS, RECORDS))
    assert [row["id"] for row in read_rows(tmp_path / "bad.jsonl")] == [None]
    with pytest.raises(ServingError, match="would change the input"):
        predict_file(classifier.path, folder, tmp_path / "elsewhere" / "out.parquet")
    (folder / "id=n").symlink_to("nowhere")
    with pytest.raises(ServingError, match="leads nowhere"):
        run(classifier, folder)


def tensors(rows, shape):
    storage = pa.array(rows, pa.list_(pa.float32(), int(np.prod(shape))))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), shape), storage)


BLOCK = np.array(sequences([2] * 4))
HOLED = [BLOCK[0].tolist(), None, [[1, 2, 3], [1, None, 3]], BLOCK[3].tolist()]


@pytest.mark.parametrize(
    "column",
    [
        lambda: tensors([row and [value for step in row for value in step] for row in HOLED], [2, 3]),
        lambda: pa.ListArray.from_arrays(
            [0, 2, 3, 5, 7], tensors([s for row in HOLED for s in row or [None]], [3])
        ),
        lambda: pa.array(HOLED, pa.list_view(pa.list_view(pa.float32()))),
        lambda: pa.array(HOLED, pa.large_list_view(pa.list_(pa.float64(), 3))),
    ],
)
def test_a_null_in_any_kind_of_list_fails_alone(classifier, tmp_path, column):
    pq.write_table(pa.table({"x": column()}), path := tmp_path / "in.parquet")
    assert_close(
        run(classifier, path, rejects=tmp_path / "bad.csv"), expected(classifier, [0, 3], BLOCK[::3])
    )


def test_a_tensor_stored_with_its_axes_permuted(classifier, tmp_path):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(BLOCK.swapaxes(1, 2).copy().swapaxes(1, 2))
    pq.write_table(pa.table({"x": column}), path := tmp_path / "in.parquet")
    assert_close(run(classifier, path), expected(classifier, range(4), BLOCK))


UUIDS = [uuid.UUID(int=n) for n in (1, 2, 3)]


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize(
    ("ids", "first"),
    [
        (pa.array([key.bytes for key in UUIDS], pa.uuid()), str(UUIDS[0])),
        (pa.array([1, 2, 3], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        (pa.array([1, 2, 3], pa.date32()), "1970-01-02"),
        (pa.array([1, 2, 3], pa.decimal128(5, 1)), "1.0"),
        (pa.array([b"\x01", b"", b"c"]), "01"),
        (pa.array(IDS, pa.string_view()), "k"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_ids_of_any_type(classifier, tmp_path, sorted_where, ids, first, long):
    table = pa.table({"id": ids, "x": [x.tolist() for x in RECORDS]})
    if long:
        owners = pa.concat_arrays([ids[IDS.index(row[0]) :][:1] for row in ROWS])
        table = pa.table([owners, *list(zip(*ROWS, strict=True))[1:]], ["id", "time", *"abc"])
    pq.write_table(table, path := tmp_path / "in.parquet")
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        predict_file(classifier.path, path, tmp_path / name)
    assert pq.read_table(tmp_path / "out.parquet")["id"].cast(ids.type).combine_chunks() == ids
    assert [read_rows(tmp_path / name)[0]["id"] for name in ("out.jsonl", "out.csv")] == [first] * 2
    assert_close(
        [row["y"] for row in read_rows(tmp_path / "out.jsonl")], list(map(classifier.reference, RECORDS))
    )


@pytest.mark.parametrize(
    ("fails", "error", "cause"),
    [
        (
            lambda x: x.shape[1] == 5,
            Fail("Failed to allocate memory for requested buffer"),
            "not enough memory",
        ),
        (lambda x: x.shape[1] == 5, MemoryError(), "not enough memory"),
        (lambda x: x.shape[1] == 5, RuntimeError("lost"), "no record is to blame"),
        (lambda x: True, Fail("the device is gone"), "no record is to blame"),
    ],
)
def test_a_failure_of_the_machine_rejects_nothing(
    classifier, tmp_path, monkeypatch, capsys, fails, error, cause
):
    def failing(session, names, feeds, run=onnxruntime.InferenceSession.run):
        if "x" in feeds and fails(feeds["x"]):
            raise error
        return run(session, names, feeds)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", failing)
    source, output = write_parquet(tmp_path / "in.parquet", IDS, RECORDS), tmp_path / "out.csv"
    output.write_text("old")
    assert (
        cli.main(
            [
                "predict",
                str(classifier.path),
                str(source),
                "-o",
                str(output),
                "--rejects",
                str(tmp_path / "bad.csv"),
            ]
        )
        == 1
    )
    assert cause in capsys.readouterr().err
    assert output.read_text() == "old" and not (tmp_path / "bad.csv").exists()


def test_a_session_that_breaks_midway_blames_no_record(classifier, tmp_path, monkeypatch):
    calls = iter(range(1000))

    def failing(*given, run=onnxruntime.InferenceSession.run):
        if next(calls):
            raise Fail("broken")
        return run(*given)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", failing)
    source = write_jsonl(tmp_path / "in.jsonl", [x.tolist() for x in sequences([500, 2])])
    with pytest.raises(ModelError, match="no record is to blame"):
        predict_file(classifier.path, source, tmp_path / "out.csv", rejects=tmp_path / "bad.csv", threads=1)


def test_a_fault_in_a_saved_shard_is_not_taken_on_trust(classifier, tmp_path, monkeypatch):
    """An interrupted run of format 1 may have saved a lack of memory as a record's fault."""
    source, output = write_parquet(tmp_path / "in.parquet", IDS, RECORDS), tmp_path / "out.jsonl"
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(job, "_publish", None)
        predict_file(classifier.path, source, output)
    (shard,) = tmp_path.glob("out.jsonl.job/shards/*")
    table = pa.ipc.open_file(shard.read_bytes()).read_all().take([0, 2])
    table = table.replace_schema_metadata({"failures": json.dumps({1: "bad_alloc"})})
    with pa.ipc.new_file(shard, table.schema) as writer:
        writer.write_table(table)
    assert predict_file(classifier.path, source, output).resumed == 2
    assert_close([row["y"] for row in read_rows(output)], list(map(classifier.reference, RECORDS)))
