"""How layers are traced for an exported file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_gated.cells.recurrence import Tensors
from keras_gated.export import native, planar
from keras_gated.layers.rnn import RNN
from keras_gated.scan.plain import scan_plain
from keras_gated.tensors import dimensions
from keras_gated.timeline.carry import Carry, Resumed
from keras_gated.timeline.labels import Clock
from keras_gated.timeline.padded import PaddedCall, without_padding

# onnxruntime's RNN operator takes its activation one value at a time, so a Loop overtakes it
# at about this many state values a step.
RNN_OPERATOR_VALUES = 512

_MERGES: dict[str, Callable[..., tf.Tensor]] = {
    "concat": lambda a, b: tf.concat([a, b], -1),
    "sum": tf.add,
    "mul": tf.multiply,
    "ave": lambda a, b: (a + b) / 2,
}


@dataclass(frozen=True)
class Route:
    """What runs a recurrent layer in the exported file, and why."""

    layer: str
    operator: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.operator} ({self.reason})"


class ExportedCall(PaddedCall):
    """A `PaddedCall` for inference.

    Args:
        model, carry: See `PaddedCall`.
        twins: Our layers to run in place of stock ones, by the stock layer's id.
        onnx: Whether the graph is for ONNX, and so may hold its operators.
        rnn_operator: Whether the RNN operator is among those. Its tanh loses the digits of values near 0.
    """

    def __init__(
        self, model: keras.Model, carry: Carry | None, twins: dict[int, Any], onnx: bool, rnn_operator: bool
    ) -> None:
        super().__init__(model, carry)
        self.twins, self.onnx, self.rnn_operator = twins, onnx, rnn_operator
        self.routes: dict[Route, None] = {}
        self.vocabularies: dict[object, int] = {}

    def __call__(self, inputs: Any, clocks: Sequence[Clock | None], training: bool) -> Any:
        outputs = super().__call__(inputs, clocks, training)
        if self.carry is not None and not self.carry.slots:  # a model with no memory streams too
            rows = dimensions(keras.tree.flatten(inputs)[0])[:1]
            flag = self.carry.open("started", tf.zeros(rows), is_flag=True)
            flag.value = tf.maximum(flag.value, 1.0)
        return outputs

    def run_other(self, layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, keras.layers.Embedding) and tf.is_symbolic_tensor(tokens := args[0]):
            while tokens.op.type in ("Cast", "Identity"):
                tokens = tokens.op.inputs[0]
            self.vocabularies[tokens.ref()] = min(
                layer.input_dim, self.vocabularies.get(tokens.ref(), layer.input_dim)
            )
        return super().run_other(layer, call, *args, **kwargs)

    def run_recurrent(
        self,
        layer: Any,
        call: Callable[..., Any],
        sequences: tf.Tensor,
        initial_state: Any,
        mask: tf.Tensor | None,
        lengths: tf.Tensor | None,
        training: bool,
        carry: Carry | None,
    ) -> Any:
        layer = self.twins.get(id(layer), layer)
        pair = isinstance(layer, keras.layers.Bidirectional)
        parts = [layer.forward_layer, layer.backward_layer] if pair else [layer]
        if not all(isinstance(part, RNN) and type(part).call is RNN.call for part in parts):
            self.routes[Route(layer.name, "Loop", "it is a subclass with its own code")] = None
            return super().run_recurrent(
                layer, call, sequences, initial_state, mask, lengths, training, carry
            )

        x = parts[0].inward(sequences, 2)
        given = [initial_state] * len(parts)
        if pair and initial_state is not None:
            given = [initial_state[: len(initial_state) // 2], initial_state[len(initial_state) // 2 :]]
        states = [part.starting_state(x, state) for part, state in zip(parts, given, strict=True)]
        zero = [part.starts_at_zero(state) for part, state in zip(parts, given, strict=True)]
        begun = [True if is_zero else None for is_zero in zero]
        if mask is not None or (parts[0].zero_output_for_mask and not layer.return_sequences):
            mask, lengths = without_padding(mask, lengths, x), None
        forward_only = not pair and not layer.go_backwards and carry is None
        if forward_only and layer.return_sequences and not layer.return_state and native.obstacle(layer):
            lengths = None  # padding comes last, so it reaches only outputs that are trimmed
        resumed = None if carry is None else Resumed(carry, layer, states[0], zero[0])
        if resumed:
            states, zero, begun = [resumed.state], [False], [begun[0] or resumed.begun]

        runs = self._run(layer.name, parts, x, states, zero, mask, lengths)
        if resumed:
            stepped = tf.reduce_any(mask, 1) if mask is not None else None if lengths is None else lengths > 0
            resumed.keep(runs[0][1], stepped)
        if not pair:
            outputs = [tf.reverse(y, [1]) for y in runs[0][0]] if layer.go_backwards else runs[0][0]
            return layer.results(outputs, runs[0][1], mask, begun[0])

        # Keras reverses the second layer's outputs, so those of a usual pair stay in the input's order.
        flip = parts[0].go_backwards and layer.return_sequences
        results = []
        for part, (outputs, state), flag in zip(parts, runs, begun, strict=True):
            own = tf.reverse(mask, [1]) if mask is not None and part.go_backwards and outputs else mask
            output, *last = keras.tree.flatten(part.results(outputs, state, own, flag))
            results.append([tf.reverse(output, [1]) if flip else output, *last])
        (ahead, *early), (behind, *late) = results
        merged = [_MERGES[layer.merge_mode](ahead, behind)] if layer.merge_mode else [ahead, behind]
        return merged[0] if len(merged) == 1 and not early else (*merged, *early, *late)

    def _loop(self, layer: RNN, x: tf.Tensor, state: Tensors, mask: Any) -> tuple[Tensors, Tensors]:
        if self.onnx and planar.applies(layer):
            return planar.run(layer, x, state, mask)
        if self.onnx or not layer.native or x.shape[-1] > state[0].shape[-1]:
            return layer.run(x, state, mask, False)
        # TensorFlow projects the next steps' narrow inputs on another core, while this step runs.
        options = {"reverse": layer.go_backwards, "sequences": layer.return_sequences}
        return scan_plain(layer.recurrence(x, state, False), state, mask, **options, hoist=False)

    def _run(
        self,
        name: str,
        parts: Sequence[RNN],
        x: tf.Tensor,
        states: Any,
        zero: list[bool],
        mask: Any,
        lengths: Any,
    ) -> list[tuple[Tensors, Tensors]]:
        """Choose a route and run it. See `native.run`."""

        def loop() -> list[tuple[Tensors, Tensors]]:
            valid = without_padding(mask, lengths, x)
            runs = [self._loop(p, x, s, valid) for p, s in zip(parts, states, strict=True)]
            return [
                ([tf.reverse(y, [1]) for y in outputs] if part.go_backwards else list(outputs), list(state))
                for part, (outputs, state) in zip(parts, runs, strict=True)
            ]

        def operator() -> list[tuple[Tensors, Tensors]]:
            return native.run(
                parts, x, [None if z else s for z, s in zip(zero, states, strict=True)], mask, lengths
            )

        if len(parts) > 1 and not native.can_pair(*parts):
            halves = zip(parts, states, zero, strict=True)
            return [self._run(f"{name}/{p.name}", [p], x, [s], [z], mask, lengths)[0] for p, s, z in halves]
        obstacle = native.obstacle(parts[0]) if self.onnx else "a SavedModel uses TensorFlow's own operations"
        if not (obstacle or self.rnn_operator) and native.OPERATORS[type(parts[0].cell)] == "RNN":
            obstacle = "onnxruntime's RNN operator failed the check, as it does for very small states"
        if obstacle:
            self.routes[Route(name, "Loop", obstacle)] = None
            return loop()
        kind = native.OPERATORS[type(parts[0].cell)]
        reason = "native" if mask is None else "native, with the valid steps moved to the front"
        rows = RNN_OPERATOR_VALUES // parts[0].cell.units
        if kind != "RNN":
            self.routes[Route(name, kind, reason)] = None
            return operator()
        self.routes[Route(name, kind, f"{reason}; above {rows} rows a Loop, which measures faster")] = None
        return tf.cond(tf.convert_to_tensor(dimensions(x)[0]) <= rows, operator, loop)
