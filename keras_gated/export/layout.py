"""Puts the layout of a training table into an export's signature."""

from collections.abc import Sequence
from copy import replace
from typing import Any

import keras
import numpy as np

from keras_gated.tables.dataset import TableDataset
from serving.errors import check_ordered
from serving.signature import Signature, Tensor

_EXAMPLES = 4


class TableLayout:
    """What a dataset tells about a model's inputs and outputs, each by its flat position.

    Attributes:
        features, classes: Their names.
        takes_gaps: Whether the model was trained with missing values, which it fills in.
    """

    def __init__(self, dataset: TableDataset, model: keras.Model, quantiles: Sequence[float] | None) -> None:
        if not isinstance(dataset, TableDataset):
            raise ValueError(
                f"`table` is the `TableDataset` that trained the model, not a {type(dataset).__name__}."
            )
        check_ordered("quantiles", quantiles)
        self._quantiles = () if quantiles is None else tuple(map(float, quantiles))
        if not all(0 < quantile < 1 for quantile in self._quantiles):
            raise ValueError(f"`quantiles` lie between 0 and 1. Received: {list(self._quantiles)}")
        self._samples, selections = dataset.samples_for(model), dataset.selections
        inputs, targets, classes = self._samples.inputs, self._samples.targets, self._samples.steps.classes
        self.features = {index: selections[part.selection].columns for index, part in enumerate(inputs)}
        self._targets = [selections[part.selection].columns for part in targets]
        self.classes = {
            index: classes[p.selection] for index, p in enumerate(targets) if p.selection in classes
        }
        self.takes_gaps = self._samples.takes_gaps

    def example(self) -> Any:
        """A few real windows of one length, for the check. It tries missing values by itself."""
        samples = self._samples
        picks = np.linspace(0, len(samples) - 1, _EXAMPLES).astype(int)
        picks = picks[samples.lengths()[picks] == samples.lengths()[picks[0]]]
        flat = [samples.take(part, picks) for part in samples.inputs]
        for part, x in zip(samples.inputs, flat, strict=True):
            if x.dtype.kind == "f" and np.isnan(x).any():
                means = np.nanmean(samples.steps.values[part.selection], 0)
                np.copyto(x, means, where=np.isnan(x))
        return samples.nest_inputs(flat)

    def described(self, signature: Signature) -> Signature:
        layout = self._samples.steps.layout
        inputs = [
            replace(t, is_future=p.steps == "horizon", window=layout.window if p.steps == "window" else 0)
            for t, p in zip(signature.inputs, self._samples.inputs, strict=True)
        ]
        past = (
            {t.time_axis for t in inputs if not t.is_future}
            - {t.time_axis for t in inputs if t.is_future}
            - {None}
        )
        for y in signature.outputs if layout.horizon not in (0, layout.window) else ():
            if y.time_axis in past and not y.resizes:
                raise ValueError(
                    f"Output {y.name!r} has a value for each step of the window, but the targets are the "
                    f"{layout.horizon} after it. End the model in a layer that gives those."
                )
        outputs = map(self._output, signature.outputs, self._targets, strict=True)
        return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs), layout=layout)

    def _output(self, tensor: Tensor, targets: tuple[str, ...]) -> Tensor:
        count, has_steps = len(self._quantiles), self._samples.steps.layout.horizon > 1
        axes = (len(targets), count) if targets[1:] else (count,)
        if count and (tensor.shape[-len(axes) :] != axes or len(tensor.shape) < len(axes) + has_steps):
            raise ValueError(
                f"Output {tensor.name!r} has the shape {tensor.shape}. With `quantiles`, it ends in an axis "
                f"of {count}, after one for the horizon's steps and one for several targets."
            )
        return replace(tensor, targets=targets, quantiles=self._quantiles)
