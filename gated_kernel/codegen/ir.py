"""Writes LLVM's intermediate language from code that reads like Python.

Operators on `Int` and the pointers append instructions to the function that is being written, as those in
`vectors` do.
"""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self


class Target(NamedTuple):
    """A kind of processor, with the number of floats in a vector and the number of vector registers."""

    cpu: str
    features: str
    lanes: int
    registers: int
    is_x86: bool

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


class Module:
    """Functions that are compiled together, and what they need from elsewhere."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self.routines: dict[str, Callable[[Module], None]] = {}  # those called, and how to write each

    def text(self) -> str:
        outside = (text for name, text in self.declarations.items() if name not in self.definitions)
        return "\n".join([*outside, *self.definitions.values()])


class Function:
    def __init__(self, module: Module, name: str, is_closure: bool) -> None:
        self.module, self.name, self.is_closure = module, name, is_closure
        self.entry: list[str] = []  # what runs once, whatever branch first needs it
        self.lines: list[str] = []
        self.captured: dict[int, tuple[Value, str]] = {}
        self.count = 0

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"


# The functions being written, innermost last. Whoever writes code holds `jit.LOCK`.
writing: list[Function] = []


def module() -> Module:
    return writing[-1].module


def target() -> Target:
    return module().target


def lanes() -> int:
    return target().lanes


def emit(line: str) -> None:
    writing[-1].lines.append(line)


@contextlib.contextmanager
def interleaved() -> Iterator[None]:
    """Order the instructions written meanwhile by their depth, so that independent chains lie side by side.

    A processor looks only so far ahead, which is less than a few activations. Code that stores or branches is
    left as it is.
    """
    lines, depths = writing[-1].lines, dict[str, int]()
    first = len(lines)
    yield
    if all(line.startswith("%") for line in lines[first:]):
        for line in lines[first:]:
            result, *arguments = re.findall(r"%v\d+", line)
            depths[result] = 1 + max((depths.get(name, 0) for name in arguments), default=0)
        lines[first:] = sorted(lines[first:], key=lambda line: depths[line.split(" ", 1)[0]])


class Value:
    """A result in the generated code. A closure that uses one of an outer function captures it."""

    TYPE: ClassVar[str]

    def __init__(self, name: str, owner: Function | None = None) -> None:
        self._name, self._owner = name, owner

    @classmethod
    def type(cls) -> str:
        return cls.TYPE.replace("LANES", str(lanes()))

    @classmethod
    def of(cls, instruction: str, once: bool = False) -> Self:
        """The result of an instruction, which goes at the function's start if `once`."""
        function = writing[-1]
        name = f"%{function.fresh()}"
        (function.entry if once else function.lines).append(f"{name} = {instruction}")
        return cls(name, function)

    @property
    def typed(self) -> str:
        return f"{self.type()} {self}"

    def __str__(self) -> str:
        function = writing[-1]
        if self._owner is None or self._owner is function:
            return self._name
        if id(self) not in function.captured:
            assert function.is_closure and isinstance(self, Int | Bool | Pointer)
            place = Pointer.of(f"getelementptr i64, ptr %captured, i64 {len(function.captured)}", once=True)
            function.captured[id(self)] = self, str(self.of(f"load {self.type()}, ptr {place}", once=True))
        return function.captured[id(self)][1]

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known yet. Use `if_` or `select`.")

    def _binary(self, operation: str, other: Any) -> Self:
        return self.of(f"{operation} {self.typed}, {other}")


class Bool(Value):
    TYPE = "i1"

    def __and__(self, other: Self) -> Self:
        return self._binary("and", other)

    def __or__(self, other: Self) -> Self:
        return self._binary("or", other)

    def __invert__(self) -> Self:
        return self._binary("xor", "true" if self.TYPE == "i1" else "splat (i1 true)")

    def choice(self, number: Any) -> Value:
        """A plain number as the kind of value that this condition selects."""
        return as_int(number)


class Int(Value):
    TYPE = "i64"

    def __add__(self, other: Number) -> Int:
        return self._binary("add", other)

    def __sub__(self, other: Number) -> Int:
        return self._binary("sub", other)

    def __rsub__(self, other: int) -> Int:
        return as_int(other) - self

    def __mul__(self, other: Number) -> Int:
        return self._binary("mul", other)

    def __floordiv__(self, other: Number) -> Int:
        """Both must be positive, or the first 0."""
        return self._binary("udiv", other)

    def __mod__(self, other: Number) -> Int:
        return self._binary("urem", other)

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Number) -> Bool:
        return Bool.of(f"icmp slt {self.typed}, {other}")

    def __le__(self, other: Number) -> Bool:
        return Bool.of(f"icmp sle {self.typed}, {other}")

    def __gt__(self, other: Number) -> Bool:
        return Bool.of(f"icmp sgt {self.typed}, {other}")

    def __ge__(self, other: Number) -> Bool:
        return Bool.of(f"icmp sge {self.typed}, {other}")

    def equals(self, other: Number) -> Bool:
        return Bool.of(f"icmp eq {self.typed}, {other}")


Number = Int | int


def as_int(value: Number | Bool) -> Int:
    if isinstance(value, Bool):
        return Int.of(f"zext {value.typed} to i64")
    return value if isinstance(value, Int) else Int(str(int(value)))


def select(condition: Bool, chosen: Any, other: Any) -> Any:
    """`chosen if condition else other`, lane by lane for a mask. Plain numbers take the other's kind."""
    chosen, other = (x if isinstance(x, Value) else condition.choice(x) for x in (chosen, other))
    return type(chosen).of(f"select {condition.typed}, {chosen.typed}, {other.typed}")


def minimum(a: Number, b: Number) -> Int:
    return select(as_int(a) < b, a, b)


def maximum(a: Number, b: Number) -> Int:
    return select(as_int(a) > b, a, b)


def product(factors: Sequence[Number]) -> Int:
    return functools.reduce(operator.mul, factors, as_int(1))


def ceil_div(a: Int, b: Number) -> Int:
    return (a + (b - 1)) // b


def round_up(a: Int, b: Number) -> Int:
    return ceil_div(a, b) * b


class Word(Value):
    """C's `int`."""

    TYPE = "i32"

    @classmethod
    def like(cls, value: Number) -> Word:
        return cls.of(f"trunc {as_int(value).typed} to i32")

    def widened(self) -> Int:
        return Int.of(f"sext {self.typed} to i64")


class Pointer(Value):
    """An address. Adding a number moves it by that many elements, which here are bytes."""

    TYPE = "ptr"
    ELEMENT: ClassVar[str] = "i8"

    def __add__(self, offset: Number) -> Self:
        return self.of(f"getelementptr {self.ELEMENT}, {self.typed}, i64 {offset}")

    def __getitem__(self, index: Number) -> Int:
        value = Int.of(f"load {self.ELEMENT}, {(self + index).typed}")
        return value if self.ELEMENT == "i64" else Int.of(f"sext {self.ELEMENT} {value} to i64")

    def __setitem__(self, index: Number, value: Number | Pointer) -> None:
        value = value.address() if isinstance(value, Pointer) else as_int(value)
        value = value if self.ELEMENT == "i64" else Int.of(f"trunc {value.typed} to {self.ELEMENT}")
        emit(f"store {self.ELEMENT} {value}, {(self + index).typed}")

    @classmethod
    def at(cls, address: Number | Pointer) -> Self:
        if isinstance(address, Pointer):
            return cls(address._name, address._owner)
        return cls.of(f"inttoptr {as_int(address).typed} to ptr")

    @classmethod
    def local(cls, count: int = 1) -> Self:
        """Elements on the function's stack."""
        return cls.of(
            f"alloca {cls.ELEMENT}, i64 {count}, align 64" if count > 1 else f"alloca {cls.ELEMENT}",
            once=True,
        )

    def address(self) -> Int:
        return Int.of(f"ptrtoint {self.typed} to i64")

    def is_null(self) -> Bool:
        return Bool.of(f"icmp eq {self.typed}, null")

    def prefetch(self, cache: int = 1) -> None:
        call("llvm.prefetch.p0", None, self, Word("0"), Word(str(4 - cache)), Word("1"))


class Words(Pointer):
    ELEMENT = "i32"


class Ints(Pointer):
    ELEMENT = "i64"

    def acquire(self) -> Int:
        """Read what another thread has released, and with it all that it wrote before."""
        return Int.of(f"load atomic i64, {self.typed} acquire, align 8")

    def release(self, value: Number) -> None:
        emit(f"store atomic i64 {value}, {self.typed} release, align 8")

    def exchange(self, old: int, new: int) -> Bool:
        """Replace `old` by `new` atomically, and say whether `old` was there."""
        pair = Int.of(f"cmpxchg {self.typed}, i64 {old}, i64 {new} acq_rel acquire")
        return Bool.of(f"extractvalue {{i64, i1}} {pair}, 1")


NULL = Pointer("null")


def call(function: str | Pointer, kind: type[Value] | None, *arguments: Value | int) -> Any:
    """Call a function, by its name or its address, that returns a value of `kind`."""
    values = [x if isinstance(x, Value) else as_int(x) for x in arguments]
    result = "void" if kind is None else kind.type()
    if isinstance(function, str):
        types = ", ".join(value.type() for value in values)
        module().declarations[function] = f"declare {result} @{function}({types})"
    name = f"@{function}" if isinstance(function, str) else function
    instruction = f"call {result} {name}({', '.join(value.typed for value in values)})"
    return emit(instruction) if kind is None else kind.of(instruction)


def formatted(pattern: str, number: Number) -> Pointer:
    """A C string on the stack, from a pattern with at most one %lld and no quotes."""
    name, text = f"text.{len(module().definitions)}", Pointer.local(512)
    module().definitions[name] = f'@{name} = private constant [{len(pattern) + 1} x i8] c"{pattern}\\00"'
    module().declarations["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
    Word.of(
        f"call i32 (ptr, i64, ptr, ...) @snprintf({text.typed}, i64 512, ptr @{name}, {as_int(number).typed})"
    )
    return text
