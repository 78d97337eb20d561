"""Chooses which of a file's columns are the id and the features, and joins the features into inputs."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from serving.errors import RecordError, ServingError
from serving.files.source import ReadOptions
from serving.names import canonical, find_column, find_features, split_names
from serving.runtime.records import Record, as_array
from serving.signature import Tensor


def require_column(names: Sequence[str], wanted: str, option: str) -> str:
    """Return the file's own spelling of a column that must be there."""
    if (name := find_column(names, wanted)) is None:
        raise ServingError(f"There is no column {wanted!r} among {list(names)}. Choose one with {option}.")
    return name


def find_id(names: Sequence[str], options: ReadOptions) -> str | None:
    """Return the id column, which is optional unless the user named it."""
    if options.id_column is None:
        return find_column(names, "id")
    return require_column(names, options.id_column, "--id-column") if options.id_column else None


def width(tensor: Tensor) -> int:
    """How many columns of plain numbers an input takes."""
    if tensor.features:
        return len(tensor.features)
    return (tensor.shape[-1] or 1) if len(tensor.shape) > (tensor.clock is not None) else 1


def choose_features(
    inputs: Sequence[Tensor], names: Sequence[str], candidates: Mapping[str, int], options: ReadOptions
) -> list[list[str]]:
    """Return the columns for each input. The order of a file's columns never decides anything.

    Args:
        inputs: The model's inputs.
        names: All the file's columns.
        candidates: Those that could be features, each with the number of axes that it has in one record.
        options: The user's choices, which come first.
    """
    chosen: dict[str, list[str]] = {}
    known = [tensor.name for tensor in inputs]
    for choice in [options.features] if isinstance(options.features, str) else options.features:
        target, _, columns = choice.partition("=")
        if target not in known or not columns:
            if len(inputs) > 1:
                raise ServingError(f"Write --features INPUT=COLUMN,... where INPUT is one of {known}.")
            target, columns = known[0], choice
        chosen.setdefault(target, []).extend(
            require_column(names, c, "--features") for c in split_names(columns)
        )
    for tensor in inputs:
        given, own = (list(map(canonical, group)) for group in (chosen.get(tensor.name, ()), tensor.features))
        if given != own and sorted(given) == sorted(own):
            raise ServingError(
                f"--features gives {chosen[tensor.name]}, but the model takes them in the order "
                f"{list(tensor.features)}. Leave the option out, and they are matched by name."
            )
    return [chosen.get(t.name) or _by_default(t, len(inputs) == 1, names, candidates) for t in inputs]


def _by_default(
    tensor: Tensor, alone: bool, names: Sequence[str], candidates: Mapping[str, int]
) -> list[str]:
    option = "--features " if alone else f"--features {tensor.name}="
    own = find_column(names, tensor.name)
    whole = [name for name, rank in candidates.items() if rank == len(tensor.shape)]
    if tensor.features:
        # A column that holds the whole input has no names to match. One value a step is not such a column.
        one = [own] if own in whole else whole if alone and len(whole) == 1 else []
        is_vector = tensor.shape[-1:] == (len(tensor.features),)
        if one and is_vector and not any(find_column(names, feature) for feature in tensor.features):
            return [str(one[0])]
        try:
            return find_features(names, tensor.features)
        except ServingError as error:
            raise ServingError(
                f"{error} If they have other names, give those with {option}COLUMN,..."
            ) from None
    if alone and len(candidates) == 1:
        return list(candidates)
    if alone and len(candidates) == width(tensor) and own not in whole:
        csv.writer(line := io.StringIO(), lineterminator="").writerow(candidates)
        raise ServingError(
            "The export does not name its features, so the order of these columns cannot be checked. If it "
            f"is the order used in training, add:\n  --features {shlex.quote(line.getvalue())}\n"
            "An export made with `features=` needs no such option."
        )
    if own is None:
        raise ServingError(
            f"Cannot tell which of the columns {list(names)} feed the input {tensor.name!r}, of "
            f"width {width(tensor)}. Name them in its order with {option}COLUMN,..."
        )
    return [own]


def fill(record: Record, inputs: Sequence[Tensor], values: Sequence[Sequence[Any]]) -> Record:
    """Give a record its arrays, or a fault, from the values of each input's columns."""
    try:
        record.arrays = tuple(map(_join, inputs, values))
    except RecordError as error:
        record.fault = error.cause
    return record


def with_unit_axis(tensor: Tensor, array: np.ndarray, rank: int) -> np.ndarray:
    """Add the last axis that the one column of an input of width 1 lacks, where `rank` axes are due."""
    return array[..., None] if array.ndim == rank - 1 and tensor.shape[-1:] == (1,) else array


def _join(tensor: Tensor, values: Sequence[Any]) -> np.ndarray:
    """Put one value for each feature side by side; or pass on a value that holds all the features."""
    if len(values) == 1:
        return with_unit_axis(tensor, _array(tensor, values[0]), len(tensor.shape))
    arrays = [_array(tensor, value) for value in values]
    try:
        block = np.array(arrays)
    except ValueError:
        shapes = [array.shape for array in arrays]
        raise RecordError(f"the columns of input {tensor.name!r} differ in length: {shapes}.") from None
    return block.transpose(*range(1, block.ndim), 0)


def _array(tensor: Tensor, value: Any) -> np.ndarray:
    return value if type(value) is np.ndarray and not value.dtype.names else as_array(tensor, value)
