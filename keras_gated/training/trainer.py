"""`Trainer`: epochs, callbacks and validation around a compiled `tf.GradientTape` step."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gated import arguments, feature_names
from keras_gated.training.checkpoint import Checkpoint, Progress
from keras_gated.training.data import Data
from keras_gated.training.step import Step
from keras_gated.training.survey import Surveyor


class Trainer:
    """Trains a Keras model on sequences of any lengths.

    Each sequence is treated as the model treats it alone: padding reaches no layer's result, no loss and
    no metric, with or without a `Masking` layer. To train under `tf.distribute`, make the model, the
    optimizer and the metrics inside the strategy's scope.

    Args:
        model: The model. It is compiled with the other arguments, if any are given or it is not yet.
        optimizer, loss, metrics: As in `keras.Model.compile`. The optimizer defaults to Adam.
        **options: More arguments of `compile`: `loss_weights` and `weighted_metrics`.
    """

    def __init__(
        self, model: keras.Model, optimizer: Any = None, loss: Any = None, metrics: Any = None, **options: Any
    ) -> None:
        self.model = model
        with model.distribute_strategy.scope():
            if (
                not model.compiled
                or options
                or any(given is not None for given in (optimizer, loss, metrics))
            ):
                model.compile(optimizer=optimizer or "adam", loss=loss, metrics=metrics, **options)
            self._norm = keras.metrics.Mean(name="gradient_norm")
        self._survey = Surveyor(model)
        self._steps: dict[str, Step] = {}

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        epochs: int = 1,
        batch_size: int = 32,
        validation_data: Any = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        window: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        steps_per_epoch: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Train the model, and return the history of the logs.

        Args:
            x: A list of arrays of any lengths, an array, or for several inputs a tuple or dict of those.
                Or a `tf.data.Dataset` of batches `(x, y)` or `(x, y, sample_weight)`, which may be ragged.
                DataFrames, with a row a step, are matched by their columns' names, which an export stores.
            y: A target for each sequence or each step, in the same forms.
            sample_weight: A weight for each sequence or each step.
            epochs: The epoch to stop after, counting those in `checkpoint`.
            batch_size: The most sequences in a batch, over all replicas.
            validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, scored after each epoch.
            callbacks: Keras callbacks.
            window: Truncate backpropagation: update the weights after every `window` steps. State passes
                from window to window, and each sequence starts afresh.
            shuffle: Whether to shuffle the sequences for each epoch. A dataset keeps its own order.
            seed: Fixes the order of the sequences.
            steps_per_epoch: The most batches in an epoch. An endless dataset needs it.
            checkpoint: A file that is written after each epoch. If it exists, the run resumes from it.
            checkpoint_every: Also write it after this many batches.
            verbose: As in `keras.Model.fit`.

        Raises:
            FloatingPointError: If a loss or gradient is not finite. The weights are those from before.
        """
        model = self.model
        for name, value in (("steps_per_epoch", steps_per_epoch), ("checkpoint_every", checkpoint_every)):
            arguments.count(name, 1 if value is None else value)
        data, step = self._prepare((x, y, sample_weight), batch_size, window, training=True)
        feature_names.remember(model, data.features)
        if data.is_endless and steps_per_epoch is None:
            raise ValueError("The dataset never ends. Pass `steps_per_epoch`.")
        held_out = (
            None
            if validation_data is None
            else self._prepare(keras.utils.unpack_x_y_sample_weight(validation_data), batch_size, window)
        )
        steps = min(filter(None, (steps_per_epoch, data.batches)), default=None)
        callbacks = list(callbacks or ())
        hooks = keras.callbacks.CallbackList(
            list(callbacks),
            add_history=True,
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
        )
        model.stop_training = False
        hooks.on_train_begin()
        store, progress = None, Progress()
        if checkpoint is not None:
            settings = {
                "records": data.records,
                "batch_size": batch_size,
                "window": window,
                "seed": seed,
                "shuffle": shuffle,
            }
            store = Checkpoint(Path(checkpoint), model, [self._norm], callbacks, settings)
            progress = store.load()
            model.history.history, model.history.epoch = progress.history, list(range(progress.epoch))
            data.pass_over(0 if data.is_endless else progress.epoch)

        logs: dict[str, Any] = {}
        endless = (
            data.epoch(None, progress.epoch * (steps or 0) + progress.batch) if data.is_endless else None
        )
        while progress.epoch < epochs and not progress.stopped:
            epoch, first = progress.epoch, progress.batch
            if first == 0:
                self._reset_metrics()
            rate = model.optimizer.learning_rate.numpy()
            hooks.on_epoch_begin(epoch)
            if (
                first and model.optimizer.learning_rate.numpy() != rate
            ):  # a scheduler has had its turn already
                model.optimizer.learning_rate = rate
            batches = endless or data.epoch(np.random.default_rng([seed, epoch]) if shuffle else None, first)
            for index, batch in enumerate(itertools.islice(batches, steps and steps - first), first):
                hooks.on_train_batch_begin(index)
                logs, problem = step(batch)
                if problem:
                    raise FloatingPointError(
                        f"Training stopped at batch {index + 1} of epoch {epoch + 1}: the {problem} is not "
                        "finite. The weights are those from before that update. Look for NaN or infinity in "
                        "the data, lower the learning rate, or give the optimizer a `global_clipnorm`."
                    )
                hooks.on_train_batch_end(index, logs)
                progress.batch = index + 1
                if model.stop_training:
                    break
                if store and checkpoint_every and progress.batch % checkpoint_every == 0:
                    store.save(progress)
            if not progress.batch:
                raise ValueError("The dataset yielded no batches.")
            logs = model.get_metrics_result() | {self._norm.name: float(self._norm.result())}
            if held_out:
                logs |= {f"val_{name}": value for name, value in self._evaluate(*held_out, hooks).items()}
            hooks.on_epoch_end(epoch, logs)
            progress = Progress(epoch + 1, 0, model.stop_training, model.history.history)
            if store:
                store.save(progress)
        if getattr(model.optimizer, "use_ema", False):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        hooks.on_train_end(logs)
        return model.history

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        batch_size: int = 32,
        window: int | None = None,
    ) -> dict[str, Any]:
        """Return the loss and the metrics by name. The arguments are those of `fit`."""
        data, step = self._prepare((x, y, sample_weight), batch_size, window)
        return self._evaluate(data, step, keras.callbacks.CallbackList())

    def _prepare(
        self, parts: tuple[Any, Any, Any], batch_size: int, window: int | None, training: bool = False
    ) -> tuple[Data, Step]:
        window = None if window is None else arguments.count("window", window)
        with self.model.distribute_strategy.scope():
            data = Data(self._survey, *parts, arguments.count("batch_size", batch_size), window is not None)
        if data.is_endless and not training:
            raise ValueError("The dataset to evaluate on never ends. Use `dataset.take(n)`.")
        trained = [id(w) for w in self.model.trainable_weights]
        key = repr((data.layout, window, training, trained, id(self.model.optimizer)))
        if key not in self._steps:
            self._steps[key] = Step(self.model, data.layout, window, self._norm if training else None)
        return data, self._steps[key]

    def _reset_metrics(self) -> None:
        self.model.reset_metrics()
        self._norm.reset_state()

    def _evaluate(self, data: Data, step: Step, hooks: keras.callbacks.CallbackList) -> dict[str, Any]:
        self._reset_metrics()
        hooks.on_test_begin()
        logs: dict[str, Any] = {}
        for index, batch in enumerate(data.epoch(None)):
            hooks.on_test_batch_begin(index)
            logs, _ = step(batch)
            hooks.on_test_batch_end(index, logs)
        hooks.on_test_end(logs)
        return logs
