"""Random numbers and assignments in an exported function.

Keras draws from a seed that it keeps in a variable. An export must not move that seed, and a file has nowhere
to keep one, so each draw is replaced as it is traced: by the runtime's own generator, or for the check by a
fixed pattern that Keras is given too.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gated.common import onnx_ops
from keras_gated.common.tensors import dimensions
from keras_gated.compat.op_creation import Attributes, Create

_DRAWS = {
    **dict.fromkeys(("RandomUniform", "StatelessRandomUniformV2"), "uniform"),
    **dict.fromkeys(("RandomStandardNormal", "StatelessRandomNormalV2"), "normal"),
    **dict.fromkeys(("TruncatedNormal", "StatelessTruncatedNormalV2"), "truncated"),
    **dict.fromkeys(("RandomUniformInt", "StatelessRandomUniformIntV2"), "integer"),
    **dict.fromkeys(("Multinomial", "StatelessMultinomial"), "category"),
}
_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_SEED_TYPES = (tf.int32, tf.int64, tf.uint32)


class RandomDraws:
    """The draws of one trace. With `is_fixed` they get the pattern.

    Attributes:
        is_drawn: Whether there was any.
    """

    def __init__(self, *, is_fixed: bool) -> None:
        self._is_fixed, self.is_drawn, self._is_replacing = is_fixed, False, False
        self._numbers = itertools.count(1)

    def create(
        self, kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
    ) -> tf.Operation:
        """An `Interceptor`."""
        if kind in _ASSIGNMENTS:
            if inputs[1].dtype in _SEED_TYPES and inputs[1].shape == (2,):
                return tf.no_op()
            raise ValueError(
                "The model changes one of its variables at each call, even at inference, and an export "
                "keeps no such state. Make that change depend on `training`."
            )
        if kind not in _DRAWS or self._is_replacing:
            return create(inputs)
        self.is_drawn = self._is_replacing = True
        try:
            return tf.identity(self._draw(_DRAWS[kind], inputs, attributes)).op
        finally:
            self._is_replacing = False

    def _draw(self, kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes) -> tf.Tensor:
        shape = inputs[0]
        if kind == "category":  # the largest of the logits plus Gumbel noise
            rows, classes = dimensions(logits := tf.cast(inputs[0], tf.float32))
            uniform = tf.maximum(self._values([rows, inputs[1], classes], "uniform"), 1e-20)
            best = tf.argmax(logits[:, None] - tf.math.log(-tf.math.log(uniform)), -1)
            return tf.cast(best, attributes["output_dtype"].type)
        if kind == "integer":
            low, high = inputs[-2:]
            scaled = self._values(shape, "uniform") * tf.cast(high - low, tf.float32)
            return low + tf.minimum(tf.cast(scaled, low.dtype), high - low - 1)
        values = self._values(shape, "uniform" if kind == "uniform" else "normal")
        if kind == "truncated":
            for _ in range(4):  # one in five million is then still beyond 2, and is cut
                values = tf.where(tf.abs(values) > 2, self._values(shape, "normal"), values)
            values = tf.clip_by_value(values, -2, 2)
        return tf.cast(values, attributes["dtype"].type)

    def _values(self, shape: Any, kind: str) -> tf.Tensor:
        if not self._is_fixed:
            draw = tf.raw_ops.RandomUniform if kind == "uniform" else tf.raw_ops.RandomStandardNormal
            # tf2onnx would merge draws that look alike. `to_onnx` removes the seeds that tell them apart.
            seed = next(self._numbers) if onnx_ops.is_for_onnx() else 0
            return draw(shape=shape, dtype=tf.float32, seed2=seed)
        # The pattern varies along a fixed last axis alone, so it is the same in any batch or chunk.
        zeros = tf.fill(shape, 0.0)
        width = (zeros.shape[-1] or 1) if zeros.shape.rank else 1
        pattern = ((np.arange(width) * 0.618034 + 0.73) % 1 * 0.98 + 0.01).squeeze().astype(np.float32)
        return zeros + (pattern if kind == "uniform" else 3 * pattern - 1.5)
