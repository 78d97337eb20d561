"""Turns a request's padded blocks into records, and their results back into blocks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from serving.errors import RecordError
from serving.runtime.decoding import classes
from serving.runtime.decoding.sampling import check_seed
from serving.runtime.records import Record, check_record, check_shape, describe_shape
from serving.runtime.tasks import DecodeCtc, Predict
from serving.server.limits import Limits, Refusal, require_within
from serving.server.protocol import Request
from serving.server.served import ServedSequences
from serving.signature import Tensor, resized

PART = 1024  # the rows that are records at one time, as a record takes more memory than a short row


class RequestRows:
    """A checked request. Take each of its `parts` through `records`, the model and `keep`; then `blocks`."""

    def __init__(self, model: ServedSequences, request: Request, limits: Limits) -> None:
        self.model, self.request, self._limits = model, request, limits
        task, tensors = request.task, request.tensors
        if (rate := request.parameters.sample_rate) and (
            expected_rate := model.signature.sample_rate
        ) not in (0, rate):
            raise Refusal(
                f"The request's sample rate is {rate} Hz, and the model's {expected_rate} Hz. Resample it."
            )
        self._inputs = inputs = task.inputs(model.engine)
        self._outputs = model.outputs if type(task) is Predict else task.outputs(model.engine)
        names = [tensor.name for tensor in inputs]
        if tensors.keys() - model.lengths != set(names):
            raise Refusal(f"The model's inputs are {names}, but {list(tensors)!r:.200} were given.")
        self._blocks = blocks = [tensors[name] for name in names]
        self._steps: dict[int | None, int] = {}
        for tensor, block in zip(inputs, blocks, strict=True):
            is_one_string = tensor.is_text and tensor.shape in ((), (1,)) and block.shape[1:] in ((), (1,))
            if (block.ndim != len(tensor.shape) + 1 and not (is_one_string and block.ndim)) or (
                len(block) != len(blocks[0])
            ):
                raise Refusal(
                    f"Input {tensor.name!r} has shape {list(block.shape)}. Give a batch axis, of one size "
                    f"for all inputs, and then {describe_shape(tensor)}."
                )
            if is_one_string:
                blocks[names.index(tensor.name)] = block.reshape(-1, *tensor.shape)
            if tensor.time_axis is not None:
                self._steps[tensor.time_axis] = block.shape[1]
        self.count = len(blocks[0])
        self.parts = [range(start, min(start + PART, self.count)) for start in range(0, self.count, PART)]
        self._charged = np.zeros(2, object) if model.engine.takes_text else None
        if self._charged is None:
            steps, values = self._cost([block[0, ...] for block in blocks])
            self._require(self.count * steps, self.count * values)
        else:
            require_within(self.count, limits.max_steps, "steps")
            strings = (string for block in blocks if block.dtype.kind == "O" for string in block.flat)
            require_within(sum(map(len, filter(None, strings))), limits.max_text, "characters")
        self._lengths = self._row_lengths() if len(tensors) > len(inputs) else {}
        self._kept: dict[str, list[tuple[np.ndarray, list[int]]]] = {}
        self._strings = 0
        if task.uses_positions:
            check_seed(task.seed, self.count)
        if request.outputs:
            self._check_outputs()

    def records(self, part: range) -> list[Record]:
        """Some rows, checked and without their padding. Raises RecordError."""
        inputs, lengths, records = self._inputs, self._lengths, []
        # Values that have the model's type are left for the engine, which checks a whole batch at once.
        is_typed = self._charged is None and [block.dtype for block in self._blocks] == self.model.dtypes
        for row in part:
            arrays: Any = [
                block[row, : lengths[tensor.time_axis][row]]
                if tensor.time_axis in lengths
                else block[row, ...]
                for tensor, block in zip(inputs, self._blocks, strict=True)
            ]
            try:
                if is_typed and len(arrays) == 1:
                    check_shape(inputs[0], arrays[0].shape)
                else:
                    arrays = check_record(inputs, arrays if len(arrays) > 1 else arrays[0])
            except RecordError as error:
                raise RecordError(error.cause, row) from None
            records.append(Record(arrays, position=row))
        if self._charged is not None:
            raise_fault(self.model.engine.encode(records))
            for record in records:
                self._charged += self._cost(record.arrays)
            self._require(*self._charged)
        return records

    def keep(self, records: Sequence[Record]) -> None:
        """Stack the outputs of a part's records. Raises RecordError if one has a fault."""
        raise_fault(records)
        wanted = self.request.outputs
        for index, tensor in enumerate(self._outputs):
            if wanted and tensor.name not in wanted and f"{tensor.name}_lengths" not in wanted:
                continue
            rows = [record.outputs[index] for record in records]
            if best := tensor.name in wanted and wanted[tensor.name].classification:
                self._strings += sum(row.size // row.shape[-1] * min(best, row.shape[-1]) for row in rows)
                require_within(self._strings, self._limits.max_strings, "strings")
                rows = [classes.ranked(tensor, row, best) for row in rows]
            lengths = [] if tensor.time_axis is None else list(map(len, rows))
            self._kept.setdefault(tensor.name, []).append(
                (self._joined(tensor, [r[None] for r in rows]), lengths)
            )

    def blocks(self) -> dict[str, np.ndarray]:
        """The outputs that were asked for. Those with steps have zeros after each row's own."""
        blocks, counts, wanted = {}, {}, self.request.outputs
        for tensor in self._outputs:
            if not (parts := self._kept.get(tensor.name)):
                continue
            steps, name = 0, f"{tensor.name}_lengths"
            if tensor.time_axis in self._steps and not (
                tensor.counts and self.request.parameters.sequence_id
            ):
                steps = int(resized(self._steps[tensor.time_axis], tensor.resizes)) if self._lengths else 0
            blocks[tensor.name] = self._joined(tensor, [block for block, _ in parts], steps)
            # Where an output's steps are not an input's, the client cannot know each row's.
            is_unknown = tensor.time_axis not in self._steps or (tensor.resizes and self._lengths)
            if tensor.time_axis is not None and (is_unknown or name in wanted):
                counts[name] = np.array([n for _, lengths in parts for n in lengths], np.int32)
        blocks |= {name: block for name, block in counts.items() if name not in blocks}
        return {name: blocks[name] for name in wanted} if wanted else blocks

    def _joined(self, tensor: Tensor, blocks: Sequence[np.ndarray], steps: int = 0) -> np.ndarray:
        if len(blocks) == 1 and not steps:
            return blocks[0]
        timed = tensor.time_axis is not None
        if len({block.shape[1 + timed :] for block in blocks}) > 1:
            raise Refusal(f"The rows of output {tensor.name!r} differ in shape. Send them one by one.")
        if not timed:
            return np.concatenate(blocks)
        first, start = blocks[0], 0
        shape = sum(map(len, blocks)), max(steps, *(block.shape[1] for block in blocks)), *first.shape[2:]
        require_within(math.prod(shape), self._limits.max_body, "values, with its answer's padding")
        joined = np.full(shape, "", object) if first.dtype.kind == "O" else np.zeros(shape, first.dtype)
        for block in blocks:
            joined[start : start + len(block), : block.shape[1]] = block
            start += len(block)
        return joined

    def _cost(self, arrays: Sequence[np.ndarray]) -> tuple[int, int]:
        steps, per_step, besides = self.model.sizes.split(arrays)
        task = self.request.task
        more_beams = task.beam_size - 1
        values = (steps + getattr(task, "steps", 0) + more_beams) * per_step + besides
        if isinstance(task, DecodeCtc):
            values += 4 * more_beams * steps  # the search keeps two int64 for each beam and step
        return task.total_steps(self.model.engine, steps), values

    def _require(self, steps: int, values: int) -> None:
        require_within(steps, self._limits.max_steps, "steps")
        require_within(values, self._limits.max_body, "values in its inputs, outputs and attention")

    def _check_outputs(self) -> None:
        known = {tensor.name: tensor for tensor in self._outputs}
        counts = {f"{tensor.name}_lengths" for tensor in self._outputs if tensor.time_axis is not None}
        for name, asked in self.request.outputs.items():
            if name not in known and name not in counts:
                raise Refusal(f"There is no output {name!r}. The outputs are {list(known)}.")
            if asked.classification and (name in counts or known[name].is_text or not known[name].step_shape):
                raise Refusal(f"Output {name!r} holds no scores, so it has no classification.")

    def _row_lengths(self) -> dict[int | None, list[int]]:
        model, tensors = self.model, self.request.tensors
        lengths: dict[int | None, list[int]] = {}
        for name in tensors.keys() & model.lengths:
            given, time_axis = tensors[name].ravel(), model.lengths[name]
            pairs = zip(self._inputs, self._blocks, strict=True)
            rows, steps = min(block.shape[:2] for tensor, block in pairs if tensor.time_axis == time_axis)
            if given.dtype.kind not in "iu" or len(given) != rows or given.min() < 1 or given.max() > steps:
                raise Refusal(f"{name!r} must hold an integer from 1 to {steps} for each of the {rows} rows.")
            if lengths.setdefault(time_axis, given.tolist()) != given.tolist():
                raise Refusal(f"{name!r} disagrees with the lengths of an input that has the same steps.")
        return lengths


def raise_fault(records: Sequence[Record]) -> None:
    """Raise RecordError, with its row in the request, if any record has a fault."""
    for record in records:
        if record.fault:
            raise RecordError(record.fault, record.position)
