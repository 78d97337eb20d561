"""Stores the step of each `Loop` beside it, so that `serving` can run the compiled kernel in its place.

While a loop is traced, each tensor that it takes or gives passes through a mark, which the converter cannot
see through. The marks then become copies with known names.
"""

from collections.abc import Callable
from copy import replace

import onnx
import tensorflow as tf

from gated_kernel.graph import derivative, serialization
from gated_kernel.graph.step import StepGraph
from keras_gated.common.onnx_ops import onnx_op
from keras_gated.loop.interface import Result, Run
from keras_gated.loop.tensorflow import recording, tracing
from keras_gated.loop.tensorflow.operands import arranged, options_of
from keras_gated.loop.tensorflow.translations import UnsupportedError
from serving.runtime import onnx_graph
from serving.runtime.kernel.stored_steps import StoredStep

_MARK = "KerasGatedMark"


class StepStore:
    """The steps of the loops in all traces of one export."""

    def __init__(self) -> None:
        self._steps: list[StoredStep] = []

    def run(self, layer: str, run: Run, loop: Callable[[Run], Result], is_replayed: bool) -> Result:
        """Trace a loop between marks, or raise UnsupportedError if the kernel cannot take its step.

        With `is_replayed` the loop gets the recording, which reads its weights through their marks.
        """
        recurrence = run.recurrence
        if recurrence.cell is None or recurrence.has_effects or run.state[0].dtype != tf.float32:
            raise UnsupportedError("the kernel takes the plain equations of a `kg.Cell`, in float32")
        recorded = recording.record(recurrence, run.state)
        step = _without_unread_weights(tracing.translate(recurrence, recorded))
        try:
            serialization.from_plain(serialization.to_plain(step))
        except ValueError as error:
            raise UnsupportedError(f"its step is past the limits of a stored one: {error}") from None
        if is_replayed:
            run = replace(run, recurrence=recorded.applied_to(recurrence))
        prefix, given = f"step{len(self._steps)}_", run.operands()
        # A loop may read only the first of two operands that are one tensor.
        places = [id(x) for x in given]
        names = [f"{prefix}{places.index(id(x))}" for x in given]
        inputs, parameters = arranged(run, names)
        copies = {
            name: marked(tf.cast(x, tf.float32), name, is_constant=name in parameters)
            for name, x in dict(zip(names, given, strict=True)).items()
            if name in inputs + parameters
        }
        operands = [copies.get(name, x) for name, x in zip(names, given, strict=True)]
        mask = None if run.mask is None else marked(run.mask, f"{prefix}mask")
        sequence, state = loop(run.with_operands(mask, operands))
        outputs = [f"{prefix}out{index}" for index in range(1 + len(state))]
        inputs = inputs if mask is None else [f"{prefix}mask", *inputs]
        self._steps.append(StoredStep(layer, step, options_of(run), inputs, parameters, outputs))
        sequence = None if sequence is None else marked(sequence, outputs[0])
        return Result(sequence, list(map(marked, state, outputs[1:], strict=True)))

    def labels(self) -> set[str]:
        return {name for s in self._steps for name in (*s.inputs, *s.parameters, *s.outputs)}

    def parameters(self) -> set[str]:
        return {name for stored in self._steps for name in stored.parameters}

    def found_in(self, graph: onnx.GraphProto) -> list[StoredStep]:
        """The steps of a finished graph's loops."""
        made, found = {name for node in onnx_graph.all_nodes(graph) for name in node.output}, []
        for stored in self._steps:
            outputs, parameters = (
                [n if n in made else "" for n in part] for part in (stored.outputs, stored.parameters)
            )
            is_whole = all(
                n or s == (1,) for n, s in zip(parameters, stored.step.parameter_shapes, strict=True)
            )
            if any(outputs) and is_whole and made.issuperset(stored.inputs):
                found.append(stored._replace(parameters=parameters, outputs=outputs))
        return found


def resolve_marks(graph: onnx.GraphProto) -> None:
    """Have the value of each mark of a converted graph pass through a copy that has its label for a name."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        for inner in onnx_graph.subgraphs(node):
            resolve_marks(inner)
        if node.op_type == _MARK:
            label, source = onnx_graph.attributes(node)["label"].decode(), node.input[0]
            node.CopyFrom(onnx.helper.make_node("Identity", [label], node.output))
            graph.node.insert(index, onnx.helper.make_node("Identity", [source], [label]))


def marked(x: tf.Tensor, label: str, is_constant: bool = False) -> tf.Tensor:
    """A copy that has this name in the converted graph."""
    return onnx_op(_MARK, [x], [tf.TensorSpec(x.shape, x.dtype)], is_constant=is_constant, label=label)[0]


def _without_unread_weights(step: StepGraph) -> StepGraph:
    """The graph will not hold those, so each is left as one value."""
    read = {place.number for place in derivative.weights_read(step)} | {linear.weight for linear in step.maps}
    return replace(step, weights=[s if n in read else (1,) for n, s in enumerate(step.weights)])
