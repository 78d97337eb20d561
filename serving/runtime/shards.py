"""Fits an input's records to the model, and cuts them into shards of bounded size."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import xxhash

from serving.errors import RecordError
from serving.runtime import batching
from serving.runtime.engine import Engine
from serving.runtime.records import Record, check_shape, check_time_axes, check_values
from serving.runtime.tasks import Task
from serving.signature import Tensor

# The values that a shard takes in and gives out, together.
SHARD_VALUES = 2**23
SHARD_RECORDS = 8192
ENCODED_RECORDS = 128  # whose text is encoded together

Shapes = tuple[tuple[int, ...], ...]


@dataclass
class Shard:
    """Consecutive records of the input.

    Attributes:
        records: All of them.
        fed: Those that had no fault when they were read, and so go to the model.
        digest: Names the work: shards with equal digests have equal results.
        is_new: Whether it has results that are not saved yet.
    """

    records: list[Record] = field(default_factory=list)
    fed: list[Record] = field(default_factory=list)
    digest: str = ""
    is_new: bool = True

    def sign(self, work: str, with_positions: bool) -> None:
        """Set `digest`, given what names the model and the task."""
        digest = xxhash.xxh3_128(work.encode())
        if with_positions:
            digest.update(np.array([record.position for record in self.fed]).data)
        arrays = [array for record in self.fed for array in record.arrays]
        digest.update(json.dumps([array.shape for array in arrays]).encode())
        for record in (record for record in self.fed if record.tokens is not None):  # unknown words share ids
            digest.update(json.dumps(record.tokens.tolist()).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        self.digest = digest.hexdigest()


def cut(
    engine: Engine, task: Task, records: Iterable[Record], max_records: int, strict: bool
) -> Iterator[Shard]:
    """Give each record what the graph takes, or a fault, and group them. If `strict`, stop after a fault."""
    sizes, shard, size = batching.Sizes(engine.signature), Shard(), 0
    known: dict[Shapes, int] = {}
    fitted = _fitted(task.inputs(engine), records)
    for record in _encoded(engine, fitted) if engine.takes_text else fitted:
        shard.records.append(record)
        if record.fault is None:
            if (shapes := tuple([array.shape for array in record.arrays])) not in known:
                known[shapes] = sizes.total(record.arrays, task.added_steps)
            shard.fed.append(record)
            size += known[shapes]
        elif strict:
            break
        if size >= SHARD_VALUES or len(shard.records) >= max_records:
            yield shard
            shard, size = Shard(), 0
            if len(known) > SHARD_RECORDS:
                known.clear()
    if shard.records:
        yield shard


def _fitted(inputs: Sequence[Tensor], records: Iterable[Record]) -> Iterator[Record]:
    """Numbers that already have the model's type are left for the engine to check, on all its threads."""
    dtypes = [np.dtype(tensor.dtype) for tensor in inputs if not tensor.is_text]
    passed: set[Shapes] = set()
    for record in records:
        if record.fault is None:
            try:
                if (shapes := tuple([array.shape for array in record.arrays])) not in passed:
                    for tensor, shape in zip(inputs, shapes, strict=True):
                        check_shape(tensor, shape)
                    check_time_axes(inputs, record.arrays)
                    passed = {shapes} if len(passed) > SHARD_RECORDS else passed
                    passed.add(shapes)
                if [array.dtype for array in record.arrays] != dtypes:
                    record.arrays = list(map(check_values, inputs, record.arrays, strict=False))
            except RecordError as error:
                record.arrays, record.fault = (), error.cause
        yield record


def _encoded(engine: Engine, records: Iterator[Record]) -> Iterator[Record]:
    while group := list(islice(records, ENCODED_RECORDS)):
        engine.encode([record for record in group if record.fault is None])
        yield from group
