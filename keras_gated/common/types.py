"""The types of the public functions' arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import keras
from numpy.typing import ArrayLike

from keras_gated.common.tensors import Tensor
from serving.types import DataFrame

# As Keras's layers take them: by name, as an object, or as the dict that `get_config` gives.
type Config = Mapping[str, object]
type Activation = str | Callable[[Tensor], Tensor] | Config | None
type Initializer = str | keras.initializers.Initializer | Config
type Regularizer = str | keras.regularizers.Regularizer | Config | None
type Constraint = str | keras.constraints.Constraint | Config | None

type Shape = Sequence[int | None]

type Nested[T] = T | Sequence[Nested[T]] | Mapping[str, Nested[T]]
"""One value, or for a model with several inputs or outputs, a tuple or dict of them."""

type Optimizer = str | keras.optimizers.Optimizer
type Loss = str | keras.losses.Loss | Callable[[Tensor, Tensor], Tensor]
type Metric = str | keras.metrics.Metric | Callable[[Tensor, Tensor], Tensor]

type Records = Nested[ArrayLike | DataFrame]
"""An array with a row for each record, or a list with an array, a string or a DataFrame for each."""

type Batches = keras.utils.PyDataset | Iterable[tuple[Records, ...]]
"""A `PyDataset`, a generator or a `tf.data.Dataset`."""

type Example = Nested[ArrayLike | keras.KerasTensor | Tensor]
"""A batch of a model's inputs, or their `tf.TensorSpec`s."""
