"""Gathers a table with a row for each step, in any order, into sequences."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.files import cells, nested
from serving.files.source import Item, ReadOptions, Source, choose_features, require_column, width
from serving.signature import Tensor


def read(
    table: pa.Table,
    place: Callable[[int], str],
    inputs: Sequence[Tensor],
    options: ReadOptions,
    broken: Sequence[Item] = (),
    comma_likely: bool = False,
) -> Source:
    """Give the sequences in the order in which their ids first appear, each sorted by time.

    Args:
        table: The rows, with numbers and times typed or as text.
        place: Tells a person where a row of `table` is.
        inputs: The model's inputs. One without a time axis must be constant within a sequence.
        options: The user's choice of columns and spellings.
        broken: Rows that could not be split into cells. Each spoils the sequence that it names.
        comma_likely: Whether the file's form suggests a decimal comma.
    """
    names = table.column_names
    id_name = require_column(names, options.id_column or "id", "--id-column")
    time_name = require_column(names, options.time_column or "time", "--time-column")
    others = [name for name in names if name not in (id_name, time_name)]
    if not options.features and len(others) > width(inputs[0]):
        others = [name for name in others if not cells.is_prose(_plain(table, name))]
    features = choose_features(inputs, names, others, options)
    feature_names = list(dict.fromkeys(name for group in features for name in group))
    raw = {name: _plain(table, name) for name in (id_name, time_name, *feature_names)}
    numeric = [raw[name] for name in (time_name, *feature_names)]
    mark = options.decimal or cells.decimal_mark(numeric, comma_likely, place)

    ids = raw[id_name]
    if cells.is_text(ids):
        ids = pc.if_else(pc.equal(ids, ""), None, ids)
    encoded = ids.dictionary_encode(null_encoding="encode")
    keys, owners = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    faults: dict[int, Item] = {}

    def blame(rows: np.ndarray, cause: str | Callable[[int], str]) -> None:
        """Keep the first fault of each sequence."""
        for row in rows[np.unique(owners[rows], return_index=True)[1]].tolist():
            if (owner := int(owners[row])) not in faults:
                faults[owner] = Item(keys[owner], place(row), fault=cause(row) if callable(cause) else cause)

    def filled(name: str, parsed: pa.Array, expected: str) -> np.ndarray:
        """Blame the cells that could not be read. Their stand-ins never reach the model."""
        values, missing = _to_numpy(name, parsed)

        def cause(row: int) -> str:
            cell = raw[name][row].as_py()
            found = "is empty" if cell in (None, "") else f"holds {cell!r:.60}, which is not {expected}"
            return f"column {name!r} {found}. Fill it in or remove the row."

        blame(np.flatnonzero(missing), cause)
        return values

    blame(np.flatnonzero(ids.is_null().to_numpy(False)), f"column {id_name!r} is empty. Fill it in.")
    time = filled(time_name, cells.times(raw[time_name], mark, options.dates, place), "a number or a date")
    order = np.lexsort((time, owners))
    values = {name: filled(name, cells.numbers(raw[name], mark), "a finite number") for name in feature_names}
    before, after = order[:-1], order[1:]
    same_owner = owners[before] == owners[after]
    blame(
        after[same_owner & (time[before] == time[after])],
        lambda row: f"the time {raw[time_name][row]} comes twice in this sequence. Remove one of the rows.",
    )
    for tensor, group in zip(inputs, features, strict=True):
        for name in group if tensor.clock is None else ():
            cause = f"column {name!r} changes within the sequence, but input {tensor.name!r} has no steps."
            blame(after[same_owner & _any(values[name][before] != values[name][after])], cause.format)
    owner_of = {key: owner for owner, key in enumerate(keys)} if broken else {}
    faults.update({owner_of[item.id]: item for item in reversed(broken) if item.id in owner_of})
    strays = [item for item in broken if item.id not in owner_of]

    def items() -> Iterator[Item]:
        yield from strays
        bounds = np.searchsorted(owners[order], np.arange(len(keys) + 1)).tolist()
        for owner, (start, stop) in enumerate(pairwise(bounds)):
            rows = order[start:stop]
            picked = [
                [values[name][rows if tensor.clock is not None else rows[0], ...] for name in group]
                for tensor, group in zip(inputs, features, strict=True)
            ]
            yield faults.get(owner) or Item(keys[owner], place(int(rows[0])), picked)

    return Source(items(), len(keys) + len(strays), features, pa.field(id_name, ids.type))


def _plain(table: pa.Table, name: str) -> pa.Array:
    column = table[require_column(table.column_names, name, "--features")]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if cells.is_text(column) and column.nbytes >= 2**31:
        column = column.cast(pa.large_string())
    return column.combine_chunks()


def _any(flags: np.ndarray) -> np.ndarray:
    return np.any(flags, axis=tuple(range(1, flags.ndim)))


def _to_numpy(name: str, column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's values, and which rows are null, uneven or not finite."""
    missing = column.is_null().to_numpy(False)
    if nested.is_nested(column.type) and len(column):  # a vector for each step
        rows = nested.to_rows(column)
        blank = np.zeros_like(next((row for row in rows if isinstance(row, np.ndarray) and row.size), 0.0))
        missing = np.array([getattr(row, "shape", None) != blank.shape for row in rows])
        values = np.array([blank if bad else row for row, bad in zip(rows, missing, strict=True)])
    else:
        values = column.drop_null().to_numpy(False)
        if column.null_count:
            present, values = values, np.zeros(len(column), values.dtype)
            values[~missing] = present
    if values.size and values.dtype.kind not in "fiub":
        raise ServingError(
            f"Column {name!r} holds {column.type}, not numbers. Choose columns with --features."
        )
    return values, missing | _any(~np.isfinite(values)) if values.dtype.kind == "f" else missing
