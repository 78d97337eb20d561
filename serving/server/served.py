"""One version of a served model."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from serving import jsonio
from serving.errors import SessionError
from serving.runtime.batching import Sizes
from serving.runtime.engine import Engine
from serving.runtime.model import Model
from serving.runtime.records import Arrays, Record
from serving.runtime.tasks import Predict
from serving.server import costs, protocol
from serving.signature import Tensor


class Served:
    """A loaded file.

    Attributes:
        about: A JSON object with its name and version.
        outputs: What a request with no task gets.
    """

    def __init__(self, name: str, version: int, model: Model) -> None:
        self.name, self.version, self.model, self.signature = name, str(version), model, model.signature
        self.about = jsonio.dumps({"model_name": name, "model_version": self.version})
        self.outputs: Sequence[Tensor] = model.signature.outputs

    def metadata(self, versions: Sequence[str]) -> dict[str, Any]:
        """The protocol's description of the model."""
        return {
            "name": self.name,
            "versions": versions,
            "platform": "onnxruntime_onnx",
            "inputs": list(map(protocol.describe, self.signature.inputs)),
            "outputs": list(map(protocol.describe, self.outputs)),
        }


class ServedSequences(Served):
    """Any but a RAFT, with what its requests need to know of it.

    Attributes:
        lengths: The time axis that each optional tensor of row lengths applies to.
    """

    def __init__(self, name: str, version: int, model: Model) -> None:
        super().__init__(name, version, model)
        self.engine, self.sizes = Engine(model), Sizes(model.signature)
        self.inputs = [tensor.name for tensor in self.signature.inputs]
        self.dtypes = [np.dtype(tensor.dtype) for tensor in self.signature.inputs]
        self.outputs = Predict().outputs(self.engine)
        timed = [tensor for tensor in self.signature.inputs if tensor.time_axis is not None]
        time_axes = {name: t.time_axis for t in timed for name in (t.lengths, f"{t.name}_lengths") if name}
        if len({tensor.time_axis for tensor in timed}) == 1:
            time_axes["lengths"] = timed[0].time_axis
        self.lengths = {name: time_axis for name, time_axis in time_axes.items() if name not in self.inputs}
        self._timed = [index for index, feed in enumerate(self.signature.feeds) if feed.time_axis is not None]
        self._pace = self._warm_up()

    def seconds(self, arrays: Arrays) -> float:
        """Roughly how long a thread takes over a record."""
        return costs.PYTHON_ITEM + self._pace * self._size(arrays)

    def _size(self, arrays: Arrays) -> int:
        """Its steps, or those of all its pixels."""
        return max([math.prod(arrays[i].shape[:-1] or arrays[i].shape) for i in self._timed], default=1) or 1

    def _warm_up(self) -> float:
        """Run a record of zeros, so that no request pays for the first call. Return the seconds a step."""
        for arrays in self.engine.dummies():
            times = []
            with suppress(SessionError):
                for _ in range(3):
                    start = time.perf_counter()
                    (record,) = self.engine.run([Record(arrays)], "caller", checked=True)
                    times.append(time.perf_counter() - start)
                if not record.fault:
                    return max(min(times) / self._size(arrays), costs.STEP)
        return 10 * costs.STEP
