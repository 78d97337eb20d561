"""Puts a long table's rows in order, in bounded memory."""

import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from serving.files.database import Database
from serving.files.labels import is_text

# A table up to this size is sorted in memory, which takes about three times as much.
IN_MEMORY_BYTES = 2**28
BATCH_BYTES = 2**24


def sort(batches: Iterable[pa.RecordBatch], database: Database) -> Iterator[pa.RecordBatch]:
    """Order rows by where their `id` first appears, then by `time`, then by `row`.

    The result has one more column, `sequence`, which is equal for the rows of one id. Text ids that differ
    only in how Unicode encodes their accents are one id, and get the shortest of its spellings.
    """
    batches, head, size = iter(batches), [], 0
    for batch in batches:
        head.append(batch)
        if (size := size + batch.nbytes) > IN_MEMORY_BYTES:
            rows = BATCH_BYTES * sum(map(len, head)) // size + 1
            yield from _on_disk(chain(_drained(head), batches), batch.schema, rows, database)
            return
    if sum(map(len, head)):
        yield _in_memory(pa.concat_batches(list(_drained(head))))


def _drained(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.pop(0)


def _in_memory(table: pa.RecordBatch) -> pa.RecordBatch:
    encoded = table["id"].dictionary_encode(null_encoding="encode")
    ids, sequences = encoded.dictionary, encoded.indices.to_numpy()
    if is_text(ids.type) and not ids.buffers()[2].to_pybytes().isascii():
        spellings = ids.to_pylist()
        normal = pa.array([s and unicodedata.normalize("NFC", s) for s in spellings], ids.type)
        merged = normal.dictionary_encode(null_encoding="encode").indices.to_numpy()
        by_length = np.lexsort(([len((s or "").encode()) for s in spellings], merged))
        ids, sequences = (
            ids.take(by_length[np.unique(merged[by_length], return_index=True)[1]]),
            merged[sequences],
        )
    time, later = table["time"].to_numpy(), np.diff(sequences)
    table = table.drop_columns("id")
    if not ((later > 0) | ((later == 0) & (time[1:] >= time[:-1]))).all():
        order = np.lexsort((time, sequences))
        table, sequences = table.take(order), sequences[order]
    return table.append_column("id", ids.take(sequences)).append_column("sequence", pa.array(sequences))


def _on_disk(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, rows: int, database: Database
) -> Iterator[pa.RecordBatch]:
    key, spelling = "{}", "any_value(id)"
    if is_text(schema.field("id").type):
        key, spelling = "nfc_normalize({})", "arg_min(id, strlen(id))"
    with database.connect() as connection:
        connection.from_arrow(schema.empty_table()).create("steps")
        for table in _joined(batches):
            connection.from_arrow(table).insert_into("steps")
        query = f"""
            WITH ids AS (
                SELECT {key.format("id")} AS key, {spelling} AS id, min(row) AS sequence FROM steps GROUP BY 1
            )
            SELECT steps.* REPLACE (ids.id AS id), sequence
            FROM steps JOIN ids ON {key.format("steps.id")} IS NOT DISTINCT FROM ids.key
            ORDER BY sequence, time, row"""
        for batch in connection.sql(query).to_arrow_reader(rows):
            yield batch.cast(schema.append(pa.field("sequence", pa.int64())))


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
