"""Turns finished records into rows to write, and checks that what was read is what was written."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from serving.errors import ServingError
from serving.runtime.records import Record
from serving.signature import Tensor
from serving.tables import labels, nested
from serving.tables.source import Source


class Accounts:
    """Counts a job's records in and out.

    Attributes:
        keys: The columns that say which record a row is: the id and, for a window, its end time.
        schema, rejects_schema: Those of the two files.
        written, rejected: The rows made for each.
    """

    def __init__(self, source: Source, outputs: Sequence[Tensor]) -> None:
        self._source, self._outputs = source, outputs
        self._fields = [field for field in (source.id_field, source.end_field) if field is not None]
        self._keys = [column for field in self._fields for column in labels.columns_of(field)]
        self.keys = [field.name for field in self._keys]
        self.schema = self._schema({tensor.name: nested.arrow_type(tensor) for tensor in outputs})
        self.rejects_schema = self._schema({"place": pa.string(), "cause": pa.string()})
        self.written = self.rejected = self._read = self._rows = 0
        self._first_fault = ""

    def read(self) -> Iterator[Record]:
        """The source's records."""
        for record in self._source.records:
            record.position = self._read
            self._read += 1
            yield record

    def results(self, records: Sequence[Record]) -> pa.Table:
        """The rows of the output, for those of the records that have outputs."""
        good = [record for record in records if record.outputs]
        columns = [nested.from_rows(t, [r.outputs[i] for r in good]) for i, t in enumerate(self._outputs)]
        table = self._table(good, columns, self.schema)
        self.written += table.num_rows
        return table

    def times(self, records: Sequence[Record]) -> pa.Array | None:
        """The times of the steps in `results`, end to end, if the source gives them."""
        if (field := self._source.times_field) is None:
            return None
        return pa.concat_arrays([pa.nulls(0, field.type), *(r.origin.times for r in records if r.outputs)])

    def rejects(self, bad: Sequence[Record]) -> pa.Table:
        """The rows of the rejects file."""
        table = self._table(bad, [[r.origin.place for r in bad], [r.fault for r in bad]], self.rejects_schema)
        self.rejected += table.num_rows
        self._first_fault = self._first_fault or describe_fault(bad[0])
        return table

    def check(self, path: object) -> None:
        """Raise ServingError unless every record, and every row of the input, is in one of the two files."""
        rows = self._source.rows()
        if self._read != self.written + self.rejected or rows != self._rows:
            raise ServingError(
                f"{path} has {rows:,} rows, which gave {self._read:,} records, but the {self.written:,} "
                f"written and {self.rejected:,} rejected account for {self._rows:,} rows. Nothing was "
                "replaced. Check that the file is whole, and if it is, report this fault."
            )
        if not self._read:
            raise ServingError(f"{path} holds no records, so nothing was written.")
        if not self.written:
            raise ServingError(f"Every record is bad, so nothing was written. The first: {self._first_fault}")

    def _table(self, records: Sequence[Record], columns: Sequence[object], schema: pa.Schema) -> pa.Table:
        self._rows += sum(record.origin.rows for record in records)
        keys = [[record.origin.id for record in records], [record.origin.end for record in records]]
        arrays = [
            c for values, f in zip(keys, self._fields, strict=False) for c in labels.from_values(values, f)
        ]
        return pa.table([*arrays, *columns], schema=schema)

    def _schema(self, columns: dict[str, pa.DataType]) -> pa.Schema:
        renamed = [(f"{name}_output" if name in self.keys else name, kind) for name, kind in columns.items()]
        return pa.schema([*self._keys, *renamed])


def describe_fault(record: Record) -> str:
    """A bad record's place, id and cause."""
    named = "" if record.origin.id is None else f" (id {labels.spell(record.origin.id)!r:.80})"
    return f"{record.origin.place}{named}: {record.fault}"
