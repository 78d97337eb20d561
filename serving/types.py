"""The types of what `Predictor` takes and returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike


class DataFrame(Protocol):
    """A table of pandas, Polars or Arrow."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


type InputValue = ArrayLike | DataFrame
"""One input of one record: an array without a batch axis, a string, or a table with a row for each step."""

type RecordValue = InputValue | Sequence[InputValue] | Mapping[str, InputValue]
"""One record. For a model with several inputs, it has them in order or by name."""

type Records = Iterable[RecordValue] | Mapping[str, Iterable[InputValue]] | DataFrame
"""Several records, as a list of them, a batch array, or a dict with either for each input."""

type Result = np.ndarray | list[np.ndarray] | dict[str, np.ndarray]
"""One record's outputs, arranged as the Keras model returns them."""

type Label = str | int | bool | list[Label] | tuple[str, Label] | np.ndarray
"""A class by name or number, one for each step with or without its token, or all above a threshold."""

type StateValues = Mapping[str, ArrayLike] | Sequence[ArrayLike] | np.ndarray
"""A stream's states, by name or in order."""
