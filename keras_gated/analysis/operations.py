"""The table of operations: where each one's time axes go, and how padding is kept out of its result.

A rule returns the annotation of the results, or raises UntrackedError. Padding always holds finite values.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from keras_gated.analysis import shapes, steps
from keras_gated.analysis.annotations import (
    ROWS,
    Annotation,
    Axis,
    TimeAxis,
    UntrackedError,
    is_timed,
    only_time_axis,
)
from keras_gated.analysis.operation import Operation
from keras_gated.analysis.shapes import as_axis
from keras_gated.common.tensors import dimensions
from serving.signature import Resize

Rule = Callable[[Operation], Annotation]


def follow(op: Operation) -> Annotation:
    """Apply the rule of an operation of which some input is annotated."""
    annotations = [op.annotation(index) for index in range(len(op.inputs))]
    if any(annotation.axes for annotation in annotations):
        return RULES.get(op.kind, _unknown)(op)
    sizes = [index for index, annotation in enumerate(annotations) if annotation.sizes is not None]
    is_of_data = op.kind in _FROM_SIZES and (op.kind not in ("Reshape", "StridedSlice") or 0 not in sizes)
    if is_of_data and any(is_timed(size) for index in sizes for size in op.sizes(index).flat):
        return RULES[op.kind](op)
    return shapes.compute(op) if sizes else Annotation()


def _unknown(op: Operation) -> NoReturn:
    raise UntrackedError


def _time_axis(axis: Axis) -> TimeAxis:
    if (time_axis := only_time_axis(axis)) is None:
        raise UntrackedError
    return time_axis


# Operations that pair up the axes of their inputs.


def _paired(sizes: Sequence[Any]) -> Axis:
    """The axis in which some others meet, given as in `Annotation.sizes`."""
    first, *others = [size for size in sizes if as_axis(size)] or [()]
    if is_timed(first) and any(size != 1 for size in sizes if not as_axis(size)):
        raise UntrackedError
    for other in others:
        if [part == ROWS for part in first] != [part == ROWS for part in other]:
            raise UntrackedError
        for a, b in zip(first, other, strict=True):
            if isinstance(a, TimeAxis):
                a.merge(b)
    return first


def _broadcast(given: Sequence[Sequence[Any]]) -> list[Axis]:
    rank = max(map(len, given))
    return [_paired([sizes[axis] for sizes in given if len(sizes) >= -axis]) for axis in range(-rank, 0)]


def _elementwise(op: Operation) -> Annotation:
    op.inputs = op.tracker.aligned(op.inputs)
    if op.kind in _SINGULAR and (ROWS,) in op.axes(index := _SINGULAR[op.kind]):
        op.replace(index, steps.fill_padding(op.inputs[index], op.annotation(index), 1))
    for index in range(len(op.inputs)):
        if op.annotation(index).sizes is not None and any(map(is_timed, op.sizes(index).flat)):
            raise UntrackedError
    return Annotation(tuple(_broadcast([shapes.sizes_of(op, index) for index in range(len(op.inputs))])))


def _product(op: Operation, equation: str = "") -> Annotation:
    """A sum over steps gets zeros in the padding of one factor."""
    given, result = (equation or op.attributes["equation"].s.decode()).split("->")
    sizes = [shapes.sizes_of(op, index) for index in range(len(op.inputs))]

    def spelled(letters: str, rank: int) -> list[Hashable]:
        before, dots, after = letters.partition("...")
        elided = range(len(before + after) - rank, 0) if dots else ()
        return [*before, *elided, *after]

    names = [spelled(subscripts, len(size)) for subscripts, size in zip(given.split(","), sizes, strict=True)]
    kept = spelled(
        result,
        len(result.replace("...", ""))
        - min([0, *(n for subscripts in names for n in subscripts if isinstance(n, int))]),
    )
    pairs = [
        pair
        for subscripts, size in zip(names, sizes, strict=True)
        for pair in zip(subscripts, size, strict=True)
    ]
    axes = {name: _paired([size for subscripts, size in pairs if subscripts == name]) for name, _ in pairs}
    ahead = ""
    for name, axis in axes.items():
        if axis and name not in kept:
            ahead = ahead or op.tracker.combines(_time_axis(axis), "sums over the steps")
            able = [i for i, subscripts in enumerate(names) if name in subscripts and (ROWS,) in op.axes(i)]
            able = [i for i in able if op.axes(i)[names[i].index(name)]] or _unknown(op)
            index = min(able, key=lambda i: len(dict(op.annotation(i).time_axes())))
            op.replace(
                index,
                steps.fill_padding(op.inputs[index], op.annotation(index), 0, [names[index].index(name)]),
            )
    return Annotation(tuple(axes[name] for name in kept), ahead=ahead)


def _matmul(op: Operation) -> Annotation:
    flags = ("transpose_a", "transpose_b") if op.kind == "MatMul" else ("adj_x", "adj_y")
    a, b = (
        pair[:: -1 if op.attributes[flag].b else 1] for pair, flag in zip(("ab", "bc"), flags, strict=True)
    )
    return _product(op, f"...{a},...{b}->...ac")


def _concatenate(op: Operation) -> Annotation:
    """Along time, only steps of a known number may come before a sequence."""
    op.inputs[:-1] = op.tracker.aligned(op.inputs[:-1])
    axis, sizes = op.numbers(-1), [shapes.sizes_of(op, index) for index in range(len(op.inputs) - 1)]
    *before, last = [shape.pop(axis) for shape in sizes]
    axes, ahead = _broadcast(sizes), ""
    if any(map(as_axis, before)) or (as_axis(last) and None in before):
        raise UntrackedError
    if as_axis(last) and before:
        ahead = op.tracker.combines(_time_axis(last), "puts steps before the sequence")
        last = (_time_axis(last).resized(Resize(1, sum(before), 1)),)
    axes.insert(axis % (len(axes) + 1), as_axis(last))
    return Annotation(tuple(axes), ahead=ahead)


def _stack(op: Operation) -> Annotation:
    axes = list(_elementwise(op).axes)
    axes.insert(op.attributes["axis"].i % (len(axes) + 1), ())
    return Annotation(tuple(axes))


# Operations along some axes.


def _reduce(op: Operation, fill: Callable[[tf.DType], Any]) -> Annotation:
    """The padding gets the value that changes nothing. A mean over rows is the mean of each row's own."""
    axes, annotation, x = op.axes(), op.annotation(), op.inputs[0]
    chosen = {axis % len(axes) for axis in tf.nest.flatten(op.numbers(1))}
    rest = [() if index in chosen else axis for index, axis in enumerate(axes)]
    if any(ROWS in axes[index] for index in chosen) and any(map(is_timed, rest)):
        raise UntrackedError
    ahead = ""
    for index in (index for index in chosen if is_timed(axes[index])):
        ahead = op.tracker.combines(time_axis := _time_axis(axes[index]), "pools over the whole sequence")
        x = steps.fill_padding(x, annotation, fill(x.dtype), [index])
        if op.kind == "Mean" and time_axis.lengths is not None:
            share = tf.cast(tf.maximum(steps.row_lengths(annotation, time_axis), 1), tf.float32)
            x *= (
                tf.cast(tf.cast(dimensions(x)[index], tf.float32) / share, x.dtype)
                if x.dtype.is_floating
                else _unknown(op)
            )
    op.replace(0, x)
    keeps = "keep_dims" in op.attributes and op.attributes["keep_dims"].b
    return Annotation(
        tuple(axis for index, axis in enumerate(rest) if keeps or index not in chosen), ahead=ahead
    )


def _softmax(op: Operation) -> Annotation:
    if not op.axes()[-1]:
        return op.annotation()
    ahead = op.tracker.combines(_time_axis(op.axes()[-1]), "takes a softmax over the steps")
    op.replace(
        0, steps.fill_padding(op.inputs[0], op.annotation(), op.inputs[0].dtype.min, [len(op.axes()) - 1])
    )
    return Annotation(op.annotation().axes, ahead=ahead)


def _cumulative(op: Operation) -> Annotation:
    index = op.numbers(1) % len(op.axes())
    if not op.axes()[index]:
        return op.annotation()
    if op.attributes["reverse"].b:
        op.replace(0, steps.fill_padding(op.inputs[0], op.annotation(), int(op.kind == "Cumprod"), [index]))
    return Annotation(
        op.annotation().axes, ahead=op.tracker.combines(_time_axis(op.axes()[index]), "counts the steps")
    )


def _band(op: Operation) -> Annotation:
    reasons = [op.tracker.combines(_time_axis(axis), "counts the steps") for axis in op.axes()[-2:] if axis]
    return Annotation(op.annotation().axes, ahead=max(reasons, default=""))


def _reverse(op: Operation) -> Annotation:
    ahead = ""
    for index in (index % len(op.axes()) for index in op.numbers(1) if op.axes()[index]):
        ahead = op.tracker.combines(_time_axis(op.axes()[index]), "reads the sequence backwards")
        op.replace(0, steps.flush_right(op.inputs[0], op.annotation(), index))
    return Annotation(op.annotation().axes, ahead=ahead)


def _split(op: Operation) -> Annotation:
    data, chosen = {"Split": (1, 0), "SplitV": (0, 2), "Unpack": (0, None)}[op.kind]
    axes, index = op.axes(data), op.attributes["axis"].i if chosen is None else op.numbers(chosen)
    if axes[index]:
        raise UntrackedError
    if chosen is None:
        del axes[index]
    return Annotation(tuple(axes))


def _pad(op: Operation) -> Annotation:
    axes, ahead = op.axes(), ""
    for index, widths in enumerate(op.numbers(1)):
        if axes[index] and any(widths):
            ahead = op.tracker.combines(time_axis := _time_axis(axes[index]), "pads the sequence")
            op.replace(0, steps.fill_padding(op.inputs[0], op.annotation(), [*op.inputs[2:], 0][0], [index]))
            axes[index] = (time_axis.resized(Resize(1, sum(widths), 1)),)
    return Annotation(tuple(axes), ahead=ahead)


def _slice(op: Operation) -> Annotation:
    """Steps that are counted from the end are taken once the rows are flush right."""
    old, items = op.axes(), op.subscripts()
    if ... not in items:
        items.append(...)
    at = items.index(...)
    items[at : at + 1] = [slice(None, None, 1)] * (len(old) + 1 - sum(item is not None for item in items))
    axes: list[Axis] = []
    ahead, is_summary, index = "", False, -1
    for item in items:
        index += item is not None
        start, stop, step = (item.start, item.stop, item.step) if isinstance(item, slice) else (item, None, 1)
        if item is None or (start in (None, 0) and (stop, step) == (None, 1) and isinstance(item, slice)):
            axes.append(() if item is None else old[index])
        elif not old[
            index
        ]:  # of a table with a row for each position, as many may be taken as there are steps
            if is_timed(start) or (is_timed(stop) and (start not in (None, 0) or step != 1)):
                raise UntrackedError
            ahead = ahead or (
                op.tracker.combines(_time_axis(as_axis(stop)), "counts the steps") if is_timed(stop) else ""
            )
            if isinstance(item, slice):
                axes.append(as_axis(stop))
        elif not all(isinstance(number, int | None) for number in (start, stop, step)):
            raise UntrackedError
        else:
            time_axis, start = _time_axis(old[index]), start or 0
            if start < 0 or step < 0:
                op.replace(0, steps.flush_right(op.inputs[0], op.annotation(), index))
            if start == -1 and stop is None and step == 1 and not time_axis.is_whole:
                is_summary, reason = True, ""
                if op.tracker.carry:
                    op.tracker.carry.forbid_delays(f"{op.tracker.place} takes a chunk's last step")
            else:
                reason = op.tracker.combines(time_axis, "cuts the sequence")
            ahead = ahead or reason
            axes += [_cut(time_axis, start, stop, step)] if isinstance(item, slice) else []
    return Annotation(tuple(axes), is_summary=is_summary, ahead=ahead)


def _cut(time_axis: TimeAxis, start: int, stop: int | None, step: int) -> Axis:
    if (start, stop, step) in ((-1, None, 1), (0, 1, 1)):
        return ()
    if (start, stop, step) == (0, None, -1):
        return (time_axis,)
    if start < 0 or step < 0 or (stop is not None and stop >= 0):
        raise UntrackedError
    return (time_axis.resized(Resize(1, (stop or 0) - start + step - 1, step)),)


def _gather(op: Operation) -> Annotation:
    """A table is read at 0 for the padding, whose indices could be any."""
    index, shared = op.numbers(2) if op.kind == "GatherV2" else 0, op.attributes["batch_dims"].i
    if op.annotation(1).axes:
        if op.annotation().axes or shared:
            raise UntrackedError
        if (ROWS,) in op.axes(1):
            op.replace(1, steps.fill_padding(op.inputs[1], op.annotation(1)))
        before = index % op.inputs[0].shape.rank if index else 0
        return Annotation((*[()] * before, *op.axes(1), *[()] * (len(op.shape) - len(op.axes(1)) - before)))
    axes = op.axes()
    index %= len(axes)
    if op.annotation(1).sizes is not None or any(map(is_timed, axes[:shared])):
        raise UntrackedError
    ahead = op.tracker.combines(_time_axis(axes[index]), "picks steps") if axes[index] else ""
    return Annotation((*axes[:index], *op.axes(1)[shared:], *axes[index + 1 :]), ahead=ahead)


# Operations that move or make axes.


def _reshape(op: Operation) -> Annotation:
    after = [
        size if as_axis(size) or size == -1 else known
        for size, known in zip(op.sizes(1), op.shape, strict=True)
    ]
    return Annotation(tuple(shapes.reshaped(shapes.sizes_of(op), after)))


def _expand(op: Operation) -> Annotation:
    axes, index = op.axes(), op.attributes["axis"].i if op.kind == "OneHot" else op.numbers(1)
    axes.insert(tf.nest.flatten(index)[0] % (len(axes) + 1), ())
    return Annotation(tuple(axes))


def _squeeze(op: Operation) -> Annotation:
    chosen = {index % len(op.axes()) for index in op.attributes["squeeze_dims"].list.i}
    if not chosen or any(op.axes()[index] for index in chosen):
        raise UntrackedError
    return Annotation(tuple(axis for index, axis in enumerate(op.axes()) if index not in chosen))


def _tile(op: Operation) -> Annotation:
    pairs = list(zip(shapes.sizes_of(op), op.sizes(1), strict=True))
    if any(1 not in pair and any(map(as_axis, pair)) for pair in pairs):
        raise UntrackedError
    return Annotation(tuple(as_axis(size) or as_axis(times) for size, times in pairs))


def _range(op: Operation) -> Annotation:
    if (op.numbers(0), op.numbers(2)) != (0, 1):
        raise UntrackedError
    axis = op.sizes(1).item()
    return Annotation((axis,), ahead=op.tracker.combines(_time_axis(axis), "counts the steps"))


def _filled(op: Operation) -> Annotation:
    if any(
        op.annotation(index).sizes is not None and any(map(is_timed, op.sizes(index).flat))
        for index in range(1, len(op.inputs))
    ):
        raise UntrackedError
    return Annotation(tuple(map(as_axis, op.sizes(0))))


_FILLED = """Fill RandomUniform RandomStandardNormal StatelessRandomUniformV2 StatelessRandomNormalV2
    StatelessTruncatedNormalV2""".split()  # noqa: SIM905
_FROM_SIZES = {*_FILLED, "BroadcastTo", "Range", "Reshape", "StridedSlice", "Tile"}
# The input that may not be 0 or negative. Its padding gets ones, or the gradient would be 0 times infinity.
_SINGULAR = dict.fromkeys(("Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Pow"), 0) | {"RealDiv": 1}
_ELEMENTWISE = """Abs Add AddV2 AddN Atan BiasAdd Bitcast BitwiseAnd Cast Ceil ClipByValue Cos Cosh DivNoNan
    Elu EnsureShape Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity IsFinite
    IsInf IsNan LeakyRelu Less LessEqual LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg
    NotEqual OnesLike Relu Relu6 Round SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Square
    SquaredDifference StopGradient Sub Tanh ZerosLike Angle Atan2 Complex ComplexAbs Imag Real
    StaticRegexReplace StringLower StringStrip StringUpper""".split()  # noqa: SIM905

RULES: dict[str, Rule] = {
    **dict.fromkeys([*_ELEMENTWISE, *_SINGULAR], _elementwise),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Einsum": _product,
    **dict.fromkeys(("Sum", "Mean", "Any"), functools.partial(_reduce, fill=lambda _: 0)),
    **dict.fromkeys(("Prod", "All"), functools.partial(_reduce, fill=lambda _: 1)),
    **dict.fromkeys(
        ("Max", "ArgMax"), functools.partial(_reduce, fill=lambda kind: tf.constant(kind.min, kind))
    ),
    **dict.fromkeys(
        ("Min", "ArgMin"), functools.partial(_reduce, fill=lambda kind: tf.constant(kind.max, kind))
    ),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Cumsum", "Cumprod"), _cumulative),
    **dict.fromkeys(("RFFT", "IRFFT"), lambda op: _unknown(op) if op.axes()[-1] else op.annotation()),
    "MatrixBandPart": _band,
    "ReverseV2": _reverse,
    "StridedSlice": _slice,
    **dict.fromkeys(("Split", "SplitV", "Unpack"), _split),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(("Pad", "PadV2"), _pad),
    "ConcatV2": _concatenate,
    "Pack": _stack,
    "Reshape": _reshape,
    **dict.fromkeys(("ExpandDims", "OneHot"), _expand),
    "Squeeze": _squeeze,
    "Transpose": lambda op: Annotation(tuple(op.axes()[index] for index in op.numbers(1))),
    "Tile": _tile,
    "BroadcastTo": lambda op: Annotation(tuple(_broadcast([shapes.sizes_of(op), list(op.sizes(1))]))),
    **dict.fromkeys(_FILLED, _filled),
    "Range": _range,
    "Shape": lambda op: Annotation(sizes=shapes.as_array(shapes.sizes_of(op))),
    "Rank": lambda op: Annotation(),
}
