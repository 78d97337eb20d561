"""The signature of an ONNX file that was made elsewhere, found by running it on made-up inputs.

Such a file may have its batch on any axis, as PyTorch's recurrent layers have it second by default. The batch
axis is the one along which a trial shows that rows do not affect one another.
"""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from serving.errors import ModelError
from serving.runtime import onnx_graph
from serving.runtime.kernel.scope import fresh_name
from serving.runtime.session import raise_if_out_of_memory, session_options, start
from serving.signature import Signature, State, Tensor

# The sizes to try for the free axes. A model of audio may take only a frame of one size.
_SIZES = (7, 32, 128, 256, 512, 1024)
_ROWS = (2, 3)
_MAX_TRIALS, _MAX_VALUES = 16, 2**24
_BATCH_NAME = re.compile(r"batch|^b$", re.IGNORECASE)

Axes = Mapping[str, int | None]
"""Each tensor's batch axis, or None if it has none."""


class _Input(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...]  # a free axis has a name or nothing

    def free_axes(self) -> list[int | None]:
        """Which of the first two axes may be the batch."""
        return [axis for axis, size in enumerate(self.shape[:2]) if not isinstance(size, int)] or [None]


@dataclass(frozen=True)
class BatchFirst:
    """A session whose inputs and outputs all have the batch first. All rows share an input that has none."""

    session: Any
    inputs: Axes
    outputs: Axes

    def run(self, names: Sequence[str], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        given = {
            name: x[0, ...] if (axis := self.inputs[name]) is None else x.swapaxes(0, axis)
            for name, x in feeds.items()
        }
        return [
            y[None] if (axis := self.outputs[name]) is None else np.moveaxis(y, axis, 0) if axis else y
            for name, y in zip(names, self.session.run(names, given), strict=True)
        ]


class BatchAxes(NamedTuple):
    signature: Signature
    inputs: Axes
    outputs: Axes

    def batch_first(self, session: Any) -> Any:
        is_already = set(self.inputs.values()) == set(self.outputs.values()) == {0}
        return session if is_already else BatchFirst(session, self.inputs, self.outputs)


def discover(model: onnx.ModelProto, states: Mapping[str, str]) -> BatchAxes:
    """`states` has each state's input and its output. The model is left as it was."""
    trial = _Trial(model)
    _check_states(trial, states, model)
    trial.inputs.sort(key=lambda x: x.name in states)
    for inputs in itertools.islice(trial.free_batch_axes(), _MAX_TRIALS):
        if outputs := trial.independent_outputs(inputs):
            reason = ""
            break
    else:
        inputs, reason = trial.single_batch_axes()
        outputs = trial.single_outputs(inputs, states)
    if states:
        trial.check_carrying(inputs, states)
    return BatchAxes(trial.signature(inputs, outputs, states, reason), inputs, outputs)


def _check_states(trial: _Trial, states: Mapping[str, str], model: onnx.ModelProto) -> None:
    inputs = [x.name for x in trial.inputs]
    if unknown := (states.keys() - set(inputs)) | (set(states.values()) - set(trial.outputs)):
        raise ModelError(
            f"`states` names {sorted(unknown)}, but the file's inputs are {inputs} and its outputs "
            f"{trial.outputs}. Give each state's input and its output."
        )
    if len(set(states.values())) < len(states):
        raise ModelError("`states` names an output twice. Give each state its own.")
    if len(states) in (len(inputs), len(trial.outputs)):
        raise ModelError("`states` leaves the model no input or no output. Name only what is carried.")
    for node in onnx_graph.all_nodes(model.graph) if states else ():
        is_recurrent = onnx_graph.is_standard(node, *onnx_graph.RECURRENT_OPERATORS)
        is_forward = not is_recurrent or onnx_graph.attributes(node).get("direction", b"forward") in (
            b"forward",
            "forward",
        )
        if not is_forward and _starts_from(node, model, states):
            raise ModelError(
                f"its {node.op_type} reads backwards in time, so it cannot stream. Leave `states` out."
            )


def _starts_from(node: onnx.NodeProto, model: onnx.ModelProto, states: Mapping[str, str]) -> bool:
    """Whether a node's initial state is cut from a carried one. A layer that runs across a frame has none."""
    parts = set(states)
    for other in onnx_graph.all_nodes(model.graph):
        if other.op_type in ("Slice", "Split", "Gather", "Identity") and other.input[0] in parts:
            parts.update(other.output)
    return not parts.isdisjoint(node.input[5:7])


class _Trial:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.outputs = [value.name for value in model.graph.output]
        self._session = session = _with_lengths_shown(model)
        self.inputs = [_Input(x.name, _dtype(x), tuple(x.shape)) for x in session.get_inputs()]
        self._declared = {y.name: _Input(y.name, _dtype(y), tuple(y.shape)) for y in session.get_outputs()}
        self._lengths = [name for name in self._declared if name not in self.outputs]
        if not self.inputs:
            raise ModelError("it has no input.")

    def _feeds(self, axes: Axes, rows: int, size: int, seed: int = 0) -> dict[str, np.ndarray]:
        random, feeds = np.random.default_rng(seed), {}
        for x in self.inputs:
            shape = [
                n if isinstance(n, int) else rows if a == axes[x.name] else size
                for a, n in enumerate(x.shape)
            ]
            if np.prod(shape, dtype=float) > _MAX_VALUES:
                return {}
            if x.dtype.kind == "f":
                values: np.ndarray = random.uniform(0.1, 1, shape)
            else:  # tokens or a mask; else lengths or a setting
                values = (
                    random.integers(0, 2, shape) if len(shape) > 1 else np.full(shape, size if shape else 1)
                )
            feeds[x.name] = np.asarray(values, x.dtype)
        return feeds

    def _run(self, feeds: Mapping[str, np.ndarray], names: Sequence[str] = ()) -> list[np.ndarray] | None:
        try:
            return self._session.run(names or self.outputs, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise_if_out_of_memory(error)
            return None

    def _working_size(self, axes: Axes, rows: int) -> int | None:
        return next((size for size in _SIZES if self._run(self._feeds(axes, rows, size))), None)

    def free_batch_axes(self) -> Iterator[Axes]:
        choices = [x.free_axes() for x in self.inputs]
        if choices[0] != [None]:
            yield from (
                dict(zip((x.name for x in self.inputs), axes, strict=True))
                for axes in itertools.product(*choices)
            )

    def independent_outputs(self, inputs: Axes) -> Axes | None:
        """The outputs' batch axes, if each row of a batch gets what it gets alone."""
        if (size := self._working_size(inputs, _ROWS[0])) is None:
            return None
        feeds = self._feeds(inputs, _ROWS[1], size)
        smaller, together = self._run(self._feeds(inputs, _ROWS[0], size)), self._run(feeds)
        if not smaller or not together:
            return None
        grown = [_axes_that_differ(a, b, _ROWS) for a, b in zip(smaller, together, strict=True)]
        if any(len(axes) != 1 for axes in grown):
            return None
        if self._lengths:  # labels may not change with the state, so a time axis could pass the trial below
            lengths = [self._run(self._feeds(inputs, rows, size), self._lengths) for rows in _ROWS]
            if not np.array_equal(lengths[0] or [], lengths[1] or []):
                return None
        axes = [axis for (axis,) in grown]
        uneven = {name: _with_scales(x, inputs[name]) for name, x in feeds.items()}
        if self._are_alone(feeds, inputs, axes, _ROWS[1]) and self._are_alone(
            uneven, inputs, axes, _ROWS[1] - 1
        ):
            return dict(zip(self.outputs, axes, strict=True))
        return None

    def _are_alone(
        self, feeds: Mapping[str, np.ndarray], inputs: Axes, outputs: Sequence[int], rows: int
    ) -> bool:
        """Whether each of the first rows gets what it gets alone."""
        together = self._run(feeds) or []
        for row in range(rows):
            alone = self._run(
                {n: x if (a := inputs[n]) is None else x.take([row], a) for n, x in feeds.items()}
            )
            parts = [y.take([row], axis) for y, axis in zip(together, outputs, strict=False)]
            if not (alone and together and all(map(_is_close, alone, parts, strict=False))):
                return False
        return True

    def check_carrying(self, inputs: Axes, states: Mapping[str, str]) -> None:
        """Refuse a state whose output is not its next value, and warn if cutting a sequence changes it."""
        size = self._working_size(inputs, 1)
        if not (size and (whole := self._run(feeds := self._feeds(inputs, 1, size)))):
            return
        results = dict(zip(self.outputs, whole, strict=True))
        if wrong := [name for name, output in states.items() if results[output].shape != feeds[name].shape]:
            raise ModelError(
                f"`states` pairs {wrong[0]!r} with {states[wrong[0]]!r}, which has another shape."
            )
        times = {
            x.name: axis
            for x in self.inputs
            for axis, n in enumerate(x.shape)
            if not isinstance(n, int) and axis != inputs[x.name] and x.name not in states
        }
        for part in (range(size // 2), range(size // 2, size)) if size == _SIZES[0] else ():
            if not (found := self._run(feeds | {n: feeds[n].take(part, axis) for n, axis in times.items()})):
                return
            last = dict(zip(self.outputs, found, strict=True))
            feeds = feeds | {name: last[output] for name, output in states.items()}
        for name, y in results.items() if size == _SIZES[0] else ():
            tail = y[tuple(slice(-n, None) for n in last[name].shape)]
            if not np.allclose(tail, last[name], atol=1e-3 * np.abs(y).max(initial=0), equal_nan=True):
                return warnings.warn(
                    f"Output {name!r} depends on how a sequence is cut, as not all that the file needs is in "
                    "`states`. Push the chunks that the model was made for.",
                    stacklevel=2,
                )

    def single_batch_axes(self) -> tuple[Axes, str]:
        """For a model that takes one record at a time, and why it does.

        A free axis along which values mix may be time, so only its name can make it the batch.
        """
        leading = self.inputs[0].shape[:2]
        if named := [size for size in leading if isinstance(size, str) and _BATCH_NAME.search(size)]:
            return self._axes_of_size(named[0]), "no trial showed its rows to be independent"
        if 1 in leading:
            return self._axes_of_size(1), "its batch size is fixed at 1"
        return dict.fromkeys(
            x.name for x in self.inputs
        ), "no batch axis was found, so a record is a whole input"

    def _axes_of_size(self, size: int | str | None) -> Axes:
        return {x.name: x.shape.index(size) if size in x.shape[:2] else None for x in self.inputs}

    def single_outputs(self, inputs: Axes, states: Mapping[str, str]) -> Axes:
        """An axis of size 1 is taken for the batch, which changes a result's shape but none of its values."""
        size = self._working_size(inputs, 1)
        results = size and self._run(self._feeds(inputs, 1, size))
        shapes = (
            [y.shape for y in results] if results else [self._declared[name].shape for name in self.outputs]
        )
        usual, found = inputs[self.inputs[0].name], {}
        for name, shape in zip(self.outputs, shapes, strict=True):
            ones = [
                axis
                for axis, n in enumerate(shape[:2])
                if n == 1 or (isinstance(n, str) and _BATCH_NAME.search(n))
            ]
            found[name] = usual if usual in ones else ones[0] if ones else None
        return found | {output: inputs[name] for name, output in states.items()}

    def signature(self, inputs: Axes, outputs: Axes, states: Mapping[str, str], reason: str) -> Signature:
        time_axes: dict[object, int] = {}  # by the name of an input's free first axis
        tensors = {}
        for x in self.inputs:
            shape = _without(x.shape, inputs[x.name])
            is_timed = bool(shape) and not isinstance(shape[0], int) and x.name not in states
            time_axis = time_axes.setdefault(shape[0] or x.name, len(time_axes)) if is_timed else None
            tensors[x.name] = Tensor(
                x.name, x.dtype.name, _sizes(shape), time_axis, is_shared=inputs[x.name] is None
            )
        carried = [
            State(name, output, tensors[name].dtype, tensors[name].shape) for name, output in states.items()
        ]
        results = [
            y
            for y in self._output_tensors(inputs, outputs, is_timed=bool(time_axes))
            if y.name not in states.values()
        ]
        return Signature(
            inputs=tuple(tensor for name, tensor in tensors.items() if name not in states),
            outputs=tuple(results),
            batching="single" if reason else "equal",
            reason=reason or "the file was made elsewhere",
            states=tuple(carried),
            output_form="array" if len(results) == 1 else "list",
        )

    def _output_tensors(self, inputs: Axes, outputs: Axes, is_timed: bool) -> Iterator[Tensor]:
        """Two runs show which axes are fixed, and which output has a step for each of the input's."""
        sizes = (size, size + 4) if (size := self._working_size(inputs, 1)) else (0, 0)
        runs = [self._run(self._feeds(inputs, 1, n)) for n in sizes if n]
        for index, name in enumerate(self.outputs):
            declared, axis = self._declared[name], outputs[name]
            shapes = [_without(run[index].shape, axis) for run in runs if run]
            if len(shapes) == 2 and len(shapes[0]) == len(shapes[1]):
                has_steps = is_timed and tuple(shape[:1] for shape in shapes) == tuple((n,) for n in sizes)
                shape = tuple(a if a == b else None for a, b in zip(*shapes, strict=True))
                yield Tensor(name, declared.dtype.name, _sizes(shape), 0 if has_steps else None)
            else:
                known = (
                    _without(declared.shape, axis)
                    if declared.shape or not shapes
                    else [None] * len(shapes[0])
                )
                yield Tensor(name, declared.dtype.name, _sizes(known))


def _with_lengths_shown(model: onnx.ModelProto) -> Any:
    """A plain session with one more output for each recurrent node: the number of steps that it ran."""
    graph = model.graph
    sizes = len(graph.node), len(graph.output)
    for node in [n for n in graph.node if onnx_graph.is_standard(n, *onnx_graph.RECURRENT_OPERATORS)]:
        shape, axis, steps = (fresh_name() for _ in range(3))
        time = onnx.numpy_helper.from_array(np.array(onnx_graph.attributes(node).get("layout", 0), np.int64))
        graph.node.append(onnx.helper.make_node("Constant", [], [axis], value=time))
        graph.node.append(onnx.helper.make_node("Shape", node.input[:1], [shape]))
        graph.node.append(onnx.helper.make_node("Gather", [shape, axis], [steps]))
        graph.output.append(onnx.helper.make_tensor_value_info(steps, onnx.TensorProto.INT64, []))
    content = model.SerializeToString()
    del graph.node[sizes[0] :], graph.output[sizes[1] :]
    return start(content, session_options(1, is_shared=False))


def _with_scales(x: np.ndarray, axis: int | None) -> np.ndarray:
    """A quiet row, a usual one and a loud one, as a clamp at the batch's maximum shows only then."""
    if axis is None or x.dtype.kind != "f":
        return x
    return x * np.array([1e-4, 1, 1e4], x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))


def _dtype(value: Any) -> np.dtype:
    kind = re.fullmatch(r"tensor\((float|double|float16|bool|u?int\d+)\)", value.type)
    if not kind:
        raise ModelError(
            f"{value.name!r} is a {value.type}, and not numbers. Run it through `serving.open_session`."
        )
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind[1].upper())))


def _without(shape: Sequence[Any], axis: int | None) -> tuple[Any, ...]:
    return tuple(size for index, size in enumerate(shape) if index != axis)


def _sizes(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _axes_that_differ(a: np.ndarray, b: np.ndarray, sizes: tuple[int, int]) -> list[int]:
    """Those that have these sizes in the two arrays. None if another axis differs."""
    pairs = list(zip(a.shape, b.shape, strict=False))
    is_sound = a.ndim == b.ndim and all(pair == sizes or pair[0] == pair[1] for pair in pairs)
    return [axis for axis, pair in enumerate(pairs) if pair == sizes] if is_sound else []


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    tolerance = max(1e-5, 10 * float(np.finfo(a.dtype).eps))
    return np.allclose(a, b, 0, tolerance * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)
