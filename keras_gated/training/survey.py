"""What the trainer must know of a model before it can batch the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_gated import nests
from keras_gated.timeline.carry import Carry
from keras_gated.timeline.labels import Clock
from keras_gated.timeline.padded import PaddedCall
from keras_gated.timeline.rehearsal import inputs_read, rehearse


class Survey(NamedTuple):
    """How a model treats inputs of one form.

    Attributes:
        timed: For each flat input, whether its axis 1 is time.
        sources: For each flat input and then each output, the first input whose steps it shares.
        unsafe: Why padding could change a result. Empty if it cannot.
        carried: The specs of the state that passes between windows.
    """

    timed: tuple[bool, ...]
    sources: Sequence[int | None] = ()
    unsafe: str = ""
    carried: tuple[tf.TensorSpec, ...] = ()


class Surveyor:
    """Surveys one model, once for each form of input."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._known: dict[str, Survey] = {}

    def __call__(self, specs: Any, ragged: Sequence[bool], windowed: bool, weighted: bool) -> Survey:
        key = repr((specs, ragged, windowed, weighted))
        if key not in self._known:
            self._known[key] = self._survey(specs, tuple(ragged), windowed, weighted)
        return self._known[key]

    def _survey(self, specs: Any, timed: tuple[bool, ...], windowed: bool, weighted: bool) -> Survey:
        model = self.model
        if not model.built:
            tf.function(model, autograph=False).get_concrete_function(specs)
        if windowed or weighted:  # then the steps matter even where all sequences have as many
            read, _ = inputs_read(lambda: PaddedCall(model), specs)
            timed = tuple(a or b for a, b in zip(timed, read, strict=True))
        if not (windowed or any(timed)):
            return Survey(timed)
        carry = Carry() if windowed else None
        clocks = [Clock(None) if is_time else None for is_time in timed]
        call, inputs, outputs = rehearse(lambda: PaddedCall(model, carry), specs, clocks, training=True)
        if carry is not None and (call.looks_ahead or call.unsafe or not carry.slots):
            cause = call.looks_ahead or call.unsafe or "no recurrent layer reads the inputs' steps"
            raise ValueError(f"Sequences cannot be cut into windows, as {cause}. Train without `window`.")
        roots = [clock and clock.root for clock in clocks]
        found = [call.clock_of(tensor) for tensor in (*inputs, *keras.tree.flatten(outputs))]
        sources = [None if clock is None else roots.index(clock) for clock in found]
        return Survey(timed, sources, call.unsafe, tuple(nests.specs(carry.values)) if carry else ())
