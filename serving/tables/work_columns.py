"""The columns of a long table while it is sorted.

Arrow and DuckDB need a name for each. None of the user's names is among them, so the two cannot clash, and
only `SeriesReader`, `sort` and `Block` see these.
"""

ROW = "row"  # its number in the table
TIME = "time"  # by the first reading, and so what the rows are sorted by
FAULT = "fault"  # the cause of its first unusable cell
SEQUENCE = "sequence"  # equal for the rows of one id; `sort` adds it


def id_part(index: int) -> str:
    return f"id_{index}"


def time(reading: int) -> str:
    """The time by one of the ways in which it could be read."""
    return f"time_{reading}" if reading else TIME


def written_time(index: int) -> str:
    return f"written_{index}"


def group(index: int) -> str:
    """The values of one group of the user's columns."""
    return f"group_{index}"
