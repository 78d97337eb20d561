"""What `Trainer` is given, as a source of padded batches that suits the model."""

import itertools
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis.result import Analysis, StepSource
from keras_gated.common import nests
from keras_gated.compat import private
from keras_gated.training import losses
from keras_gated.training.analysis import DataAnalyser, TokenCounter
from keras_gated.training.columns import ColumnNames, as_columns, in_output_order
from keras_gated.training.lists import BatchConverter
from keras_gated.training.records import Column, plan_batches
from serving.signature import resized

_LENGTHS = tf.TensorSpec([None], tf.int32)
_COUNTED_RECORDS = 1024


class Batch(NamedTuple):
    """Inputs, targets and weights, each nested, and the row lengths of each flat one that is padded.

    Of targets, only those of a loss over whole sequences have lengths.
    """

    x: Any
    y: Any
    weight: Any
    lengths: tuple[Any, ...]
    target_lengths: tuple[Any, ...]


class BatchSpec(NamedTuple):
    """All that a compiled step depends on.

    Attributes:
        specs: Those of a `Batch`.
        timed: For each flat input, whether its axis 1 is time.
        carried: The specs of the state that passes between windows.
        whole: For each flat target, whether its loss takes whole sequences.
        is_ragged: Whether the records differ in length.
    """

    specs: Batch
    timed: tuple[bool, ...]
    carried: tuple[tf.TensorSpec, ...]
    whole: tuple[bool, ...]
    is_ragged: bool


class Data:
    """A source of batches.

    Attributes:
        batch_spec: The form of the batches.
        batches: How many a pass has, or None if that is not known.
        records: How many records there are, or None if they come in batches.
        names: The columns of the DataFrames that the model knew, and of those given.
        is_repeatable: Whether there can be a pass over all of it before the first epoch.
    """

    batch_spec: BatchSpec
    batches: int | None = None
    records: int | None = None
    names: ColumnNames
    is_endless, is_repeatable = False, True

    def one_pass(self, number: int, skip: int = 0) -> Iterator[Batch]:
        """A pass over the data, without its first `skip` batches."""
        raise NotImplementedError

    def survey(self) -> Iterator[Batch]:
        """A pass that is no part of the run."""
        return self.one_pass(0)

    def on_epoch_begin(self) -> None:
        """For a `PyDataset`."""

    def on_epoch_end(self) -> None:
        """For a `PyDataset`."""

    def _lay_out(self, specs: Any, analysis: Analysis, ragged: list[bool], whole: list[bool]) -> None:
        """`ragged` has an entry for each flat input, and then one for each text's tokens."""
        self._padded = [is_ragged and not analysis.unsafe for is_ragged in ragged]
        lengths = tuple(_LENGTHS if is_padded else None for is_padded in self._padded[: len(analysis.timed)])
        target_lengths = tuple(
            _LENGTHS if is_whole and y.shape.rank > 1 else None
            for is_whole, y in zip(whole, nests.flatten(specs[1]), strict=True)
        )
        self.batch_spec = BatchSpec(
            Batch._make((*specs, lengths, target_lengths)),
            analysis.timed,
            tuple(state.spec for state in analysis.states),
            tuple(whole),
            any(ragged),
        )


def load(
    analyser: DataAnalyser,
    parts: Sequence[Any],
    size: int,
    is_truncated: bool,
    seed: int | None,
    share: slice,
) -> Data:
    """See `Trainer.fit`. A `seed` of None keeps the order. `share` is a range of fractions of the records."""
    x, y, weight = parts
    if not private.yields_batches(x):
        return InMemory(analyser, parts, size, is_truncated, seed, share)
    if y is not None or weight is not None:
        raise ValueError("A dataset must yield its own targets and weights, as (x, y) or (x, y, weight).")
    if share != slice(0, 1):
        raise ValueError("`validation_split` needs arrays or lists. With a dataset, pass `validation_data`.")
    return Batches(analyser, x, is_truncated, shuffle=seed is not None)


def _target_sources(analysis: Analysis, count: int) -> list[StepSource | None]:
    """Whose steps each flat target has, if there is a target for each output."""
    if len(analysis.outputs) != count:
        return [None] * count
    return [output.steps for output in analysis.outputs]


class InMemory(Data):
    """Arrays, or lists of sequences."""

    def __init__(
        self,
        analyser: DataAnalyser,
        parts: Any,
        size: int,
        is_truncated: bool,
        seed: int | None,
        share: slice,
    ) -> None:
        known = ColumnNames.recall(analyser.model)
        columns = as_columns(analyser.model, parts, known)
        self._columns, self._size, self._seed = columns, size, seed
        self._inputs, self._targets, weights = inputs, targets, _ = tuple(map(nests.flatten, columns))
        self._chosen = np.arange(*(int(len(inputs[0]) * edge) for edge in (share.start, share.stop)))
        if not len(self._chosen):
            raise ValueError(f"There are too few records, {len(inputs[0])}, for this `validation_split`.")
        self.names = known.with_those_of(columns)
        specs, ragged = nests.each(lambda column: column.spec, columns), [c.is_ragged for c in inputs]
        by_step = bool(weights) or any(c.is_ragged for c in targets)
        analysis = analyser.analyse(specs[0], ragged, is_truncated=is_truncated, by_step=by_step)
        self._tokens = self._count_tokens(analyser.token_counter(specs[0])) if analysis.texts else []
        self._names = [*(column.name for column in inputs), *["its text"] * len(self._tokens)]
        for index, use in enumerate((*analysis.inputs, *analysis.texts)):
            if (least := use.min_steps) == 1:
                continue
            steps = self._steps(StepSource(index))
            if (short := np.flatnonzero(steps < least)).size:
                raise ValueError(
                    f"Record {short[0]} of {self._names[index]} has {steps[short[0]]} steps, and the "
                    f"model's convolutions and pooling need {least}. Remove it, or lengthen it."
                )
        if any(ragged) or self._tokens:
            analysis = analyser.checked(analysis, specs[0], ragged, self._sample)
        ragged = ragged + [bool((counts != counts[0]).any()) for counts in self._tokens]
        if analysis.unsafe and any(ragged):
            warnings.warn(
                f"Only sequences of equal length will share a batch, as {analysis.unsafe}.", stacklevel=5
            )
        sources = _target_sources(analysis, len(targets))
        kinds = losses.kinds(analyser.model, specs[1], analysis.output_specs)
        for target, output, kind in zip(targets, nests.flatten(analysis.output_specs), kinds, strict=False):
            has_no_steps = output.shape[1:].is_fully_defined()
            if target.is_ragged and has_no_steps and kind == "steps" and losses.are_stock(analyser.model):
                raise ValueError(
                    f"The targets differ in length, but the model gives {tuple(output.shape[1:])} for a "
                    "whole sequence. Set return_sequences=True on its last recurrent layer, or give each "
                    "sequence one target."
                )
        whole = [self._is_whole(*each) for each in zip(targets, sources, kinds, strict=True)]
        self._lay_out(specs, analysis, ragged, whole)
        stepped = [None if is_whole else source for is_whole, source in zip(whole, sources, strict=True)]
        follows = dict(
            zip([*inputs, *targets], [*(use.steps for use in analysis.inputs), *stepped], strict=True)
        )
        if len(weights) == len(targets):
            follows |= {
                c: source for c, source in zip(weights, stepped, strict=True) if c.spec.shape.rank > 1
            }
        self._group(follows, [column for column, is_whole in zip(targets, whole, strict=True) if is_whole])
        self.records, self.batches = len(self._chosen), len(self.plan(None))

    def _steps(self, source: StepSource) -> np.ndarray:
        text = source.input - len(self._inputs)
        return resized(
            self._inputs[source.input].shapes[:, 0] if text < 0 else self._tokens[text], source.resizes
        )

    def _count_tokens(self, counter: TokenCounter) -> list[np.ndarray]:
        count = len(self._inputs[0])
        parts = np.array_split(np.arange(count), -(-count // _COUNTED_RECORDS))
        found = [counter(*(column.take(part) for column in self._inputs)) for part in parts]
        return list(map(np.concatenate, zip(*found, strict=True)))

    def _sample(self) -> list[list[np.ndarray]]:
        """A few short records that could share a batch."""
        frames = np.concatenate([c.shapes[:, int(c.is_ragged) :] for c in self._inputs], axis=1)
        alike = np.flatnonzero((frames == frames[0]).all(1))
        steps = np.sum([*(c.shapes[:, 0] for c in self._inputs if c.is_ragged), *self._tokens], 0)
        alike = alike[steps[alike] > 0] if steps[alike].any() else alike
        order = alike[np.argsort(steps[alike], kind="stable")]
        picks = order[[len(order) // 8, len(order) // 4, len(order) // 2]]
        return [[column.take(np.array([pick]))[0, ...] for column in self._inputs] for pick in picks]

    def _is_whole(self, target: Column, source: StepSource | None, kind: losses.Kind) -> bool:
        if kind == "ctc":
            losses.check_labels(target, None if source is None else self._steps(source))
            return True
        target.require_values()
        if kind != "either":
            return kind == "whole"
        if source is None or target.spec.shape.rank < 2:
            return False
        return not np.array_equal(target.shapes[:, 0], self._steps(source))

    def _group(self, follows: dict[Column, StepSource | None], whole: Sequence[Column]) -> None:
        """Check that lengths agree, and note which sizes must be equal within a batch."""
        fixed = []
        for column in nests.flatten(self._columns):
            if (source := follows.get(column)) is not None:
                self._check_steps(column, source)
            is_free = column in whole or (source is not None and self._padded[source.input])
            sizes = column.spec.shape[1:].as_list()
            varying = [axis for axis, size in enumerate(sizes) if size is None and axis >= is_free]
            fixed.append(column.shapes[:, varying][self._chosen])
        texts = zip(self._tokens, self._padded[len(self._inputs) :], strict=True)
        fixed += [counts[self._chosen, None] for counts, is_padded in texts if not is_padded]
        self._fixed = np.concatenate(fixed, axis=1)
        steps = [
            self._steps(StepSource(index))[self._chosen] for index, pad in enumerate(self._padded) if pad
        ]
        self._lengths = np.sum(steps, axis=0) if steps else None

    def _check_steps(self, column: Column, source: StepSource) -> None:
        if column.spec.shape.rank < 2:
            raise ValueError(
                f"The model returns a value for each step, but {column.name} has one for each sequence. Give "
                "a target for each step, or set return_sequences=False on the last recurrent layer."
            )
        steps, name = self._steps(source), self._names[source.input]
        if (wrong := np.flatnonzero(column.shapes[:, 0] != steps)).size:
            raise ValueError(
                f"Record {wrong[0]} has {column.shapes[wrong[0], 0]} steps in {column.name} but "
                f"{steps[wrong[0]]} in {f'what the model makes of {name}' if source.resizes else name}."
            )

    def plan(self, random: np.random.Generator | None) -> list[np.ndarray]:
        """The records of each batch."""
        return [self._chosen[batch] for batch in plan_batches(self._fixed, self._lengths, self._size, random)]

    def in_order[T](self, results: Sequence[T]) -> list[T]:
        """The results of an unshuffled pass, by record. If it was cut short, up to the first gap."""
        by_record = dict(zip(itertools.chain(*self.plan(None)), results, strict=False))
        return [by_record[index] for index in itertools.takewhile(by_record.__contains__, itertools.count())]

    def one_pass(self, number: int, skip: int = 0) -> Iterator[Batch]:
        specs = self.batch_spec.specs
        for records in self.plan(None if self._seed is None else np.random.default_rng([self._seed, number]))[
            skip:
        ]:
            lengths = (
                tuple(
                    spec and c.shapes[records, 0].astype(np.int32)
                    for c, spec in zip(columns, length_specs, strict=True)
                )
                for columns, length_specs in (
                    (self._inputs, specs.lengths),
                    (self._targets, specs.target_lengths),
                )
            )
            yield Batch._make((*nests.each(operator.methodcaller("take", records), self._columns), *lengths))


class Batches(Data):
    """A dataset, a generator, or another of Keras's sources of batches."""

    def __init__(self, analyser: DataAnalyser, source: Any, is_truncated: bool, shuffle: bool) -> None:
        self._model, self._passes, converter = analyser.model, 0, BatchConverter(analyser.model)
        source = converter.source(source)
        self._adapter = private.data_adapter(
            source, shuffle=shuffle and isinstance(source, keras.utils.PyDataset)
        )
        self._dataset = source if isinstance(source, tf.data.Dataset) else self._adapter.get_tf_dataset()
        given = self._parts(self._dataset.element_spec)
        self.names, self._first = converter.names, converter.first
        for spec in nests.flatten(given):
            if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec):
                raise ValueError(
                    f"`Trainer` takes dense and ragged tensors, and the dataset yields a {spec}."
                )
        ragged = [isinstance(spec, tf.RaggedTensorSpec) for spec in nests.flatten(given[0])]
        specs = nests.each(lambda spec: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype), given)
        is_ragged = [isinstance(spec, tf.RaggedTensorSpec) for spec in nests.flatten(given[1])]
        by_step = specs[2] is not None or any(is_ragged)
        analysis = analyser.analyse(specs[0], ragged, is_truncated=is_truncated, by_step=by_step)
        if any(ragged) or analysis.texts:
            analysis = analyser.checked(analysis, specs[0], ragged, self._sample)
        ragged = ragged + [True] * len(analysis.texts)
        if analysis.unsafe and any(ragged):
            raise ValueError(
                f"Ragged batches cannot be padded, as {analysis.unsafe}. Pass a list of sequences."
            )
        kinds = losses.kinds(self._model, specs[1], analysis.output_specs)
        self._lay_out(specs, analysis, ragged, [kind in ("ctc", "whole") for kind in kinds])
        self._sources = _target_sources(analysis, len(kinds))
        self.batches = self._adapter.num_batches
        self.is_endless = bool(self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
        self.is_repeatable = not self.is_endless and (self.batches is not None or self._dataset is source)

    def _parts(self, element: Any) -> tuple[Any, ...]:
        x, *others = keras.utils.unpack_x_y_sample_weight(element)
        return x, *(in_output_order(self._model, part) for part in others)

    def _sample(self) -> list[list[np.ndarray]]:
        # To start on a generator or a `PyDataset` would take batches from the first epoch.
        batch = next(iter(self._dataset), ((),)) if self._first is None else self._first
        inputs = nests.flatten(self._parts(batch)[0])
        inputs = [x if isinstance(x, tf.RaggedTensor) else tf.convert_to_tensor(x) for x in inputs]
        rows = range(min(inputs[0].shape[0], 3) if inputs else 0)
        return [[np.asarray(_dense(x[row]), x.dtype.as_numpy_dtype) for x in inputs] for row in rows]

    def one_pass(self, number: int, skip: int = 0) -> Iterator[Batch]:
        # A dataset that reshuffles itself counts its passes.
        for _ in range(number - self._passes if self._first is None else 0):
            next(iter(self._dataset), None)
        self._passes, specs = number + 1, self.batch_spec.specs
        for element in itertools.islice(self._dataset, skip, None):
            inputs, targets, _ = map(nests.flatten, parts := self._parts(element))
            for y, source, is_whole in zip(targets, self._sources, self.batch_spec.whole, strict=True):
                if source and source.input < len(inputs) and self._padded[source.input] and not is_whole:
                    steps = resized(_lengths(inputs[source.input]), source.resizes)
                    if (
                        y.shape.rank < 2
                        or (
                            _lengths(y) != steps if isinstance(y, tf.RaggedTensor) else _lengths(y) < steps
                        ).any()
                    ):
                        raise ValueError(
                            f"A batch's targets must have {steps} steps, as the model's outputs do."
                        )
            lengths = (
                tuple(spec and _lengths(x) for x, spec in zip(tensors, length_specs, strict=True))
                for tensors, length_specs in ((inputs, specs.lengths), (targets, specs.target_lengths))
            )
            yield Batch._make((*nests.each(_dense, parts), *lengths))

    def survey(self) -> Iterator[Batch]:
        yield from self.one_pass(0)
        self._passes = 0

    def on_epoch_begin(self) -> None:
        self._adapter.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._adapter.on_epoch_end()


def _dense(x: Any) -> tf.Tensor:
    return x.to_tensor() if isinstance(x, tf.RaggedTensor) else x


def _lengths(x: Any) -> np.ndarray:
    is_ragged = isinstance(x, tf.RaggedTensor)
    return np.asarray(x.row_lengths() if is_ragged else [x.shape[1]] * x.shape[0], np.int32)
