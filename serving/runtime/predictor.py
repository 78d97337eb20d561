"""The way into an exported model from Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from serving.errors import RecordError, ServingError
from serving.runtime import dataframes
from serving.runtime.decoding import classes
from serving.runtime.decoding.sampling import check_seed
from serving.runtime.engine import Engine
from serving.runtime.forecasting import Forecast
from serving.runtime.generation import Generate
from serving.runtime.model import LoadOptions, Model
from serving.runtime.records import Record, as_records, describe_shape, raise_first_fault
from serving.runtime.session import Providers
from serving.runtime.streams import Stream, packed_state, push_many
from serving.runtime.tasks import DecodeCtc, Predict, Task
from serving.types import DataFrame, Label, Records, Result, StateValues


class Predictor:
    """Runs an exported model. Each record's result is the Keras model's result on that record alone.

    Args:
        path: An ONNX file written by `keras_gated.export_onnx`, or one made elsewhere.
        threads: How many cores to use. By default, all that the process may.
        providers: onnxruntime's execution providers, in order of preference, as it takes them. One that
            is missing or does not start is an error. By default, the CPU's.
        kernel: Whether recurrent layers run on the compiled kernel where they can. If not, they run on
            onnxruntime's own operators.
        states: For a file made elsewhere, each state's input and its output, as in `{"h0": "hn"}`. The
            states start as zeros, and streams carry them. An export knows its own.

    Attributes:
        signature: The model's inputs, outputs and states.

    Raises:
        ModelError: The file is missing or damaged.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        providers: Providers | None = None,
        kernel: bool = True,
        states: Mapping[str, str] | None = None,
    ) -> None:
        self._engine = Engine(Model(path, threads, LoadOptions(providers, kernel, states)))
        self.signature = self._engine.signature

    def predict(self, sequences: Records) -> list[Result]:
        """Return one result for each record, in order.

        Args:
            sequences: An iterable of records of any lengths, or a batch array. A record has no batch
                axis. For a model with several inputs it is a tuple in input order or a dict by input
                name; a dict that holds a list or batch for each input works too. A DataFrame
                with a row a step, or a dict of columns, is matched to the export's features by name.
                For an input of text, a record is a string.

        Returns:
            For each record an array, or a list or dict of them if the Keras model returns one. Outputs
            with a time axis have the record's own length, after any strides. A streaming export starts each
            record afresh.

        Raises:
            RecordError: A record does not fit the model. The error has its index and the cause.
            MemoryError: The machine ran out of memory.
        """
        engine = self._engine
        if type(sequences) is list and len(sequences) == 1:
            try:
                return [engine.result(engine.run_one(engine.arrays(sequences[0]))[0])]
            except RecordError as error:
                raise RecordError(error.cause, 0) from None
        if ran := engine.run_block(sequences):
            return ran[0]
        return engine.results(engine.run(engine.records(sequences)))

    def classify(
        self, records: Records, *, output: str | None = None, with_tokens: bool = False
    ) -> list[Label]:
        """Return the name of each record's likeliest class, or if the output has steps, a list of names.

        Where an output gives several labels at once, a list of those above its threshold stands for a name.

        Args:
            records: As for `predict`.
            output: The name of the output to use, if several were exported with `classes`.
            with_tokens: Where the steps are those of a text, give a pair of the token and the name for each.
        """
        engine, tensor = self._engine, classes.choose_output(self.signature, output)
        if with_tokens and not ((feed := self.signature.tokens) and tensor.has_steps_of(feed)):
            fault = "may be reversed, by `go_backwards`" if self.signature.is_reversed else "are not a text's"
            raise ServingError(f"The steps of output {tensor.name!r} {fault}. Leave out `with_tokens`.")
        ran, index = engine.run(engine.records(records)), self.signature.outputs.index(tensor)
        raise_first_fault(ran)
        names: list[Any] = []
        try:
            names.extend(classes.names(tensor, record.outputs[index]) for record in ran)
        except RecordError as error:
            raise RecordError(error.cause, len(names)) from None
        if with_tokens:
            return [list(zip(r.tokens, labels, strict=True)) for r, labels in zip(ran, names, strict=True)]
        return names

    def decode_ctc(
        self, records: Records, beam_size: int = 1, blank: int = 0, *, output: str | None = None
    ) -> list[np.ndarray]:
        """Return each record's labels as an int64 array, from a model that was trained with CTC.

        Args:
            records: As for `predict`.
            beam_size: 1 takes the likeliest class at each step. More searches for the likeliest labelling.
            blank: The class that stands for no label. -1 is the last.
            output: The name of the output with the scores, if that is not plain.
        """
        return self._complete(DecodeCtc(beam_size, blank, output=output), records)

    def stream(self, state: Stream | StateValues | None = None) -> Stream:
        """Start a live sequence on a streaming export, from its initial state or from `state`."""
        stream = Stream(self._engine)
        if state is not None:
            stream.state = state
        return stream

    def push(self, streams: Sequence[Stream], chunks: Records) -> list[Result]:
        """Advance many streams in one batched call, and return each one's result.

        `chunks` holds a chunk of any length for each stream, in any form that `predict` takes. Streams
        that are not listed keep their state. If a chunk is bad, no stream advances.
        """
        return push_many(self._engine, streams, chunks)

    def generate(
        self,
        prompts: Records,
        max_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        stop_token: int | None = None,
        seed: int | Sequence[int] | None = None,
        states: Sequence[Stream | StateValues] | None = None,
        output: str | None = None,
        beam_size: int = 1,
        length_penalty: float = 0.0,
    ) -> list[np.ndarray]:
        """Continue prompts of any lengths with a model that scores the next token.

        Args:
            prompts: Records, as for `predict`, of at least one token each.
            max_tokens: The most tokens to add to a prompt.
            temperature: 0 takes the likeliest token; more samples more freely. By default 0, or 1 if
                `top_k` or `seed` is given.
            top_k: Sample among this many of the likeliest tokens only.
            stop_token: Ends a continuation, and is left out of it.
            seed: Makes sampling repeatable: one number for the call, or one for each prompt.
            states: A state for each prompt to start from, such as an encoder's result: whatever
                `Stream.state` can be set to, or a Stream, which is left as it is.
            output: The name of the output with the scores, if that is not plain.
            beam_size: Above 1, search with so many beams for the continuation with the highest total
                log-probability. It cannot be combined with sampling.
            length_penalty: The search divides that total by the length to this power, so that it does not
                favour short continuations. The stop token counts.

        Returns:
            For each prompt, the new tokens as an int64 array.
        """
        task = Generate(
            max_tokens,
            temperature=temperature,
            top_k=top_k,
            stop_token=stop_token,
            seed=seed,
            output=output,
            beam_size=beam_size,
            length_penalty=length_penalty,
        )
        return self._complete(task, prompts, states)

    def forecast(
        self,
        histories: Records,
        steps: int,
        *,
        future: Records | None = None,
        states: Sequence[Stream | StateValues] | None = None,
        output: str | None = None,
    ) -> list[np.ndarray]:
        """Return the next `steps` steps of each history.

        With a model that predicts one step, each prediction becomes the next input. If the model declares a
        length, it reads the last so many steps each time. Any other carries its state if the export streams,
        and otherwise reads all steps again. A model that was exported with a table's horizon runs once.

        Args:
            histories: Records, as for `predict`.
            future: For each history, the columns that are known in advance, with a row for each step to
                come. Tables are matched by name. With arrays, the features that the model predicts come
                first.
            states, output: As for `generate`.
        """
        if not isinstance(future, Mapping | np.ndarray) and dataframes.column_names(future):
            raise ServingError("`future` is a list with a table for each history. Or use `predict_table`.")
        engine, futures = self._engine, future[:1] if isinstance(future, list | tuple) else []
        features = [name for tensor in self.signature.inputs for name in tensor.features]
        known = dataframes.filled_columns(futures[0], features) if futures else []
        task = Forecast(steps, output=output, known=tuple(known))
        inputs = task.inputs(engine)
        coming = [tensor for tensor in inputs if tensor.is_future]
        if bool(coming) != (future is not None):
            wanted = " and ".join(f"{list(t.features) or describe_shape(t)}" for t in coming)
            raise ServingError(
                f"To forecast, the model needs the known values of the steps to come, {wanted}. Pass "
                f"`future=`."
                if coming
                else "The model predicts all that it reads, so it takes no `future`."
            )
        records = as_records(
            [tensor for tensor in inputs if not tensor.is_future], histories, self.signature.layout
        )
        if coming:
            later = as_records(coming, future, self.signature.layout)
            if len(later) != len(records):
                raise ServingError(
                    f"Got {len(later)} futures for {len(records)} histories. Give one for each."
                )
            for record, rest in zip(records, later, strict=True):
                parts = iter(record.arrays), iter(rest.arrays)
                record.arrays = [next(parts[tensor.is_future]) for tensor in inputs]
        return self._run(task, records, states)

    def predict_table[Table: DataFrame](
        self, table: Table, *, steps: int | None = None, skip_bad: bool = False, **options: Any
    ) -> Table:
        """Run a long table, and return one of the same library with ids, times and named results.

        An export that was made with `table=` needs no options. If it has a horizon, each series is forecast
        from its last known target, and the rows after that give the known future.

        Args:
            table: A pandas, Polars or Arrow table with a row for each step, in any order.
            steps: Forecast so many steps with a model that predicts one, as `forecast` does.
            skip_bad: Leave out bad records with a warning, instead of raising RecordError.
            **options: The fields of `ReadOptions`, such as `id_column`. With a horizon, `stride` gives a
                backtest: a forecast every so many steps, each with its `origin`.
        """
        from serving.tables.options import ReadOptions
        from serving.tables.prediction import predict_table

        task = Predict() if steps is None else Forecast(steps)
        return predict_table(self._engine, task, table, ReadOptions(**options), skip_bad)

    def _complete(self, task: Task, given: Any, states: Sequence[Any] | None = None) -> list[np.ndarray]:
        task.outputs(self._engine)
        return self._run(task, as_records(task.inputs(self._engine), given, self.signature.layout), states)

    def _run(self, task: Task, records: Sequence[Record], states: Sequence[Any] | None) -> list[np.ndarray]:
        engine = self._engine
        task.outputs(engine)
        raise_first_fault(engine.encode(records))
        check_seed(task.seed, len(records))
        if states is not None and len(states) != len(records):
            raise ServingError(f"Got {len(states)} states for {len(records)} prompts. Give one for each.")
        for index, record in enumerate(records):
            record.position, record.state = (
                index,
                None if states is None else packed_state(engine, states[index]),
            )
        task.run(engine, records)
        raise_first_fault(records)
        return [record.outputs[0] for record in records]
