"""Runs a fast back end in TensorFlow, with gradients, and keeps it out of every graph.

A graph calls a function of the plain loop that is marked as one implementation of an interface. This process
alone knows another implementation, the fast one, and TensorFlow's optimizer swaps it in when the graph runs
on its device. So whatever saves, converts or compiles the graph sees ordinary operations only. The forward
and the backward pass are swapped apart, and each is right whichever version the other was.
"""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.compat import private, private_tf
from keras_gated.loop import plain
from keras_gated.loop.interface import Loop, Result, Run
from keras_gated.loop.tensorflow import backpropagation

Pass = Callable[..., list[Tensor]]


class Passes:
    """A loop's two passes on flat tensors, both by the loop itself. The kernel has its own.

    Args:
        form: A run like those to come. Its tensors are not used.
        loop: The loop.
    """

    saves_activations = False
    """Whether `forward` can return all that `backward` needs. If not, `backward` repeats it."""

    def __init__(self, form: Run, loop: Loop) -> None:
        self.form, self._loop = form, loop
        self.size = len(form.operands())

    def start(self, name: str) -> Any:
        """Start to compile the pass "forward" or "backward", if it needs that."""

    def failure(self, name: str) -> str:
        """Wait until a pass is compiled, and say why it cannot run. Empty if it can."""
        return ""

    def forward(self, save: Tensor, mask: Tensor, *operands: Tensor) -> list[Tensor]:
        """The outputs (of no steps unless asked for), the states, and with `save`, what `backward` needs."""
        # The size of what is saved must not be known, or TensorFlow would take it for the fast version's too.
        nothing = tf.raw_ops.PlaceholderWithDefault(input=tf.zeros([0]), shape=[None])
        return [*self._results(mask, operands), nothing]

    def backward(self, to_inputs: Tensor, mask: Tensor, *arguments: Tensor) -> list[Tensor]:
        """From the operands, the results' gradients and what was saved, to the gradients of `Run.learned`."""
        operands, (d_outputs, *d_state, _) = arguments[: self.size], arguments[self.size :]
        if self._loop is plain.loop and not (tf.executing_eagerly() or self.form.unroll):
            return backpropagation.through_time(self.form.with_operands(mask, operands), d_outputs, d_state)
        return self.taped(mask, operands)[1](to_inputs, mask, *arguments)

    def taped(self, mask: Tensor, operands: Tensors) -> tuple[list[Tensor], Pass]:
        """The results of `forward`, and a `backward` for these operands, whose first call repeats nothing."""
        operands = [tf.identity(x) for x in operands]  # the same tensor may be given twice
        sources = [operands[index] for index in self.form.learned()]
        with private_tf.inner_tape(sources) as tape:
            results, unused = self._results(mask, operands), [tape]

        def backward(*given: Tensor) -> list[Tensor]:
            if not unused:
                return self.backward(*given)
            first = 0 if self.form.sequences else 1
            d_results = list(given[2 + self.size + first : -1])
            found = unused.pop().gradient(results[first:], sources, d_results, unconnected_gradients="zero")
            return list(map(tf.convert_to_tensor, found))

        return [*results, tf.zeros([0])], backward

    def _results(self, mask: Tensor, operands: Tensors) -> list[Tensor]:
        outputs, state = self._loop(self.form.with_operands(mask, operands))
        return [state[0][:, None][:, :0] if outputs is None else outputs, *state]


@dataclass
class _Interface:
    """The implementations of one pass: a plain function for any shapes, and the fast one once it is known."""

    attributes: dict[str, str]
    plain: Callable[[tuple[tf.TensorSpec, ...]], Any]
    fast: Any = None


class Accelerated:
    """A `Loop` for runs of one form, on passes that are fast on one type of device.

    With no device, nothing is swapped. A tape that meets the graph later still needs no intermediates.
    """

    def __init__(self, fast: Passes, device: str | None) -> None:
        self.fast, self._plain, self._device = fast, Passes(fast.form, plain.loop), device
        self._interfaces: dict[Any, _Interface] = {}

    def __call__(self, run: Run) -> Result:
        with private.AutocastScope(None):
            operands = [_in_type(tf.convert_to_tensor(x), run.state[0].dtype) for x in run.operands()]
        count, shapes = len(run.recurrence.inputs), [s.shape for s in run.state]
        save, to_inputs = private_tf.is_watched(operands), private_tf.is_watched(operands[:count])
        arguments = [tf.constant(save), tf.constant(False) if run.mask is None else run.mask, *operands]
        with private_tf.unrecorded():
            if save and not self.fast.saves_activations:  # swapped, it would take three passes to train
                results, taped = self.fast.taped(arguments[1], operands)
                results = tf.identity_n([*results, *arguments])[: len(results)]
            else:
                results, taped = self._pass("forward", *arguments), None
        outputs, *state, saved = results
        private_tf.record_on_tapes(
            results[:-1], arguments, lambda *d: self._gradient(taped, arguments, saved, d, to_inputs)
        )

        def later(op: tf.Operation, *d: Tensor) -> list[Tensor | None]:
            """For a tape that meets the finished graph."""
            skipped, last = len(op.inputs) - len(arguments), len(state) + 1
            return [None] * skipped + self._gradient(
                None, op.inputs[skipped:], op.outputs[last], d[:last], to_inputs=True
            )

        if not tf.executing_eagerly():
            private_tf.set_gradient(outputs.op, later)
            outputs.set_shape(operands[0].shape[:2] + shapes[0][1:] if run.sequences else None)
            for result, shape in zip(state, shapes, strict=True):
                result.set_shape(shape)
        return Result(outputs if run.sequences else None, state)

    def _gradient(
        self, taped: Pass | None, arguments: Tensors, saved: Tensor, d_results: Tensors, to_inputs: bool
    ) -> list[Tensor | None]:
        """The gradients of the forward pass's arguments, by the `backward` of `Passes.taped` if given."""
        form = self.fast.form
        given = [tf.constant(to_inputs), *arguments[1:], *map(tf.convert_to_tensor, d_results), saved]
        with private_tf.unrecorded():
            found = taped(*given) if taped else self._pass("backward", *given)
        private_tf.record_on_tapes(found, given, lambda *d: self._second(given, d, to_inputs))
        if not tf.executing_eagerly() and not taped:
            private_tf.set_gradient(found[0].op, lambda op, *d: self._second(op.inputs, d, to_inputs))
        count = len(form.recurrence.inputs)
        unwanted = range(count if to_inputs else 0, count + len(form.state) if form.from_zero else count)
        by_index = {i: d for i, d in zip(form.learned(), found, strict=True) if i not in unwanted}
        return [None, None, *(by_index.get(index) for index in range(self.fast.size))]

    def _pass(self, name: str, *arguments: Tensor) -> list[Tensor]:
        if tf.executing_eagerly():
            return getattr(self._plain if self.fast.failure(name) else self.fast, name)(*arguments)
        return self._swapped(name, *arguments)

    def _swapped(self, name: str, *arguments: Tensor) -> list[Tensor]:
        """Call the plain version of a pass, and make the fast one known."""
        free = self._of_any_batch(arguments)
        if (name, free) not in self._interfaces:
            attributes = {"api_implements": f"keras_gated_{name}_{uuid.uuid4().hex}"}
            ordinary = functools.partial(_traced, getattr(self._plain, name), attributes=attributes)
            self._interfaces[name, free] = _Interface(attributes, functools.lru_cache(4)(ordinary))
        interface = self._interfaces[name, free]
        self.fast.start(name)  # LLVM works while the plain version is traced
        # Converters need the sizes that are known. They meet no backward pass, which is slow to trace.
        exact = tuple(tf.TensorSpec(x.shape, x.dtype) for x in arguments)
        results = interface.plain(exact if name == "forward" else free)(*arguments)
        if self._device and interface.fast is None and not self.fast.failure(name):
            attributes = interface.attributes | {"api_preferred_device": self._device}
            interface.fast = _traced(getattr(self.fast, name), free, attributes)
            with tf.init_scope():
                interface.fast.add_to_graph()  # outside any graph, this tells the process alone
        if name == "backward":
            for result, index in zip(results, self.fast.form.learned(), strict=True):
                result.set_shape(arguments[2 + index].shape)
        return results

    def _of_any_batch(self, arguments: Tensors) -> tuple[tf.TensorSpec, ...]:
        """The shapes of a pass's arguments, with any number of rows and steps."""
        form, size = self.fast.form, self.fast.size
        count, states, constants = (
            len(form.recurrence.inputs),
            len(form.state),
            len(form.recurrence.constants),
        )
        steps, shapes = arguments[2].shape[1] if form.unroll else None, [x.shape for x in arguments[2:]]
        shapes[:count] = [[None, steps, *shape[2:]] for shape in shapes[:count]]
        for index in (*range(count, count + states), *range(size - constants, size)):
            shapes[index] = [None, *shapes[index][1:]]
        if shapes[size:]:
            shapes[size:] = [[None, None, *shapes[count][1:]], *shapes[count : count + states], [None]]
        shapes = [[], [] if form.mask is None else [None, steps], *shapes]
        return tuple(tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, arguments, strict=True))

    def _second(self, arguments: Tensors, d_gradients: Tensors, to_inputs: bool) -> list[Tensor | None]:
        """Differentiate the backward pass, on the plain loop."""
        flag, mask, *floats, saved = arguments
        floats = [tf.identity(x) for x in floats]
        with private_tf.inner_tape(floats) as tape:
            gradients = self._plain.taped(mask, floats[: self._plain.size])[1](flag, mask, *floats, saved)
        first = (
            0
            if to_inputs
            else sum(input_map is not None for input_map in self.fast.form.recurrence.input_maps)
        )
        return [None, None, *tape.gradient(gradients[first:], floats, list(d_gradients[first:])), None]


def _in_type(x: Tensor, dtype: tf.DType) -> Tensor:
    return x if x.dtype == dtype else tf.cast(x, dtype)


def _traced(function: Pass, specs: Sequence[tf.TensorSpec], attributes: dict[str, str]) -> Any:
    def loop(*arguments: Tensor) -> list[Tensor]:
        return function(*arguments)

    with tf.init_scope():
        return tf.function(
            loop, specs, autograph=False, experimental_attributes=attributes
        ).get_concrete_function()
