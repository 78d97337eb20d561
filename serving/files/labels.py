"""Ids and times of any Arrow type, which pass through a job unchanged."""

from typing import Any

import pyarrow as pa


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without dictionary encoding or views, which many of Arrow's functions do not take."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    views = ((pa.types.is_string_view, pa.string()), (pa.types.is_binary_view, pa.binary()))
    return next((plain for is_view, plain in views if is_view(kind)), kind)


def is_text(kind: pa.DataType) -> bool:
    """Whether a column of this type holds strings."""
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def to_values(column: pa.Array) -> list[Any]:
    """Python's own values where they are exact, otherwise Arrow's scalars. `pa.array` takes both back."""
    if is_text(column.type) or pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_pylist()
    return [value if value.is_valid else None for value in column]


def spell(value: Any) -> Any:
    """One of `to_values` as a number or text, for people and text files."""
    if not isinstance(value, pa.Scalar):
        return value
    if getattr(value.type, "unit", None) == "ns":  # Python's times stop at microseconds
        return value.cast(pa.string()).as_py()
    return value.as_py().hex() if isinstance(value.as_py(), bytes) else str(value.as_py())


def to_storage(column: pa.Array) -> pa.Array:
    """The same bits in a type that can be compared and sorted anywhere. `from_storage` undoes it."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if pa.types.is_temporal(column.type) or pa.types.is_floating(column.type):
        return column.view(pa.type_for_alias(f"int{column.type.bit_width}"))
    return column.view(pa.binary(column.type.byte_width)) if pa.types.is_decimal(column.type) else column


def from_storage(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Give a column of `to_storage` its type back."""
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, column.view(kind.storage_type))
    return column.view(kind)
