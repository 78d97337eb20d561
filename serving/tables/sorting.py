"""Puts a long table's rows in order, in bounded memory."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from serving.tables.database import Database
from serving.tables.labels import is_text
from serving.tables.work_columns import ROW, SEQUENCE, TIME

# A file up to this size is sorted in memory, which takes about twice as much.
IN_MEMORY_BYTES = 2**28
BATCH_BYTES = 2**24


def sort(
    batches: Iterable[pa.RecordBatch], ids: Sequence[str], database: Database, whole_series: bool
) -> Iterator[pa.RecordBatch]:
    """Order rows by where their `ids` first appear, then by `TIME`, then by `ROW`.

    The result has one more column, `SEQUENCE`, which is equal for the rows of one id. Text ids that differ
    only in how Unicode encodes their accents are one id, and get the shortest of its spellings. With
    `whole_series`, a table in memory is cut only between ids, so that a long series need not be joined again.
    """
    batches, head, size = iter(batches), [], 0
    for batch in batches:
        head.append(batch)
        size += batch.nbytes
        if size > IN_MEMORY_BYTES and database.can_spill:
            rows = BATCH_BYTES * sum(map(len, head)) // size + 1
            yield from _on_disk(chain(_drained(head), batches), batch.schema, ids, rows, database)
            return
    if count := sum(map(len, head)):
        yield from _in_memory(head, ids, BATCH_BYTES * count // size + 1, is_whole=whole_series)


def _drained(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.pop(0)


def _in_memory(
    batches: list[pa.RecordBatch], ids: Sequence[str], rows: int, is_whole: bool
) -> Iterator[pa.RecordBatch]:
    table = pa.Table.from_batches(list(_drained(batches)))
    columns, count = dict(zip(table.column_names, table.columns, strict=True)), len(table)
    del table  # so that each column is freed once it is joined
    encoded = {name: _encoded(columns.pop(name)) for name in ids}
    sequences = np.zeros(count, np.int32)
    for index, (values, codes) in enumerate(encoded.values()):
        pairs = sequences.astype(np.int64) * len(values) + codes if index else None
        sequences = codes if pairs is None else pa.array(pairs).dictionary_encode().indices.to_numpy()
    order = _order(sequences, columns[TIME].to_numpy())
    for name in columns:
        columns[name] = columns[name].combine_chunks()
        columns[name] = columns[name] if order is None else columns[name].take(order)
        pa.default_memory_pool().release_unused()
    if order is not None:
        sequences = sequences[order]
        encoded = {name: (values, codes[order]) for name, (values, codes) in encoded.items()}
    del order
    bounds = [*range(0, count, rows), count]
    if is_whole:
        ends = np.cumsum(np.bincount(sequences))
        bounds = [0, *np.unique(ends[np.searchsorted(ends, bounds[1:])]).tolist()]
    for start, stop in pairwise(bounds):
        batch = {name: column[start:stop] for name, column in columns.items()}
        batch |= {name: values.take(codes[start:stop]) for name, (values, codes) in encoded.items()}
        yield pa.record_batch(batch | {SEQUENCE: sequences[start:stop]})


def _order(sequences: np.ndarray, time: np.ndarray) -> np.ndarray | None:
    """The rows in order of sequence and time, or None if they are."""
    later = np.diff(sequences)
    if ((later > 0) | ((later == 0) & (time[1:] >= time[:-1]))).all():
        return None
    return np.lexsort((time, sequences))


def _encoded(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """The distinct ids in order of appearance, and each row's place among them."""
    encoded = column.dictionary_encode(null_encoding="encode").combine_chunks()
    ids, codes = encoded.dictionary, encoded.indices.to_numpy()
    if not is_text(ids.type) or ids.buffers()[2].to_pybytes().isascii():
        return ids, codes
    spellings = ids.to_pylist()
    normal = pa.array([s and unicodedata.normalize("NFC", s) for s in spellings], ids.type)
    merged = normal.dictionary_encode(null_encoding="encode").indices.to_numpy()
    by_length = np.lexsort(([len((s or "").encode()) for s in spellings], merged))
    return ids.take(by_length[np.unique(merged[by_length], return_index=True)[1]]), merged[codes]


def _on_disk(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, ids: Sequence[str], rows: int, database: Database
) -> Iterator[pa.RecordBatch]:
    query = f"SELECT *, 0 AS {SEQUENCE} FROM steps ORDER BY {TIME}, {ROW}"
    if ids:
        texts = [name for name in ids if is_text(schema.field(name).type)]
        keys = {name: f"nfc_normalize(steps.{name})" if name in texts else f"steps.{name}" for name in ids}
        spelled = {n: f"arg_min({n}, strlen({n}))" if n in texts else f"any_value({n})" for n in ids}
        distinct = ", ".join(f"{keys[name]} AS key_{name}, {spelled[name]} AS {name}" for name in ids)
        query = f"""
            WITH ids AS (SELECT {distinct}, min({ROW}) AS {SEQUENCE} FROM steps GROUP BY ALL)
            SELECT steps.* REPLACE ({", ".join(f"ids.{name} AS {name}" for name in ids)}), {SEQUENCE}
            FROM steps JOIN ids ON {" AND ".join(f"{keys[n]} IS NOT DISTINCT FROM key_{n}" for n in ids)}
            ORDER BY {SEQUENCE}, {TIME}, {ROW}"""
    with database.connect() as connection:
        connection.from_arrow(schema.empty_table()).create("steps")
        for table in _joined(batches):
            connection.from_arrow(table).insert_into("steps")
        for batch in connection.sql(query).to_arrow_reader(rows):
            yield batch.cast(schema.append(pa.field(SEQUENCE, pa.int64())))


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """A folder may hold thousands of small files, and each insertion takes a millisecond."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.nbytes) > BATCH_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
