"""What is known of a model once it is analysed. `Trainer`, the exporters and `explain` all read this."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from serving.signature import Resize


class StepSource(NamedTuple):
    """The first input whose steps a tensor has on axis 1, and what layers made of their number.

    The inputs are counted flat, and the tokens of each text count as one more, after the others.
    """

    input: int
    resizes: tuple[Resize, ...] = ()


@dataclass(frozen=True)
class InputUse:
    """How a model uses one flat input.

    Attributes:
        steps: Set if its axis 1 was taken for time. Inputs that must be equally long have the same source.
        is_stepped: Whether a recurrent layer steps along that axis.
        is_initial_state: Whether one starts from a state that has that axis.
        is_whole: Whether a stream gets all its steps with every chunk.
        should_be_whole: Whether the model streams only if it does.
        min_steps: The fewest steps that fill a window of every convolution and pooling.
        stride: About how many steps make one step of the shortest sequence that comes from it.
        vocabulary: If it is embedded, the number of tokens.
    """

    steps: StepSource | None = None
    is_stepped: bool = False
    is_initial_state: bool = False
    is_whole: bool = False
    should_be_whole: bool = False
    min_steps: int = 1
    stride: int = 1
    vocabulary: int | None = None


@dataclass(frozen=True)
class Value:
    """A tensor that a model computes.

    Attributes:
        may_have_steps: Whether its axis 1 is free, and may be time although that could not be followed.
        delay: If a stream of it has look-ahead, the most input steps by which it lags behind.
    """

    spec: tf.TensorSpec
    steps: StepSource | None
    may_have_steps: bool
    delay: int | None


class CarriedState(NamedTuple):
    """A tensor that passes from one chunk to the next. A flag says whether a row has taken a step."""

    name: str
    spec: tf.TensorSpec
    is_flag: bool


@dataclass(frozen=True)
class Lowering:
    """What runs a recurrent layer in an exported file, and why."""

    layer: str
    operator: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.operator} ({self.reason})"


@dataclass(frozen=True)
class Analysis:
    """How a model treats inputs of one form.

    Attributes:
        inputs, outputs: Flat.
        texts: The tokens of each `TextVectorization` that may give any number of them.
        output_specs: Nested as the outputs are.
        unsafe: Why padding could change a result. Empty if it cannot.
        unchunkable: Why the model cannot run chunk by chunk. Empty if no reason was found.
        states: If it was analysed in chunks, what passes between them.
        has_look_ahead: Whether some of a chunk's steps come out only with a later one.
        context, lowerings, is_random: What an exporter noted; see `PaddedCall`.
    """

    inputs: tuple[InputUse, ...]
    texts: tuple[InputUse, ...] = ()
    outputs: tuple[Value, ...] = ()
    output_specs: Any = None
    unsafe: str = ""
    unchunkable: str = ""
    states: tuple[CarriedState, ...] = ()
    has_look_ahead: bool = False
    context: tuple[tuple[str, Value], ...] = ()
    lowerings: tuple[Lowering, ...] = ()
    is_random: bool = False

    @property
    def timed(self) -> tuple[bool, ...]:
        """For each input, whether its axis 1 was taken for time."""
        return tuple(use.steps is not None for use in self.inputs)
