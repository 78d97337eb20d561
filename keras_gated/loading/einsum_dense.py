"""`EinsumDense` with the shape inference that it had in Keras 2."""

from collections.abc import Sequence

import keras


@keras.saving.register_keras_serializable("keras_gated")
class EinsumDense(keras.layers.EinsumDense):
    """An axis that `output_shape` leaves open keeps the input's length, which Keras 3 forgets."""

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        shape = list(super().compute_output_shape(input_shape))
        given, result = self.equation.partition(",")[0], self.equation.partition("->")[2]
        sizes = {letter: input_shape[axis] for letter, axis in _axes(given).items()}
        for letter, axis in _axes(result).items():
            if shape[axis] is None:
                shape[axis] = sizes.get(letter)
        return tuple(shape)


def _axes(subscripts: str) -> dict[str, int]:
    """Letters after a leading ellipsis count from the end."""
    letters = subscripts.strip(".")
    first = -len(letters) if subscripts.startswith("...") else 0
    return {letter: axis for axis, letter in enumerate(letters, first)}
