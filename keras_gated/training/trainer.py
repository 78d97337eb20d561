"""`Trainer`: Keras's own loop, around a compiled `tf.GradientTape` step on padded batches."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import keras

from keras_gated.common import arguments
from keras_gated.common.types import Batches, Loss, Metric, Nested, Optimizer, Records
from keras_gated.tables.dataset import TableDataset
from keras_gated.training import class_weights, objective
from keras_gated.training.analysis import DataAnalyser
from keras_gated.training.checkpoint import Checkpoint
from keras_gated.training.data import Data, InMemory, load
from keras_gated.training.keras_loop import Driver, Hooks, LoopData
from keras_gated.training.prediction import compile_prediction
from keras_gated.training.snapshot import Snapshot
from keras_gated.training.step import Means, TrainStep
from keras_gated.training.table_columns import columns_of
from serving.types import Result

_ALL = slice(0, 1)  # as a range of fractions of the records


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

    _traced_model: Snapshot | None

    def __init__(
        self,
        model: keras.Model,
        optimizer: Optimizer | None = None,
        loss: Nested[Loss | None] = None,
        metrics: Nested[Metric] | None = None,
        **options: Any,
    ) -> None:
        self.model = model
        with model.distribute_strategy.scope():
            if (
                not model.compiled
                or options
                or any(given is not None for given in (optimizer, loss, metrics))
            ):
                model.compile(optimizer=optimizer or "adam", loss=loss, metrics=metrics, **options)
            self._means = Means(
                keras.metrics.Mean(name="gradient_norm"), keras.metrics.Mean(name="added_loss")
            )
        self._forget_traces()

    def __getstate__(self) -> dict[str, Any]:
        """Traces cannot be pickled, and are made again when they are needed."""
        return {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Trainer.__init__(self, state["model"])

    def fit(
        self,
        x: Records | Batches,
        y: Records | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: tuple[Records, ...] | Batches | None = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | Literal["balanced"] | None = None,
        sample_weight: Records | None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        window: int | None = None,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
    ) -> keras.callbacks.History:
        """Train the model, and return the history of the logs. Arguments not listed are `keras.Model.fit`'s.

        Args:
            x: A list of arrays of any lengths, an array, or for several inputs a tuple or dict of those.
                An input of text takes strings.
                DataFrames, with a row a step, are matched by their columns' names, which an export stores.
                Or batches `(x, y)` or `(x, y, sample_weight)` from a `PyDataset`, a generator or a
                `tf.data.Dataset`, which may be ragged. Or a `TableDataset`.
            y: A target for each sequence or each step, or for CTC its labels, in the same forms.
            batch_size: The most sequences in a batch, over all replicas. By default 32.
            epochs: The epoch to stop after, counting those in `checkpoint`.
            class_weight: The weight of each class, which applies to each step if the targets have steps.
                "balanced" makes each inversely proportional to the class's frequency in the training data.
            sample_weight: A weight for each sequence or each step.
            window: Truncate backpropagation: update the weights after every `window` steps. State passes
                from window to window, and each sequence starts afresh.
            seed: Fixes the order of the sequences.
            checkpoint: A file that is written after each epoch. If it exists, the run resumes from it.
            checkpoint_every: Also write it after this many batches.

        Raises:
            FloatingPointError: If a loss or gradient is not finite. The weights are those from before.
        """
        self._refuse("train_step")
        self._forget_stale_traces()
        for name, value in (("steps_per_epoch", steps_per_epoch), ("checkpoint_every", checkpoint_every)):
            arguments.count(name, 1 if value is None else value)
        held_out_share = arguments.rate("validation_split", validation_split or 0)
        split = 1 - held_out_share if validation_data is None else 1
        parts, size = (x, y, sample_weight), _batch_size(x, batch_size)
        data = self._load(parts, size, window, seed if shuffle else None, slice(0, split))
        if data.is_endless and steps_per_epoch is None:
            raise ValueError("The dataset never ends. Pass `steps_per_epoch`.")
        step = self._step(data, window, training=True, class_weight=self._class_weights(class_weight, data))
        loop_data = LoopData(data, step, steps_per_epoch)
        data.names.remember(self.model)

        validation, validation_size = None, validation_batch_size or size
        if split < 1:
            validation = (self._held_out(parts, validation_size, window, validation_steps, slice(split, 1)),)
        elif validation_data is not None:
            given = keras.utils.unpack_x_y_sample_weight(validation_data)
            validation = (self._held_out(given, validation_size, window, validation_steps, _ALL),)

        callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])
        steps = steps_per_epoch or data.batches
        hooks = Hooks(
            callbacks,
            add_history=True,
            add_progbar=verbose != 0,
            model=self.model,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
        )
        hooks.loop_data, hooks.every = loop_data, checkpoint_every
        if checkpoint is not None:
            settings = {
                "records": data.records,
                "batch_size": size,
                "window": window,
                "seed": seed,
                "shuffle": shuffle,
            }
            endless_steps = (steps_per_epoch or 0) if data.is_endless else 0
            hooks.store = Checkpoint(
                Path(checkpoint), self.model, self._means, callbacks, settings, endless_steps
            )
        return Driver(self.model, self._reset_metrics, hooks).fit(
            loop_data,
            epochs=epochs,
            callbacks=hooks,
            validation_data=validation,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_freq=validation_freq,
        )

    def evaluate(
        self,
        x: Records | Batches,
        y: Records | None = None,
        batch_size: int | None = None,
        verbose: int | str = 0,
        sample_weight: Records | None = None,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        return_dict: bool = True,
        *,
        window: int | None = None,
    ) -> dict[str, float] | list[float] | float:
        """Return the loss and the metrics by name. The arguments are as in `fit` and in Keras."""
        self._forget_stale_traces()
        loop_data = self._held_out((x, y, sample_weight), _batch_size(x, batch_size), window, steps, _ALL)
        hooks = self._callbacks(callbacks, verbose, steps or loop_data.data.batches)
        return Driver(self.model, self._reset_metrics).evaluate(
            loop_data, steps=steps, callbacks=hooks, return_dict=return_dict
        )

    def predict(
        self,
        x: Records | Batches,
        batch_size: int | None = None,
        verbose: int | str = 0,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
    ) -> list[Result]:
        """Return one result for each record, in order, as `serving.Predictor.predict` does from an export.

        The arguments are those of `fit` and Keras's `predict`. A stateful layer starts each record afresh.
        """
        self._refuse("predict_step")
        self._forget_stale_traces()
        size = _batch_size(x, batch_size)
        x = columns_of(x, self.model)[0] if isinstance(x, TableDataset) else x
        data = self._load((x, None, None), size, None, None, _ALL)
        if data.is_endless and steps is None:
            raise ValueError("The dataset never ends. Pass `steps`.")
        predict = self._traced(repr(data.batch_spec), lambda: compile_prediction(self.model, data.batch_spec))
        hooks, results = self._callbacks(callbacks, verbose, steps or data.batches), []
        # Records of different lengths are batched out of order, so the first ones may be in any batch.
        is_cut = steps is not None and not (isinstance(data, InMemory) and data.batch_spec.is_ragged)
        self.model.stop_predicting = False
        hooks.on_predict_begin()
        for index, batch in enumerate(itertools.islice(data.one_pass(0), steps if is_cut else None)):
            hooks.on_predict_batch_begin(index)
            results += (outputs := predict(batch))
            hooks.on_predict_batch_end(index, {"outputs": outputs})
            if self.model.stop_predicting:
                break
        hooks.on_predict_end()
        if not isinstance(data, InMemory):
            return results
        in_order = data.in_order(results)
        return in_order if steps is None else in_order[: steps * size]

    def _refuse(self, method: str) -> None:
        """Raise ValueError if the model asks for what our own compiled step would leave out."""
        bound = getattr(self.model, method)
        if getattr(bound, "__func__", bound) is not getattr(keras.Model, method):
            raise ValueError(
                f"The model has its own `{method}`, which `Trainer` cannot give padded batches. Use the "
                "model's own methods, or move that code to `compute_loss` or `compute_metrics`."
            )
        if self.model.run_eagerly:
            raise ValueError(
                "`Trainer` compiles its step, so cannot honour `run_eagerly`. Debug with `model.fit`."
            )

    def _load(self, parts: Any, batch_size: int, window: int | None, seed: int | None, share: slice) -> Data:
        arguments.count("window", 1 if window is None else window)
        if isinstance(parts[0], TableDataset):
            if share != _ALL or parts[1] is not None or parts[2] is not None:
                raise ValueError(
                    "A `TableDataset` has its own targets and weights. To hold some out, use its `split`."
                )
            parts = columns_of(parts[0], self.model)
        with self.model.distribute_strategy.scope():
            return load(
                self._analyser,
                parts,
                arguments.count("batch_size", batch_size),
                is_truncated=window is not None,
                seed=seed,
                share=share,
            )

    def _held_out(
        self, parts: Any, size: int, window: int | None, steps: int | None, share: slice
    ) -> LoopData:
        self._refuse("test_step")
        data = self._load(parts, size, window, None, share)
        if data.is_endless and steps is None:
            raise ValueError(
                "The dataset to evaluate on never ends. Use `dataset.take(n)`, or give its steps."
            )
        return LoopData(data, self._step(data, window, training=False, class_weight=None), steps)

    def _class_weights(self, given: Any, data: Data) -> dict[int, float] | None:
        if given is not None and len(given) and data.batch_spec.specs.weight is not None:
            raise ValueError("Give `class_weight` or sample weights, not both.")
        if isinstance(given, Mapping) or given is None:
            return {int(label): weight for label, weight in given.items()} if given else None
        if not (isinstance(given, str) and given == "balanced"):
            raise ValueError(f'`class_weight` must be a dict by class, or "balanced". Received: {given!r}')
        if not data.is_repeatable:
            raise ValueError(
                'class_weight="balanced" must count the classes first, which it cannot in a generator or an '
                "endless dataset. Pass a dict of the weights."
            )
        return class_weights.balanced(objective.count_classes(self.model, data))

    def _step(self, data: Data, window: int | None, training: bool, class_weight: Any) -> TrainStep:
        return self._traced(
            repr((data.batch_spec, window, training, class_weight)),
            lambda: TrainStep(self.model, data.batch_spec, self._means, window, training, class_weight),
        )

    def _traced(self, key: str, trace: Callable[[], Any]) -> Any:
        if key not in self._traces:
            self._traces[key] = trace()
            self._traced_model = Snapshot(self.model)  # tracing builds the losses and the optimizer
        return self._traces[key]

    def _forget_stale_traces(self) -> None:
        if self._traced_model is None or not self._traced_model.matches(Snapshot(self.model)):
            self._forget_traces()

    def _forget_traces(self) -> None:
        self._analyser = DataAnalyser(self.model)
        self._traces: dict[str, Any] = {}
        self._traced_model = None

    def _callbacks(
        self, callbacks: Any, verbose: int | str, steps: int | None
    ) -> keras.callbacks.CallbackList:
        return keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose != 0, model=self.model, verbose=verbose, epochs=1, steps=steps
        )

    def _reset_metrics(self) -> None:
        self.model.reset_metrics()
        for mean in self._means:
            mean.reset_state()


def _batch_size(x: Any, given: int | None) -> int:
    if given is not None:
        return given
    return x.batch_size if isinstance(x, TableDataset) else 32
