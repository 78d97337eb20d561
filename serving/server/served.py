"""One served model: turns a request's padded blocks into records, and their results back into blocks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from serving.errors import RecordError
from serving.runtime.batching import Sizes
from serving.runtime.engine import Engine
from serving.runtime.model import Model
from serving.runtime.records import Record, check_record, describe_shape
from serving.server import protocol
from serving.server.limits import Limits, Refusal
from serving.signature import resized


class Served:
    """A model under the stem of its file's name."""

    def __init__(self, path: Path, threads: int | None) -> None:
        self.name = path.stem
        self.engine = Engine(Model(path, threads))
        self.signature = self.engine.signature
        self.sizes = Sizes(self.signature)
        self._inputs = [tensor.name for tensor in self.signature.inputs]
        self._outputs = [tensor.name for tensor in self.signature.outputs]
        # Where an output's steps are not the input's, a request with lengths gets that output's back.
        self._counts = {
            f"{t.name}_lengths": index for index, t in enumerate(self.signature.outputs) if t.resizes
        }
        timed = [tensor for tensor in self.signature.inputs if tensor.clock is not None]
        # The clock that each optional tensor of row lengths applies to.
        clocks = {name: t.clock for t in timed for name in (t.lengths, f"{t.name}_lengths") if name}
        if len({tensor.clock for tensor in timed}) == 1:
            clocks["lengths"] = timed[0].clock
        self._lengths = {name: clock for name, clock in clocks.items() if name not in self._inputs}

    def metadata(self) -> dict[str, Any]:
        """The protocol's description of the model."""
        return {
            "name": self.name,
            "versions": ["1"],
            "platform": "onnxruntime_onnx",
            "inputs": [protocol.describe(tensor) for tensor in self.signature.inputs],
            "outputs": [protocol.describe(tensor) for tensor in self.signature.outputs],
        }

    def records(self, request: protocol.Request, limits: Limits) -> tuple[list[Record], int]:
        """Check a request. Return its rows, without padding, and how many values go in and come out."""
        inputs, tensors = self.signature.inputs, request.tensors
        if unknown := request.outputs.keys() - self._outputs - self._counts.keys():
            raise Refusal(f"There is no output {sorted(unknown)!r:.200}. The outputs are {self._outputs}.")
        if tensors.keys() - self._lengths != set(self._inputs):
            raise Refusal(f"The model's inputs are {self._inputs}, but {list(tensors)!r:.200} were given.")
        blocks = [tensors[name] for name in self._inputs]
        for tensor, block in zip(inputs, blocks, strict=True):
            if block.ndim != len(tensor.shape) + 1 or len(block) != len(blocks[0]):
                raise Refusal(
                    f"Input {tensor.name!r} has shape {list(block.shape)}. Give a batch axis, of one size "
                    f"for all inputs, and then {describe_shape(tensor)}."
                )
        rows = len(blocks[0])
        steps, per_step, besides = self.sizes.split([block[0, ...] for block in blocks])
        steps, values = rows * steps, rows * (steps * per_step + besides)
        if steps > limits.max_steps:
            raise Refusal(
                f"The request has {steps} steps, over the limit of {limits.max_steps}. Split it.", 413
            )
        if values > limits.max_body:
            raise Refusal(
                f"Its inputs and outputs would hold {values} values, over the limit of {limits.max_body}. "
                "Split it.",
                413,
            )
        lengths = self._row_lengths(tensors, blocks)
        records = []
        for row in range(rows):
            arrays = [
                block[row, : lengths[tensor.clock][row]] if tensor.clock in lengths else block[row, ...]
                for tensor, block in zip(inputs, blocks, strict=True)
            ]
            try:
                records.append(Record(check_record(inputs, arrays if len(arrays) > 1 else arrays[0])))
            except RecordError as error:
                raise RecordError(error.cause, row) from None
        return records, values

    def blocks(self, request: protocol.Request, records: Sequence[Record]) -> dict[str, np.ndarray]:
        """Stack each output's rows. Those with steps get zeros up to what the request's length gives."""
        outputs = list(zip(*(record.outputs for record in records), strict=True))
        is_padded = len(request.tensors) > len(self._inputs)
        counts = {
            name: np.array(list(map(len, outputs[index])), np.int32)
            for name, index in self._counts.items()
            if (is_padded or name in request.outputs) and name not in self._outputs
        }
        if len(records) == 1 and not is_padded:
            return {name: rows[0][None] for name, rows in zip(self._outputs, outputs, strict=True)} | counts
        steps = {
            t.clock: request.tensors[t.name].shape[1] for t in self.signature.inputs if t.clock is not None
        }
        blocks = {}
        for tensor, rows in zip(self.signature.outputs, outputs, strict=True):
            timed = tensor.clock in steps
            if len({row.shape[timed:] for row in rows}) > 1:
                raise Refusal(f"The rows of output {tensor.name!r} differ in shape. Send them one by one.")
            shape = rows[0].shape
            if tensor.clock in steps and not (tensor.counts and request.sequence_id):
                shape = (int(resized(steps[tensor.clock], tensor.resizes)), *shape[1:])
            blocks[tensor.name] = block = np.zeros((len(rows), *shape), rows[0].dtype)
            for index, row in enumerate(rows):
                block[(index, slice(len(row))) if timed else index] = row
        return blocks | counts

    def _row_lengths(
        self, tensors: Mapping[str, np.ndarray], blocks: Sequence[np.ndarray]
    ) -> dict[int | None, list[int]]:
        lengths: dict[int | None, list[int]] = {}
        for name in tensors.keys() & self._lengths:
            given, clock = tensors[name].ravel(), self._lengths[name]
            rows, steps = min(
                b.shape[:2] for t, b in zip(self.signature.inputs, blocks, strict=True) if t.clock == clock
            )
            if given.dtype.kind not in "iu" or len(given) != rows or given.min() < 1 or given.max() > steps:
                raise Refusal(f"{name!r} must hold an integer from 1 to {steps} for each of the {rows} rows.")
            if lengths.setdefault(clock, given.tolist()) != given.tolist():
                raise Refusal(f"{name!r} disagrees with the lengths of an input that has the same steps.")
        return lengths
