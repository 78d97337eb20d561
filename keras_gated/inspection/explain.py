"""`explain`: how a model will run."""

import types
from typing import Any

import keras
from keras import ops

from keras_gated.common.tensors import ON_TENSORFLOW
from keras_gated.compat import private
from keras_gated.layers.rnn import RNN
from keras_gated.loop.choice import FOREIGN_CELL, Choice, choose
from keras_gated.loop.interface import Result, Run


def explain(model: keras.Layer) -> None:
    """Print which loop each recurrent layer runs on, how sequences of different lengths are batched, and why.

    The answer is for the device in use, so call it inside any `tf.device` that you train in.
    """
    layers = list({id(layer): layer for layer in _recurrent(model)}.values())
    if unbuilt := [layer.name for layer in layers if not layer.built]:
        raise ValueError(
            f"Layer '{unbuilt[0]}' is not built yet. Start the model with `keras.Input`, or call it once."
        )
    lines = [f"{layer.name} ({type(layer).__name__}): {_loop(layer, model)}." for layer in layers]
    print(*lines or [f"'{model.name}' has no recurrent layer."], *_batching(model), sep="\n")


def _recurrent(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.layers.RNN):
        return [layer]
    return [found for inner in private.sublayers(layer) for found in _recurrent(inner)]


def _loop(layer: Any, model: keras.Layer) -> str:
    if not isinstance(layer, RNN):
        return "Keras's own loop, as it is a stock layer. `kg.convert` puts ours in its place"
    if not layer.has_our_cell:
        return f"plain loop, as {FOREIGN_CELL}"
    if ON_TENSORFLOW and getattr(model, "jit_compile", False):
        return "plain loop, as the model was compiled with `jit_compile`"
    inference, training = (_observed(layer, training) for training in (False, True))
    return inference if inference == training else f"{inference}. In training: {training}"


def _observed(layer: RNN, training: bool) -> str:
    """Call a copy of the layer on one step, eagerly and in a graph, and say what ran."""
    cell, choices = layer.cell, list[Choice]()

    def loop(run: Run) -> Result:
        choices.append(choose(run))
        return choices[-1].loop(run)

    def call() -> Any:
        with private.without_updates(layer):
            return probe(x, training=training)

    probe = private.shallow_copy(layer)
    vars(probe).update(loop=loop, stateful=False, call=types.MethodType(RNN.call, probe))
    frame = [(n - 1) * rate + 1 for n, rate in zip(cell.kernel_shape, cell.geometry.dilation, strict=True)]
    x = layer.outward(ops.zeros([1, 1, *frame, cell.input_shape_built[-1]], layer.compute_dtype), 2)
    call()
    name, reason, _, passes = choices[0]
    if passes is None:
        return f"{name}, as {reason}"
    if failure := passes.failure("backward" if training else "forward"):
        return f"plain loop, as {failure}"
    import tensorflow as tf

    calls = passes.forward_calls()
    tf.function(call, autograph=False)()
    if passes.forward_calls() == calls:
        return (
            "plain loop in `fit`, `predict` and any other graph, as TensorFlow's graph optimizer does not "
            "put the kernel in (see `implementation_selector` in `tf.config.optimizer`)"
        )
    return f"{name}, as {reason}"


def _batching(model: keras.Layer) -> list[str]:
    if not ON_TENSORFLOW or not isinstance(model, keras.Model):
        return []
    if not private.declared_inputs(model):
        return [
            "Batches: not known until it has data, as the model declares no inputs. An export's report says."
        ]
    from keras_gated.analysis import probes
    from keras_gated.analysis.analyser import Analyser

    specs, analyser = probes.input_specs(model), Analyser(model)
    pairs = zip(keras.tree.flatten(specs), analyser.time_axes(specs), strict=True)
    free = [is_time and spec.shape[1] is None for spec, is_time in pairs]
    analysis = analyser.analyse(specs, free)
    if not any(free) and not analysis.texts:
        return [
            "Batches: the inputs' lengths are fixed, as declared or as at the first call. Declare them as "
            "None to see how different lengths would share one."
        ]
    if unsafe := analysis.unsafe:
        return [f"Batches: only sequences of equal length share one, as {unsafe}."]
    return ["Batches: sequences of any lengths share one, as padding can reach no result."]
