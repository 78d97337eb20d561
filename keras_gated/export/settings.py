"""What decides how a model is traced for an exported file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import keras

from keras_gated.export.text import Ids

Target = Literal["ONNX", "SavedModel", "LiteRT"]


@dataclass(frozen=True)
class TraceSettings:
    """The same for every trace of one file.

    Attributes:
        target: The format.
        structure: The specs of the model's inputs, nested.
        twins: Our layers to run in place of stock ones, by the stock layer's id.
        ids: The graph inputs that stand for text. A SavedModel takes text itself, and has none.
        counts_tokens: Whether the graph finds the lengths of its texts itself, to keep their padding out.
        rnn_operator: Whether ONNX's RNN operator may be used. Its tanh loses the digits of values near 0.
        has_lengths: Whether the rows' lengths are an input of the file.
        unroll: Whether a LiteRT file has its steps written out where their number is known.
        is_noise_fixed: Whether a fixed pattern replaces random numbers, so that results can be compared.
        taps_layers: Whether every layer's result is an output too, to find where a file goes wrong.
    """

    target: Target
    structure: Any
    twins: Mapping[int, keras.Layer] = field(default_factory=dict)
    ids: tuple[Ids, ...] = ()
    counts_tokens: bool = False
    rnn_operator: bool = True
    has_lengths: bool = False
    unroll: bool = False
    is_noise_fixed: bool = True
    taps_layers: bool = False

    @property
    def is_converted(self) -> bool:
        """Whether the graph leaves TensorFlow, and with it strings, tables and the rarer operations."""
        return self.target != "SavedModel"
