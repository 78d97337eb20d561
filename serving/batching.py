"""Decides which records share a call, and pads them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from serving.records import Column, Record
from serving.signature import Signature

MAX_ROWS = 512
# A batch of about this many steps keeps a layer's gates in cache.
GOOD_STEPS = 1024
# Fewer rows than this waste the matrix products, so long sequences go past GOOD_STEPS to reach it.
GOOD_ROWS = 16
# Frames fill the products by themselves, and small batches of them share out evenly among the cores.
GOOD_PIXELS = 1024
# Hard limits, which only a single record may pass. Steps stand in for the hidden layers' unknown sizes,
# and as a convolutional layer has its units at every pixel, each pixel of a frame counts as a step.
MAX_STEPS = 2**16
MAX_ELEMENTS = 2**22
# A batch takes shorter rows while its padding stays under this share, or under this many steps.
PADDING_SHARE = 0.15
FREE_PADDING = 64


def plan(
    signature: Signature, columns: Sequence[Column], kinds: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """Split the records' positions into batches, longest first.

    The plan depends on the shapes alone, so the same records give the same bits on any number of cores.
    Records of different `kinds` are kept apart.
    """
    count = len(columns[0])
    if signature.batching == "single":
        return [[index] for index in range(count)]
    steps = [1] * count
    keys: list[Sequence[Hashable]] = [kinds] if kinds and len(set(kinds)) > 1 else []
    for tensor, column in zip(signature.inputs, columns, strict=True):
        block = isinstance(column, np.ndarray)
        if tensor.clock is not None:
            lengths = [len(column[0])] * count if block else list(map(len, column))
            steps = list(map(max, steps, lengths)) if max(steps) > 1 else lengths
        first = int(tensor.clock is not None and signature.batching == "padded")
        if not block and None in tensor.shape[first:]:
            keys.append([array.shape[first:] for array in column])
    order = sorted(range(count), key=steps.__getitem__, reverse=True)
    groups: dict[Hashable, list[int]] = defaultdict(list) if keys else {(): order}
    if keys:
        key_of = list(zip(*keys, strict=True))
        for index in order:
            groups[key_of[index]].append(index)
    sizes, batches = Sizes(signature), []
    for group in groups.values():
        sample = [column[group[0]] for column in columns]
        _, per_step, besides = sizes.split(sample)
        pixels = max(math.prod(array.shape[1:-1]) for array in sample)
        batches += [group[rows] for rows in _cut([steps[i] for i in group], per_step, besides, pixels)]
    return batches


def pad(column: Column, batch: list[int], timed: bool) -> tuple[np.ndarray, list[int]]:
    """Stack some records of a column, with zeros after the short ones. Also return their lengths."""
    if isinstance(column, np.ndarray):
        return column[batch], [column.shape[1]] * len(batch) if timed else []
    arrays = [column[index] for index in batch]
    lengths = list(map(len, arrays)) if timed else []
    if not timed or min(lengths) == max(lengths):
        return np.array(arrays), lengths
    block = np.zeros((len(arrays), max(lengths), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in enumerate(arrays):
        block[row, : len(array)] = array
    return block, lengths


class Sizes:
    """Estimates how many values a record takes in and gives out."""

    def __init__(self, signature: Signature) -> None:
        self._inputs = signature.inputs
        self._framed = any(None in t.shape[t.clock is not None :] for t in signature.outputs)
        # Output values by whether they come each step, and whether they grow with the frame.
        self._outputs = [[0, 0], [0, 0]]
        for tensor in signature.outputs:
            shape = tensor.shape[tensor.clock is not None :]
            self._outputs[tensor.clock is not None][None in shape] += math.prod(n or 1 for n in shape)

    def split(self, record: Record) -> tuple[int, int, int]:
        """Return the steps, the values for each step, and the values besides."""
        steps, per_step, besides, frame = 1, 0, 0, 1
        for tensor, array in zip(self._inputs, record, strict=True):
            if tensor.clock is None:
                besides += array.size
            else:
                steps, per_step = max(steps, len(array)), per_step + array.size // len(array)
            if self._framed:
                axes = list(zip(array.shape, tensor.shape, strict=True))[tensor.clock is not None :]
                frame = max(frame, math.prod(size for size, fixed in axes if not fixed))
        once, each = self._outputs
        return steps, per_step + each[0] + each[1] * frame, besides + once[0] + once[1] * frame

    def total(self, record: Record) -> int:
        """Return all the values of a record."""
        steps, per_step, besides = self.split(record)
        return steps * per_step + besides


def _cut(steps: list[int], per_step: int, besides: int, pixels: int) -> Iterator[slice]:
    """Cut lengths in falling order into runs that fit the limits and waste little."""
    start = 0
    while start < len(steps):
        longest = steps[start]
        rows = min(
            max(GOOD_ROWS, GOOD_STEPS // longest) if pixels == 1 else GOOD_PIXELS // pixels,
            MAX_ROWS,
            MAX_STEPS // (longest * pixels),
            MAX_ELEMENTS // (longest * per_step + besides),
        )
        run = steps[start : start + max(rows, 1)]
        rows, real = len(run), sum(run)
        while longest * rows - real > max(PADDING_SHARE * real, FREE_PADDING):
            rows -= 1
            real -= run[rows]
        yield slice(start, start + rows)
        start += rows
