"""Live sequences, fed a chunk at a time."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from serving.atomic import replacing
from serving.errors import RecordError, ServingError, newer_format
from serving.runtime import packing
from serving.runtime.decoding import ctc
from serving.runtime.engine import Engine
from serving.runtime.packing import PackedState
from serving.runtime.records import Record, check_array, check_values
from serving.signature import Tensor
from serving.types import RecordValue, Result, StateValues

FORMAT = 1
CHUNK_STEPS = 2**16  # of a long recording, at a time


class Stream:
    """One live sequence and its state. Make it with `Predictor.stream()`; use it from one thread at a time.

    However a sequence is cut into chunks, the pushes give the result of the whole sequence.
    """

    __slots__ = ("_engine", "_last_class", "_packed")
    _packed: PackedState
    _last_class: int | None  # for `decode_ctc`

    def __init__(self, engine: Engine) -> None:
        engine.require_streaming()
        self._engine = engine
        self.reset()

    def push(self, chunk: RecordValue) -> Result:
        """Feed the next steps, shaped like one record, and return their result.

        An output with a time axis has the steps that this chunk completes, which with strides or a look-ahead
        may be none. Any other covers all the steps so far.
        A push that fails leaves the state as it was.
        """
        engine = self._engine
        outputs, self._packed = engine.run_one(engine.arrays(chunk), self._packed)
        return engine.result(outputs)

    def flush(self, chunk: RecordValue | None = None) -> Result | None:
        """End the sequence, after a last chunk if given. Return the steps that look-ahead delayed, and reset.

        If the model has no look-ahead and there is no chunk, an output without a time axis is None.
        """
        return self._engine.result(self._finish(chunk))

    def decode_ctc(
        self,
        chunk: RecordValue | None = None,
        blank: int = 0,
        *,
        flush: bool = False,
        output: str | None = None,
    ) -> np.ndarray:
        """`push`, or `flush`, and return the labels that this adds, decoded greedily."""
        engine, tensor, before = self._engine, self._engine.choose_output(output), self._last_class
        blank, index = ctc.check_blank(tensor, blank), engine.signature.outputs.index(tensor)
        if flush:
            return ctc.greedy(self._finish(chunk)[index], blank, before)[0]
        outputs, self._packed = engine.run_one(engine.arrays(chunk), self._packed)
        labels, self._last_class = ctc.greedy(outputs[index], blank, before)
        return labels

    def _finish(self, chunk: Any) -> Sequence[Any]:
        signature = self._engine.signature
        if chunk is not None:
            arrays = self._engine.arrays(chunk)
        elif not signature.flush:
            self.reset()
            return [None if tensor.time_axis is None else _no_steps(tensor) for tensor in signature.outputs]
        elif any(t.time_axis is None or t.is_whole or None in t.shape[1:] for t in signature.feeds):
            raise ServingError("This model has inputs that a flush cannot make up. Give it the last chunk.")
        else:
            arrays = list(map(_no_steps, signature.feeds))
        outputs, _ = self._engine.run_alone(Record(arrays, state=self._packed, is_last=True))
        self.reset()
        return outputs

    def reset(self) -> None:
        """Go back to the start of a sequence."""
        self._packed, self._last_class = self._engine.initial, None

    def copy(self) -> Stream:
        """Return a stream that goes its own way from this point."""
        twin = Stream(self._engine)
        twin._packed, twin._last_class = self._packed, self._last_class
        return twin

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state, by name, without a batch axis.

        Assign such a dict, or a list of arrays in the same order, to set it. The flag that tells a model
        with a learned initial state that it has started may be left out, and is then set.
        """
        blocks = packing.unpack([self._packed])
        return {s.name: b[0, ...].copy() for s, b in zip(self._engine.signature.states, blocks, strict=True)}

    @state.setter
    def state(self, values: Stream | StateValues) -> None:
        packed, last_class = packed_state(self._engine, values), None
        if isinstance(values, Stream) and values._engine.model.fingerprint == self._engine.model.fingerprint:
            last_class = values._last_class
        self._packed, self._last_class = packed, last_class

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to a file in .npz format, whole or not at all."""
        state = self.state
        header = {"format": FORMAT, "model": self._engine.model.fingerprint, "states": list(state)}
        header |= {} if self._last_class is None else {"last_class": self._last_class}
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, *state.values(), header=json.dumps(header))

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Take up a state that `save` wrote with the same model file."""
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as saved:
                header = json.loads(str(saved["header"]))
                if header["format"] > FORMAT:
                    raise newer_format("it", header["format"], FORMAT)
                if header["model"] != self._engine.model.fingerprint:
                    raise ServingError("it was saved with another model file. Load that one, or start anew.")
                self.state = {name: saved[f"arr_{i}"] for i, name in enumerate(header["states"])}
                self._last_class = header.get("last_class")
        except ServingError as error:
            raise ServingError(f"Cannot restore {path}: {error}") from None
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ServingError(f"Cannot restore {path}: it is damaged or not a saved stream.") from error


def _no_steps(tensor: Tensor) -> np.ndarray:
    return np.zeros([0, *(size or 0 for size in tensor.shape[1:])], tensor.dtype)


def is_long(engine: Engine, record: Record) -> bool:
    """Whether a whole record is better run in chunks, so that the working memory does not grow with it."""
    signature = engine.signature
    is_possible = signature.flush and len(signature.feeds) == 1 and record.state is None
    return bool(is_possible and len(record.arrays[0]) > 2 * CHUNK_STEPS)


def run_in_chunks(engine: Engine, record: Record) -> None:
    """Give such a record its outputs or a fault."""
    (steps,), state, parts = record.arrays, engine.initial, []
    try:
        check_values(engine.signature.feeds[0], steps)
    except RecordError as error:
        record.fault = error.cause
        return
    for start in range(0, len(steps), CHUNK_STEPS):
        chunk = Record([steps[start : start + CHUNK_STEPS]], state=state)
        chunk.is_last = start + CHUNK_STEPS >= len(steps)
        engine.run([chunk], "caller", checked=True)
        if chunk.fault:
            record.fault = chunk.fault
            return
        parts.append(chunk.outputs)
        state = chunk.state or state
    columns = zip(engine.signature.outputs, *parts, strict=True)
    record.outputs = [rows[-1] if t.time_axis is None else np.concatenate(rows) for t, *rows in columns]


def push_many(engine: Engine, streams: Sequence[Stream], chunks: Any) -> list[Any]:
    """Advance each stream by its chunk in batched calls: all of them, or on an error none."""
    if any(stream._engine is not engine for stream in streams):
        raise ServingError("A stream belongs to another Predictor. Push it through the one that made it.")
    if len(set(streams)) != len(streams):
        raise ServingError("A stream is listed twice. Join its chunks, or push them one after the other.")
    block = chunks if streams else None
    if type(block) is list and set(map(type, chunks)) == {np.ndarray}:
        with suppress(ValueError):  # chunks of one shape run quicker as a block
            block = np.array(chunks)
    results, states = engine.run_block(block, [s._packed for s in streams]) or _push_each(
        engine, streams, chunks
    )
    for stream, state in zip(streams, states, strict=True):
        stream._packed = state
    return results


def _push_each(engine: Engine, streams: Sequence[Stream], chunks: Any) -> tuple[list[Any], list[Any]]:
    records = engine.records(chunks)
    if len(records) != len(streams):
        raise ServingError(f"Got {len(records)} chunks for {len(streams)} streams. Give one for each.")
    for stream, record in zip(streams, records, strict=True):
        record.state = stream._packed
    return engine.results(engine.run(records)), [record.state for record in records]


def packed_state(engine: Engine, values: Any) -> PackedState:
    """Check and pack a state: a dict by name, arrays in order, or a stream of this or another model."""
    if isinstance(values, Stream):
        if values._engine is engine:
            return values._packed
        pairs = zip(values._engine.signature.states, values.state.values(), strict=True)
        values = [array for state, array in pairs if not state.started]
    states = engine.signature.states
    names = [state.name for state in states if not state.started]
    if not isinstance(values, Mapping):
        arrays = [values] if isinstance(values, np.ndarray) else list(values)
        if len(arrays) != len(names):
            raise ServingError(f"The model has {len(names)} states, {names}, but got {len(arrays)}.")
        values = dict(zip(names, arrays, strict=True))
    flags = {s.name: np.ones([n or 1 for n in s.shape], s.dtype) for s in states if s.started}
    given = {**flags, **values}
    if given.keys() != {state.name for state in states}:
        raise ServingError(f"The model's states are {names}, but {list(values)} were given.")
    try:
        blocks = [check_array(Tensor(s.name, s.dtype, s.shape), given[s.name])[None] for s in states]
    except RecordError as error:
        raise ServingError(f"Cannot set the state: {error}") from None
    return packing.pack(blocks)[0]
