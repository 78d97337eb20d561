"""What a user may say about a table."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass
from typing import Literal

from serving.errors import ServingError, check_count, check_ordered
from serving.signature import Layout

Names = str | Sequence[str]


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. What an export's `table=` stored is the default.

    Attributes:
        id_column: The column or columns that name each sequence. By default `id`, if there is one. "" means
            that the table is one series.
        time_column: The column or columns that order a long table's steps. By default `time`. "" means that
            the rows are in order.
        features: For each input, its columns as "a,b,c" or "INPUT=a,b,c". By default the columns that the
            export names, or else the one column that could hold the input.
        decimal: The decimal mark of numbers written as text. By default the numbers must show it.
        dates: How to read 01/02/2024. By default the dates must show it.
        time_format: The `strptime` format of the times, with a space between columns, or "number". By
            default the one that fits the whole column.
        window: Score every run of this many steps, instead of whole sequences.
        stride: The steps from one window to the next, by default 1. With a horizon, it asks for a backtest.
        encoding: That of a text file. By default UTF-8.
        columns: The names of the columns of a CSV file that has no header.
    """

    id_column: Names | None = None
    time_column: Names | None = None
    features: Names = ()
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    time_format: str | None = None
    window: int | None = None
    stride: int | None = None
    encoding: str | None = None
    columns: Names = ()

    def __post_init__(self) -> None:
        for name, value in (("window", self.window), ("stride", self.stride)):
            check_count(name, 1 if value is None else value)
        for name in ("time_column", "features", "columns"):
            check_ordered(name, getattr(self, name))
        if self.decimal not in (None, "point", "comma") or self.dates not in (
            None,
            "day-first",
            "month-first",
        ):
            raise ServingError(
                "`decimal` is 'point' or 'comma', and `dates` is 'day-first' or 'month-first'."
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ServingError(f"There is no encoding {self.encoding!r}. Try cp1252 or utf-16.") from None

    def with_defaults(self, layout: Layout | None) -> ReadOptions:
        """Fill in what the user left open from an export's layout."""
        if layout is None:
            return self
        return replace(
            self,
            id_column=layout.id_columns if self.id_column is None else self.id_column,
            time_column=layout.time_columns if self.time_column is None else self.time_column,
            window=self.window or layout.window or None,
            stride=self.stride or layout.stride or None,
        )


@contextmanager
def options_as_arguments() -> Iterator[None]:
    """Have a message that names the command's `--id-column 'x'` name Python's `id_column='x'`."""

    def argument(option: re.Match[str]) -> str:
        return f"{option[1].replace('-', '_')}="

    try:
        yield
    except ServingError as error:
        if type(error) is ServingError:
            error.args = (re.sub(r"(?<![\w-])--([a-z][a-z-]+)( (?=['\d]))?", argument, str(error)),)
        raise
