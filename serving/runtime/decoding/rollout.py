"""Feeds a model its own outputs, a step at a time."""

from collections.abc import Callable, Generator, Hashable, Sequence
from copy import replace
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
    """The one input that has steps, and the output that it is fed from.

    Any other inputs, such as an encoder's outputs or a label, stay as each record gives them.

    Attributes:
        engine: That of the model without its encoder, if it has one.
        input: With a free length.
        runs_again: Whether the model reads its steps anew each time, instead of carrying its state.
        window: If so, how many of the last steps it reads. 0 is all.
    """

    engine: Engine
    input: Tensor
    output: Tensor
    runs_again: bool
    window: int

    @classmethod
    def of(cls, engine: Engine, output: str | None, carries_steps: bool = False) -> Feedback:
        """With `carries_steps`, a streaming model that answers every step ignores a declared length."""
        engine = engine.decoder
        signature = engine.signature
        timed = [tensor for tensor in signature.feeds if tensor.is_streamed]
        if len(timed) > 1 and not signature.states:  # the others may be an encoder's
            time_axis = engine.choose_output(output).time_axis
            timed = [tensor for tensor in timed if tensor.time_axis == time_axis] or timed
        if (
            not timed
            and len(signature.feeds) == 1
            and signature.feeds[0].shape
            and not signature.feeds[0].text
        ):
            timed = [replace(signature.feeds[0], time_axis=0)]  # of a fixed shape
        if len(timed) != 1:
            raise ModelError(
                f"Only a model with one input that has steps can be fed its outputs, and this one has "
                f"{[tensor.name for tensor in timed]}. Drive it with `predict` or `stream().push`."
            )
        (source,) = timed
        chosen = engine.choose_output(output, source.time_axis)
        declared = (t.window for t in signature.inputs if t.time_axis == source.time_axis)
        window = source.shape[0] or max(declared, default=0)
        if signature.states and carries_steps and chosen.time_axis is not None:
            window = 0
        runs_again = bool(window or not signature.states or signature.flush or chosen.resizes)
        least = source.shape[0] or max(source.min_steps, source.min_total if runs_again else 0)
        source = replace(source, shape=(None, *source.shape[1:]), min_steps=least, window=window)
        return cls(engine, source, chosen, runs_again, window)

    @property
    def position(self) -> int:
        """That of the input among the model's feeds."""
        return [feed.name for feed in self.engine.signature.feeds].index(self.input.name)


class Rollout:
    """A batch of records that the model has read, being continued until each has its result or a fault.

    Attributes:
        records: Those without a fault.
        is_done: Whether they have their results as their `outputs`.
        has_faults: Whether any record has dropped out.
        feeds, fetched: The model's inputs for the next step, and the names of the outputs that it needs.
        chosen: For each step so far, which of `records` got a token, and the tokens. A search fills it in.
    """

    def __init__(
        self,
        feedback: Feedback,
        records: Sequence[Record],
        search: Callable[[Rollout, np.ndarray], Search],
        outputs: Callable[[np.ndarray], Sequence[np.ndarray]],
    ) -> None:
        self.feedback, self.records, self._begin, self._outputs = feedback, records, search, outputs
        states = () if feedback.runs_again else feedback.engine.signature.states
        self.states, self.fetched = (
            [s.name for s in states],
            [feedback.output.name, *(s.output for s in states)],
        )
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
        return engine, *self.fetched, *((n, x.shape[1:]) for n, x in self.feeds.items())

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
            changed = [source.name] if self.feedback.runs_again else self.states
            feeds.update({name: feeds[name][rows] for name in (changed if is_same else feeds)})
            self._owners = self._owners[rows]
        steps = steps.astype(source.dtype, copy=False)
        if self.feedback.runs_again:
            steps = np.concatenate([feeds[source.name], steps], 1)[:, -self.feedback.window :]
        feeds[source.name] = steps
        return True


def advance(rollouts: Sequence[Rollout], session: Any) -> None:
    """Run one step of rollouts of one kind, in one call."""
    first, *others = rollouts
    feeds, output = first.feeds, first.feedback.output
    if others:
        feeds = {name: np.concatenate([rollout.feeds[name] for rollout in rollouts]) for name in feeds}
    latest, *states = first.feedback.engine.step(session, feeds, first.fetched)
    latest = latest if output.time_axis is None else latest[:, -1]
    if not others:
        return first.take(latest, states)
    bounds = pairwise([0, *accumulate(rollout.rows for rollout in rollouts)])
    for rollout, (start, stop) in zip(rollouts, bounds, strict=True):
        rollout.take(latest[start:stop], [state[start:stop] for state in states])
