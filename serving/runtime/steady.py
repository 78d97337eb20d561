"""Specializes a model's graph for a push that keeps coming, such as the next frame of live audio.

A stream with look-ahead computes, at every push, which steps to read and to keep. For a small chunk
that takes several times as long as the model. It depends only on the chunk's shape and on the stream's
integer counters, and those soon repeat. So for each combination that is common, a session is made in which it
is all constants.
"""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx

from serving.runtime import onnx_graph, packing
from serving.runtime.model import Model
from serving.runtime.packing import PackedState
from serving.runtime.records import Arrays

COMMON_PUSHES = 32  # about a tenth of what making a session takes
MAX_SESSIONS, MAX_COUNTED, MAX_VALUES = 8, 1024, 2**13
# The shapes of their results depend on the values of their inputs, from this one on.
_SHAPED_BY = {
    **dict.fromkeys(("Range", "ConstantOfShape", "NonZero", "Unique", "Compress", "NonMaxSuppression"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Pad", "Tile", "Resize", "TopK", "OneHot", "Split"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"), 1),
    "ReduceProd": 1,
}
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")


class _UnsteadyError(Exception):
    """What the graph does with shapes depends on the data."""


class SteadyPushes:
    """Runs the common pushes of one stream at a time. Safe to call from several threads."""

    def __init__(self, model: Model) -> None:
        self._model, self._lock = model, threading.Lock()
        self._counters = [
            index for index, state in enumerate(model.signature.states) if state.dtype == "int32"
        ]
        self._counts, self._known = Counter[Hashable](), dict[Hashable, _Specialized | None]()

    def run(self, arrays: Arrays, state: PackedState) -> tuple[Arrays, PackedState] | None:
        """The outputs and the next state of a push that is not the last. None if it is not a common one."""
        states = packing.unpack([state])
        key = state[0], *[x.shape for x in arrays], *[states[index].tobytes() for index in self._counters]
        special = self._known.get(key) or self._count(key, arrays, states)
        return special(arrays, states) if special else None

    def _count(self, key: Hashable, arrays: Arrays, states: Arrays) -> _Specialized | None:
        if len(self._known) >= MAX_SESSIONS or not all(0 < x.size <= MAX_VALUES for x in arrays):
            return None
        with self._lock:
            if len(self._counts) > MAX_COUNTED:
                self._counts.clear()
            self._counts[key] += 1
            if self._counts[key] == COMMON_PUSHES:
                try:
                    self._known[key] = _Specialized(self._model, arrays, states, self._counters)
                except _UnsteadyError:
                    self._known[key] = None
            return self._known.get(key)


class _Specialized:
    def __init__(self, model: Model, arrays: Arrays, states: Arrays, counters: Sequence[int]) -> None:
        signature = model.signature
        self._inputs = [feed.name for feed in signature.feeds]
        self._states = [(i, state.name) for i, state in enumerate(signature.states) if i not in counters]
        fixed = {signature.states[index].name: states[index] for index in counters}
        fixed[signature.flush or ""] = np.zeros(1, np.int32)
        given, variable = self._feeds(arrays, states), set[str]()
        probe = model.part(signature, partial(_expose, given, variable)).narrow
        names = [output.name for output in probe.get_outputs()]
        values = dict(zip(names, probe.run(names, given | fixed), strict=True)) | given | fixed
        if variable & {
            *(signature.states[index].output for index in counters),
            *(t.counts for t in signature.outputs),
        }:
            raise _UnsteadyError
        self._after = [values[state.output] for state in signature.states]
        self._fetched = [t.name for t in signature.outputs] + [
            signature.states[i].output for i, _ in self._states
        ]
        self._session = model.part(
            signature, partial(_specialize, given, variable, values, self._fetched)
        ).narrow

    def __call__(self, arrays: Arrays, states: Arrays) -> tuple[Arrays, PackedState]:
        results, after = self._session.run(self._fetched, self._feeds(arrays, states)), self._after.copy()
        for index, _ in reversed(self._states):
            after[index] = results.pop()
        return [block[0, ...] for block in results], packing.pack(after)[0]

    def _feeds(self, arrays: Arrays, states: Arrays) -> dict[str, np.ndarray]:
        feeds = {name: states[index] for index, name in self._states}
        for name, array in zip(self._inputs, arrays, strict=True):
            feeds[name] = array[None]
        return feeds


def _expose(given: Mapping[str, np.ndarray], variable: set[str], graph: onnx.GraphProto) -> None:
    """Make every value an output, and note in `variable` those that depend on the values of `given`."""
    variable.update(given)
    for node in graph.node:
        shaping = node.input[_SHAPED_BY.get(node.op_type, len(node.input)) :]
        if any(onnx_graph.subgraphs(node)) or variable.intersection(shaping):
            raise _UnsteadyError
        if node.op_type.startswith("Random") or (
            node.op_type != "Shape" and variable.intersection(node.input)
        ):
            variable.update(filter(None, node.output))
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output if name)


def _specialize(
    given: Mapping[str, np.ndarray],
    variable: set[str],
    values: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    graph: onnx.GraphProto,
) -> None:
    """Put constants in place of all that is not `variable`."""
    values = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer} | dict(values)
    nodes = [node for node in graph.node if variable.intersection(node.output)]
    sources: dict[str, str] = {}
    for node in nodes:
        _simplify(node, variable, values, sources)
    read = {*outputs, *(name for node in nodes for name in node.input)} - variable - {""}
    constants = [onnx.numpy_helper.from_array(values[name], name) for name in sorted(read)]

    def declared(name: str) -> onnx.ValueInfoProto:
        kind = onnx.helper.np_dtype_to_tensor_dtype(values[name].dtype)
        return onnx.helper.make_tensor_value_info(name, kind, values[name].shape)

    ends = list(map(declared, given)), list(map(declared, outputs))
    inner = [declared(name) for name in sorted(variable - {*given, *outputs})]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, *ends, constants, value_info=inner))
    onnx_graph.sort_and_prune(graph)


def _simplify(
    node: onnx.NodeProto, variable: set[str], values: dict[str, np.ndarray], sources: dict[str, str]
) -> None:
    """Spare a node that only reshapes, or that gathers a run. `sources` has what each result reshapes."""
    kind, result, inputs = node.op_type, node.output[0], list(node.input)

    def become(kind: str, source: str, *numbers: Sequence[int]) -> None:
        constants = {f"{result}:{index}": np.array(each, np.int64) for index, each in enumerate(numbers)}
        values.update(constants)
        node.CopyFrom(onnx.helper.make_node(kind, [source, *constants], [result]))

    source = inputs[0] if kind in _RESHAPES or (kind == "Concat" and len(inputs) == 1) else ""
    if kind == "Where" and inputs[0] not in variable and np.unique(values[inputs[0]]).size == 1:
        source = inputs[1 if values[inputs[0]].all() else 2]
    elif kind == "Gather" and inputs[1] not in variable and values[result].size:
        places, data = values[inputs[1]].ravel(), values[inputs[0]]
        if places[0] >= 0 and (np.diff(places) == 1).all():
            source, row = inputs[0], sources.get(inputs[0], "")
            if (
                data.ndim == 1
                and row
                and values[row].shape == (1, data.size)
                and values[result].shape == (1, places.size)
            ):
                return become("Slice", row, [places[0]], [places[-1] + 1], [1])
    if source and 0 < values[source].size == values[result].size:
        sources[result] = source = sources.get(source, source)
        shapes = [] if values[source].shape == values[result].shape else [values[result].shape]
        become("Reshape" if shapes else "Identity", source, *shapes)
