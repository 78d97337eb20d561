"""Has Keras's own `fit` and `evaluate` run our steps on our batches."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_gated.compat import private
from keras_gated.training.checkpoint import Checkpoint, Progress
from keras_gated.training.data import Batch, Data
from keras_gated.training.step import TrainStep


class LoopData(private.DataAdapter):
    """Our data as Keras's loop reads it, and the step to run on it.

    Attributes:
        position: The number of the pass, and the batches taken from it.
    """

    def __init__(self, data: Data, step: TrainStep, steps: int | None) -> None:
        self.data, self.step, self._steps = data, step, steps
        self.position, self._is_new_epoch = (0, 0), True
        self._batches: Iterator[Batch] | None = None

    @property
    def num_batches(self) -> int | None:
        return None if self._steps else self.data.batches

    def get_tf_dataset(self) -> LoopData:
        return self

    def __iter__(self) -> Iterator[Batch]:
        if self.position[1] and self._batches:  # and not where a resumed run is to go on
            self._end_pass()
        return self

    def __next__(self) -> Batch:
        """With a number of steps, an epoch goes on where the last one stopped, and ends with the data."""
        is_first, self._is_new_epoch = self._is_new_epoch, False
        for _ in range(2):
            self._batches = self._batches or self.data.one_pass(*self.position)
            if (batch := next(self._batches, None)) is not None:
                self.position = self.position[0], self.position[1] + 1
                return batch
            self._end_pass()
            if not is_first:
                raise StopIteration
        raise ValueError("The dataset yielded no batches.")

    def resume(self, position: tuple[int, int], is_new_epoch: bool) -> None:
        self.position, self._is_new_epoch = position, is_new_epoch

    def skip_epochs(self, count: int) -> None:
        """Go to where so many epochs end, in data of a known size."""
        passes, epochs = divmod(count, -(-(self.data.batches or 1) // self._steps) if self._steps else 1)
        self.position = passes, epochs * (self._steps or 0)

    def on_epoch_begin(self) -> None:
        self.data.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._is_new_epoch = True
        self.data.on_epoch_end()

    def _end_pass(self) -> None:
        self.position, self._batches = (self.position[0] + 1, 0), None


class Hooks(keras.callbacks.CallbackList):
    """The user's callbacks, and around them the checkpoint.

    Attributes:
        progress: Where the run stands.
        done: How many of this epoch's first batches were trained before the run was resumed.
    """

    loop_data: LoopData
    store: Checkpoint | None = None
    every: int | None = None
    progress = Progress()
    index = done = 0

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self.progress = progress = self.store.load() if self.store else Progress()
        if progress.epoch or progress.batch:
            self.model.history.history, self.model.history.epoch = (
                progress.history,
                list(range(progress.epoch)),
            )
            self.loop_data.resume(progress.position, is_new_epoch=not progress.batch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        if self.loop_data.position == (0, 0) and self.loop_data.data.records:  # as after `BackupAndRestore`
            self.loop_data.skip_epochs(epoch)
        self.done = self.progress.batch if epoch == self.progress.epoch else 0
        self.progress.epoch = epoch
        if self.store and self.done:  # a scheduler has had its turn already, and the metrics have begun
            self.store.load()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.index = batch
        if batch >= self.done:
            super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch < self.done:
            return
        super().on_train_batch_end(batch, logs)
        if self.every and (batch + 1) % self.every == 0 and not self.model.stop_training:
            self._save(self.progress.epoch, batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._save(epoch + 1, 0)

    def _save(self, epoch: int, batch: int) -> None:
        self.progress = Progress(
            epoch, batch, self.model.stop_training, self.model.history.history, self.loop_data.position
        )
        if self.store:
            self.store.save(self.progress)


class Driver:
    """What Keras's loop takes for the model. All that it does not define is the model's own."""

    steps_per_execution = 1

    def __init__(self, model: keras.Model, reset: Callable[[], None], hooks: Hooks | None = None) -> None:
        vars(self).update(_model=model, reset_metrics=reset, _hooks=hooks, distribute_strategy=self)
        vars(self).update(private.loop_overrides())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("stop_"):  # callbacks set these on the model
            setattr(self._model, name, value)
        else:
            vars(self)[name] = value

    # Without any wrapper that a logging tool has put on them, which would take this object for a model.
    fit, evaluate = inspect.unwrap(keras.Model.fit), inspect.unwrap(keras.Model.evaluate)

    @property
    def _initial_epoch(self) -> int:
        progress = self._hooks.progress
        return 2**62 if progress.stopped else progress.epoch or private.restored_epoch(self._model)

    def experimental_distribute_dataset(self, loop_data: LoopData) -> LoopData:
        """As the strategy. Every replica is handed the whole batch."""
        return loop_data

    def make_train_function(self) -> None:
        pass

    make_test_function = make_train_function

    def train_function(self, loop_data: LoopData) -> dict[str, Any]:
        hooks = self._hooks
        if hooks.index < hooks.done:
            return loop_data.step.logs()
        logs, problem = loop_data.step(next(loop_data))
        if problem and not any(
            isinstance(callback, keras.callbacks.TerminateOnNaN) for callback in hooks.callbacks
        ):
            raise FloatingPointError(
                f"Training stopped at batch {hooks.index + 1} of epoch {hooks.progress.epoch + 1}: the "
                f"{problem} "
                "is not finite. The weights are those from before that update. Look for NaN or infinity in "
                "the data, lower the learning rate, or give the optimizer a `global_clipnorm`."
            )
        return logs | {"loss": float("nan")} if problem else logs

    def test_function(self, loop_data: LoopData) -> dict[str, Any]:
        return loop_data.step(next(loop_data))[0]
