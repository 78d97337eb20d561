"""Annotates each operation of a model while it is traced, and lets the operation's rule change its inputs.

Working on TensorFlow's operations, it covers Keras's attention layers, `keras.ops`, lambdas and users' own
layers alike.
"""

import contextlib
from collections.abc import Iterator, Sequence
from copy import replace
from typing import Any

import tensorflow as tf

from keras_gated.analysis import delays, operations
from keras_gated.analysis.annotations import Annotation, TimeAxis, UntrackedError, is_timed
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.operation import Operation
from keras_gated.compat.op_creation import Attributes, Create, intercepting

_PLAIN = Annotation()


class AxisTracker:
    """The annotations of one trace.

    Attributes:
        carry: If given, the trace is of one chunk of longer sequences.
        place: The layer that is being called, for messages.
        combined: The time axes whose steps were combined or counted by anything but a recurrent layer.
        shortened: The time axes of windows without padding, on which a sequence must have a step.
        assigned: The annotations of the values that were given to variables.
        is_on: Whether operations are followed now. The inside of a layer that has a rule is not.
    """

    def __init__(self, carry: Carry | None) -> None:
        self.carry, self.place, self.is_on = carry, "the model", True
        self.combined: list[TimeAxis] = []
        self.shortened: list[TimeAxis] = []
        self.assigned: list[Annotation] = []
        self._annotations: dict[object, Annotation] = {}

    def __getitem__(self, tensor: Any) -> Annotation:
        return self._annotations.get(tensor.ref(), _PLAIN) if tf.is_symbolic_tensor(tensor) else _PLAIN

    def __setitem__(self, tensor: tf.Tensor, annotation: Annotation) -> None:
        self._annotations[tensor.ref()] = annotation

    def tracking(self) -> contextlib.AbstractContextManager[None]:
        return intercepting(self._create)

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        was_on, self.is_on = self.is_on, not is_paused
        try:
            yield
        finally:
            self.is_on = was_on

    def combines(self, time_axis: TimeAxis, how: str) -> str:
        """Note that a result needs other steps of a time axis than those so far. Return its `ahead`."""
        self.combined.append(time_axis)
        return "" if time_axis.is_whole else f"{self.place} {how}"

    def unsafe(self, cause: str = "") -> Annotation:
        return Annotation(unsafe=f"{self.place} may combine steps in a way that padding would change{cause}")

    def derive(self, result: tf.Tensor, annotation: Annotation, sources: Sequence[Any]) -> None:
        """Annotate a result, which also depends on whatever its sources do."""
        given = [self[source] for source in sources]
        axes = annotation.axes if any(map(is_timed, annotation.axes)) else ()
        is_summary = any(source.is_summary for source in given)
        reasons = [*(source.ahead for source in given), annotation.ahead]
        if is_summary and any(not time_axis.is_whole for _, time_axis in annotation.time_axes()):
            reasons.append(f"{self.place} applies a summary of the whole sequence to each step")
        self[result] = replace(
            annotation,
            axes=axes,
            is_summary=(is_summary or annotation.is_summary) and not axes,
            ahead=next(filter(None, reasons), ""),
            unsafe=next(filter(None, (source.unsafe for source in (*given, annotation))), ""),
        )

    def aligned(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """In a stream, delay tensors that are ahead of the others that they meet."""
        annotations = [self[x] for x in tensors]
        if self.carry is None or not any(
            c.is_delayed for annotation in annotations for _, c in annotation.time_axes()
        ):
            return list(tensors)
        pairs = delays.aligned(self.carry, tensors, annotations)
        for x, annotation in pairs:
            self[x] = annotation
        return [x for x, _ in pairs]

    def _create(
        self, kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
    ) -> tf.Operation:
        given = [self[x] for x in inputs]
        if not self.is_on or all(annotation is _PLAIN for annotation in given):
            return create(inputs)
        if kind == "IdentityN":  # of a custom gradient, as in swish; each result is one of the inputs
            made = create(inputs)
            for result, annotation in zip(made.outputs, given, strict=True):
                self[result] = annotation
            return made
        op = Operation(self, kind, list(inputs), attributes, create)
        combined = len(self.combined)
        with self.paused():
            try:
                annotation = _PLAIN if any(source.unsafe for source in given) else operations.follow(op)
            except UntrackedError:
                annotation = self.unsafe(f" (in its operation {kind})")
                if any(not time_axis.is_whole for time_axis in self.combined[combined:]):
                    annotation = replace(
                        annotation, ahead=f"{self.place} needs the whole sequence for {kind}"
                    )
        for result in op.made.outputs:
            if kind == "Shape" and not given[0].unsafe:  # it depends on no value
                self[result] = annotation
            else:
                self.derive(result, annotation, inputs)
        if kind.startswith("Assign"):
            self.assigned += given
        return op.made
