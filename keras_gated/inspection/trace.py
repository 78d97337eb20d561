"""`trace` and `gradient_flow`: what a model's recurrent layers compute, step by step."""

import functools
from collections.abc import Callable
from copy import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis.stand_ins import standing_in
from keras_gated.common.tensors import Tensors
from keras_gated.common.types import Example, Nested
from keras_gated.compat import private
from keras_gated.layers.rnn import RNN
from keras_gated.loop import masks
from keras_gated.loop.interface import Result, Run


def trace(model: keras.Layer, x: Example) -> dict[str, dict[str, np.ndarray]]:
    """Run a model on a batch, and return every gate and state at every step: `result[layer][name]`.

    Arrays are (batch, steps, ...), in the input's order, also for a layer that runs backwards. At a
    masked step, states hold their value and gates are NaN. The two halves of a `Bidirectional` appear
    under their own names, and further calls of a shared layer as "name:1" and so on. A stateful model
    starts from its current state and keeps it.
    """
    steps, _ = _unrolled(model, x, lambda state: None)
    traced = {}
    for name, (layer, values, _) in steps.items():
        stacked = {key: layer.outward(tf.stack([step[key] for step in values], 1), 2) for key in values[0]}
        traced[name] = {key: (v[:, ::-1] if layer.go_backwards else v).numpy() for key, v in stacked.items()}
    return traced


def gradient_flow(
    model: keras.Layer, x: Example, loss: Callable[[Nested[tf.Tensor]], tf.Tensor] | None = None
) -> dict[str, np.ndarray]:
    """For each layer, the norm of a loss's gradient at the state, by distance from the layer's last step.

    Args:
        model, x: As in `trace`. The norms are averaged over the batch.
        loss: A scalar function of the model's outputs. The default sums the first output, at its last
            step if it is a sequence.
    """
    with tf.GradientTape() as tape:
        steps, outputs = _unrolled(model, x, tape.watch)
        first = keras.tree.flatten(outputs)[0]
        value = (
            loss(outputs) if loss else tf.reduce_sum(first[:, -1] if _is_sequence(first, steps) else first)
        )
    flows = tape.gradient(value, {name: run[2] for name, run in steps.items()}, unconnected_gradients="zero")

    def norm(parts: Tensors) -> float:
        rows = np.concatenate([np.reshape(part, (len(part), -1)) for part in parts], axis=1)
        return float(np.linalg.norm(rows.astype(np.float64), axis=1).mean())

    return {name: np.array([norm(parts) for parts in reversed(flow)]) for name, flow in flows.items()}


def _is_sequence(output: tf.Tensor, steps: dict[str, Any]) -> bool:
    layer, values, _ = list(steps.values())[-1]
    return bool(layer.return_sequences and output.shape.rank > 2 and output.shape[1] == len(values))


def _unrolled(model: keras.Layer, x: Any, watch: Callable[[Tensors], None]) -> tuple[dict[str, Any], Any]:
    """Call a model with its recurrent layers run a step at a time, keeping each step's values and state."""
    runs: dict[str, Any] = {}

    def loop(layer: RNN, run: Run) -> Result:
        recurrence, state, mask = run.recurrence, run.state, run.mask
        repeats = sum(other is layer or name == layer.name for name, (other, *_) in runs.items())
        _, values, states = runs[f"{layer.name}:{repeats}" if repeats else layer.name] = layer, [], []
        if mask is not None:
            recurrence = replace(recurrence, inputs=[masks.where(mask, x) for x in recurrence.inputs])
        order = -1 if run.reverse else 1
        for t in range(recurrence.inputs[0].shape[1])[::order]:
            new, named = recurrence.advance(recurrence.project(t), state)
            keep = None if mask is None else mask[:, t]
            state = masks.hold(keep, new, state)
            held = {id(tensor): kept for tensor, kept in zip(new, state, strict=True)}
            blank = tf.constant(np.nan, state[0].dtype)
            values.append(
                {
                    k: held.get(id(v), v if keep is None else masks.where(keep, v, blank))
                    for k, v in named.items()
                }
            )
            # Copies, so that a state's gradient comes from later steps and not from this one.
            state = [tf.identity(s) for s in state]
            watch(state)
            states.append(state)
        return run.result(tf.stack([s[0] for s in states[::order]], 1), state)

    layers = [layer for layer in private.all_layers(model) if isinstance(layer, RNN)]
    if not layers:
        raise ValueError(
            f"'{model.name}' has no keras_gated layer. For a stock model, use `kg.convert(model)`."
        )
    inputs = keras.tree.map_structure(tf.convert_to_tensor, x)
    if not model.built:
        model(inputs)

    def stepwise(layer: keras.Layer) -> dict[str, Any]:
        return {"loop": functools.partial(loop, layer)} if isinstance(layer, RNN) else {}

    with standing_in(model, stepwise) as stand_in, keras.StatelessScope():
        return runs, stand_in(inputs)
