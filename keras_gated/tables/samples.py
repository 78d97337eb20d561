"""A dataset's windows, in the shapes and types of one model."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_gated.common.tensors import ON_TENSORFLOW
from keras_gated.compat import private
from keras_gated.tables.matching import Matcher, Part
from keras_gated.tables.steps import StepReader
from serving.runtime.records import check_values
from serving.signature import TEXT, Tensor
from serving.tables import windows
from serving.tables.windows import Spans


class Samples:
    """Gathers batches from the table's rows, which are held once.

    Args:
        spans: The windows to choose from. Those that teach nothing, or that the model cannot read, are left
            out.
        since: The time before which no target counts, or None.

    Attributes:
        inputs, targets: The flat parts of x and y.
        has_weights: Whether any target in them is missing.
        takes_gaps: Whether the inputs have missing values, and the model can take them in any column.
    """

    def __init__(
        self, reader: StepReader, matcher: Matcher, spans: Spans, since: Any, model: keras.Model | None
    ) -> None:
        self._matcher, self._model, self.spans = matcher, model, spans
        self._match_inputs(reader, private.declared_inputs(model) if model else [])
        self._match_targets()
        steps, keep = self.steps, np.zeros(len(spans.stops), bool)
        self._is_known = {part.selection: ~steps.is_missing[part.selection] for part in self.targets}
        self.has_weights = False
        for part in self.targets:
            if since is not None:
                self._is_known[part.selection] &= steps.time >= since
            unknown = windows.count(~self._is_known[part.selection], scored := self._spans_of(part))
            has_any = unknown < scored.stops - scored.starts if unknown.any() else True
            keep |= has_any
            self.has_weights |= bool((has_any & (unknown > 0)).any()) or bool(
                self.targets[1:] and unknown.any()
            )
        keep &= self._is_readable(keep)
        if not keep.any():
            raise ValueError("No window has both a known target and inputs that the model can read.")
        if not keep.all():
            self.spans = Spans(spans.starts[keep], spans.stops[keep])

    def __len__(self) -> int:
        return len(self.spans.stops)

    def lengths(self) -> np.ndarray:
        """The steps of each window."""
        window = self._matcher.window
        return np.broadcast_to(window, len(self)) if window else self.spans.stops - self.spans.starts

    def batch(self, records: np.ndarray) -> tuple[Any, ...]:
        """(x, y), and weights if there are any."""
        x = self.nest_inputs([_as_tensor(self.take(part, records)) for part in self.inputs])
        y = self.nest_targets([self.take_target(part, records) for part in self.targets])
        if not self.has_weights:
            return x, y
        return x, y, self.nest_targets([self.take_weight(part, records) for part in self.targets])

    def bytes_of(self, count: int) -> int:
        """The size of so many windows like the first."""
        return count * sum(self.take(part, np.zeros(1, int)).nbytes for part in (*self.inputs, *self.targets))

    def nest_inputs(self, flat: Sequence[Any]) -> Any:
        return _nested(self._input_form, flat)

    def nest_targets(self, flat: Sequence[Any]) -> Any:
        return _nested(self._target_form, flat)

    def take(self, part: Part, records: np.ndarray) -> np.ndarray:
        """An input of some windows. Shorter ones are padded at the end."""
        values = self._gather(self.steps.values[part.selection], part, records)
        return values.astype(part.dtype, copy=False).reshape(len(records), *part.shape)

    def take_target(self, part: Part, records: np.ndarray) -> np.ndarray:
        """A missing one is 0."""
        return (
            np.nan_to_num(self.take(part, records), copy=False)
            if self.has_weights
            else self.take(part, records)
        )

    def take_weight(self, part: Part, records: np.ndarray) -> np.ndarray:
        """A loss takes the last axis together, so a weight is 1 only where all the values on it are known."""
        is_known = self._gather(self._is_known[part.selection], part, records)
        return (is_known if part.shape[1:] else is_known.all(1)).astype("float32")

    def _gather(self, values: np.ndarray, part: Part, records: np.ndarray) -> np.ndarray:
        starts, stops = self._spans_of(part, records)
        rows = starts[:, None] + np.arange((stops - starts).max())
        block = values.take(rows, 0, mode="clip")
        if not self._matcher.window:
            block[rows >= stops[:, None]] = "" if block.dtype == object else 0
        return block

    def _spans_of(self, part: Part, records: np.ndarray | slice = slice(None)) -> Spans:
        stops = self.spans.stops[records]
        if part.steps == "horizon":
            return Spans(stops, stops + self._matcher.horizon)
        return Spans(stops - 1 if part.steps == "last" else self.spans.starts[records], stops)

    def _match_inputs(self, reader: StepReader, declared: list[Any]) -> None:
        matcher, dtypes = self._matcher, list(reader.dtypes)
        if not declared:
            self.steps, self._input_form = reader.read(dtypes), matcher.default_form(are_targets=False)
            indices = keras.tree.flatten(self._input_form)
            self.inputs = [
                matcher.default_input(i, dtypes[i], is_constant=not self.steps.changes[i]) for i in indices
            ]
            return
        self.inputs, self._input_form = matcher.inputs(declared[0]), declared[0]
        for part in self.inputs:
            dtypes[part.selection] = "float32" if part.dtype in ("float16", "bfloat16") else part.dtype
        self.steps = reader.read(dtypes)
        for part in self.inputs:
            if part.steps == "last" and self.steps.changes[part.selection]:
                raise ValueError(self.steps.changes[part.selection])
            if "int" in part.dtype or part.dtype == "bool":
                tensor = Tensor(",".join(matcher.selections[part.selection].columns), part.dtype, ())
                check_values(
                    tensor, self.steps.values[part.selection][~self.steps.is_missing[part.selection]]
                )

    def _match_targets(self) -> None:
        matcher, model = self._matcher, self._model
        dtypes = [values.dtype.name for values in self.steps.values]
        if model is None:
            self._target_form = matcher.default_form(are_targets=True)
            self.targets = [
                matcher.target(i, (None, 1), dtypes[i]) for i in keras.tree.flatten(self._target_form)
            ]
            return
        if private.declared_inputs(model):
            outputs = model.outputs[0] if isinstance(model, keras.Sequential) else model.output
        else:  # two lengths show which axes of its outputs have steps
            outputs = self._trial_outputs(model)
        self.targets, self._target_form = matcher.outputs(model, outputs, dtypes), outputs
        for part, y in zip(self.targets, keras.tree.flatten(outputs), strict=True):
            classes, scores = self.steps.classes.get(part.selection, ()), y.shape[1:][-1:] or (1,)
            if len(classes) > max(scores[0] or len(classes), 2):
                raise ValueError(
                    f"The target {matcher.selections[part.selection].columns[0]!r} is text with "
                    f"{len(classes)} classes, but its output has the shape {tuple(y.shape[1:])}. Give it a "
                    f"score for each class or, if the texts are numbers, convert the column."
                )

    def _trial_outputs(self, model: keras.Model) -> Any:
        flat = [self.take(part, np.zeros(1, int)) for part in self.inputs]
        longer = [
            np.concatenate([x, x], 1) if p.steps == "window" else x
            for x, p in zip(flat, self.inputs, strict=True)
        ]
        first, second = (self._run(model, x) for x in (flat, flat if self._matcher.window else longer))

        def symbolic(a: Any, b: Any) -> keras.KerasTensor:
            return keras.KerasTensor([m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)])

        return keras.tree.map_structure(symbolic, first, second)

    def _run(self, model: keras.Model, flat: Sequence[np.ndarray]) -> Any:
        return model(self.nest_inputs([keras.ops.convert_to_tensor(_as_tensor(x)) for x in flat]))

    def _is_readable(self, has_target: np.ndarray) -> np.ndarray:
        """Leave out windows with a missing input, unless the model fills it in."""
        is_readable, fills = np.ones(len(self), bool), []
        for position, part in enumerate(self.inputs):
            if not (is_missing := self.steps.is_missing[part.selection]).any():
                continue
            has_gap = (windows.count(is_missing, self._spans_of(part)) > 0) & has_target
            if not has_gap.any() or self._model is None:
                continue
            if part.dtype == TEXT:
                fills.append(True)
            elif "float" in part.dtype and self._fills_in(position, in_all_columns=False):
                fills.append(self._fills_in(position, in_all_columns=True))
            else:
                is_readable &= ~has_gap
                warnings.warn(
                    f"{has_gap.sum():,} of {has_target.sum():,} windows are left out, as they lack values in "
                    f"{list(self._matcher.selections[part.selection].columns)} and the model does not fill "
                    f"in NaN. To keep them, begin it with a layer such as `ops.where(ops.isnan(x), 0, x)`.",
                    stacklevel=2,
                )
        self.takes_gaps = any(fills)
        return is_readable

    def _fills_in(self, position: int, in_all_columns: bool) -> bool:
        """Whether the outputs are finite with NaN in an input, in the columns that have any or in all."""
        flat = [self.take(part, np.zeros(1, int)) for part in self.inputs]
        flat = [np.where(np.isnan(x), 1, x) if x.dtype.kind == "f" else x for x in flat]
        has_gaps = np.isnan(self.steps.values[self.inputs[position].selection]).any(0) | in_all_columns
        flat[position].reshape(-1, len(has_gaps))[::2, has_gaps] = np.nan
        outputs = keras.tree.flatten(self._run(self._model, flat))
        return all(keras.ops.all(keras.ops.isfinite(y)) for y in outputs if "float" in str(y.dtype))


def _as_tensor(values: np.ndarray) -> Any:
    """Keras takes no array of strings."""
    return (
        keras.ops.convert_to_tensor(values, "string") if values.dtype == object and ON_TENSORFLOW else values
    )


def _nested(form: Any, flat: Sequence[Any]) -> Any:
    """A dataset's batch holds tuples where a model has lists."""
    if isinstance(form, list) and len(form) == 1:
        return flat[0]
    return keras.tree.lists_to_tuples(keras.tree.pack_sequence_as(form, flat))
