"""Joins the forward and reverse passes by a custom gradient, which itself has a gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_gated import private
from keras_gated.cells.linear import Linear
from keras_gated.cells.recurrence import Recurrence, Tensors
from keras_gated.scan import nests
from keras_gated.scan.passes import Passes, Plan
from keras_gated.scan.plain import scan_plain


def differentiable(passes: Passes, recurrence: Recurrence, save: bool, to_inputs: bool) -> Callable[..., Any]:
    """The scan as a function of its flat operands.

    Args:
        passes: The traced passes.
        recurrence: Gives the step for second derivatives, which run on the plain loop.
        save: Keep what the reverse pass needs. Otherwise a gradient repeats the forward pass first.
        to_inputs: Whether the inputs need gradients.
    """
    positions = passes.differentiable(to_inputs)

    @tf.custom_gradient
    def run(*operands: tf.Tensor) -> Any:
        results = _hidden(passes.forward(save), operands)

        def gradient(*d_results: tf.Tensor) -> list[tf.Tensor | None]:
            saved = (results if save else _hidden(passes.forward(True), operands))[passes.results :]

            @tf.custom_gradient
            def first(*arguments: tf.Tensor) -> Any:
                def second(*d_gradients: tf.Tensor) -> list[tf.Tensor | None]:
                    return _second(passes.plan, recurrence, positions, arguments, d_gradients)

                return _hidden(passes.backward(to_inputs), [*arguments, *saved]), second

            found = dict(zip(positions, first(*operands, *map(tf.convert_to_tensor, d_results)), strict=True))
            return [found.get(i) for i in range(len(operands))]

        return results[: passes.results], gradient

    return run


def _hidden(function: Callable[..., Tensors], arguments: Tensors) -> list[tf.Tensor]:
    """Call a pass out of the sight of tapes, which would try to differentiate the compiled loops."""
    with private.unrecorded():
        if tf.executing_eagerly():
            return list(function(*arguments))
        return [tf.stop_gradient(x) for x in function(*map(tf.stop_gradient, arguments))]


def _second(
    plan: Plan, recurrence: Recurrence, positions: list[int], arguments: Tensors, d_gradients: Tensors
) -> list[tf.Tensor | None]:
    """Differentiate the reverse pass, whose `arguments` are the operands and the results' gradients."""
    own = [tf.identity(a) for a in arguments]  # the same tensor may be given twice
    given = nests.pack(plan.form, own)
    again = dataclasses.replace(
        recurrence,
        inputs=given.inputs,
        feeds=[
            f and Linear(f.geometry, *pair) for f, pair in zip(recurrence.feeds, given.feeds, strict=True)
        ],
        maps=[Linear(m.geometry, *pair) for m, pair in zip(recurrence.maps, given.maps, strict=True)],
        weights=given.weights,
        constants=given.constants,
    )
    floating = [a for a in own if a.dtype.is_floating]
    with tf.GradientTape() as outer:
        outer.watch(floating)
        with tf.GradientTape() as inner:
            inner.watch(floating)
            outputs, state = scan_plain(
                again, given.state, given.mask, reverse=plan.reverse, sequences=plan.sequences
            )
        d_results = own[len(nests.flatten(given)) :]
        gradients = inner.gradient(outputs + state, [own[i] for i in positions], d_results, "zero")
    found = iter(outer.gradient(gradients, floating, list(d_gradients)))
    return [next(found) if a.dtype.is_floating else None for a in own]
