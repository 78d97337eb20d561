"""Runs records: the one place where batches are fed and trimmed, and where a record gets its outputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal

import numpy as np

from serving.compat.ort_errors import RUN_ERRORS
from serving.errors import ModelError, RecordError, ServingError, SessionError
from serving.runtime import batching, encoder, packing
from serving.runtime.model import Model
from serving.runtime.packing import PackedState
from serving.runtime.records import (
    Arrays,
    Record,
    as_records,
    check_record,
    check_shape,
    check_steps,
    check_values,
    raise_first_fault,
)
from serving.runtime.session import raise_if_out_of_memory
from serving.runtime.steady import SteadyPushes
from serving.signature import Tensor, resized

Threads = Literal["any", "one a batch", "caller"]
"""Which threads run the batches: all as is quickest, all but only one for each batch, or the caller's."""

# The steps, and the size of any other free axis, of made-up records that a sound model should take one of.
DUMMY_SIZES = ((16, 32), (120, 32), (4, 128))


class _RefusedError(Exception):
    """onnxruntime raised an error that some record of the batch may have caused."""


class Engine:
    """Gives each record the answer that it would get alone. Safe to call from several threads."""

    def __init__(self, model: Model) -> None:
        if model.signature.raft:
            raise ModelError(
                f"{model.path} is a RAFT export. Run it with `gated-serving flow` or `FlowEstimator`."
            )
        self.model = model
        self.signature = signature = model.signature
        self.initial = packing.initial(signature.states)
        self._outputs = [tensor.name for tensor in signature.outputs]
        self._counts = list(dict.fromkeys(tensor.counts for tensor in signature.outputs if tensor.counts))
        self._fetched = self._outputs + self._counts
        self._fetched_and_states = self._fetched + [state.output for state in signature.states]
        self._states = [state.name for state in signature.states]
        self._totals = [
            (i, replace(t, min_steps=t.min_total)) for i, t in enumerate(signature.feeds) if t.min_total
        ]
        self._steady = SteadyPushes(model) if signature.flush and not signature.is_random else None
        self._text = None
        if any(tensor.is_text for tensor in signature.inputs):
            from serving.runtime.text import TextEncoder

            self._text = TextEncoder(signature.inputs, signature.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.model,)

    @cached_property
    def encoder(self) -> Engine:
        """The part of the model that gives its `context`."""
        return Engine(self.model.part(*encoder.encoder_of(self.signature)))

    @cached_property
    def decoder(self) -> Engine:
        """The rest of the model, which takes that after its own feeds."""
        return (
            Engine(self.model.part(*encoder.decoder_of(self.signature))) if self.signature.context else self
        )

    @property
    def takes_text(self) -> bool:
        return self._text is not None

    def encode(self, records: Sequence[Record]) -> Sequence[Record]:
        """Put ids in place of the text of checked records, or give them a fault."""
        if self._text and records:
            self._text(records)
        return records

    def records(self, given: Any) -> Sequence[Record]:
        """What `run` takes, from records in any form that a user may give. Or raise RecordError."""
        records = as_records(self.signature.inputs, given, self.signature.layout)
        if self._text:
            raise_first_fault(self.encode(records))
        return records

    def arrays(self, given: Any) -> Arrays:
        """What `run_one` takes, from one record in any form. Or raise RecordError."""
        arrays = check_record(self.signature.inputs, given, self.signature.layout)
        if not self._text:
            return arrays
        (record,) = self.encode([Record(arrays)])
        if record.fault:
            raise RecordError(record.fault)
        return record.arrays

    def require_streaming(self) -> None:
        """Raise ModelError unless the export carries state."""
        if not self._states:
            raise ModelError(
                f"{self.model.path.name} is not a streaming export. Export the model with streaming=True, "
                "or for a file made elsewhere, name its `states`."
            )

    def choose_output(self, name: str | None, time_axis: int | None = None) -> Tensor:
        """The output of this name, or else the only one that has steps, on `time_axis` if that is given."""
        outputs = self.signature.outputs
        timed = [t for t in outputs if t.time_axis is not None and time_axis in (None, t.time_axis)]
        fitting = timed or outputs if name is None else [t for t in outputs if t.name == name]
        if len(fitting) != 1:
            raise ServingError(f"Say with `output=` which of {self._outputs} is meant.")
        return fitting[0]

    def run_one(self, arrays: Arrays, state: PackedState | None = None) -> tuple[Arrays, PackedState]:
        """Run checked arrays with no planning or padding. Return the outputs and, given a state, the next."""
        if self._steady and state:
            with suppress(*RUN_ERRORS):  # the general way finds the cause
                if ran := self._steady.run(arrays, state):
                    return ran
        if self.signature.flush or self._totals or (self._text and not all(array.size for array in arrays)):
            return self.run_alone(Record(arrays, state=state))
        feeds = self._state_feeds([state or self.initial])
        for position, tensor in enumerate(self.signature.feeds):
            feeds[tensor.name] = arrays[position][None]
        try:
            blocks, states = self._call(self.model.wide, feeds, carried=state is not None)
        except _RefusedError:
            return self.run_alone(Record(arrays, state=state))
        return [block[0, ...] for block in blocks], states[0] if states else self.initial

    def run_alone(self, record: Record) -> tuple[Arrays, PackedState]:
        """Like `run_one`, for any checked record."""
        self.run([record], checked=True)
        if record.fault:
            raise RecordError(record.fault) from None
        return record.outputs, record.state or self.initial

    def run_block(
        self, block: Any, states: Sequence[PackedState] = ()
    ) -> tuple[list[Any], list[PackedState]] | None:
        """Run a batch array for a model's one input, whose rows need no sorting or padding.

        Return each row's result and, given states, its next one. Return None if `block` is anything else
        or if any row fails: `run` then finds the record at fault.
        """
        tensor, *others = self.signature.feeds
        if others or type(block) not in (np.ndarray, np.memmap) or not block.ndim or not len(block):
            return None
        if self.signature.flush or self._text or self._totals:
            return None
        if states and (len(states) != len(block) or len({layout for layout, _ in states}) > 1):
            return None

        def work(rows: slice) -> None:
            feeds = {tensor.name: check_values(tensor, np.asarray(block[rows]))}
            feeds |= self._state_feeds(states[rows] or [self.initial] * len(block[rows]))
            blocks, carried = self._call(session, feeds, carried=bool(states))
            results[rows] = self._arranged([_trim(y, None) for y in blocks])
            if states:
                after[rows] = carried

        try:
            check_shape(tensor, block.shape[1:])
            parts = batching.plan_block(self.signature, block)
            session = self.model.wide if len(parts) == 1 else self.model.narrow
            results: list[Any] = [None] * len(block)
            after: list[Any] = [None] * len(block)
            self.model.spread(work, parts)
        except RecordError, _RefusedError:
            return None
        return results, after

    def run(
        self,
        records: Sequence[Record],
        threads: Threads = "any",
        checked: bool = False,
        last_step: bool = False,
    ) -> Sequence[Record]:
        """Give each record its outputs and next state, or else its fault, and return the records.

        Args:
            records: Records whose shapes fit, with one type for each input. All have a state, or none.
            threads: See `Threads`.
            checked: Whether their values are known to fit too.
            last_step: Keep only the last step of each output that has a time axis.

        Raises:
            MemoryError, SessionError: The failure is no record's fault.
        """
        sound = list(filter(self._is_long_enough, records)) if self._totals else records
        if not sound:
            return records
        batches = batching.plan(self.signature, sound)
        session = self.model.wide if len(batches) == 1 and threads == "any" else self.model.narrow
        suspects: list[Record] = []

        def work(batch: list[Record]) -> None:
            try:
                self._run_batch(session, batch, checked, last_step)
            except RecordError:
                if sound := [record for record in batch if self._check(record)]:
                    work(sound)
            except _RefusedError:
                if len(batch) == 1:
                    suspects.extend(batch)
                else:  # halve the batch until the records at fault stand alone
                    work(batch[: len(batch) // 2])
                    work(batch[len(batch) // 2 :])

        if threads == "caller" or len(batches) == 1:
            for batch in batches:
                work(batch)
        else:
            self.model.spread(work, batches)
        if suspects:
            self._judge(session, suspects, records, last_step)
        return records

    def step(self, session: Any, feeds: dict[str, np.ndarray], names: list[str]) -> list[np.ndarray]:
        """Some of the graph's outputs, for rows that the model has run before."""
        try:
            return self._fetch(session, names, feeds)
        except _RefusedError as error:
            raise self._broken(error) from error

    def dummies(self) -> Iterator[Arrays]:
        """Made-up records of zeros, one of which a sound model should take."""
        for steps, size in DUMMY_SIZES:
            yield [
                np.zeros(
                    [
                        n or (size if axis or t.time_axis is None else max(steps, t.min_steps, t.min_total))
                        for axis, n in enumerate(t.shape)
                    ],
                    t.dtype,
                )
                for t in self.signature.feeds
            ]

    def result(self, outputs: Arrays) -> Any:
        """Arrange one record's outputs as the Keras model returns them."""
        form = self.signature.output_form
        if form == "array":
            return outputs[0]
        return list(outputs) if form == "list" else dict(zip(self._outputs, outputs, strict=True))

    def results(self, records: Sequence[Record]) -> list[Any]:
        """Return a result a record, or raise the first fault."""
        raise_first_fault(records)
        return self._arranged([[r.outputs[i] for r in records] for i in range(len(self._outputs))])

    def _arranged(self, columns: Sequence[Any]) -> Any:
        if self.signature.output_form == "array":
            return columns[0]
        return [self.result(outputs) for outputs in zip(*columns, strict=True)]

    def pad(
        self, batch: Sequence[Record], checked: bool = False
    ) -> tuple[dict[str, np.ndarray], dict[int | None, list[int]]]:
        """Return a batch's feeds, and the rows' lengths on each time axis where they differ."""
        feeds = {}
        ragged: dict[int | None, list[int]] = {}
        for position, tensor in enumerate(self.signature.feeds):
            block, lengths = batching.pad([record.arrays[position] for record in batch])
            feeds[tensor.name] = block if checked else check_values(tensor, block)
            if lengths:
                ragged[tensor.time_axis] = lengths
                if tensor.lengths:
                    feeds[tensor.lengths] = np.array(lengths, np.int32)
        if self._states:
            feeds |= self._state_feeds([record.state or self.initial for record in batch])
        if self.signature.flush:
            feeds[self.signature.flush] = np.array([r.is_last or not r.state for r in batch], np.int32)
        return feeds, ragged

    def _state_feeds(self, states: Sequence[PackedState]) -> dict[str, np.ndarray]:
        return dict(zip(self._states, packing.unpack(states), strict=True)) if self._states else {}

    def _is_long_enough(self, record: Record) -> bool:
        """A chunk may have any length, but a whole sequence must fill the model's windows."""
        try:
            for position, tensor in self._totals if record.state is None else ():
                check_steps(tensor, len(record.arrays[position]), tensor.name)
        except RecordError as error:
            record.fault = error.cause
        return record.fault is None

    def _check(self, record: Record) -> bool:
        try:
            for tensor, array in zip(self.signature.feeds, record.arrays, strict=True):
                check_values(tensor, array)
        except RecordError as error:
            record.fault = error.cause
        return record.fault is None

    def _run_batch(self, session: Any, batch: Sequence[Record], checked: bool, last_step: bool) -> None:
        feeds, ragged = self.pad(batch, checked)
        blocks, states = self._call(session, feeds, carried=batch[0].state is not None)
        columns = []
        counts = dict(zip(self._counts, blocks[len(self._outputs) :], strict=True))
        for tensor, block in zip(self.signature.outputs, blocks, strict=False):
            lengths = ragged.get(tensor.time_axis)
            if tensor.counts:
                lengths = counts[tensor.counts].tolist()
            elif lengths and tensor.resizes:
                lengths = resized(np.array(lengths), tensor.resizes).tolist()
            rows = _trim(block, lengths)
            if last_step and tensor.time_axis is not None:
                rows = [row[-1, ...].copy() if len(row) else row for row in rows]
            columns.append(rows)
        for record, outputs in zip(batch, zip(*columns, strict=True), strict=True):
            record.outputs = outputs
        for record, state in zip(batch, states, strict=bool(states)):
            record.state = state

    def _call(
        self, session: Any, feeds: dict[str, np.ndarray], carried: bool
    ) -> tuple[list[np.ndarray], list[PackedState]]:
        if not carried:
            return self._fetch(session, self._fetched, feeds), []
        blocks = self._fetch(session, self._fetched_and_states, feeds)
        return blocks[: len(self._fetched)], packing.pack(blocks[len(self._fetched) :])

    def _fetch(self, session: Any, names: list[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(names, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise_if_out_of_memory(error)
            if isinstance(error, RUN_ERRORS):
                raise _RefusedError(str(error).strip()) from error
            raise self._broken(error) from error

    def _judge(
        self, session: Any, suspects: list[Record], records: Sequence[Record], last_step: bool
    ) -> None:
        """Blame records that fail alone a second time, provided that the session then runs another."""
        cause = None
        for record in suspects:
            try:
                self._run_batch(session, [record], checked=False, last_step=last_step)
            except _RefusedError as error:
                cause = error
                record.fault = f"the model cannot run on shapes {[a.shape for a in record.arrays]}: {error}"
        if cause is None:
            return
        for arrays in chain(
            islice((record.arrays for record in records if record.outputs), 1), self.dummies()
        ):
            with suppress(_RefusedError):
                return self._run_batch(session, [Record(arrays)], checked=False, last_step=False)
        raise self._broken(cause) from cause

    def _broken(self, cause: Exception) -> SessionError:
        return SessionError(
            f"onnxruntime cannot run {self.model.path.name}, and no record is to blame: "
            f"{str(cause).strip()}. Try again, or export the model anew."
        )


def _trim(block: np.ndarray, lengths: list[int] | None) -> Arrays | np.ndarray:
    if lengths:
        return [block[row, :length] for row, length in enumerate(lengths)]
    return block if block.ndim > 1 else [block[row, ...] for row in range(len(block))]
