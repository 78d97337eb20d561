"""Runs a reloaded file on batches of the model's inputs, as `serving` would."""

from collections.abc import Sequence

import numpy as np

from keras_gated.analysis.probes import MismatchError
from keras_gated.export.formats import NamedArrays, Reloaded
from serving.runtime import batching
from serving.runtime.records import Record, check_values, raise_first_fault
from serving.runtime.text import TextEncoder
from serving.signature import Signature, resized

Batch = Sequence[np.ndarray]
"""An array for each flat input or output."""

EXTRA_STEPS = 3  # of padding beyond the longest row


class FeedEncoder:
    """Turns the model's inputs into the graph's, which may have ids in place of text."""

    def __init__(self, signature: Signature) -> None:
        self._inputs = signature.inputs
        self._text = TextEncoder(self._inputs) if any(tensor.ids for tensor in self._inputs) else None

    def rows(self, rows: Sequence[Batch]) -> Sequence[Batch]:
        if not self._text:
            return rows
        records = [
            Record([check_values(t, x) if t.is_text else x for t, x in zip(self._inputs, row, strict=True)])
            for row in rows
        ]
        self._text(records)
        raise_first_fault(records)
        return [record.arrays for record in records]

    def batch(self, batch: Batch) -> Batch:
        if not self._text:
            return batch
        rows = self.rows([[x[row, ...] for x in batch] for row in range(len(batch[0]))])
        return list(map(_stacked, zip(*rows, strict=True)))


class Runner:
    """Each method raises MismatchError if the file fails."""

    def __init__(self, reloaded: Reloaded, signature: Signature) -> None:
        self._reloaded, self.signature, self._encoder = reloaded, signature, FeedEncoder(signature)

    def all_results(self, batch: Batch) -> NamedArrays:
        return self._run(self._encoder.batch(batch), {})

    def whole(self, batch: Batch) -> Batch:
        """The outputs for whole sequences."""
        return self._outputs(self.all_results(batch))

    def streamed(self, batch: Batch) -> Batch:
        """The outputs for a batch that comes in uneven chunks."""
        signature, feeds = self.signature, self._encoder.batch(batch)
        pairs = list(zip(signature.feeds, feeds, strict=True))
        length = min(x.shape[1] for tensor, x in pairs if tensor.is_streamed)
        starts = sorted({start for start in (0, 1, 4, length * 2 // 3) if start < length})
        chunks, states = [], NamedArrays()
        for steps in map(slice, starts, [*starts[1:], None], strict=True):
            if signature.flush and steps.stop:
                states[signature.flush] = np.zeros(len(feeds[0]), np.int32)
            results = self._run([x[:, steps] if tensor.is_streamed else x for tensor, x in pairs], states)
            states = {state.name: results[state.output] for state in signature.states}
            chunks.append(self._outputs(results))
        streamed = {tensor.time_axis for tensor in signature.feeds if tensor.is_streamed}
        return [
            np.concatenate(parts, 1) if tensor.time_axis in streamed else parts[-1]
            for tensor, *parts in zip(signature.outputs, *chunks, strict=True)
        ]

    def padded(self, rows: Sequence[Batch]) -> list[Batch]:
        """Each row's outputs, as a batch of one, from one padded batch of them all."""
        signature, feeds, lengths = self.signature, [], {}
        for tensor, column in zip(signature.feeds, zip(*self._encoder.rows(rows), strict=True), strict=True):
            feeds.append(block := _stacked(column))
            if tensor.time_axis is not None:
                lengths[tensor.time_axis] = np.array(list(map(len, column)), np.int32)
                feeds[-1] = np.pad(block, [(0, 0), (0, EXTRA_STEPS), *[(0, 0)] * (block.ndim - 2)])
        named = {t.lengths: lengths[t.time_axis or 0] for t in signature.feeds if t.lengths}
        together = self._outputs(self._run(feeds, named))
        return [
            [
                y[[row]] if t.time_axis is None else y[[row], : resized(lengths[t.time_axis][row], t.resizes)]
                for y, t in zip(together, signature.outputs, strict=True)
            ]
            for row in range(len(rows))
        ]

    def _outputs(self, results: NamedArrays) -> Batch:
        return [results[tensor.name] for tensor in self.signature.outputs]

    def _run(self, feeds: Batch, others: NamedArrays) -> NamedArrays:
        """Unless `others` say otherwise, the sequences start and end with this call."""
        signature, rows = self.signature, len(feeds[0])
        named = {s.name: np.zeros([rows, *(n or 1 for n in s.shape)], s.dtype) for s in signature.states}
        if signature.flush:
            named[signature.flush] = np.ones(rows, np.int32)
        named |= {tensor.name: x for tensor, x in zip(signature.feeds, feeds, strict=True)}
        try:
            return self._reloaded(named | others)
        except MemoryError:
            raise
        except Exception as error:  # the runtimes' errors share no narrower base
            shapes = [x.shape for x in feeds]
            raise MismatchError(f"The export fails on inputs of shape {shapes}: {error!s:.400}") from error


def _stacked(rows: Sequence[np.ndarray]) -> np.ndarray:
    """A batch with zeros after the short rows, and as in Keras after the characters of short words."""
    if rows[0].ndim == 2:
        width = max(row.shape[1] for row in rows)
        rows = [np.pad(row, [(0, 0), (0, width - row.shape[1])]) for row in rows]
    return batching.pad(rows)[0]
