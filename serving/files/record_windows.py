"""Cuts the records of a file that has a row for each sequence into sliding windows."""

from collections.abc import Iterator, Sequence
from copy import replace

import numpy as np
import pyarrow as pa

from serving.errors import ServingError
from serving.runtime.records import Origin, Record
from serving.signature import Tensor
from serving.tables import windows
from serving.tables.source import Source


def with_free_length(inputs: Sequence[Tensor], size: int) -> list[Tensor]:
    """The inputs as a file holds them before they are cut into windows of a size."""
    if any(tensor.time_axis is not None and tensor.shape[0] is None for tensor in inputs):
        return list(inputs)
    is_known = any(tensor.time_axis is not None for tensor in inputs)  # which of a fixed shape's axes is time
    stepped = [t.shape[:1] == (size,) and (t.time_axis is not None or not is_known) for t in inputs]
    if not any(stepped) or any(t.time_axis is not None and t.shape[0] != size for t in inputs):
        shapes = ", ".join(str(tensor.shape) for tensor in inputs)
        raise ServingError(
            f"The model takes records of the fixed shape {shapes}. Make --window their length. For inputs "
            f"of several lengths, export it with `table=`."
        )
    return [
        replace(t, shape=(None, *t.shape[1:]), time_axis=t.time_axis or 0) if is_stepped else t
        for t, is_stepped in zip(inputs, stepped, strict=True)
    ]


def cut(source: Source, inputs: Sequence[Tensor], size: int, stride: int) -> Source:
    """A window's time is the position of its last step."""

    def records() -> Iterator[Record]:
        for record in source.records:
            pairs = list(zip(record.arrays, inputs, strict=False))
            lengths = {
                len(array) if array.ndim else 0 for array, tensor in pairs if tensor.time_axis is not None
            }
            if not record.fault and len(lengths) > 1:
                record.fault = f"windows need inputs of one length, and these have {sorted(lengths)}."
            elif not record.fault and min(lengths) < size:
                record.fault = f"it has {min(lengths)} steps, fewer than the window of {size}."
            if record.fault:
                yield record
                continue
            spans = windows.cut(windows.Spans(np.zeros(1, int), np.array([*lengths])), size, 0, stride)
            for start, stop in zip(spans.starts.tolist(), spans.stops.tolist(), strict=True):
                arrays = [array if tensor.time_axis is None else array[start:stop] for array, tensor in pairs]
                whole, place = record.origin, f"{record.origin.place}, step {start}"
                yield Record(arrays, Origin(whole.id, place, rows=0 if start else whole.rows, end=stop - 1))

    return replace(source, records=records(), total=None, end_field=pa.field("time", pa.int64()))
