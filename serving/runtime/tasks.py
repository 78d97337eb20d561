"""What a job makes of each record."""

from collections.abc import Sequence
from dataclasses import dataclass

from serving.errors import RecordError
from serving.runtime.decoding import classes
from serving.runtime.engine import Engine
from serving.runtime.records import Record
from serving.signature import Tensor


@dataclass(frozen=True)
class Predict:
    """The model's outputs, and then the likeliest class of each one whose classes have names."""

    def outputs(self, engine: Engine) -> Sequence[Tensor]:
        """What `run` gives each record."""
        outputs = engine.signature.outputs
        named = [tensor for tensor in outputs if tensor.classes]
        is_plain = len(named) == 1 and all(tensor.name != "label" for tensor in outputs)
        return [
            *outputs,
            *(classes.label_tensor(t, "label" if is_plain else f"{t.name}_label") for t in named),
        ]

    def run(self, engine: Engine, records: Sequence[Record]) -> None:
        """Give each record its outputs or a fault."""
        engine.run(records, "one a batch")
        named = [(index, tensor) for index, tensor in enumerate(engine.signature.outputs) if tensor.classes]
        for record in records if named else ():
            try:
                if record.outputs:
                    record.outputs = [
                        *record.outputs,
                        *(classes.labels(t, record.outputs[i]) for i, t in named),
                    ]
            except RecordError as error:
                record.outputs, record.fault = (), error.cause


Task = Predict
