"""RAFT's training loss, and the two scores of the optical flow benchmarks.

Each takes true flow as (batch, height, width, 2), or with a third channel that is 1 where it is valid.
Flow that is NaN or above 1e9 is invalid too.
"""

from typing import Any

import keras
import tensorflow as tf

from serving.flow.scores import OUTLIER_PIXELS, OUTLIER_SHARE, UNKNOWN


def _truth_and_mask(y_true: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The true flow with zeros where it is invalid, and 1 where it is valid."""
    y_true = tf.cast(y_true, tf.float32)
    if y_true.shape.rank != 4 or y_true.shape[-1] not in (2, 3):
        raise ValueError(
            "True flow must have the shape (batch, height, width, 2), or 3 channels with the last a valid "
            f"mask. Received: {y_true.shape}"
        )
    flow = y_true[..., :2]
    valid = tf.reduce_all(tf.abs(flow) <= UNKNOWN, -1) & tf.reduce_all(y_true[..., 2:] >= 0.5, -1)
    return tf.where(valid[..., None], flow, 0), tf.cast(valid, tf.float32)


def _by_iteration(y_pred: tf.Tensor) -> tf.Tensor:
    y_pred = tf.cast(y_pred, tf.float32)
    return y_pred if y_pred.shape.rank == 5 else y_pred[:, None]


@keras.saving.register_keras_serializable("keras_gated")
class SequenceLoss(keras.losses.Loss):
    """The sum over N iterations of gamma ** (N - 1 - i) times the mean absolute error of iteration i.

    Invalid pixels add nothing but still count in the mean, as in the authors' code. Outside training the
    model returns only its last iteration, so a validation loss is that term alone.

    Args:
        gamma: How much less each earlier iteration counts.
        max_flow: Pixels that move this far or more are invalid.
    """

    def __init__(self, gamma: float = 0.8, max_flow: float = 400.0, **kwargs: Any) -> None:
        super().__init__(**{"name": "sequence_loss"} | kwargs | {"dtype": "float32"})
        if not (0 < gamma <= 1 and max_flow > 0):
            raise ValueError(
                f"`gamma` must be in (0, 1] and `max_flow` above 0. Received: {gamma=}, {max_flow=}"
            )
        self.gamma, self.max_flow = gamma, max_flow

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        truth, valid = _truth_and_mask(y_true)
        valid *= tf.cast(tf.norm(truth, axis=-1) < self.max_flow, tf.float32)
        mask = tf.stack([valid, valid], -1)  # a broadcast over so short an axis is slow
        errors = tf.reduce_mean(tf.abs(_by_iteration(y_pred) - truth[:, None]) * mask[:, None], [2, 3, 4])
        ages = tf.range(tf.shape(errors)[1] - 1, -1, -1)
        return tf.reduce_sum(errors * self.gamma ** tf.cast(ages, tf.float32), 1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"gamma": self.gamma, "max_flow": self.max_flow}


class _FlowMetric(keras.metrics.Mean):
    """A mean, over the pairs, of a score of the last iteration."""

    def score(self, error: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        """Each pixel's score, given the lengths of its error and of its true flow."""
        raise NotImplementedError

    def weight(self, pixels: tf.Tensor) -> tf.Tensor:
        """Each pair's weight, given its number of valid pixels."""
        raise NotImplementedError

    def update_state(self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: Any = None) -> None:
        truth, valid = _truth_and_mask(y_true)
        scores = self.score(tf.norm(_by_iteration(y_pred)[:, -1] - truth, axis=-1), tf.norm(truth, axis=-1))
        pixels = tf.reduce_sum(valid, [1, 2])
        weights = self.weight(pixels)
        if sample_weight is not None:
            weights *= tf.reshape(tf.cast(sample_weight, tf.float32), [-1])
        super().update_state(tf.math.divide_no_nan(tf.reduce_sum(scores * valid, [1, 2]), pixels), weights)


@keras.saving.register_keras_serializable("keras_gated")
class EndPointError(_FlowMetric):
    """The mean distance from the true flow in pixels, averaged over each pair's valid pixels first."""

    def __init__(self, name: str = "end_point_error", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def score(self, error: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        return error

    def weight(self, pixels: tf.Tensor) -> tf.Tensor:
        return tf.sign(pixels)


@keras.saving.register_keras_serializable("keras_gated")
class OutlierRate(_FlowMetric):
    """KITTI's Fl: the share of all valid pixels whose error is above 3 pixels and 5% of the true length."""

    def __init__(self, name: str = "outlier_rate", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def score(self, error: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        return tf.cast((error > OUTLIER_PIXELS) & (error > OUTLIER_SHARE * length), tf.float32)

    def weight(self, pixels: tf.Tensor) -> tf.Tensor:
        return pixels
