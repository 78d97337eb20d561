"""Cuts an input into shards of bounded size, and runs one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import xxhash

from serving import batching
from serving.engine import Engine
from serving.errors import RecordError, ServingError
from serving.files import nested
from serving.files.source import Item, assemble
from serving.records import Record, as_columns
from serving.signature import Signature

# The values that a shard takes in and gives out, together.
SHARD_VALUES = 2**23
SHARD_RECORDS = 8192


@dataclass
class Shard:
    """Consecutive items of the input. `records` holds the arrays of those without a fault."""

    items: list[Item] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)

    def digest(self, model_fingerprint: str) -> str:
        """Name the work: shards with equal digests have equal results."""
        digest = xxhash.xxh3_128(model_fingerprint.encode())
        arrays = [array for record in self.records for array in record]
        digest.update(json.dumps([array.shape for array in arrays]).encode())
        for array in arrays:
            digest.update(array.data)
        return digest.hexdigest()


def refusal(item: Item) -> ServingError:
    """The error that stops a job at a bad record."""
    named = "" if item.id is None else f" (id {item.id!r:.80})"
    return ServingError(
        f"{item.place}{named}: {item.fault} (To set bad records aside, add --rejects bad.jsonl.)"
    )


def cut(signature: Signature, items: Iterable[Item], max_records: int, strict: bool) -> Iterator[Shard]:
    """Check the items and group them. If `strict`, raise at the first bad one."""
    shard, size, sizes = Shard(), 0, batching.Sizes(signature)
    for item in items:
        try:
            record = [np.asarray(array, order="C") for array in assemble(signature.inputs, item)]
        except RecordError as error:
            shard.items.append(Item(item.id, item.place, fault=error.cause))
            if strict:
                raise refusal(shard.items[-1]) from None
        else:
            shard.items.append(Item(item.id, item.place))
            shard.records.append(record)
            size += sizes.total(record)
        if size >= SHARD_VALUES or len(shard.items) >= max_records:
            yield shard
            shard, size = Shard(), 0
    if shard.items:
        yield shard


def compute(engine: Engine, records: Sequence[Record]) -> pa.Table:
    """Return a row for each record that ran, and in the metadata the cause for each that did not."""
    outputs = engine.signature.outputs
    outcome = engine.run(as_columns(engine.signature.inputs, records), narrow=True)
    columns = [
        nested.from_rows(tensor, [row for row in rows if row is not None])
        for tensor, rows in zip(outputs, outcome.outputs, strict=True)
    ]
    return pa.table(columns, [t.name for t in outputs], metadata={"failures": json.dumps(outcome.failures)})


def settle(shard: Shard, results: pa.Table) -> tuple[list[Item], list[Item]]:
    """Return the items that have a row in `results`, and those with a fault."""
    items = shard.items
    if failures := json.loads(results.schema.metadata[b"failures"]):
        numbers = map(str, range(len(items)))
        items = [item if item.fault else item._replace(fault=failures.get(next(numbers))) for item in items]
    return [item for item in items if not item.fault], [item for item in items if item.fault]
