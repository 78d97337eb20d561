"""One compiled step of training or evaluation, on every replica of a `tf.distribute` strategy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_gated.common import nests
from keras_gated.common.tensors import Tensors
from keras_gated.compat import private, private_tf
from keras_gated.training import objective
from keras_gated.training.data import Batch, BatchSpec
from keras_gated.training.objective import Scored, Truncation
from keras_gated.training.scoring import Scoring


class Means(NamedTuple):
    """The trainer's own metrics: the gradient's norm, and the part of the loss that belongs to no output."""

    norm: keras.Metric
    added: keras.Metric


class TrainStep:
    """A step for one model and one layout of data.

    Every replica is handed the whole batch and takes its own rows, so the result is that of one process.

    Args:
        model: A compiled model.
        layout: The form of the batches.
        means: Where to log.
        window: The number of steps to run at a time, or None for all.
        training: Whether to update the weights.
        class_weight: As in `fit`.
    """

    def __init__(
        self,
        model: keras.Model,
        batch_spec: BatchSpec,
        means: Means,
        window: int | None,
        training: bool,
        class_weight: Mapping[int, float] | None,
    ) -> None:
        self.model, self.batch_spec, self.window = model, batch_spec, window
        self.strategy, self.norm = model.distribute_strategy, means.norm if training else None
        self._class_weight = class_weight
        self._scoring = Scoring(model, means.added, by_steps=batch_spec.is_ragged or window is not None)
        self._form = (batch_spec.specs, tf.TensorSpec((), tf.int32), batch_spec.carried)
        specs = nests.flatten(self._form)
        with self.strategy.scope():
            if self.strategy.num_replicas_in_sync > 1:  # metrics cannot make their variables inside a replica
                tf.function(self._build_metrics, autograph=False).get_concrete_function(*specs)
            if training and not model.optimizer.built:
                model.optimizer.build(model.trainable_weights)
            self._run = private_tf.direct_call(
                tf.function(self._step, autograph=False).get_concrete_function(*specs)
            )

    def __call__(self, batch: Batch) -> tuple[dict[str, Any], str]:
        """Run a batch, window by window. Return the logs, and what was not finite, if anything."""
        tensors = nests.flatten(batch)
        if self.window:  # which is run several times
            tensors = list(map(tf.convert_to_tensor, tensors))
        rows = tensors[0].shape[0]
        carried = [
            tf.zeros([rows, *(n or 1 for n in spec.shape[1:])], spec.dtype)
            for spec in self.batch_spec.carried
        ]
        steps = max(
            (x.shape[1] for x, timed in zip(tensors, self.batch_spec.timed, strict=False) if timed), default=1
        )
        for start in range(0, steps, self.window or steps):
            logs, finite, carried = self._run([*tensors, np.int32(start), *carried])
            loss_is_finite, gradient_is_finite = finite.numpy()
            if not (loss_is_finite and gradient_is_finite):
                return _numbers(logs), "gradient" if loss_is_finite else "loss"
        return _numbers(logs), ""

    def logs(self) -> dict[str, Any]:
        """The logs as they stand."""
        return _numbers(self._logs())

    def _logs(self) -> dict[str, Any]:
        return self._scoring.logs() | ({} if self.norm is None else {self.norm.name: self.norm.result()})

    def _score(self, batch: Batch, start: tf.Tensor, carried: Tensors) -> Scored:
        window = Truncation(start, self.window, carried) if self.window else None
        return objective.run(
            self.model,
            batch,
            self.batch_spec,
            window,
            training=self.norm is not None,
            class_weight=self._class_weight,
        )

    def _build_metrics(self, *flat: tf.Tensor) -> None:
        self._scoring.build(self._score(*nests.pack(self._form, flat)))

    def _step(self, *flat: tf.Tensor) -> Any:
        strategy, model = self.strategy, self.model
        # The forward pass itself updates weights such as batch statistics.
        layers = [layer for layer in private.all_layers(model) if layer.trainable]
        moving = [
            w.value
            for layer in layers
            if len(private.all_layers(layer)) == 1
            for w in layer.non_trainable_weights
        ]
        before = [tf.identity(w) + tf.zeros((), w.dtype) for w in moving if w.dtype.is_floating and self.norm]
        totals, gradients, carried = strategy.run(self._replica, nests.pack(self._form, flat))
        loss, norm, count = strategy.experimental_local_results(totals)[0]
        finite = tf.constant([True, True])
        if self.norm is not None:
            # Loss scaling overflows on purpose now and then, and skips those steps itself.
            scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
            finite = tf.stack([tf.math.is_finite(loss), scaled or tf.math.is_finite(norm)])

            def restore() -> None:
                for weight, value in zip([w for w in moving if w.dtype.is_floating], before, strict=True):
                    weight.assign(value)

            def apply() -> None:
                strategy.run(self._apply, (gradients,))

            tf.cond(tf.reduce_all(finite) & (count > 0), apply, restore)
        return self._logs(), finite, [strategy.gather(value, 0) for value in carried]

    def _replica(self, batch: Batch, start: tf.Tensor, carried: Tensors) -> Any:
        model, context = self.model, tf.distribute.get_replica_context()
        replicas, index = context.num_replicas_in_sync, context.replica_id_in_sync_group
        if replicas > 1:
            rows = tf.shape(nests.flatten(batch)[0])[0]
            shard = slice(rows * index // replicas, rows * (index + 1) // replicas)
            batch, carried = nests.each(lambda x: x[shard], (batch, carried))
        variables = [] if self.norm is None else model.trainable_weights
        with tf.GradientTape(watch_accessed_variables=bool(variables)) as tape:
            scored = self._score(batch, start, carried)
            loss, count = self._scoring.update(scored, training=self.norm is not None)
            scaled = model.optimizer.scale_loss(loss) if variables else loss
        gradients = tape.gradient(scaled, variables) if variables else []
        loss, found = tf.reduce_sum(loss), nests.flatten(gradients)
        loss, *found = context.all_reduce("sum", [loss, *found]) if replicas > 1 else [loss, *found]
        norm = tf.constant(0.0)
        if self.norm is not None:
            if not found:
                raise ValueError(
                    "The loss depends on no trainable weight of the model, so there is nothing to train."
                )
            scaled_norm = tf.linalg.global_norm(list(map(_summed, found)))
            norm = tf.cast(scaled_norm / model.optimizer.scale_loss(tf.ones_like(loss)), tf.float32)
            usable = tf.math.is_finite(norm) & (count > 0)
            self.norm.update_state(tf.where(usable, norm, 0.0), sample_weight=tf.cast(usable, tf.float32))
        return (loss, norm, count), nests.pack(gradients, found), scored.carried

    def _apply(self, gradients: Any) -> None:
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync > 1:
            # Keras clips each replica's gradient and then sums, so one replica must hold the total.
            first = tf.equal(context.replica_id_in_sync_group, 0)
            gradients = nests.each(lambda g: tf.math.scalar_mul(tf.cast(first, g.dtype), g), gradients)
        self.model.optimizer.apply(gradients, self.model.trainable_weights)


def _numbers(logs: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {name: value.numpy() for name, value in logs.items()}
    return {name: array if array.ndim else array.item() for name, array in arrays.items()}


def _summed(gradient: Any) -> tf.Tensor:
    """An embedding's gradient lists a row once for each use. Add those up, to get its true norm.

    The optimizer gets the list as it is, as in `fit`, where Adam squares each use apart.
    """
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, places = tf.unique(gradient.indices)
    return tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
