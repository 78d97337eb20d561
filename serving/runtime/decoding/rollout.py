"""Prompts that a streaming model has read, ready to be continued a step at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serving.errors import ModelError, ServingError
from serving.runtime import batching
from serving.runtime.engine import Engine
from serving.runtime.records import Record, raise_first_fault
from serving.runtime.streams import carry_from


class Rows:
    """One batch of a rollout.

    Attributes:
        prompts: For each row, the position of the prompt that it continues.
        latest: Each row's output for its last step.
    """

    def __init__(self, rollout: "Rollout", records: Sequence[Record], session: Any) -> None:
        self._rollout, self._session, self._feeds = rollout, session, rollout.engine.pad(records)[0]
        self.prompts = np.array([record.id for record in records])
        self.latest = np.array([rollout.latest[index] for index in self.prompts])
        self._states = [state.name for state in rollout.engine.signature.states]
        self._names = [rollout.output.name, *(state.output for state in rollout.engine.signature.states)]

    def advance(self, steps: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Feed each row a step. With `rows`, go on from those, which may repeat."""
        rollout, feeds = self._rollout, self._feeds
        if rows is not None:
            is_same = np.array_equal(self.prompts, self.prompts[rows])  # then so are the other inputs
            feeds.update({name: feeds[name][rows] for name in (self._states if is_same else feeds)})
            self.prompts = self.prompts[rows]
        feeds[rollout.input.name] = steps.astype(rollout.input.dtype, copy=False)
        latest, *states = self._session.run(self._names, feeds)
        self.latest = latest if rollout.output.clock is None else latest[:, -1]
        feeds.update(zip(self._states, states, strict=True))


class Rollout:
    """The model has one input that is streamed, and is fed back.

    Its other inputs, such as an encoder's outputs or a label, stay as each prompt gives them.
    """

    def __init__(
        self, engine: Engine, prompts: Any, states: Sequence[Any] | None, output: str | None
    ) -> None:
        engine.require_streaming()
        self.engine, signature = engine, engine.signature
        timed = [tensor for tensor in signature.feeds if tensor.clock is not None and not tensor.is_whole]
        if len(timed) != 1:
            raise ModelError(
                f"Only a model with one input that has steps can be fed its outputs, and this one has "
                f"{[tensor.name for tensor in timed]}. Drive it with `stream().push`."
            )
        self.input, self.output = timed[0], engine.choose_output(output, timed[0].clock)
        if signature.flush or self.output.resizes:
            raise ModelError(
                "Only a model that answers each step at once can be fed its outputs. Use causal convolutions "
                "with no stride or pooling."
            )
        self._fed = signature.feeds.index(self.input)
        self._records = records = engine.records(prompts)
        self.count = len(records)
        if states is not None and len(states) != self.count:
            raise ServingError(f"Got {len(states)} states for {self.count} prompts. Give one for each.")
        for index, record in enumerate(records):
            record.id = index
            record.state = engine.initial if states is None else carry_from(engine, states[index])
        raise_first_fault(engine.run(records, last_step=True))
        self.latest = [record.outputs[signature.outputs.index(self.output)] for record in records]
        for record in records:  # from here on, a step at a time
            record.arrays = [a[:1] if i == self._fed else a for i, a in enumerate(record.arrays)]

    def run(
        self, roll: Callable[[Rows], Sequence[np.ndarray]], most: int = batching.MAX_ROWS
    ) -> list[np.ndarray]:
        """Have `roll` give the result of each prompt of each batch. A batch has at `most` so many."""
        model = self.engine.model
        planned = batching.plan(self.engine.signature, self._records) if self.count else []
        batches = [batch[start : start + most] for batch in planned for start in range(0, len(batch), most)]
        session, results = model.wide if len(batches) == 1 else model.narrow, dict[int, np.ndarray]()

        def work(records: list[Record]) -> None:
            results.update(zip((r.id for r in records), roll(Rows(self, records, session)), strict=True))

        model.spread(work, batches)
        return [results[index] for index in range(self.count)]

    def step_shape(self, index: int) -> tuple[int, ...]:
        """The shape of one step of a prompt."""
        return self._records[index].arrays[self._fed].shape[1:]
