"""Vectors of floats in generated code, their masks, and pointers to floats."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from gated_kernel.codegen.ir import Bool, Int, Pointer, Value, Word, call, emit, lanes, select


class Mask(Bool):
    TYPE = "<LANES x i1>"

    def first(self) -> Bool:
        return Bool.of(f"extractelement {self.typed}, i64 0")

    def choice(self, number: Any) -> Value:
        return as_vector(number)


class Vector(Value):
    """Floats, one in each lane. A product and a sum may be fused, and nothing else is reordered."""

    TYPE = "<LANES x float>"

    def __add__(self, other: Vector | float) -> Vector:
        return self._binary("fadd contract", as_vector(other))

    def __sub__(self, other: Vector | float) -> Vector:
        return self._binary("fsub contract", as_vector(other))

    def __mul__(self, other: Vector | float) -> Vector:
        return self._binary("fmul contract", as_vector(other))

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._binary("fdiv", as_vector(other))

    def __rtruediv__(self, other: float) -> Vector:
        return as_vector(other) / self

    def __neg__(self) -> Vector:
        return Vector.of(f"fneg {self.typed}")

    __radd__, __rmul__ = __add__, __mul__

    def unfused_product(self, other: Vector | float) -> Vector:
        """A product that is rounded before any sum, so that every use of it sees the same value."""
        return self._binary("fmul", as_vector(other))

    def compare(self, how: str, other: Vector | float) -> Mask:
        """By one of LLVM's conditions, such as "olt"."""
        return Mask.of(f"fcmp {how} {self.typed}, {as_vector(other)}")

    def intrinsic(self, name: str, *others: Vector) -> Vector:
        return call(f"llvm.{name}.v{lanes()}f32", Vector, self, *others)

    def total(self) -> Vector:
        """The sum of the lanes, in every lane."""
        return self.across_lanes(operator.add)

    def across_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """All lanes combined, in every lane."""
        result, count = self, lanes()
        for step in range(count.bit_length() - 1):
            partners = [lane ^ (count >> (step + 1)) for lane in range(count)]
            result = combine(result, shuffle(result, result, partners))
        return result


def larger(a: Vector, b: Vector) -> Vector:
    """In each lane. NaN in the second is passed over."""
    return select(b.compare("ogt", a), b, a)


class Float(Value):
    TYPE = "float"


def as_vector(value: Vector | float) -> Vector:
    if isinstance(value, Vector):
        return value
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return Vector(f"splat (float 0x{struct.pack('>d', rounded).hex()})")


def as_floats(value: Int) -> Vector:
    """A number in every lane."""
    return Vector.of(_splat(Float.of(f"sitofp {value.typed} to float")))


def shuffle(first: Vector, second: Vector, order: Sequence[int]) -> Vector:
    """Pick lanes from the two vectors laid end to end."""
    picks = ", ".join(f"i32 {lane}" for lane in order)
    return Vector.of(f"shufflevector {first.typed}, {second.typed}, <{len(order)} x i32> <{picks}>")


def _splat(scalar: Value) -> str:
    kind = f"<{lanes()} x {scalar.type()}>"
    first = Vector.of(f"insertelement {kind} poison, {scalar.typed}, i64 0")
    return f"shufflevector {kind} {first}, {kind} poison, <{lanes()} x i32> zeroinitializer"


def first_lanes(count: Int) -> Mask:
    """True in the lanes below `count`, which is less than 2^31."""
    numbers = ", ".join(f"i32 {lane}" for lane in range(lanes()))
    return Mask.of(f"icmp slt <{lanes()} x i32> <{numbers}>, {Vector.of(_splat(Word.like(count)))}")


class Floats(Pointer):
    ELEMENT = "float"

    def load(self, mask: Mask | None = None) -> Vector:
        """A vector from here. Lanes outside the mask are zero, and their memory is not touched."""
        if mask is None:
            return Vector.of(f"load {Vector.type()}, {self.typed}, align 4")
        return call(f"llvm.masked.load.v{lanes()}f32.p0", Vector, self, mask, as_vector(0))

    def store(self, value: Vector, mask: Mask | None = None) -> None:
        if mask is None:
            emit(f"store {value.typed}, {self.typed}, align 4")
        else:
            call(f"llvm.masked.store.v{lanes()}f32.p0", None, value, self, mask)

    def update(self, value: Vector, mask: Mask) -> None:
        """A masked store for a thread that owns the whole vector. Only AVX-512 has a fast true one."""
        if lanes() == 16:
            self.store(value, mask)
        else:
            self.store(select(mask, value, self.load()))

    def broadcast(self) -> Vector:
        """The float here, in every lane."""
        return Vector.of(_splat(Float.of(f"load float, {self.typed}")))

    def store_one(self, value: Vector) -> None:
        emit(f"store {Float.of(f'extractelement {value.typed}, i64 0').typed}, {self.typed}")
