"""Runs checked records: the one place where batches are fed, trimmed and put back in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from serving import batching, carry
from serving.carry import Carry
from serving.errors import ModelError, RecordError
from serving.model import Model
from serving.records import Column, Record
from serving.signature import Tensor

Threads = Literal["any", "one a batch", "caller"]
"""Which threads run the batches: all as is quickest, all but only one for each batch, or the caller's."""


@dataclass
class Outcome:
    """What became of each record, by position.

    Attributes:
        outputs: For each of the model's outputs, an array a record (None for a failed one).
        carries: Each record's next state, if states were given.
        failures: The cause for each record that the model could not run.
    """

    outputs: list[list[Any]]
    carries: list[Any]
    failures: dict[int, str] = field(default_factory=dict)

    def part(self, start: int, stop: int) -> "Outcome":
        """Return the outcome of a run of records."""
        failures = {index - start: cause for index, cause in self.failures.items() if start <= index < stop}
        return Outcome([rows[start:stop] for rows in self.outputs], self.carries[start:stop], failures)

    def raise_first_failure(self) -> None:
        """Raise RecordError if any record failed."""
        if self.failures:
            index = min(self.failures)
            raise RecordError(self.failures[index], index)


class Engine:
    """Gives each record the answer that it would get alone. Safe to call from several threads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.signature = signature = model.signature
        self.initial = carry.initial(signature.states)
        self._outputs = [tensor.name for tensor in signature.outputs]
        self._outputs_and_states = self._outputs + [state.output for state in signature.states]
        self._states = [state.name for state in signature.states]

    def require_streaming(self) -> None:
        """Raise ModelError unless the export carries state."""
        if not self._states:
            raise ModelError(
                f"{self.model.path.name} is not a streaming export. Export the model with streaming=True."
            )

    def run_one(self, record: Record, state: Carry | None = None) -> tuple[list[np.ndarray], Carry]:
        """Run a record with no planning or padding. Return its outputs and, given a state, the next."""
        feeds = {}
        for position, tensor in enumerate(self.signature.inputs):
            feeds[tensor.name] = record[position][None]
        blocks, carries = self._call(self.model.wide, feeds, 1, state and [state])
        return [block[0, ...] for block in blocks], carries[0] if carries else self.initial

    def run(
        self,
        columns: Sequence[Column],
        states: Sequence[Carry] | None = None,
        threads: Threads = "any",
        last_step: bool = False,
        check: Callable[[Tensor, np.ndarray], np.ndarray] | None = None,
    ) -> Outcome:
        """Run any number of records, from the given states or else from the initial one.

        `last_step` keeps only the last step of each output that has a time axis.
        `check` converts each padded block, and whatever it raises ends the whole run.
        """
        count = len(columns[0])
        outcome = Outcome([[None] * count for _ in self._outputs], [None] * count if states else [])
        if not count:
            return outcome
        batches = batching.plan(self.signature, columns, states and [state[0] for state in states])
        session = self.model.wide if len(batches) == 1 and threads == "any" else self.model.narrow

        def work(batch: list[int]) -> None:
            feeds, ragged = self._pad(columns, batch)
            if check:
                feeds.update({t.name: check(t, feeds[t.name]) for t in self.signature.inputs})
            try:
                blocks, carries = self._call(
                    session, feeds, len(batch), states and [states[i] for i in batch]
                )
            except RecordError as error:
                if len(batch) == 1:
                    outcome.failures[batch[0]] = error.cause
                else:  # halve the batch until the records at fault stand alone
                    work(batch[: len(batch) // 2])
                    work(batch[len(batch) // 2 :])
                return
            for tensor, block, results in zip(self.signature.outputs, blocks, outcome.outputs, strict=True):
                rows = _trim(block, ragged.get(tensor.clock))
                if last_step and tensor.clock is not None:
                    rows = [row[-1, ...].copy() for row in rows]
                _scatter(results, batch, rows)
            if carries:
                _scatter(outcome.carries, batch, carries)

        if threads == "caller" or len(batches) == 1:
            for batch in batches:
                work(batch)
        else:
            self.model.spread(work, batches)
        return outcome

    def result(self, outputs: Sequence[np.ndarray]) -> Any:
        """Arrange one record's outputs as the Keras model returns them."""
        form = self.signature.output_form
        if form == "array":
            return outputs[0]
        return list(outputs) if form == "list" else dict(zip(self._outputs, outputs, strict=True))

    def results(self, outcome: Outcome) -> list[Any]:
        """Return a result a record, or raise the first failure."""
        outcome.raise_first_failure()
        if self.signature.output_form == "array":
            return outcome.outputs[0]
        return [self.result(outputs) for outputs in zip(*outcome.outputs, strict=True)]

    def _pad(
        self, columns: Sequence[Column], batch: list[int]
    ) -> tuple[dict[str, np.ndarray], dict[int | None, list[int]]]:
        """Return a batch's feeds, and the rows' lengths on each clock where they differ."""
        feeds = {}
        ragged: dict[int | None, list[int]] = {}
        for tensor, column in zip(self.signature.inputs, columns, strict=True):
            feeds[tensor.name], lengths = batching.pad(column, batch, tensor.clock is not None)
            if lengths and min(lengths) < feeds[tensor.name].shape[1]:
                ragged[tensor.clock] = lengths
                if tensor.lengths:
                    feeds[tensor.lengths] = np.array(lengths, np.int32)
        return feeds, ragged

    def _call(
        self, session: Any, feeds: dict[str, np.ndarray], rows: int, states: Sequence[Carry] | None
    ) -> tuple[list[np.ndarray], list[Carry]]:
        if self._states:
            feeds.update(zip(self._states, carry.unpack(states or [self.initial] * rows), strict=True))
        try:
            blocks = session.run(self._outputs_and_states if states else self._outputs, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            shapes = {name: block.shape[1:] for name, block in feeds.items()}
            raise RecordError(f"the model cannot run on shapes {shapes}: {str(error).strip()}") from error
        if not states:
            return blocks, []
        return blocks[: len(self._outputs)], carry.pack(blocks[len(self._outputs) :])


def _trim(block: np.ndarray, lengths: list[int] | None) -> Column:
    if lengths:
        return [block[row, :length] for row, length in enumerate(lengths)]
    return block if block.ndim > 1 else [block[row, ...] for row in range(len(block))]


def _scatter(target: list[Any], positions: list[int], values: Any) -> None:
    for position, value in zip(positions, values, strict=True):
        target[position] = value
