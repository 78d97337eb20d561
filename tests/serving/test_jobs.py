import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from serving import ReadOptions, ServingError, jsonio, predict_file
from serving.files import job_folder
from tests.serving import models
from tests.serving.models import UNITS, assert_close, sequences
from tests.serving.tables import long_rows, read_rows, write_csv, write_jsonl, write_parquet

IDS, RECORDS = ["007", "=1+1", '-a,"b"', "-5", "@é"], sequences([4, 1, 12, 3, 2])
STORED = Path(__file__).parent / "stored"


@pytest.fixture
def source(tmp_path):
    return write_parquet(tmp_path / "in.parquet", IDS, RECORDS)


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_nested_outputs_keep_ids_and_order(tagger, source, tmp_path, name):
    assert predict_file(tagger.path, source, tmp_path / name, shard_size=2).written == 5
    rows = read_rows(tmp_path / name)
    assert [row["id"] for row in rows] == IDS
    assert_close([row["all"] for row in rows], [tagger.reference(x) for x in RECORDS])
    assert {path.name for path in tmp_path.iterdir()} == {"in.parquet", name}


def test_csv_keeps_ids_as_text(classifier, source, tmp_path):
    predict_file(classifier.path, source, output := tmp_path / "out.csv")
    rows = read_rows(output)
    assert [row["id"] for row in rows] == ["007", "'=1+1", '\'-a,"b"', "-5", "'@é"]
    values = [[float(row[f"y_{i}"]) for i in range(2 * UNITS)] for row in rows]
    assert_close(values, [classifier.reference(x) for x in RECORDS])
    predict_file(classifier.path, source, output, spreadsheet=True)
    assert [row["id"] for row in read_rows(output)][:3] == ['="007"', '="=1+1"', '="-a,""b"""']


def test_csv_has_a_row_for_each_step(conditioned, tmp_path):
    h, records = np.zeros(UNITS), RECORDS[:2]
    source = write_jsonl(tmp_path / "in.jsonl", [{"x": x.tolist(), "h": h.tolist()} for x in records])
    predict_file(conditioned.path, source, tmp_path / "out.csv")
    table = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
    wanted = [conditioned.reference(x, h) for x in records]
    rows = [[i, t, *step, *r["next"]] for i, r in enumerate(wanted) for t, step in enumerate(r["all"])]
    assert_close(table, np.array(rows))


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.csv"])
def test_one_number_for_each_record(source, tmp_path, name):
    predict_file(models.mean(tmp_path / "mean.onnx").path, source, tmp_path / name)
    assert_close([float(row["y"]) for row in read_rows(tmp_path / name)], [x.mean() for x in RECORDS])


def test_json_never_turns_a_number_into_null():
    assert jsonio.dumps(jsonio.array(np.float32([1, np.nan, -np.inf]))) == b"[1.0,NaN,-Infinity]"


def test_a_record_that_the_model_cannot_run_is_rejected_alone(video, tmp_path):
    clips = sequences([2], shape=(3, 4)) + sequences([2], shape=(1, 1)) + sequences([3], shape=(2, 2))
    np.savez(source := tmp_path / "in.npz", nan=clips[0] * np.nan, a=clips[0], tiny=clips[1], b=clips[2])
    report = predict_file(video.path, source, tmp_path / "out.jsonl", rejects=tmp_path / "bad.jsonl")
    assert (report.written, report.rejected) == (2, 2)
    assert [row["id"] for row in read_rows(tmp_path / "bad.jsonl")] == ["nan", "tiny"]
    rows = read_rows(tmp_path / "out.jsonl")
    assert_close([[row["y"], row["edges"]] for row in rows], [video.reference(clip) for clip in clips[::2]])
    with pytest.raises(ServingError, match="no fixed set of columns"):
        predict_file(video.path, source, tmp_path / "out.csv")


def test_the_first_fault_stops_the_job_and_each_is_rejected(classifier, tmp_path):
    records = sequences([3] * 6)
    records[2][1, 0], records[3], records[5][0, 0] = np.nan, records[3][:, :2], np.inf
    np.savez(source := tmp_path / "in.npz", **dict(zip("abcdef", records, strict=True)))
    with pytest.raises(ServingError, match=r"array 'c'.*NaN at \[1, 0\]"):
        predict_file(classifier.path, source, tmp_path / "out.jsonl")
    predict_file(classifier.path, source, tmp_path / "out.jsonl", rejects=tmp_path / "bad.jsonl")
    assert [row["id"] for row in read_rows(tmp_path / "bad.jsonl")] == list("cdf")
    results = {row["id"]: row["y"] for row in read_rows(tmp_path / "out.jsonl")}
    assert_close(results, {"abcdef"[i]: classifier.reference(records[i]) for i in (0, 1, 4)})


def test_a_failed_job_leaves_the_old_output(classifier, tmp_path):
    source = write_parquet(tmp_path / "in.parquet", IDS, [*RECORDS[:4], RECORDS[4] * np.nan])
    (output := tmp_path / "out.jsonl").write_text("old")
    with pytest.raises(ServingError, match=r"row 5 .*NaN"):
        predict_file(classifier.path, source, output, shard_size=1)
    assert output.read_text() == "old"
    output.chmod(0o600)
    predict_file(classifier.path, source, output, rejects=tmp_path / "new" / "bad.csv")
    assert (len(read_rows(output)), len(read_rows(tmp_path / "new" / "bad.csv"))) == (4, 1)
    assert output.stat().st_mode & 0o777 == 0o600


def test_an_output_never_lands_on_an_input(classifier, source, tmp_path):
    for given, output, rejects in [
        (source, source, None),
        (tmp_path, tmp_path / "out.parquet", None),
        (source, tmp_path / "out.csv", source),
        (source, tmp_path / "out.csv", tmp_path / "out.csv"),
    ]:
        with pytest.raises(ServingError, match=r"would change the input|are the same"):
            predict_file(classifier.path, given, output, rejects=rejects)
    assert len(read_rows(source)) == 5


def test_a_job_folder_in_use_foreign_or_newer_is_left_alone(classifier, source, tmp_path):
    output, folder = tmp_path / "out.csv", tmp_path / "out.csv.job"
    with job_folder.claim(output), pytest.raises(ServingError, match="Another job"):
        predict_file(classifier.path, source, output)
    folder.mkdir()
    for name, cause in (("job.json", r"format 2.*Upgrade"), ("notes.txt", "holds other files")):
        (folder / name).write_text(json.dumps({"format": 2}))
        with pytest.raises(ServingError, match=cause):
            predict_file(classifier.path, source, output)
        assert (folder / name).exists()


def interrupt(monkeypatch, *arguments, **options):
    """Run a job until three shards are saved."""
    calls, save = iter(range(3)), job_folder.JobFolder.save

    def counted(*given):
        save(*given)
        if next(calls) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job_folder.JobFolder, "save", counted)
        predict_file(*arguments, shard_size=1, **options)


@pytest.mark.parametrize(
    ("change", "resumed"), [(None, 3), ("model", 0), ("input", 2), ("option", 0), ("cut", 2)]
)
def test_saved_work_is_used_only_where_nothing_changed(tmp_path, monkeypatch, change, resumed):
    export, records, features = (
        models.classifier(tmp_path / "model.onnx", features=()),
        list(RECORDS),
        ["a,b,c"],
    )
    source, output = (
        write_csv(tmp_path / "in.csv", sorted(long_rows("abcde", records))),
        tmp_path / "out.jsonl",
    )
    interrupt(monkeypatch, export.path, source, output, ReadOptions(features=features))
    if change == "model":
        export = models.classifier(export.path, seed=9, features=())
    elif change == "input":
        records[1] = records[1] + 1
        write_csv(source, sorted(long_rows("abcde", records)))
    elif change == "option":
        records, features = [x[:, ::-1] for x in records], ["c,b,a"]
    elif change == "cut":
        next(tmp_path.glob("out.jsonl.job/shards/*")).write_bytes(b"ARROW")
    report = predict_file(export.path, source, output, ReadOptions(features=features), shard_size=1)
    assert (report.resumed, report.outdated) == (resumed, 0 if change == "cut" else 3 - resumed)
    assert_close([row["y"] for row in read_rows(output)], [export.reference(x) for x in records])


def test_a_stored_job_folder_of_format_1_resumes(tagger, source, tmp_path):
    shutil.copytree(STORED / "job-1", tmp_path / "out.jsonl.job")
    assert predict_file(STORED / "tagger.onnx", source, tmp_path / "out.jsonl", shard_size=1).resumed == 3
    rows = read_rows(tmp_path / "out.jsonl")
    assert_close([row["all"] for row in rows], [tagger.reference(x) for x in RECORDS])


def test_an_input_that_changes_under_the_job_is_noticed(classifier, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", [x.tolist() for x in RECORDS])
    monkeypatch.setattr(job_folder.JobFolder, "save", lambda *_: source.write_text("\n"))
    with pytest.raises(ServingError, match="changed while"):
        predict_file(classifier.path, source, tmp_path / "out.csv")


def wait_for_shards(process, output, count):
    while len(list(Path(f"{output}.job").glob("shards/*"))) < count:
        assert process.poll() is None, "the job ended before it could be disturbed"
        time.sleep(0.002)


@pytest.fixture(scope="module")
def long_job(tagger, tmp_path_factory):
    """The command for a job of many shards, and the bytes that it writes when left alone."""
    folder = tmp_path_factory.mktemp("long")
    records = sequences(np.random.default_rng(0).integers(1, 40, 1500))
    records[700] = records[700] * np.nan
    source = write_parquet(folder / "in.parquet", [f"{i:05}" for i in range(len(records))], records)
    predict_file(tagger.path, source, folder / "out.parquet", rejects=folder / "bad.csv", shard_size=5)
    command = [sys.executable, "-m", "serving", "predict", tagger.path, source, "--shard-size", "5"]
    wanted = [(folder / name).read_bytes() for name in ("out.parquet", "bad.csv")]
    return [*command, "-o", "out.parquet", "--rejects", "bad.csv"], wanted


def test_a_killed_job_resumes_to_the_same_bytes(long_job, tmp_path):
    command, wanted = long_job
    (output := tmp_path / "out.parquet").write_text("old")
    for count in (1, 40, 150):
        with subprocess.Popen([*command, "--quiet"], cwd=tmp_path) as process:
            wait_for_shards(process, output, count)
            process.kill()
        assert output.read_text() == "old"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Resumed" in done.stderr
    assert [output.read_bytes(), (tmp_path / "bad.csv").read_bytes()] == wanted
    assert {path.name for path in tmp_path.iterdir()} == {"out.parquet", "bad.csv"}


def test_a_cluster_that_loses_a_worker_writes_the_same_bytes(long_job, tmp_path):
    distributed = pytest.importorskip("distributed")
    psutil = pytest.importorskip("psutil")
    command, wanted = long_job
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": True}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        subprocess.Popen([*command, "-q", "--scheduler", cluster.scheduler_address], cwd=tmp_path) as process,
    ):
        wait_for_shards(process, tmp_path / "out.parquet", 20)
        psutil.Process(cluster.workers[0].pid).kill()
        assert process.wait(90) == 0
    assert [(tmp_path / name).read_bytes() for name in ("out.parquet", "bad.csv")] == wanted
