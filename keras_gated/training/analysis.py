"""What `Trainer` asks of the analysis, for data of one form."""

from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis.analyser import Analyser
from keras_gated.analysis.padded import PaddedCall
from keras_gated.analysis.result import Analysis, InputUse
from keras_gated.analysis.stand_ins import on_plain_loop, stateless
from keras_gated.compat import private
from keras_gated.training.check import padding_fault

TokenCounter = Callable[..., list[tf.Tensor]]


class DataAnalyser:
    """Keeps what it finds of one model. `specs` are those of the nested inputs."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self._analyser = model, Analyser(model, training=True)
        self._faults: dict[str, str] = {}
        self._counters: dict[str, TokenCounter] = {}

    def analyse(self, specs: Any, ragged: Sequence[bool], *, is_truncated: bool, by_step: bool) -> Analysis:
        """With `by_step`, the steps matter even where all sequences have as many.

        If no steps matter, the model is not traced and the result is empty.
        """
        if not self.model.built:
            tf.function(self.model, autograph=False).get_concrete_function(specs)
        timed = ragged
        if is_truncated or (by_step and not all(ragged)):
            timed = self._analyser.time_axes(specs, ragged)
        layers = private.all_layers(self.model)
        has_text = any(type(layer) is keras.layers.TextVectorization for layer in layers)
        if not (is_truncated or by_step or any(timed) or has_text):
            return Analysis((InputUse(),) * len(ragged))
        found = self._analyser.analyse(specs, timed, "truncated" if is_truncated else "none")
        if is_truncated and (cause := _obstacle_to_truncation(found, has_text=has_text)):
            raise ValueError(f"Sequences cannot be cut into windows, as {cause}. Train without `window`.")
        is_recurrent = any(use.is_stepped for use in found.inputs)
        if found.unsafe and not is_recurrent and all(s.shape.rank == 4 for s in keras.tree.flatten(specs)):
            cause = "the inputs are images of different sizes, and padding them would change the results"
            return replace(found, unsafe=cause)
        return found

    def checked(
        self,
        analysis: Analysis,
        specs: Any,
        ragged: Sequence[bool],
        sample: Callable[[], list[list[np.ndarray]]],
    ) -> Analysis:
        """The analysis, with whatever a trial on some records finds that padding changes."""
        key = repr((specs, ragged))
        if key not in self._faults and not analysis.unsafe:
            self._faults[key] = padding_fault(self.model, specs, ragged, sample())
        return replace(analysis, unsafe=analysis.unsafe or self._faults[key])

    def token_counter(self, specs: Any) -> TokenCounter:
        """A function from a batch of the flat inputs to each row's number of tokens, for each text."""

        def count_tokens(*flat: tf.Tensor) -> list[tf.Tensor]:
            call = PaddedCall(self.model, None, stateless, on_plain_loop)
            call(keras.tree.pack_sequence_as(specs, flat), [None] * len(flat), training=False)
            return [time_axis.lengths for time_axis in call.texts]

        counter = tf.function(count_tokens, keras.tree.flatten(specs), autograph=False)
        return self._counters.setdefault(repr(specs), counter)


def _obstacle_to_truncation(found: Analysis, *, has_text: bool) -> str:
    if cause := found.unchunkable or found.unsafe:
        return cause
    if any(output.steps and output.steps.resizes for output in found.outputs):
        return "the outputs have other steps than the inputs"
    if has_text:
        return "its steps are the tokens of a text"
    return "" if found.states else "no recurrent layer reads the inputs' steps"
