"""Fits an input's records to the model, and cuts them into shards of bounded size."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from serving import batching
from serving.errors import RecordError
from serving.records import Record, check_clocks, check_shape, check_values
from serving.signature import Signature

# The values that a shard takes in and gives out, together.
SHARD_VALUES = 2**23
SHARD_RECORDS = 8192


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

    def sign(self, model_fingerprint: str) -> None:
        """Set `digest`."""
        digest = xxhash.xxh3_128(model_fingerprint.encode())
        arrays = [array for record in self.fed for array in record.arrays]
        digest.update(json.dumps([array.shape for array in arrays]).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        self.digest = digest.hexdigest()


def cut(signature: Signature, records: Iterable[Record], max_records: int, strict: bool) -> Iterator[Shard]:
    """Give each record the model's types, or a fault, and group them. If `strict`, stop after a fault.

    Values that already have the model's type are left for the engine to check, on all its threads.
    """
    inputs, sizes = signature.inputs, batching.Sizes(signature)
    dtypes = [np.dtype(tensor.dtype) for tensor in inputs]
    shard, size = Shard(), 0
    fitting: dict[tuple[tuple[int, ...], ...], int] = {}  # shapes that have passed, and their sizes
    for record in records:
        shard.records.append(record)
        if record.fault is None:
            try:
                if (shapes := tuple([array.shape for array in record.arrays])) not in fitting:
                    for tensor, shape in zip(inputs, shapes, strict=True):
                        check_shape(tensor, shape)
                    check_clocks(inputs, record.arrays)
                    fitting[shapes] = sizes.total(record.arrays)
                if [array.dtype for array in record.arrays] != dtypes:
                    record.arrays = list(map(check_values, inputs, record.arrays))
                shard.fed.append(record)
                size += fitting[shapes]
            except RecordError as error:
                record.arrays, record.fault = (), error.cause
        if strict and record.fault:
            break
        if size >= SHARD_VALUES or len(shard.records) >= max_records:
            yield shard
            shard, size = Shard(), 0
            if len(fitting) > SHARD_RECORDS:
                fitting.clear()
    if shard.records:
        yield shard
