"""The two loops that XLA compiles: forward and in reverse over one chunk of steps.

XLA compiles anew for every shape. So buffers have the chunk's fixed length, and the number of steps
to take is a run-time value: one compilation serves sequences of every length.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_gated import private
from keras_gated.cells.recurrence import Tensors
from keras_gated.scan import nests
from keras_gated.scan.program import Program
from keras_gated.tensors import dimensions


class Fixed(NamedTuple):
    """The step's arguments that do not change with time. For `from_zero`, see `Operands`."""

    kernels: Tensors
    biases: Sequence[tf.Tensor | None]
    weights: Tensors
    constants: Tensors
    from_zero: tf.Tensor | None

    def at_zero(self, t: tf.Tensor) -> tf.Tensor | None:
        """Whether step `t` starts from a state of zeros."""
        return None if self.from_zero is None else self.from_zero & (t == 0)


class Loops:
    """Compiled loops for one program. Sequences are time-major here, but for the outputs' gradients.

    Attributes:
        emitted: The distinct gradients that the reverse loop stores for each step.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        gradients = [program.canonical(g) for g in (*program.d_inputs, *program.d_applied) if g is not None]
        self.emitted = list({g.name: g for g in gradients}.values())
        self.forward = tf.function(self._forward, jit_compile=True, autograph=False)
        self.backward = tf.function(self._backward, jit_compile=True, autograph=False)

    def _bind(self, fixed: Fixed, mask: tf.Tensor | None, t: tf.Tensor) -> dict[str, tf.Tensor]:
        program = self.program
        names = [[m.kernel for m in program.maps], [m.bias for m in program.maps]]
        names += [program.weights, program.constants, [program.mask]]
        values = [*fixed[:4], [None if mask is None else _read(mask, t)]]
        pairs = zip(tf.nest.flatten(names), tf.nest.flatten(values), strict=True)
        return {name.name: value for name, value in pairs if name is not None}

    def _forward(
        self,
        inputs: Tensors,
        mask: Any,
        biases: Sequence[tf.Tensor | None],
        state: Tensors,
        fixed: Fixed,
        steps: tf.Tensor,
        emit: bool,
        save: bool,
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Return the state, the outputs (a list of one, if `emit`) and the saved values (if `save`)."""
        program = self.program
        stored = program.new_state[: int(emit)] + (program.saved if save else [])

        def step(t: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
            given = self._bind(fixed, mask, t) | _named(program.state, state)
            given |= _named(
                program.inputs, [nests.add(_read(x, t), b) for x, b in zip(inputs, biases, strict=True)]
            )
            values = program.replay([*program.new_state, *stored], given, fixed.at_zero(t))
            return values[: len(state)], values[len(state) :]

        state, buffers = _loop(step, state, steps, dimensions(inputs[0])[0], reverse=False)
        return state, buffers[: int(emit)], buffers[int(emit) :]

    def _backward(
        self,
        saved: Tensors,
        mask: Any,
        d_outputs: Tensors,
        d_state: Tensors,
        fixed: Fixed,
        flipped: Tensors,
        steps: tf.Tensor,
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Return the gradients of the state and of the weights, and those in `emitted` for each step."""
        program = self.program
        # Values that were not saved are needed for their shapes at most, and XLA drops the rest.
        rows = dimensions(d_state[0])[:-1]
        blanks = {x.name: tf.zeros([*rows, x.shape[-1]], x.dtype) for x in (*program.inputs, *program.state)}
        gradients = [*program.d_state, *program.d_weights]

        def step(t: tf.Tensor, carry: Tensors) -> tuple[Tensors, Tensors]:
            d_new, totals = list(carry[: len(d_state)]), carry[len(d_state) :]
            for d_output in d_outputs:
                d_new[0] += _read(d_output, t, axis=1)
            given = blanks | self._bind(fixed, mask, t) | _named(program.d_new_state, d_new)
            given |= _named(program.flipped, flipped)
            given |= _named(program.saved, [_read(x, t) for x in saved])
            wanted = [g for g in gradients if g is not None] + self.emitted
            values = program.replay(wanted, given, fixed.at_zero(t))
            parts = [
                tf.zeros_like(c) if g is None else values.pop(0)
                for g, c in zip(gradients, carry, strict=True)
            ]
            sums = [a + b for a, b in zip(totals, parts[len(d_state) :], strict=True)]
            return parts[: len(d_state)] + sums, values

        carry: Tensors = [*d_state, *map(tf.zeros_like, fixed.weights)]
        carry, buffers = _loop(step, carry, steps, dimensions(saved[0])[0], reverse=True)
        return carry[: len(d_state)], carry[len(d_state) :], buffers


@functools.lru_cache(maxsize=128)
def loops_for(program: Program) -> Loops:
    """The compiled loops, shared by all equal programs."""
    return Loops(program)


def _named(originals: Tensors, values: Tensors) -> dict[str, tf.Tensor]:
    return {original.name: value for original, value in zip(originals, values, strict=True)}


def _loop(step: Any, carry: Tensors, steps: tf.Tensor, length: Any, reverse: bool) -> tuple[Tensors, Tensors]:
    """Run `step(t, carry) -> (carry, values)`, and store the values in buffers of `length` steps."""
    _, samples = step(tf.constant(0), carry)  # for the shapes alone
    # Equal buffers would be made once and then copied, which is slower than filling each.
    # But gradients must be zero at steps that are not taken.
    buffers = [
        tf.fill([length, *dimensions(s)], tf.cast(0 if reverse else i, s.dtype))
        for i, s in enumerate(samples)
    ]

    def body(index: tf.Tensor, carry: Tensors, buffers: Tensors) -> Any:
        t = steps - 1 - index if reverse else index
        new, values = step(t, carry)
        for after, before in zip(new, carry, strict=True):
            after.set_shape(before.shape)
        return index + 1, list(new), [_write(b, t, v) for b, v in zip(buffers, values, strict=True)]

    return tf.while_loop(lambda index, *_: index < steps, body, (tf.constant(0), list(carry), buffers))[1:]


def _read(buffer: tf.Tensor, t: tf.Tensor, axis: int = 0) -> tf.Tensor:
    start, size = [0] * buffer.shape.rank, dimensions(buffer)
    start[axis], size[axis] = t, 1
    return tf.reshape(private.dynamic_slice(buffer, start, size), size[:axis] + size[axis + 1 :])


def _write(buffer: tf.Tensor, t: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return private.dynamic_update_slice(buffer, tf.expand_dims(value, 0), [t] + [0] * value.shape.rank)
