"""Long tables: the cost of each spelling of the times, and the memory of a table of 50 million rows."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.measure import clocked, interleave, print_table
from benchmarks.serve.commands import OUTPUT, peak_memory, written
from benchmarks.serve.workload import FOLDER, Shape, assert_same
from serving.atomic import replacing

MODEL, FEATURES, PART = Shape("GRU", 4, 16), "abcd", 10**6


def table_file(name: str, rows: int, ids: int, spelling: str | None = None) -> Path:
    """A table with its rows in a scrambled order, and every time a different minute."""
    path = FOLDER / f"long-{rows}-{ids}-{name}"
    if path.exists():
        return path

    def part(start: int) -> pa.Table:
        steps = np.arange(start, min(start + PART, rows)) * 7_368_787 % rows  # a prime
        times = pc.strftime(pa.array(steps * 60, pa.timestamp("s")), spelling) if spelling else steps
        values = np.random.default_rng(start).normal(size=(len(FEATURES), len(steps))).round(4)
        keys = {"id": pc.binary_join_element_wise("unit", pa.array(steps % ids).cast(pa.string()), "-")}
        return pa.table(
            (keys if ids > 1 else {}) | {"time": times} | dict(zip(FEATURES, values, strict=True))
        )

    plain = partial(pyarrow.csv.CSVWriter, write_options=pyarrow.csv.WriteOptions(quoting_style="none"))
    writer = plain if path.suffix == ".csv" else pq.ParquetWriter
    with replacing(path) as draft, writer(draft, part(0).schema) as file:
        for start in range(0, rows, PART):
            file.write_table(part(start))
    return path


def command(source: Path, *options: str) -> list[str | Path]:
    files = [MODEL.export(), source, "-o", OUTPUT, "--features", ",".join(FEATURES)]
    return [sys.executable, "-m", "serving", "predict", *files, "--quiet", *options]


def long(rows: int = 10**6, ids: int = 10**4) -> None:
    sources = {
        "CSV, numbers": table_file("numbers.csv", rows, ids),
        "CSV, ISO 8601": table_file("iso.csv", rows, ids, "%Y-%m-%dT%H:%M:%S"),
        "CSV, dd.mm.yyyy hh:mm": table_file("dots.csv", rows, ids, "%d.%m.%Y %H:%M"),
        "Parquet, numbers": table_file("numbers.parquet", rows, ids),
    }
    runs = {name: partial(subprocess.run, command(path), check=True) for name, path in sources.items()}
    first, *others = (run() and written() for run in runs.values())
    for other in others:
        assert_same(other, first)
    times = interleave({name: clocked(run) for name, run in runs.items()}, warm_up=False)
    print_table(
        f"A long table of {rows:,} rows, {MODEL}",
        ["Input and its times", "Whole command, s", "To numeric CSV"],
        [[name, f"{t:.2f}", f"{t / times['CSV, numbers']:.2f}x"] for name, t in times.items()],
    )


def huge(rows: int = 50 * 10**6) -> None:
    table = []
    for name, ids, options in [
        ("iso.csv", 2 * 10**6, ()),
        ("numbers.parquet", 2 * 10**6, ()),
        ("numbers.parquet", 1, ("--window", "100", "--stride", "50")),
    ]:
        source = table_file(name, rows, ids, "%Y-%m-%dT%H:%M:%S" if name == "iso.csv" else None)
        start = time.perf_counter()
        peak = peak_memory(command(source, *options))
        seconds, records = time.perf_counter() - start, pq.read_metadata(OUTPUT).num_rows
        assert records == (rows // 50 - 1 if options else ids)
        size = f"{source.stat().st_size / 1e6:,.0f}"
        table.append(
            [source.suffix, size, f"{ids:,}", f"{records:,}", f"{seconds:.0f}", f"{peak / 1e6:,.0f}"]
        )
    header = ["Input", "Size, MB", "Ids", "Records", "Seconds", "Peak resident, MB"]
    print_table(f"A long table of {rows:,} rows, {MODEL}", header, table)
