"""A stream's state between chunks, packed as immutable bytes.

Joining and splitting bytes is several times quicker than stacking and copying small arrays, and an idle
stream holds on to nothing of the batch that it last ran in.
"""

import functools
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from serving.signature import State


class StateLayout:
    """Where each state lies in the bytes. There is one object for each set of types and shapes."""

    def __init__(self, parts: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> None:
        self.dtype = np.dtype([("", dtype, shape) for dtype, shape in parts])
        self.fields = self.dtype.names or ()


PackedState = tuple[StateLayout, bytes]

_layout = functools.lru_cache(maxsize=1024)(StateLayout)


def initial(states: Sequence[State]) -> PackedState:
    """The state of a new stream: zeros, with free axes at size 1."""
    return pack([np.zeros((1, *(n or 1 for n in state.shape)), state.dtype) for state in states])[0]


def pack(blocks: Sequence[np.ndarray]) -> list[PackedState]:
    """Split a batch of each state into a carry for each row."""
    layout = _layout(tuple([(block.dtype, block.shape[1:]) for block in blocks]))
    if not blocks or len(blocks[0]) == 1:
        return [(layout, b"".join([block.tobytes() for block in blocks]))]
    rows = np.empty(len(blocks[0]), layout.dtype)
    for field, block in zip(layout.fields, blocks, strict=True):
        rows[field] = block
    return list(zip(repeat(layout), rows.view(f"V{rows.itemsize}").tolist()))


def unpack(carries: Sequence[PackedState]) -> list[np.ndarray]:
    """Join carries of one layout into a read-only batch of each state."""
    layout = carries[0][0]
    rows = np.frombuffer(b"".join([carry[1] for carry in carries]), layout.dtype)
    return [rows[field] for field in layout.fields]
