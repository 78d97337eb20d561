"""Follows the sizes of time axes through the arithmetic on shapes, and the axes through a reshape."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_gated.analysis.annotations import Annotation, Axis, UntrackedError, is_timed
from keras_gated.analysis.operation import Operation


def sizes_of(op: Operation, index: int = 0) -> list[Any]:
    """An input's shape, as in `Annotation.sizes`."""
    return [axis or size for axis, size in zip(op.axes(index), op.inputs[index].shape, strict=True)]


def as_array(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def as_axis(size: Any) -> Axis:
    return size if isinstance(size, tuple) else ()


def compute(op: Operation) -> Annotation:
    """For an operation on sizes alone. Any but moving them about makes a value of the length."""
    if op.kind in _MOVES and op.made.outputs[0].dtype.is_integer and None not in op.shape:
        found = _MOVES[op.kind](op)
        found = found if isinstance(found, np.ndarray) else as_array([found])
        return Annotation(sizes=found.reshape(op.made.outputs[0].shape))
    given = [op.annotation(index).sizes for index in range(len(op.inputs))]
    if any(is_timed(size) for sizes in given if sizes is not None for size in sizes.flat):
        raise UntrackedError
    return Annotation()


def _product(sizes: Sequence[Any]) -> Any:
    factors = [size for size in sizes if size != 1]
    if factors and all(isinstance(size, tuple) for size in factors):
        return sum(factors, ())
    if any(map(is_timed, factors)):
        raise UntrackedError
    return math.prod(factors) if all(isinstance(size, int | np.integer) for size in factors) else None


def _slice(op: Operation) -> Any:
    try:
        return op.sizes(0)[tuple(op.subscripts())]
    except TypeError, IndexError:
        raise UntrackedError from None


def _each(op: Operation, stop: int | None = None) -> list[np.ndarray]:
    return [op.sizes(index) for index in range(len(op.inputs))[:stop]]


_MOVES: dict[str, Callable[[Operation], Any]] = {
    **dict.fromkeys(("Identity", "Cast", "Reshape", "ExpandDims", "Squeeze"), lambda op: op.sizes(0)),
    "StridedSlice": _slice,
    "Pack": lambda op: np.stack(_each(op), op.attributes["axis"].i),
    "ConcatV2": lambda op: np.concatenate(_each(op, -1), op.numbers(-1)),
    "GatherV2": lambda op: op.sizes(0).take(op.numbers(1), op.numbers(2)),
    "Prod": lambda op: _product(list(op.sizes(0).flat)),
    "Mul": lambda op: as_array([_product(pair) for pair in np.broadcast(*_each(op))]),
}


def reshaped(before: Sequence[Any], after: Sequence[Any]) -> list[Axis]:
    """The axes after a reshape, if it keeps apart the values of different rows and steps."""
    order = [part for size in before for part in as_axis(size)]
    roots = [getattr(part, "root", part) for part in order]
    named = [getattr(part, "root", part) for size in after for part in as_axis(size)]
    rest = list(roots)
    for part in named:
        if part not in rest:
            raise UntrackedError
        rest.remove(part)
    wanted = [tuple(rest) or None if size == -1 else size for size in after]
    remaining = iter(order)  # a product's factors come in any order
    wanted = [tuple(next(remaining) for _ in as_axis(size)) if as_axis(size) else size for size in wanted]
    given = [tuple(rest) if size == -1 else as_axis(size) for size in after]
    is_same = all(
        {getattr(part, "root", part) for part in as_axis(ours)} == {getattr(p, "root", p) for p in theirs}
        for ours, theirs in zip(wanted, given, strict=True)
    )
    # The values after the last time axis must be as many anyway, unless -1 can make up for them.
    compared = slice(None if rest else -1)
    old, new = (_between(sizes)[compared] for sizes in (before, wanted))
    if not is_same or old != new or None in old:
        raise UntrackedError
    return list(map(as_axis, wanted))


def _between(sizes: Sequence[Any]) -> list[Any]:
    """The number of values before, between and after the batch and time axes."""
    runs: list[list[Any]] = [[]]
    for size in sizes:
        if as_axis(size):
            runs += [[] for _ in size]
        else:
            runs[-1].append(size)
    return [functools.reduce(lambda a, b: a and b and a * b, run, 1) for run in runs]
