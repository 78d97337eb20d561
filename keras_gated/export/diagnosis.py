"""Finds the first layer at which an export differs from Keras."""

import tempfile
from collections.abc import Callable, Sequence
from copy import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis import probes
from keras_gated.analysis.padded import describe
from keras_gated.analysis.stand_ins import routed
from keras_gated.export.formats import Format
from keras_gated.export.function import layer_results
from keras_gated.export.inference import call_in_keras
from keras_gated.export.plan import Plan
from keras_gated.export.runner import Runner


def first_difference(plan: Plan, kind: Format[Plan], batch: Sequence[np.ndarray], runner: int) -> str:
    """Write the model again with every layer's result as an output. Empty if none of those differs.

    `runner` is the position, among the file's, of the one that differed.
    """
    file = kind.convert(replace(plan, settings=replace(plan.settings, taps_layers=True)))
    with tempfile.TemporaryDirectory() as folder:
        file.write(path := Path(folder, "layers"))
        actual = Runner(file.reload(path)[runner], file.signature).all_results(batch)
    for name, layer, expected in _results_in_keras(plan, batch):
        try:
            if name in actual and probes.is_finite(expected):
                probes.check_same(actual[name], expected, probes.tolerance(plan.model), "")
        except probes.MismatchError:
            return describe(layer)
    return ""


def _results_in_keras(plan: Plan, batch: Sequence[np.ndarray]) -> list[tuple[str, keras.Layer, np.ndarray]]:
    places: list[tuple[str, keras.Layer]] = []

    def trace(*inputs: tf.Tensor) -> list[tf.Tensor]:
        calls = []

        def note(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            calls.append((layer, result := call(*args, **kwargs)))
            return result

        call_in_keras(plan.model, plan.settings.structure, inputs, routed(note))
        found = list(layer_results(plan.model, calls))
        places[:] = [(name, layer) for name, layer, _ in found]
        return [y for _, _, y in found]

    results = tf.function(trace, plan.inputs, autograph=False)(*batch)
    return [(name, layer, y.numpy()) for (name, layer), y in zip(places, results, strict=True)]
