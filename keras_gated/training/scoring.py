"""A batch's loss and metrics, by Keras's own functions, and the running means that are logged."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_gated.analysis.stand_ins import original, standing_in
from keras_gated.common import nests
from keras_gated.compat import private, private_tf
from keras_gated.training import losses
from keras_gated.training.objective import Pair, Scored


class Scoring:
    """Each output's loss is averaged over its own rows or steps, so the logs do not depend on the batch size.

    Args:
        model: A compiled model.
        added: Where to keep the mean of whatever else is in the loss, such as regularizers.
        by_steps: Whether a batch counts as much as it has steps, as a masked one always does. Otherwise it
            counts by its rows, as in `fit`.
    """

    def __init__(self, model: keras.Model, added: keras.Metric, by_steps: bool) -> None:
        self._model, self._added, self._by_steps = model, added, by_steps
        self._loss = next(metric for metric in model.metrics if metric.name == "loss")

    def build(self, scored: Scored) -> None:
        _, y, y_pred, _ = scored.arguments(scored.pairs and [pair.selected() for pair in scored.pairs])
        private_tf.build_metrics(self._model, y, y_pred)

    def update(self, scored: Scored, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Return this replica's share of the loss, and how much is scored on all. Update the metrics."""
        model, pairs = self._model, scored.pairs and [pair.selected() for pair in scored.pairs]
        arguments, size = (
            scored.arguments(pairs),
            tf.cast(tf.shape(nests.flatten(scored.batch.x)[0])[0], tf.float32),
        )
        known = {
            id(pair.output): (pair, count) for pair, count in zip(pairs or (), scored.counts, strict=True)
        }
        parts: list[tuple[int, tf.Tensor, tf.Tensor]] = []

        def share(index: int, loss: Any, y: Any, output: Any, weight: Any) -> tf.Tensor:
            pair, count = known.get(id(output), (Pair(y, output, weight), size))
            compute = (
                loss
                if pair.lengths is None
                else losses.over_sequences(loss, pair.lengths, pair.target_lengths)
            )
            count, value = tf.cast(count, tf.float32), tf.cast(compute(y, output, weight), tf.float32)
            replicas = tf.distribute.get_replica_context().num_replicas_in_sync
            if replicas > 1 and loss.reduction != "sum":  # Keras takes the mean of the replicas' means
                is_by_weight = loss.reduction == "mean_with_sample_weight" and weight is not None
                divisor = tf.cast(tf.reduce_sum(weight), tf.float32) if is_by_weight else count
                value *= tf.math.divide_no_nan(divisor * replicas, _in_all(divisor))
            parts.append((index, value, count))
            return value

        if arguments[1] is not None and pairs:
            private_tf.build_loss(model, *arguments[1:3])
        changes = private.loss_change(model, lambda *loss: functools.partial(share, *loss)) if pairs else {}
        with standing_in(model, lambda layer: changes if original(layer) is model else {}) as stand_in:
            loss = private.compute_loss(stand_in, *arguments, training)
        with private_tf.unrecorded():
            by_steps = self._by_steps or any(pair.keep is not None for pair in scored.pairs or ())
            self._log(tf.cast(loss, tf.float32), [(i, v, n if by_steps else size) for i, v, n in parts], size)
            self._measure(scored, arguments)
        return loss, _in_all(sum((count for *_, count in parts), 0.0) if parts else size)

    def _log(self, loss: tf.Tensor, parts: list[tuple[int, tf.Tensor, tf.Tensor]], size: tf.Tensor) -> None:
        means, self._weights = private.loss_means(self._model) or [self._loss], {}
        added = tf.reduce_sum(loss)
        for index, value, count in parts:
            self._weights[index] = weight = private.compiled_losses(self._model)[index][2]
            means[index].update_state(_in_all(value), sample_weight=count)
            added -= weight * tf.reduce_sum(value)
        self._added.update_state(_in_all(added), sample_weight=size)

    def _measure(self, scored: Scored, arguments: tuple[Any, ...]) -> None:
        model, pairs = self._model, scored.pairs or []
        if all(pair.lengths is None for pair in pairs) or not private.has_metrics(model):
            model.compute_metrics(*arguments)
            return

        def measure(index: tf.Tensor) -> tuple[tf.Tensor]:
            x, *others = scored.arguments([pair.row(index) for pair in pairs])
            model.compute_metrics(nests.each(lambda t: t[index : index + 1], x), *others)
            return (index + 1,)

        self.build(scored)
        tf.while_loop(
            lambda index: index < tf.shape(pairs[0].output)[0], measure, (0,), parallel_iterations=1
        )

    def logs(self) -> dict[str, Any]:
        means = private.loss_means(self._model) or [self._loss]
        total = sum(weight * means[index].result() for index, weight in self._weights.items())
        return self._model.get_metrics_result() | {"loss": total + self._added.result()}


def _in_all(value: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    return context.all_reduce("sum", tf.stop_gradient(value)) if context.num_replicas_in_sync > 1 else value
