"""`Record`, and the checks of what a user gives against the model's inputs."""

from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from serving.errors import RecordError, ServingError
from serving.names import find_column
from serving.runtime import dataframes
from serving.runtime.packing import PackedState
from serving.signature import TEXT, Layout, Tensor

Arrays = Sequence[np.ndarray]

_ONE_TABLE = (
    "Give a long table to `predict_table`. If it is one sequence, with its rows in order, put it in a list."
)
_FILL_IN = (
    "Fill in or drop values that are missing or infinite, or export a model that fills them in with "
    "allow_missing=True."
)


class Origin(msgspec.Struct, frozen=True, gc=False):
    """Where a record lies in a file or a table.

    Attributes:
        id: What the file calls it.
        place: Where a person finds it.
        rows: How many of the file's rows it accounts for.
        end: For a sliding window, the time of its last step.
        times: From a long table, the times of its result's steps, as an Arrow array.
    """

    id: Any = None
    place: str = ""
    rows: int = 1
    end: Any = None
    times: Any = None


_NO_ORIGIN = Origin()


@dataclass(slots=True, eq=False)
class Record:
    """One sequence, from whoever reads it to whoever writes its result. It ends with outputs or a fault.

    Attributes:
        arrays: One for each of the model's inputs or, once its text is encoded, for each of its feeds.
        fault: Why it has no outputs.
        outputs: One array for each of the model's outputs, or of the task's.
        position: How many records come before it, from which its random numbers follow.
        state: For a stream's chunk, the state before it, and once it has outputs, the state after it.
        is_last: Whether that chunk is the stream's last.
        future: In a forecast, the known columns of the steps to come.
        tokens: The strings of its steps, if the model's `Signature` has `tokens`.
    """

    arrays: Arrays = ()
    origin: Origin = _NO_ORIGIN
    fault: str | None = None
    outputs: Arrays = ()
    position: int = 0
    state: PackedState | None = None
    is_last: bool = False
    future: Any = None
    tokens: Any = None


def raise_first_fault(records: Iterable[Record]) -> None:
    """Raise RecordError if any record has a fault."""
    for index, record in enumerate(records):
        if record.fault:
            raise RecordError(record.fault, index)


def describe_shape(tensor: Tensor) -> str:
    """Spell a record's shape for people, such as `(steps, 12)`."""
    axes = ["any" if size is None else str(size) for size in tensor.shape]
    if tensor.time_axis is not None and tensor.shape[0] is None:
        axes[0] = "steps"
    return f"({axes[0]},)" if len(axes) == 1 else f"({', '.join(axes)})"


def check_record(inputs: Sequence[Tensor], record: Any, layout: Layout | None = None) -> Arrays:
    """Return the arrays of one record, given in any form, in input order. Or raise RecordError."""
    if type(record) is not np.ndarray:
        for part in (
            record if type(record) is tuple else record.values() if type(record) is dict else [record]
        ):
            dataframes.require_one_sequence(part, layout, inputs)
    if type(record) is not np.ndarray and isinstance(record, Mapping) and not _is_table(inputs, record):
        record = _by_name(inputs, record)
    elif len(inputs) == 1:
        return (check_array(inputs[0], record),)
    elif dataframes.column_names(record):
        parts = [_part_of_table(tensor, record) for tensor in inputs]
        require_one_time_axis(
            [t for t, part in zip(inputs, parts, strict=True) if len(t.shape) > 1 or t.time_axis is not None]
        )
        record = parts
    elif not isinstance(record, tuple | list) or len(record) != len(inputs):
        raise RecordError(
            f"the model has {len(inputs)} inputs, so a record is a tuple in the order "
            f"{[t.name for t in inputs]}, or a dict by those names."
        )
    arrays = [check_array(tensor, value) for tensor, value in zip(inputs, record, strict=True)]
    check_time_axes(inputs, arrays)
    return arrays


def as_records(inputs: Sequence[Tensor], given: Any, layout: Layout | None = None) -> list[Record]:
    """Make records of an iterable of them, a batch, or a dict with either for each input.

    Their shapes fit the model. Their values are left for `Engine.run` to check, on all its threads.
    """
    if len(inputs) > 1 and not isinstance(given, Mapping) and dataframes.column_names(given):
        given = {tensor.name: _column_of_records(tensor, given, is_alone=False) for tensor in inputs}
    if isinstance(given, Mapping):
        columns = [_each_record(t, c) for t, c in zip(inputs, _by_name(inputs, given), strict=True)]
        if len(counts := {len(column) for column in columns}) > 1:
            raise ServingError(f"The inputs hold different numbers of records: {sorted(counts)}.")
        given = columns[0] if len(inputs) == 1 else zip(*columns, strict=True)
    values = _each_record(inputs[0], given)
    if len(inputs) == 1 and not inputs[0].is_text and _all_fit(inputs[0], values):
        return list(map(Record, zip(values)))
    records = []
    for value in values:
        try:
            records.append(Record(check_record(inputs, value, layout)))
        except RecordError as error:
            raise RecordError(error.cause, len(records)) from None
    return records


def _each_record(tensor: Tensor, batch: Any) -> list[Any]:
    if type(batch) is list:
        return batch
    if not isinstance(batch, np.ndarray) and dataframes.column_names(batch):
        batch = _column_of_records(tensor, batch, is_alone=True)
    batch = batch.to_pylist() if hasattr(batch, "to_pylist") else batch
    if isinstance(batch, str | bytes) or not isinstance(batch, Iterable):
        raise ServingError(f"Expected a list of records, not {type(batch).__name__}.")
    return list(np.asarray(batch) if isinstance(batch, np.memmap) else batch)


def _column_of_records(tensor: Tensor, table: Any, is_alone: bool) -> Any:
    """What an input takes from a table that has a row for each record."""
    names = dataframes.column_names(table) or []
    lists = [name for name in names if dataframes.holds_lists(table, name)]
    column = find_column(names, tensor.name) or (
        find_column(names, "text") if tensor.is_text and is_alone else None
    )
    if len(tensor.shape) > 1 or tensor.time_axis is not None:
        if tensor.features and all(find_column(lists, name) for name in tensor.features):
            return [
                dict(zip(tensor.features, row, strict=True))
                for row in dataframes.lists(table, tensor.features)
            ]
        if column not in lists and not (is_alone and len(lists) == 1):
            raise ServingError(_ONE_TABLE)
        return [row for (row,) in dataframes.lists(table, [column if column in lists else lists[0]])]
    if column in lists:
        return [row for (row,) in dataframes.lists(table, [column])]
    is_named = not tensor.features and (column or tensor.is_text or not is_alone)
    return as_array(replace(tensor, features=(column or tensor.name,)) if is_named else tensor, table)


def _all_fit(tensor: Tensor, values: Sequence[Any]) -> bool:
    """Whether all are arrays of one numeric type and of shapes that fit, which is quick to see."""
    if set(map(type, values)) != {np.ndarray}:
        return False
    try:
        for shape in {array.shape for array in values}:
            check_shape(tensor, shape)
    except RecordError:
        return False
    dtypes = {array.dtype for array in values}
    return len(dtypes) == 1 and dtypes.pop().kind in "fiub"


def check_array(tensor: Tensor, value: Any) -> np.ndarray:
    """Return one record's value for one input as an array of the input's type."""
    array = value if type(value) is np.ndarray and value.dtype.kind not in "VO" else as_array(tensor, value)
    if not array.ndim and tensor.is_text and tensor.shape == (1,):
        array = array[None]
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
            if tensor.min_steps:
                check_steps(tensor, shape[0], tensor.name)
            return
    hint = ""
    if len(shape) < len(tensor.shape):
        hint = " An axis is missing: one sequence goes in a list, and one step keeps its time axis."
    elif tensor.shape[1:] == shape[1:] and (tensor.window or len(shape) > 1):
        hint = (
            " Pad or cut it to that length as in training, or score each window of a longer one (--window "
            f"{tensor.shape[0]}). If the model suits other lengths, export it with any_length=True."
        )
    raise RecordError(
        f"input {tensor.name!r} has shape {shape}, but the model takes {describe_shape(tensor)}.{hint}"
    )


def check_steps(tensor: Tensor, steps: int, name: str) -> None:
    """Raise RecordError if a sequence is too short for the model."""
    if steps < tensor.min_steps:
        need = (
            "the model reads a window of"
            if tensor.min_steps == tensor.window
            else "the model's convolutions and pooling need"
        )
        raise RecordError(
            f"input {name!r} has {steps} steps, and {need} {tensor.min_steps}. Give a longer sequence."
        )


def check_values(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Convert an array of any shape to the input's type, refusing values that would not survive."""
    if tensor.dtype == TEXT:
        if array.dtype == object and all(type(value) is str and value.isascii() for value in array.flat):
            return array
        return np.array([_string(tensor, value) for value in array.flat], object).reshape(array.shape)
    if array.dtype.kind == "O" and tensor.allow_missing:
        array = dataframes.with_gaps_as_nan(array)
    kind = array.dtype.kind
    if kind not in "fiub":
        found = {"U": "text", "S": "text", "O": "missing values or objects"}.get(
            kind, f"{array.dtype} values"
        )
        raise RecordError(f"input {tensor.name!r} holds {found}. Give real numbers.")
    if kind == "f" and tensor.allow_missing:
        _require(tensor, array, ~np.isinf(array), "Give finite numbers, or NaN for one that is missing.")
    elif kind == "f":
        _require(tensor, array, np.isfinite(array), _FILL_IN)
    if tensor.vocabulary is not None:
        valid = (array >= 0) & (array < tensor.vocabulary)
        if kind == "f":
            valid &= array == np.floor(array)
        _require(tensor, array, valid, f"Tokens are whole numbers from 0 to {tensor.vocabulary - 1}.")
    if array.dtype == tensor.dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(tensor.dtype)
    kept = ~np.isinf(converted) if converted.dtype.kind == "f" else converted == array
    _require(tensor, array, kept, f"That does not fit the model's type, {tensor.dtype}.")
    return converted


def _string(tensor: Tensor, value: Any) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            return str(value) if value.isascii() else value.encode().decode()
    except UnicodeError:
        raise RecordError(f"input {tensor.name!r} holds {value!a:.40}, which is not valid UTF-8.") from None
    if not dataframes.is_gap(value):
        raise RecordError(f"input {tensor.name!r} holds {value!r:.40}. Give text.")
    if not tensor.allow_missing:
        raise RecordError(f"input {tensor.name!r} has missing values. {_FILL_IN}")
    return ""


def _require(tensor: Tensor, array: np.ndarray, valid: np.ndarray, remedy: str) -> None:
    if np.count_nonzero(valid) != array.size:  # quicker than all() on small arrays
        place = np.unravel_index(np.argmin(valid), array.shape)
        value = "NaN" if np.isnan(array[place]) else array[place]
        raise RecordError(f"input {tensor.name!r} holds {value} at {[int(i) for i in place]}. {remedy}")


def as_array(tensor: Tensor, value: Any) -> np.ndarray:
    """Convert nested lists, a table or another library's array, refusing missing values and uneven steps."""
    if value is None or (isinstance(value, np.ndarray) and np.ma.is_masked(value)):
        if not tensor.allow_missing:
            raise RecordError(f"input {tensor.name!r} has missing values. {_FILL_IN}")
        value = value if value is None else np.where(np.ma.getmask(value), np.array(None), value)
    names = None if type(value) is list else dataframes.column_names(value)
    if names and len(names) > 1 and not tensor.features:
        raise RecordError(
            f"the export does not name the features of input {tensor.name!r}, so the order of the columns "
            f"{names} cannot be checked. Export it with `features=`, or give an array in the model's order."
        )
    try:
        if not names:
            is_nested = (
                getattr(value, "dtype", None) == np.dtype(object)
                and np.ndim(value) == 1
                and len(value)
                and np.ndim(next(iter(value)))
            )
            return np.asarray(list(value) if is_nested else value, object if tensor.is_text else None)
        block = dataframes.select(value, tensor.features or names)
    except ServingError as error:
        raise RecordError(str(error)) from None
    except ValueError, TypeError:
        raise RecordError(
            f"input {tensor.name!r} is not a regular array: its steps differ in width. "
            f"The model takes {describe_shape(tensor)}."
        ) from None
    return _without_unit_axis(tensor, block)


def with_unit_axis(tensor: Tensor, array: np.ndarray, rank: int) -> np.ndarray:
    """Add the last axis that the one column of an input of width 1 lacks, where `rank` axes are due."""
    return array[..., None] if array.ndim == rank - 1 and tensor.shape[-1:] == (1,) else array


def _without_unit_axis(tensor: Tensor, block: np.ndarray) -> np.ndarray:
    return block[..., 0] if block.shape[-1] == 1 and tensor.shape[-1:] != (1,) else block


def _part_of_table(tensor: Tensor, table: Any) -> np.ndarray:
    """What one of several inputs takes from a table: its features, or else the column of its name."""
    block = as_array(replace(tensor, features=tensor.features or (tensor.name,)), table)
    if block.ndim == len(tensor.shape):
        return block
    block = check_values(tensor, block)
    if len(block) and not ((block == block[:1]) | (block != block)).all():
        raise RecordError(f"input {tensor.name!r} has no steps, but its values change within the table.")
    return block[0, ...] if len(block) else block


def _is_table(inputs: Sequence[Tensor], record: Mapping[str, Any]) -> bool:
    """Whether a dict holds the inputs' features, and not the inputs."""
    return any(t.features for t in inputs) and record.keys() != {t.name for t in inputs}


def _by_name(inputs: Sequence[Tensor], values: Mapping[str, Any]) -> list[Any]:
    names = [tensor.name for tensor in inputs]
    if values.keys() != set(names):
        raise RecordError(f"the model's inputs are {names}, but {list(values)} were given.")
    return [values[name] for name in names]


def require_one_time_axis(inputs: Sequence[Tensor]) -> None:
    """Raise RecordError unless inputs with steps may all be fed the same rows of a table."""
    if len({(tensor.time_axis, tensor.shape[0], tensor.is_future) for tensor in inputs}) > 1:
        raise RecordError(
            f"the inputs {[tensor.name for tensor in inputs]} each have steps of their own, so one table "
            f"does not say which rows go to which. Export the model with `table=` and use `predict_table`, "
            f"or give each input its own array."
        )


def check_time_axes(inputs: Sequence[Tensor], arrays: Arrays) -> None:
    """Raise RecordError if inputs that are read step by step together differ in length."""
    first: dict[int, tuple[str, int]] = {}
    for tensor, array in zip(inputs, arrays, strict=True):
        if tensor.time_axis is not None:
            name, steps = first.setdefault(tensor.time_axis, (tensor.name, len(array)))
            if len(array) != steps:
                raise RecordError(
                    f"input {tensor.name!r} has {len(array)} steps and {name!r} has {steps}, "
                    "but the model reads them step by step together."
                )
