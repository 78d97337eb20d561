"""Functions, loops, branches and variables of generated code.

`for i in for_range(n)` and `with if_(condition)` run their body once, and write a loop or a branch around it.
Python's own loops and conditions are therefore unrolled, or decided, while the code is written.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gated_kernel.codegen.ir import (
    Bool,
    Function,
    Int,
    Ints,
    Module,
    Number,
    Pointer,
    Value,
    as_int,
    emit,
    module,
    writing,
)


class Variable:
    """A value that changes, as in a loop. Read and assign `value`."""

    def __init__(self, first: Any) -> None:
        first = first if isinstance(first, Value) else as_int(first)
        self._kind = type(first)
        self._place = Pointer.of(f"alloca {first.type()}", once=True)
        self.value = first

    @property
    def value(self) -> Any:
        return self._kind.of(f"load {self._kind.type()}, {self._place.typed}")

    @value.setter
    def value(self, new: Any) -> None:
        emit(f"store {self._kind.type()} {new}, {self._place.typed}")


@contextmanager
def if_(condition: Bool) -> Iterator[None]:
    label = writing[-1].fresh()
    emit(f"br {condition.typed}, label %{label}.yes, label %{label}.end\n{label}.yes:")
    yield
    emit(f"br label %{label}.end\n{label}.end:")


@contextmanager
def while_(condition: Callable[[], Bool]) -> Iterator[None]:
    label = writing[-1].fresh()
    emit(f"br label %{label}.test\n{label}.test:")
    emit(f"br {condition().typed}, label %{label}.body, label %{label}.end\n{label}.body:")
    yield
    emit(f"br label %{label}.test\n{label}.end:")


def for_range(first: Number, stop: Number | None = None, step: Number = 1) -> Iterator[Int]:
    """`range`, for a positive step."""
    index, end = (Variable(0), first) if stop is None else (Variable(first), stop)
    with while_(lambda: index.value < end):
        now = index.value
        yield now
        index.value = now + step


def return_(result: Value | None = None) -> None:
    """Return from the function."""
    emit(f"ret {'void' if result is None else result.typed}\n{writing[-1].fresh()}:")


@contextmanager
def function(
    into: Module,
    name: str,
    parameters: Sequence[type[Value]],
    result: type[Value] | None = None,
    closure: bool = False,
) -> Iterator[list[Any]]:
    """Write a function, and yield its parameters. One with a result ends with `return_`."""
    writing.append(current := Function(into, name, is_closure=closure))
    try:
        values = [kind(f"%{current.fresh()}", current) for kind in parameters]
        listed = ", ".join([*(value.typed for value in values), *(["ptr %captured"] if closure else [])])
        yield values
        kind = "void" if result is None else result.type()
        attributes = 'nounwind "min-legal-vector-width"="512"'
        head = f"define {'internal ' if closure else ''}{kind} @{name}({listed}) {attributes} {{"
        into.definitions[name] = "\n".join(
            [head, *current.entry, *current.lines, "unreachable" if result else "ret void", "}"]
        )
    finally:
        writing.pop()


def closure(body: Callable[[Int], None]) -> tuple[Pointer, Pointer]:
    """Make `body` a function of an index and of what it captures. Return the function and the latter."""
    name = f"{writing[-1].name}.{writing[-1].fresh()}"
    with function(module(), name, [Int], closure=True) as (index,):
        body(index)
        captured = [value for value, _ in writing[-1].captured.values()]
    place = Ints.local(len(captured) + 1)
    for number, value in enumerate(captured):
        emit(f"store {value.typed}, {(place + number).typed}")
    return Pointer(f"@{name}"), place
