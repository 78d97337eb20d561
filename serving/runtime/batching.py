"""Decides which records share a call, and pads them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from serving.runtime.records import Arrays, Record
from serving.signature import Signature

MAX_ROWS = 512
# A batch of about this many steps outweighs the cost of its call, and still stays in the cache.
GOOD_STEPS = 4096
# Fewer rows than this waste the matrix products, so long sequences go past GOOD_STEPS to reach it.
GOOD_ROWS = 48
# Frames fill the products by themselves, and small batches of them share out evenly among the cores.
GOOD_PIXELS = 1024
# Hard limits, which only a single record may pass. Steps stand in for the hidden layers' unknown sizes,
# and as a convolutional layer has its units at every pixel, each pixel of a frame counts as a step.
MAX_STEPS = 2**16
MAX_ELEMENTS = 2**22
# A batch takes shorter rows while its padding stays under this share, or under this many steps.
PADDING_SHARE = 0.15
FREE_PADDING = 128


def plan(signature: Signature, records: Sequence[Record]) -> list[list[Record]]:
    """Split records into batches, longest first.

    The plan depends on the shapes alone, so the same records give the same bits on any number of cores.
    """
    if signature.batching == "single" or len(records) == 1:
        return [[record] for record in records]
    steps = [1] * len(records)
    keys: list[Sequence[Hashable]] = []  # what must be equal within a batch
    if records[0].state and len(set(layouts := [r.state and r.state[0] for r in records])) > 1:
        keys.append(layouts)
    for position, tensor in enumerate(signature.feeds):
        if tensor.time_axis is not None:
            lengths = [len(record.arrays[position]) for record in records]
            steps = list(map(max, steps, lengths, strict=True)) if position else lengths
        if tensor.is_shared:
            keys.append([record.arrays[position].tobytes() for record in records])
        first = int(tensor.time_axis is not None and signature.batching == "padded")
        if None in tensor.shape[first:]:
            keys.append([record.arrays[position].shape[first:] for record in records])
    order = sorted(range(len(records)), key=steps.__getitem__, reverse=True)
    groups: dict[Hashable, list[int]] = defaultdict(list) if keys else {(): order}
    if keys:
        key_of = list(zip(*keys, strict=True))
        for index in order:
            groups[key_of[index]].append(index)
    sizes, batches = Sizes(signature), []
    for group in groups.values():
        members = [records[index] for index in group]
        batches += [members[rows] for rows in _cut([steps[i] for i in group], sizes, members[0].arrays)]
    return batches


def plan_block(signature: Signature, block: np.ndarray) -> list[slice]:
    """Split the rows of a batch array as `plan` would."""
    if signature.batching == "single":
        return [slice(row, row + 1) for row in range(len(block))]
    sizes, sample = Sizes(signature), [block[0, ...]]
    return list(_cut([sizes.split(sample)[0]] * len(block), sizes, sample))


def pad(arrays: Arrays) -> tuple[np.ndarray, list[int] | None]:
    """Stack arrays, with zeros after the short ones. Also return their lengths, if those differ or are 0."""
    lengths = list(map(len, arrays)) if arrays[0].ndim else [1]
    longest, step = max(*lengths, 1), arrays[0].shape[1:]
    if min(lengths) == longest:
        return (arrays[0][None] if len(arrays) == 1 else np.array(arrays)), None
    zeros, parts = np.zeros((longest - min(lengths), *step), arrays[0].dtype), list[np.ndarray]()
    gaps = {length: [zeros[: longest - length]] if length < longest else [] for length in set(lengths)}
    for array, length in zip(arrays, lengths, strict=True):  # one copy of many is quicker than many of one
        parts += (array, *gaps[length])
    return np.concatenate(parts).reshape(len(arrays), longest, *step), lengths


class Sizes:
    """Estimates how many values a record takes in, gives out and, in attention, compares."""

    def __init__(self, signature: Signature) -> None:
        self._inputs, self._heads = signature.feeds, signature.heads
        self._framed = any(None in t.step_shape for t in signature.outputs)
        # Output values by whether they come each step, and whether they grow with the frame.
        self._outputs = [[0, 0], [0, 0]]
        for tensor in signature.outputs:
            shape = tensor.step_shape
            self._outputs[tensor.time_axis is not None][None in shape] += math.prod(n or 1 for n in shape)

    def split(self, arrays: Arrays) -> tuple[int, int, int]:
        """Return the steps, the values for each step, and the values besides."""
        steps, per_step, besides, frame = 1, 0, 0, 1
        for tensor, array in zip(self._inputs, arrays, strict=False):
            if tensor.time_axis is None:
                besides += array.size
            else:
                steps, per_step = max(steps, len(array)), per_step + math.prod(array.shape[1:])
            if self._framed:
                axes = list(zip(array.shape, tensor.shape, strict=True))[tensor.time_axis is not None :]
                frame = max(frame, math.prod(size for size, fixed in axes if not fixed))
        once, each = self._outputs
        per_step += self._heads * steps  # attention's scores
        return steps, per_step + each[0] + each[1] * frame, besides + once[0] + once[1] * frame

    def total(self, arrays: Arrays, added_steps: int = 0) -> int:
        """Return all the values of a record that is continued by so many steps."""
        steps, per_step, besides = self.split(arrays)
        return (steps + added_steps) * per_step + besides


def _cut(steps: list[int], sizes: Sizes, sample: Arrays) -> Iterator[slice]:
    """Cut lengths in falling order into runs that fit the limits and waste little."""
    _, per_step, besides = sizes.split(sample)
    pixels = max(math.prod(array.shape[1:-1]) for array in sample)
    start = 0
    while start < len(steps):
        longest = steps[start] or 1
        rows = min(
            max(GOOD_ROWS, GOOD_STEPS // longest) if pixels == 1 else GOOD_PIXELS // pixels,
            MAX_ROWS,
            MAX_STEPS // (longest * pixels),
            MAX_ELEMENTS // (longest * per_step + besides),
        )
        run = steps[start : start + max(rows, 1)]
        rows, real = len(run), sum(run)
        while rows > 1 and longest * rows - real > max(PADDING_SHARE * real, FREE_PADDING):
            rows -= 1
            real -= run[rows]
        yield slice(start, start + rows)
        start += rows
