"""Matches a dataset's selections of columns to a model's inputs and outputs, by their names and shapes."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import keras

from keras_gated.compat import private
from keras_gated.tables.steps import Selection
from serving.signature import TEXT

Shape = tuple[int | None, ...]


class Part(NamedTuple):
    """One tensor of a batch.

    Attributes:
        selection: The index of its columns.
        steps: Those that it takes: the window's, the last of them, or those of the horizon after it.
        shape: That of a record, with -1 for the steps.
    """

    selection: int
    steps: Literal["window", "last", "horizon"]
    shape: tuple[int, ...]
    dtype: str


class Matcher(NamedTuple):
    """`window` and `horizon` are 0 if there is none."""

    selections: Sequence[Selection]
    window: int
    horizon: int

    def indices(self, are_targets: bool) -> list[int]:
        return [
            i for i, selection in enumerate(self.selections) if (selection.role == "targets") == are_targets
        ]

    def default_form(self, are_targets: bool) -> Any:
        """Indices of selections, nested as the user gave them."""
        indices = self.indices(are_targets)
        if any(self.selections[index].name for index in indices):
            return {self.selections[index].name or self.selections[index].role: index for index in indices}
        return tuple(indices) if indices[1:] else indices[0]

    def default_input(self, index: int, dtype: str, is_constant: bool) -> Part:
        """Without a model to say so, an input of a dict is static if it never changes within a series."""
        role, name, columns = self.selections[index]
        width = () if dtype == TEXT and len(columns) == 1 else (len(columns),)
        if role == "features" and name and is_constant:
            return Part(index, "last", width, dtype)
        return Part(index, "window" if role == "features" else "horizon", (-1, *width), dtype)

    def inputs(self, declared: Any) -> list[Part]:
        """A part for each of a model's flat inputs."""
        tensors, indices = keras.tree.flatten(declared), self.indices(are_targets=False)
        names = sorted(declared) if isinstance(declared, dict) else list(map(private.input_name, tensors))
        named = {self.selections[index].name: index for index in indices if self.selections[index].name}
        if len(indices) != len(tensors) or (named.keys() - set(names) and tensors[1:]):
            given = [self.selections[index].name or self.selections[index].role for index in indices]
            raise ValueError(
                f"The model's inputs are {names}, but the dataset has columns for {given}. Give `features` "
                f"and `future_features` as dicts of lists by input."
            )
        unnamed = [index for index in indices if self.selections[index].name not in names]
        found, errors = [], []
        for order in [unnamed, unnamed[::-1]] if unnamed[1:] else [unnamed]:
            rest = iter(order)
            try:
                pairs = zip(names, tensors, strict=True)
                found.append([self._input(named[n] if n in named else next(rest), n, x) for n, x in pairs])
            except ValueError as error:
                errors.append(error)
        if not found:
            raise errors[0]
        if found[1:]:
            raise ValueError(
                f"Either of the inputs {names} could be the future. Give `features` as a dict by input."
            )
        return found[0]

    def _input(self, index: int, name: str, tensor: Any) -> Part:
        role, _, columns = self.selections[index]
        shape, width, is_past = tuple(tensor.shape[1:]), len(columns), role == "features"
        length, dtype = (
            self.window if is_past else self.horizon,
            TEXT if tensor.dtype == "string" else tensor.dtype,
        )
        if shape == (width,) or (shape == () and width == 1):
            if is_past or length == 1:
                return Part(index, "last" if is_past else "horizon", shape, dtype)
        elif shape and shape[0] in (None, length) and _holds(shape[1:], width):
            return Part(
                index, "window" if is_past else "horizon", (-1, *(n or width for n in shape[1:])), dtype
            )
        raise ValueError(
            f"Input {name!r} has the shape {shape}, but its {role} {list(columns)} give "
            f"{(length or None, width)}"
            + (f", or {(width,)} if they are constant within a series." if is_past else ".")
        )

    def outputs(self, model: keras.Model, outputs: Any, dtypes: Sequence[str]) -> list[Part]:
        """A part for each of a model's flat outputs. A list of targets goes to them all."""
        tensors, indices = keras.tree.flatten(outputs), self.indices(are_targets=True)
        names = (
            sorted(outputs) if isinstance(outputs, dict) else list(getattr(model, "output_names", None) or [])
        )
        named = {self.selections[index].name: index for index in indices}
        if indices[1:] and named.keys() != set(names):
            raise ValueError(f"The model's outputs are {names}, but `targets` names {list(named)}.")
        if None not in named and tensors[1:] and not indices[1:]:
            raise ValueError(
                f"The model's outputs are {names}. Give `targets` for each, or one list for all."
            )
        chosen = [named[name] for name in names] if indices[1:] else indices * len(tensors)
        return [self.target(i, tuple(y.shape[1:]), dtypes[i]) for i, y in zip(chosen, tensors, strict=True)]

    def target(self, index: int, shape: Shape, dtype: str) -> Part:
        """The targets for an output of a shape."""
        width, horizon = len(self.selections[index].columns), self.horizon
        length = horizon or self.window
        if shape[1:] and shape[0] in (None, length):
            return Part(index, "horizon" if horizon else "window", (-1, width), dtype)
        if shape == (None,) and horizon and width == 1:
            return Part(index, "horizon", (-1,), dtype)
        is_flat = horizon > 1 and shape == (horizon * width,) and dtype != "int32"
        is_unclear = not horizon and width == 1 and dtype != "int32" and length > 1 and shape == (length,)
        is_one_step = horizon <= 1 and None not in shape and (not shape[1:] or shape[0] == width)
        if (is_flat or is_one_step) and not is_unclear:
            return Part(index, "horizon" if horizon else "last", (-1,) if shape else (), dtype)
        raise ValueError(
            f"The model's output has the shape {shape}, which does not show how it matches the targets "
            f"{list(self.selections[index].columns)}. For a value at each step, give it the shape "
            f"{(length or None, width)}, where classes or quantiles may take the last axis. "
            "If its values are the scores of classes, give the target as text."
        )


def _holds(shape: Shape, width: int) -> bool:
    return shape == (None,) or math.prod(size or 0 for size in shape) == width
