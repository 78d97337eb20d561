"""Chooses which of a table's columns are the id, the time and the features."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence

from serving.errors import ServingError
from serving.names import as_names, canonical, find_column, find_features, split_names
from serving.signature import Tensor
from serving.tables import time_formats
from serving.tables.options import Names, ReadOptions


def require_column(names: Sequence[str], wanted: str, option: str) -> str:
    """Return the file's own spelling of a column that must be there."""
    if (name := find_column(names, wanted)) is None:
        raise ServingError(f"There is no column {wanted!r} among {list(names)}. Choose one with {option}.")
    return name


def find_ids(names: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the id columns, which are optional unless the user named them."""
    if options.id_column is None:
        return [name] if (name := find_column(names, "id")) else []
    return _require_all(names, options.id_column, "--id-column")


def find_id(names: Sequence[str], options: ReadOptions) -> str | None:
    """Return the id column of a file that has a row for each record."""
    if len(found := find_ids(names, options)) > 1:
        raise ServingError("Only in a long table can an id span several columns. Give --id-column one name.")
    return found[0] if found else None


def find_times(names: Sequence[str], options: ReadOptions) -> list[str]:
    """Return a long table's time columns."""
    if options.time_column is not None:
        return _require_all(names, options.time_column, "--time-column")
    if name := find_column(names, "time"):
        return [name]
    whole = time_formats.spanning_columns(names)
    raise ServingError(
        f"There is no column 'time' among {list(names)!r:.1000}. "
        + (f"If these are the time, add --time-column {whole!r}. " if whole else "")
        + "Name the columns with --id-column and --time-column. If the rows are in order and have no time, "
        "add --time-column ''. If a file has no header, name all its columns with --columns."
    )


def _require_all(names: Sequence[str], given: Names, option: str) -> list[str]:
    """A string is one column's name if there is such a column, and otherwise a list."""
    is_one = isinstance(given, str) and given and find_column(names, given)
    return [require_column(names, name, option) for name in ([str(given)] if is_one else as_names(given))]


def width(tensor: Tensor) -> int:
    """How many columns of plain numbers an input takes."""
    if tensor.features:
        return len(tensor.features)
    return (tensor.shape[-1] or 1) if len(tensor.shape) > (tensor.time_axis is not None) else 1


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
        given, expected = (
            list(map(canonical, group)) for group in (chosen.get(tensor.name, ()), tensor.features)
        )
        if given != expected and sorted(given) == sorted(expected):
            raise ServingError(
                f"--features gives {chosen[tensor.name]}, but the model takes them in the order "
                f"{list(tensor.features)}. Leave the option out, and they are matched by name."
            )
    return [
        chosen.get(t.name) or _by_default(t, alone=len(inputs) == 1, names=names, candidates=candidates)
        for t in inputs
    ]


def _by_default(
    tensor: Tensor, alone: bool, names: Sequence[str], candidates: Mapping[str, int]
) -> list[str]:
    option = "--features " if alone else f"--features {tensor.name}="
    namesake = find_column(names, tensor.name)
    whole = [name for name, rank in candidates.items() if rank == len(tensor.shape)]
    if tensor.features:
        # A column that holds the whole input has no names to match. One value a step is not such a column.
        one = [namesake] if namesake in whole else whole if alone and len(whole) == 1 else []
        is_vector = tensor.shape[-1:] == (len(tensor.features),)
        if one and is_vector and not any(find_column(names, feature) for feature in tensor.features):
            return [str(one[0])]
        try:
            return find_features(names, tensor.features)
        except ServingError as error:
            raise ServingError(
                f"{error} If they have other names, give those with {option}COLUMN,..."
            ) from None
    if tensor.is_text:  # any column could be read as text, so only a name will do
        namesake = namesake or (find_column(names, "text") if alone else None)
    elif alone and len(candidates) == 1:
        return list(candidates)
    if alone and 1 < len(candidates) == width(tensor) and namesake not in whole:
        csv.writer(line := io.StringIO(), lineterminator="").writerow(candidates)
        raise ServingError(
            "The export does not name its features, so the order of these columns cannot be checked. If it "
            f"is the order used in training, add:\n  --features {shlex.quote(line.getvalue())}\n"
            "An export made with `features=` needs no such option."
        )
    if namesake is None:
        raise ServingError(
            f"Cannot tell which of the columns {list(names)} feed the input {tensor.name!r}, of "
            f"width {width(tensor)}. Name them in its order with {option}COLUMN,..."
        )
    return [namesake]
