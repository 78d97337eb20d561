"""What is known of each tensor in a traced model: which of its axes are time, and what it depends on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from serving.signature import Resize

SAME = Resize()


class TimeAxis:
    """A time axis: that of an input, or one that a layer made from another.

    Two that must have the same length are unified.

    Args:
        ready: In a stream, for a layer with look-ahead, what the method of this name gives.

    Attributes:
        lengths: Each row's number of steps, or None if no row is padded.
        is_whole: Whether a stream gets all its steps at every push, as a decoder does an encoder's.
        parent, resize: The time axis that it was made from, and how.
    """

    def __init__(
        self,
        lengths: tf.Tensor | None,
        is_whole: bool = False,
        parent: TimeAxis | None = None,
        resize: Resize = SAME,
        ready: Callable[[Any], Any] | None = None,
    ) -> None:
        self.lengths, self.is_whole = lengths, is_whole
        self.parent, self.resize, self._ready = parent, resize, ready
        self._depth: int = parent._depth + 1 if parent else 0
        self._merged: TimeAxis | None = None
        self._made: dict[Resize, TimeAxis] = {SAME: self}

    @property
    def root(self) -> TimeAxis:
        """The time axis that stands for all those merged with this one: the nearest to the inputs."""
        return self._merged.root if self._merged else self

    def merge(self, other: TimeAxis) -> None:
        """Note that the two time axes have the same number of steps in every row."""
        first, second = sorted((self.root, other.root), key=lambda time_axis: time_axis._depth)
        if first is not second:
            second._merged = first

    def resized(self, resize: Resize) -> TimeAxis:
        """The time axis of a sequence whose length follows from this one's."""
        if resize not in self._made:
            lengths = None if self.lengths is None else resize.apply(self.lengths, tf.maximum)
            self._made[resize] = TimeAxis(lengths, self.is_whole, self, resize)
        return self._made[resize].root

    def lineage(self) -> list[TimeAxis]:
        """The time axes from an input's to this one."""
        return [*(self.root.parent.lineage() if self.root.parent else ()), self.root]

    @property
    def source(self) -> TimeAxis:
        return self.lineage()[0]

    @property
    def resizes(self) -> tuple[Resize, ...]:
        return tuple(time_axis.resize for time_axis in self.lineage()[1:])

    @property
    def is_delayed(self) -> bool:
        """Whether a chunk's number of steps depends on the chunks before it."""
        return any(time_axis._ready for time_axis in self.lineage())

    def ready(self, counts: Any) -> Any:
        """How many steps a stream has had on this axis, after so many of its input's and before a flush."""
        root = self.root
        if root._ready:
            return root._ready(counts)
        return root.resize.apply(root.parent.ready(counts)) if root.parent else counts


ROWS: Literal["rows"] = "rows"
Axis = tuple[TimeAxis | Literal["rows"], ...]
"""The batch axis and time axes that an axis runs over. It has several if they were reshaped into one."""


@dataclass(frozen=True, eq=False)
class Annotation:
    """What is known of a tensor. The default is one that depends on no sequence.

    Attributes:
        axes: An entry for each axis if any is time, and otherwise none.
        sizes: For a part of a shape, its values: an int, an `Axis` for the size of one, or None.
        is_summary: Whether it sums up a sequence so far, as a last state does.
        ahead: Why running chunk by chunk would change it. Empty if it would not.
        unsafe: Why padding could change it. Empty if it cannot.
    """

    axes: tuple[Axis, ...] = ()
    sizes: np.ndarray | None = None
    is_summary: bool = False
    ahead: str = ""
    unsafe: str = ""

    @classmethod
    def of_sequence(cls, time_axis: TimeAxis, rank: int, **others: Any) -> Annotation:
        """The annotation of (batch, steps, ...)."""
        return cls(((ROWS,), (time_axis,), *[()] * (rank - 2)), **others)

    @property
    def time_axis(self) -> TimeAxis | None:
        """The time axis of axis 1, if the tensor is (batch, steps, ...) and has no other time axis."""
        if self.unsafe or self.axes[:1] != ((ROWS,),) or any(self.axes[2:]):
            return None
        return only_time_axis(self.axes[1])

    def time_axes(self) -> Iterator[tuple[int, TimeAxis]]:
        """The axes that are time and nothing else, with their time axes."""
        return (
            (index, time_axis) for index, axis in enumerate(self.axes) if (time_axis := only_time_axis(axis))
        )


def only_time_axis(axis: Axis) -> TimeAxis | None:
    return axis[0].root if len(axis) == 1 and isinstance(axis[0], TimeAxis) else None


def is_timed(axis: Any) -> bool:
    return isinstance(axis, tuple) and any(isinstance(part, TimeAxis) for part in axis)


class UntrackedError(Exception):
    """A rule cannot keep padding out of an operation."""
