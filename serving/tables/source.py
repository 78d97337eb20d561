"""What every reader is asked for, and what it gives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from serving.runtime.engine import Engine
from serving.runtime.records import Record
from serving.runtime.tasks import Task
from serving.signature import Layout, Tensor

POSITIONS = pa.field("id", pa.int64())


@dataclass(frozen=True)
class Needs:
    """What a model, in one task, asks of a table.

    Attributes:
        inputs, outputs: The task's.
        layout: The export's, if it has one.
        horizon: The steps that the task forecasts, or 0.
        has_times: Whether the results should have the time of each step, even without a layout.
        sample_rate: The export's, or 0.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    layout: Layout | None
    horizon: int
    has_times: bool
    sample_rate: int = 0

    @classmethod
    def of(cls, engine: Engine, task: Task, has_times: bool) -> Needs:
        layout, rate = engine.signature.layout, engine.signature.sample_rate
        return cls(task.inputs(engine), task.outputs(engine), layout, task.horizon(engine), has_times, rate)


@dataclass(frozen=True)
class Source:
    """An opened input. An id or a time that spans several columns is a struct of them.

    Attributes:
        records: In order, with arrays that are not yet checked.
        rows: Once the records are read, how many rows of data the file has, counted apart from them.
        total: The number of records, if it is known beforehand.
        features: The columns chosen for each input.
        id_field: The name and type of the ids.
        end_field: Those of the windows' end times, if the records are windows.
        notes: What was made of the file, for the user to check.
        times_field: Those of `Origin.times`, if the records have them.
        has_layout: Whether it is a long table in the layout that the export stored.
        sample_rate: That of the records, if they are audio.
    """

    records: Iterable[Record]
    rows: Callable[[], int]
    total: int | None = None
    features: Sequence[Sequence[str]] = ()
    id_field: pa.Field = POSITIONS
    end_field: pa.Field | None = None
    notes: list[str] = field(default_factory=list)
    times_field: pa.Field | None = None
    has_layout: bool = False
    sample_rate: int = 0
