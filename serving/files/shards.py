"""Cuts an input into shards of bounded size, and runs one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from serving import batching
from serving.engine import Engine
from serving.errors import RecordError, ServingError
from serving.files import nested
from serving.files.source import Item, assemble
from serving.records import Record, as_columns, check_record, check_values
from serving.signature import Signature

# The values that a shard takes in and gives out, together.
SHARD_VALUES = 2**23
SHARD_RECORDS = 8192

Label = tuple[Any, str, str | None]
"""An item's id, place and fault."""


@dataclass
class Shard:
    """Consecutive items of the input. `records` holds the arrays of those without a fault."""

    labels: list[Label] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)

    def digest(self, model_fingerprint: str) -> str:
        """Name the work: shards with equal digests have equal results."""
        digest = xxhash.xxh3_128(model_fingerprint.encode())
        arrays = [array for record in self.records for array in record]
        digest.update(json.dumps([array.shape for array in arrays]).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def refusal(label: Label) -> ServingError:
    """The error that stops a job at a bad record."""
    key, place, fault = label
    named = "" if key is None else f" (id {key!r:.80})"
    return ServingError(f"{place}{named}: {fault} (To set bad records aside, add --rejects bad.jsonl.)")


def cut(signature: Signature, items: Iterable[Item], max_records: int, strict: bool) -> Iterator[Shard]:
    """Turn items into records of the model's shapes and types, and group them.

    If `strict`, stop after the first fault. Values may be left for `compute` to check, on all its threads.
    """
    inputs, sizes = signature.inputs, batching.Sizes(signature)
    shard, size, dtype = Shard(), 0, np.dtype(inputs[0].dtype)
    fitting: dict[tuple[int, ...], int] = {}  # shapes that have passed, and their sizes
    for key, place, values, fault in items:
        whole = values[0][0] if len(values) == 1 and len(values[0]) == 1 else None
        if type(whole) is np.ndarray and whole.dtype == dtype and whole.shape in fitting:
            shard.records.append((whole,))
            size += fitting[whole.shape]
        elif fault is None:
            try:
                record = assemble(inputs, values)
            except RecordError as error:
                fault = error.cause
            else:
                shard.records.append(record)
                fitting[record[0].shape] = sizes.total(record)
                size += fitting[record[0].shape]
        shard.labels.append((key, place, fault))
        if strict and fault:
            break
        if size >= SHARD_VALUES or len(shard.labels) >= max_records:
            yield shard
            shard, size = Shard(), 0
            if len(fitting) > SHARD_RECORDS:
                fitting.clear()
    if shard.labels:
        yield shard


def compute(engine: Engine, records: Sequence[Record]) -> pa.Table:
    """Return a row for each record that ran, and in the metadata the cause for each that did not."""
    inputs, outputs = engine.signature.inputs, engine.signature.outputs
    try:
        outcome = engine.run(as_columns(inputs, records), threads="one a batch", check=check_values)
        failures = outcome.failures
    except RecordError:
        failures = {}
        for index, record in enumerate(records):
            try:
                check_record(inputs, record if len(inputs) > 1 else record[0])
            except RecordError as error:
                failures[index] = error.cause
        sound = [index for index in range(len(records)) if index not in failures]
        outcome = engine.run(as_columns(inputs, [records[index] for index in sound]), threads="one a batch")
        failures.update({sound[index]: cause for index, cause in outcome.failures.items()})
    columns = [
        nested.from_rows(tensor, [row for row in rows if row is not None])
        for tensor, rows in zip(outputs, outcome.outputs, strict=True)
    ]
    return pa.table(columns, [t.name for t in outputs], metadata={"failures": json.dumps(failures)})


def settle(shard: Shard, results: pa.Table) -> tuple[list[Any], list[Label]]:
    """Return the ids of the rows of `results`, and the labels of the items with a fault."""
    labels = shard.labels
    if failures := json.loads(results.schema.metadata[b"failures"]):
        numbers = map(str, range(len(labels)))
        labels = [(key, place, fault or failures.get(next(numbers))) for key, place, fault in labels]
    return [key for key, _, fault in labels if not fault], [label for label in labels if label[2]]
