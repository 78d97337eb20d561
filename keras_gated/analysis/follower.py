"""Labels each operation of a model while it is traced, and lets the operation's rule change its inputs.

Working on TensorFlow's operations, it covers Keras's attention layers, `keras.ops`, lambdas and users' own
layers alike.
"""

import contextlib
from collections.abc import Iterator, Sequence
from copy import replace
from typing import Any

import tensorflow as tf

from keras_gated.analysis import delays, operations
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.labels import Clock, Label, UnfollowedError, is_timed
from keras_gated.analysis.operation import Operation
from keras_gated.compat.op_creation import Attributes, Create, intercepting

_PLAIN = Label()


class Follower:
    """The labels of one trace.

    Attributes:
        carry: If given, the trace is of one chunk of longer sequences.
        place: The layer that is being called, for messages.
        combined: The clocks whose steps were combined or counted by anything but a recurrent layer.
        shortened: The clocks of windows without padding, on which a sequence must have a step.
        assigned: The labels of the values that were given to variables.
        is_on: Whether operations are followed now. The inside of a layer that has a rule is not.
    """

    def __init__(self, carry: Carry | None) -> None:
        self.carry, self.place, self.is_on = carry, "the model", True
        self.combined: list[Clock] = []
        self.shortened: list[Clock] = []
        self.assigned: list[Label] = []
        self._labels: dict[object, Label] = {}

    def __getitem__(self, tensor: Any) -> Label:
        return self._labels.get(tensor.ref(), _PLAIN) if tf.is_symbolic_tensor(tensor) else _PLAIN

    def __setitem__(self, tensor: tf.Tensor, label: Label) -> None:
        self._labels[tensor.ref()] = label

    def following(self) -> contextlib.AbstractContextManager[None]:
        return intercepting(self._create)

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        was_on, self.is_on = self.is_on, not is_paused
        try:
            yield
        finally:
            self.is_on = was_on

    def combines(self, clock: Clock, how: str) -> str:
        """Note that a result needs other steps of a clock than those so far. Return its label's `ahead`."""
        self.combined.append(clock)
        return "" if clock.is_whole else f"{self.place} {how}"

    def unsafe(self, cause: str = "") -> Label:
        return Label(unsafe=f"{self.place} may combine steps in a way that padding would change{cause}")

    def derive(self, result: tf.Tensor, label: Label, sources: Sequence[Any]) -> None:
        """Label a result, which also depends on whatever its sources do."""
        given = [self[source] for source in sources]
        axes = label.axes if any(map(is_timed, label.axes)) else ()
        is_summary = any(own.is_summary for own in given)
        reasons = [*(own.ahead for own in given), label.ahead]
        if is_summary and any(not clock.is_whole for _, clock in label.clocks()):
            reasons.append(f"{self.place} applies a summary of the whole sequence to each step")
        self[result] = replace(
            label,
            axes=axes,
            is_summary=(is_summary or label.is_summary) and not axes,
            ahead=next(filter(None, reasons), ""),
            unsafe=next(filter(None, (own.unsafe for own in (*given, label))), ""),
        )

    def aligned(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """In a stream, hold back the steps of tensors that are ahead of the others that they meet."""
        labels = [self[x] for x in tensors]
        if self.carry is None or not any(c.is_delayed for label in labels for _, c in label.clocks()):
            return list(tensors)
        pairs = delays.aligned(self.carry, tensors, labels)
        for x, label in pairs:
            self[x] = label
        return [x for x, _ in pairs]

    def _create(
        self, kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
    ) -> tf.Operation:
        given = [self[x] for x in inputs]
        if not self.is_on or all(label is _PLAIN for label in given):
            return create(inputs)
        if kind == "IdentityN":  # of a custom gradient, as in swish; each result is one of the inputs
            made = create(inputs)
            for result, label in zip(made.outputs, given, strict=True):
                self[result] = label
            return made
        op = Operation(self, kind, list(inputs), attributes, create)
        combined = len(self.combined)
        with self.paused():
            try:
                label = _PLAIN if any(own.unsafe for own in given) else operations.follow(op)
            except UnfollowedError:
                label = self.unsafe(f" (in its operation {kind})")
                if any(not clock.is_whole for clock in self.combined[combined:]):
                    label = replace(label, ahead=f"{self.place} needs the whole sequence for {kind}")
        for result in op.made.outputs:
            if kind == "Shape" and not given[0].unsafe:  # it depends on no value
                self[result] = label
            else:
                self.derive(result, label, inputs)
        if kind.startswith("Assign"):
            self.assigned += given
        return op.made
