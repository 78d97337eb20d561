"""Feeds a streaming model its own outputs, a step at a time."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from serving.errors import ModelError, RecordError
from serving.runtime.engine import Engine
from serving.runtime.records import Record
from serving.signature import Tensor

Search = Generator[tuple[np.ndarray, np.ndarray | None], np.ndarray, Sequence[np.ndarray]]
"""Yields the next step of some rows, and which rows those are (None for all; they may repeat). It is sent
the model's outputs for them, and returns each record's result. A RecordError's index is a row."""


@dataclass(frozen=True)
class Feedback:
    """The one input that is streamed, and the output that it is fed from.

    Any other inputs, such as an encoder's outputs or a label, stay as each record gives them.
    """

    engine: Engine
    input: Tensor
    output: Tensor

    @classmethod
    def of(cls, engine: Engine, output: str | None) -> "Feedback":
        engine.require_streaming()
        timed = [t for t in engine.signature.feeds if t.clock is not None and not t.is_whole]
        if len(timed) != 1:
            raise ModelError(
                f"Only a model with one input that has steps can be fed its outputs, and this one has "
                f"{[tensor.name for tensor in timed]}. Drive it with `stream().push`."
            )
        chosen = engine.choose_output(output, timed[0].clock)
        if engine.signature.flush or chosen.resizes:
            raise ModelError(
                "Only a model that answers each step at once can be fed its outputs. Use causal convolutions "
                "with no stride or pooling."
            )
        return cls(engine, timed[0], chosen)


class Rollout:
    """A batch of records that the model has read, being continued until each has its result or a fault.

    Attributes:
        records: Those without a fault.
        is_done: Whether they have their results as their `outputs`.
        has_faults: Whether any record has dropped out.
        feeds: The model's inputs for the next step.
        chosen: For each step so far, which of `records` got a token, and the tokens. A search fills it in.
    """

    def __init__(
        self,
        feedback: Feedback,
        records: Sequence[Record],
        search: Callable[["Rollout", np.ndarray], Search],
        outputs: Callable[[np.ndarray], Sequence[np.ndarray]],
    ) -> None:
        self.feedback, self.records, self._begin, self._outputs = feedback, records, search, outputs
        self.states = [state.name for state in feedback.engine.signature.states]
        self.is_done = self.has_faults = False
        self._restart()

    @property
    def rows(self) -> int:
        return len(self._owners)

    @property
    def kind(self) -> Hashable:
        """Equal for rollouts that may share a call."""
        engine = self.feedback.engine
        if engine.signature.batching == "single":
            return self
        return engine, self.feedback.output.name, *((n, x.shape[1:]) for n, x in self.feeds.items())

    def take(self, latest: np.ndarray, states: Sequence[np.ndarray]) -> None:
        """Hand over what the model made of `feeds`."""
        self.feeds.update(zip(self.states, states, strict=True))
        if not self._resume(latest):
            self._restart()

    def _restart(self) -> None:
        """Begin anew without the records at fault. The others' results do not depend on them."""
        engine = self.feedback.engine
        index = engine.signature.outputs.index(self.feedback.output)
        while records := [record for record in self.records if not record.fault]:
            self.records, self._owners, self.feeds = records, np.arange(len(records)), engine.pad(records)[0]
            self.chosen: list[tuple[np.ndarray, np.ndarray]] = []
            self._search = self._begin(self, np.array([record.outputs[index] for record in records]))
            if self._resume(None):
                return
        self.is_done = True

    def _resume(self, latest: Any) -> bool:
        """Let the search choose the next step. Return False if it found a record at fault."""
        try:
            steps, rows = self._search.send(latest)
        except StopIteration as stop:
            for record, result in zip(self.records, stop.value, strict=True):
                record.outputs = self._outputs(result)
            self.is_done = True
            return True
        except RecordError as error:
            record = self.records[int(self._owners[error.index or 0])]
            record.outputs, record.fault = (), error.cause
            self.has_faults = True
            return False
        feeds, source = self.feeds, self.feedback.input
        if rows is not None:
            is_same = np.array_equal(self._owners, self._owners[rows])  # then so are the other inputs
            feeds.update({name: feeds[name][rows] for name in (self.states if is_same else feeds)})
            self._owners = self._owners[rows]
        feeds[source.name] = steps.astype(source.dtype, copy=False)
        return True


def advance(rollouts: Sequence[Rollout], session: Any) -> None:
    """Run one step of rollouts of one kind, in one call."""
    first, *others = rollouts
    feeds, output = first.feeds, first.feedback.output
    if others:
        feeds = {name: np.concatenate([rollout.feeds[name] for rollout in rollouts]) for name in feeds}
    latest, *states = first.feedback.engine.step(session, feeds, output.name)
    latest = latest if output.clock is None else latest[:, -1]
    if not others:
        return first.take(latest, states)
    bounds = pairwise([0, *accumulate(rollout.rows for rollout in rollouts)])
    for rollout, (start, stop) in zip(rollouts, bounds, strict=True):
        rollout.take(latest[start:stop], [state[start:stop] for state in states])
