"""What is made of each record, the same from Python, on files and over HTTP."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from serving.errors import RecordError, check_count
from serving.runtime import streams
from serving.runtime.decoding import classes, ctc
from serving.runtime.decoding.classes import Spelling
from serving.runtime.engine import Engine, Threads
from serving.runtime.records import Record
from serving.signature import NEW_TIME_AXIS, TEXT, Tensor


class Task(ABC):
    """`Predict`, `DecodeCtc`, `Generate` or `Forecast`."""

    # Arguments of the tasks that search or sample.
    beam_size: int = 1
    seed: int | Sequence[int] | None = None

    @property
    def added_steps(self) -> int:
        """The steps that the model runs for a record, beyond the record's own."""
        return 0

    @property
    def uses_positions(self) -> bool:
        """Whether a result depends on `Record.position`."""
        return self.seed is not None

    def inputs(self, engine: Engine) -> Sequence[Tensor]:
        """What a record must fit."""
        return engine.signature.inputs

    def horizon(self, engine: Engine) -> int:
        """The steps of a long table that it forecasts."""
        return 0

    def total_steps(self, engine: Engine, steps: int) -> int:
        """All the steps that the model runs for a record of so many."""
        return steps + self.added_steps

    @abstractmethod
    def outputs(self, engine: Engine) -> Sequence[Tensor]:
        """What `run` gives each record. Raises ServingError if the task does not suit the model."""

    @abstractmethod
    def run(self, engine: Engine, records: Sequence[Record], threads: Threads = "any") -> None:
        """Give each record its outputs or a fault."""


class OnePass(Task):
    """The model runs once, and its outputs are then read."""

    @abstractmethod
    def decode(self, engine: Engine, records: Sequence[Record]) -> None:
        """Put the task's outputs, or a fault, in place of the model's."""

    def run(self, engine: Engine, records: Sequence[Record], threads: Threads = "any") -> None:
        engine.run([record for record in records if not streams.is_long(engine, record)], threads)
        engine.model.spread(
            partial(streams.run_in_chunks, engine), filter(partial(streams.is_long, engine), records)
        )
        self.decode(engine, [record for record in records if not record.fault])


@dataclass(frozen=True)
class Predict(OnePass):
    """The model's outputs, and then the likeliest class of each one whose classes have names.

    Where the steps of an output are those of a text, the last output is each one's `token`.
    """

    def horizon(self, engine: Engine) -> int:
        return engine.signature.layout.horizon if engine.signature.layout else 0

    def outputs(self, engine: Engine) -> Sequence[Tensor]:
        outputs = engine.signature.outputs
        named = [tensor for tensor in outputs if tensor.classes]
        is_plain = len(named) == 1 and all(tensor.name != "label" for tensor in outputs)
        return [
            *outputs,
            *(classes.label_tensor(t, "label" if is_plain else f"{t.name}_label") for t in named),
            *(
                [Tensor("token", TEXT, tokens.shape[:1], tokens.time_axis)]
                if (tokens := engine.signature.tokens)
                else []
            ),
        ]

    def decode(self, engine: Engine, records: Sequence[Record]) -> None:
        named = [(index, tensor) for index, tensor in enumerate(engine.signature.outputs) if tensor.classes]
        for record in records if named or engine.signature.tokens else ():
            tokens = [] if record.tokens is None else [record.tokens]
            try:
                labels = [classes.labels(tensor, record.outputs[index]) for index, tensor in named]
                record.outputs = [*record.outputs, *labels, *tokens]
            except RecordError as error:
                record.outputs, record.fault = (), error.cause


class CtcProgress(NamedTuple):
    """Of a stream: the likeliest class at its last step, and whether it has given any label."""

    last_class: int | None = None
    has_labels: bool = False


@dataclass(frozen=True)
class DecodeCtc(OnePass):
    """Decode a model that was trained with CTC. The arguments are those of `Predictor.decode_ctc`.

    The outputs are `labels` and, if the export names its classes, their `text`.
    """

    beam_size: int = 1
    blank: int = 0
    _: KW_ONLY
    output: str | None = None

    def __post_init__(self) -> None:
        check_count("beam_size", self.beam_size)

    def outputs(self, engine: Engine) -> Sequence[Tensor]:
        return self._plan(engine)[2].tensors(Tensor("labels", "int64", (None,), NEW_TIME_AXIS))

    def decode(self, engine: Engine, records: Sequence[Record]) -> None:
        index, blank, spelling = self._plan(engine)
        sound = [record for record in records if _has_finite_scores(record, index)]
        scores = [record.outputs[index] for record in sound]
        if self.beam_size > 1:
            found = ctc.search(scores, self.beam_size, blank)
        else:
            found = [ctc.greedy(steps, blank, None)[0] for steps in scores]
        for record, labels in zip(sound, found, strict=True):
            record.outputs = spelling.outputs(labels)

    def decode_chunk(self, engine: Engine, chunk: Record, before: CtcProgress) -> CtcProgress:
        """Decode greedily, so that the chunks' labels, and their texts, join to those of the whole."""
        index, blank, spelling = self._plan(engine)
        if not _has_finite_scores(chunk, index):
            return before
        labels, last_class = ctc.greedy(chunk.outputs[index], blank, before.last_class)
        chunk.outputs = spelling.outputs(labels, is_continued=before.has_labels)
        return CtcProgress(last_class, has_labels=before.has_labels or bool(len(labels)))

    def _plan(self, engine: Engine) -> tuple[int, int, Spelling]:
        tensor = engine.choose_output(self.output)
        blank = ctc.check_blank(tensor, self.blank)
        return engine.signature.outputs.index(tensor), blank, Spelling.of(tensor, blank=blank)


def _has_finite_scores(record: Record, output: int) -> bool:
    """Give the record a fault if it has not."""
    if not np.isfinite(record.outputs[output].max(1)).all():
        record.outputs, record.fault = (), "the model's scores are not finite."
    return not record.fault
