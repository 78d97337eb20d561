"""Checks what a user gives against the model's inputs, and converts it to their types."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from serving.errors import RecordError, ServingError
from serving.signature import Tensor

Record = Sequence[np.ndarray]
"""One checked array for each of the model's inputs."""

Column = Sequence[np.ndarray] | np.ndarray
"""One input's checked arrays for many records: a list, or one block if their shapes are equal."""


def describe_shape(tensor: Tensor) -> str:
    """Spell a record's shape for people, such as `(steps, 12)`."""
    axes = ["any" if size is None else str(size) for size in tensor.shape]
    if tensor.clock is not None and tensor.shape[0] is None:
        axes[0] = "steps"
    return f"({', '.join(axes)}{',' * (len(axes) == 1)})"


def check_record(inputs: Sequence[Tensor], record: Any) -> Record:
    """Return one record's arrays in input order, or raise RecordError."""
    if type(record) is not np.ndarray and isinstance(record, Mapping):
        record = _by_name(inputs, record)
    elif len(inputs) == 1:
        return (check_array(inputs[0], record),)
    elif not isinstance(record, tuple | list) or len(record) != len(inputs):
        raise RecordError(
            f"the model has {len(inputs)} inputs, so a record is a tuple in the order "
            f"{[t.name for t in inputs]}, or a dict by those names."
        )
    arrays = [check_array(tensor, value) for tensor, value in zip(inputs, record, strict=True)]
    _check_clocks(inputs, arrays)
    return arrays


def check_records(inputs: Sequence[Tensor], records: Any) -> Sequence[Column]:
    """Return a column for each input, from an iterable of records, a batch or a dict of columns."""
    if type(records) is not list:
        if isinstance(records, Mapping):
            columns = _by_name(inputs, records)
            if len(counts := {len(column) for column in columns}) > 1:
                raise ServingError(f"The inputs hold different numbers of records: {sorted(counts)}.")
            if blocks := _check_blocks(inputs, columns):
                return blocks
            records = columns[0] if len(inputs) == 1 else zip(*columns, strict=True)
        elif len(inputs) == 1 and (blocks := _check_blocks(inputs, [records])):
            return blocks
        elif isinstance(records, str | bytes) or not isinstance(records, Iterable):
            raise ServingError(f"Expected a list of records, not {type(records).__name__}.")
    checked = []
    for index, record in enumerate(records):
        try:
            checked.append(check_record(inputs, record))
        except RecordError as error:
            raise RecordError(error.cause, index) from None
    return as_columns(inputs, checked)


def screen(inputs: Sequence[Tensor], records: Any) -> bool:
    """Whether `records` is a list of arrays that fit a model's one input, their values not yet checked."""
    if len(inputs) > 1 or type(records) is not list or set(map(type, records)) != {np.ndarray}:
        return False
    try:
        for shape in {array.shape for array in records}:
            check_shape(inputs[0], shape)
    except RecordError:
        return False
    dtypes = {array.dtype for array in records}
    return len(dtypes) == 1 and dtypes.pop().kind in "fiub"


def as_columns(inputs: Sequence[Tensor], records: Sequence[Record]) -> Sequence[Column]:
    """Regroup checked records by input."""
    return list(zip(*records, strict=True)) or [()] * len(inputs)


def check_array(tensor: Tensor, value: Any) -> np.ndarray:
    """Return one record's value for one input as an array of the input's type."""
    array = value if type(value) is np.ndarray else as_array(tensor, value)
    check_shape(tensor, array.shape)
    return check_values(tensor, array)


def check_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Raise RecordError unless a record of this shape fits the input."""
    if 0 in shape:
        raise RecordError(f"input {tensor.name!r} is empty, with shape {shape}. Give at least one step.")
    if len(shape) == len(tensor.shape):
        for size, wanted in zip(shape, tensor.shape):  # noqa: B905 (the lengths are equal, and this is hot)
            if wanted is not None and size != wanted:
                break
        else:
            return
    hint = ""
    if len(shape) < len(tensor.shape):
        hint = " An axis is missing: one sequence goes in a list, and one step keeps its time axis."
    raise RecordError(
        f"input {tensor.name!r} has shape {shape}, but the model takes {describe_shape(tensor)}.{hint}"
    )


def check_values(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Convert an array of any shape to the input's type, refusing values that would not survive."""
    kind = array.dtype.kind
    if kind not in "fiub":
        found = {"U": "text", "S": "text", "O": "missing values or objects"}.get(
            kind, f"{array.dtype} values"
        )
        raise RecordError(f"input {tensor.name!r} holds {found}. Give real numbers.")
    if kind == "f":
        _require(tensor, array, np.isfinite(array), "Fill in or drop values that are missing or infinite.")
    if tensor.vocabulary is not None:
        valid = (array >= 0) & (array < tensor.vocabulary)
        if kind == "f":
            valid &= array == np.floor(array)
        _require(tensor, array, valid, f"Tokens are whole numbers from 0 to {tensor.vocabulary - 1}.")
    if array.dtype == tensor.dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(tensor.dtype)
    kept = np.isfinite(converted) if converted.dtype.kind == "f" else converted == array
    _require(tensor, array, kept, f"That does not fit the model's type, {tensor.dtype}.")
    return converted


def _require(tensor: Tensor, array: np.ndarray, valid: np.ndarray, remedy: str) -> None:
    if np.count_nonzero(valid) != array.size:  # quicker than all() on small arrays
        place = np.unravel_index(np.argmin(valid), array.shape)
        value = "NaN" if np.isnan(array[place]) else array[place]
        raise RecordError(f"input {tensor.name!r} holds {value} at {[int(i) for i in place]}. {remedy}")


def as_array(tensor: Tensor, value: Any) -> np.ndarray:
    """Convert nested lists or another library's array, refusing missing values and uneven steps."""
    if value is None or (isinstance(value, np.ndarray) and np.ma.is_masked(value)):
        raise RecordError(f"input {tensor.name!r} has missing values. Fill them in or drop them.")
    try:
        return np.asarray(value)
    except (ValueError, TypeError):
        raise RecordError(
            f"input {tensor.name!r} is not a regular array: its steps differ in width. "
            f"The model takes {describe_shape(tensor)}."
        ) from None


def _by_name(inputs: Sequence[Tensor], values: Mapping[str, Any]) -> list[Any]:
    names = [tensor.name for tensor in inputs]
    if values.keys() != set(names):
        raise RecordError(f"the model's inputs are {names}, but {list(values)} were given.")
    return [values[name] for name in names]


def _check_clocks(inputs: Sequence[Tensor], arrays: Record) -> None:
    first: dict[int, tuple[str, int]] = {}
    for tensor, array in zip(inputs, arrays, strict=True):
        if tensor.clock is not None:
            name, steps = first.setdefault(tensor.clock, (tensor.name, len(array)))
            if len(array) != steps:
                raise RecordError(
                    f"input {tensor.name!r} has {len(array)} steps and {name!r} has {steps}, "
                    "but the model reads them step by step together."
                )


def _check_blocks(inputs: Sequence[Tensor], columns: Sequence[Any]) -> list[np.ndarray] | None:
    """Check whole batches at once. None leaves it to the record-by-record check, which names the fault."""
    if not all(type(c) in (np.ndarray, np.memmap) and c.ndim and len(c) for c in columns):
        return None
    try:
        _check_clocks(inputs, [check_array(t, c[0]) for t, c in zip(inputs, columns, strict=True)])
        return [check_values(t, np.asarray(c)) for t, c in zip(inputs, columns, strict=True)]
    except RecordError:
        return None
