"""SIMD vectors of any width in LLVM code that is being written. Arithmetic on one emits code."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

I32, I64 = ir.IntType(32), ir.IntType(64)
SINGLE, DOUBLE = ir.FloatType(), ir.DoubleType()
# How each element type lies in memory.
STORED = {
    "float32": SINGLE,
    "float64": DOUBLE,
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),
}


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def prefetch(builder: Any, address: Any, level: int) -> None:
    """Starts a cache line on its way to the cache of this level. Any address is harmless."""
    line = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


def repeated(builder: Any, scalar: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, width)(None))


class Lanes:
    """Floats. A Python number among the operands takes their type."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.width = builder, value, value.type.count

    def __add__(self, other: "Operand") -> "Lanes":
        return self._new(self.builder.fadd(self.value, self._raw(other)))

    def __sub__(self, other: "Operand") -> "Lanes":
        return self._new(self.builder.fsub(self.value, self._raw(other)))

    def __mul__(self, other: "Operand") -> "Lanes":
        return self._new(self.builder.fmul(self.value, self._raw(other)))

    def __truediv__(self, other: "Operand") -> "Lanes":
        return self._new(self.builder.fdiv(self.value, self._raw(other)))

    def fma(self, factor: "Operand", addend: "Operand") -> "Lanes":
        return self._intrinsic("fmuladd", self._raw(factor), self._raw(addend))

    def sqrt(self) -> "Lanes":
        return self._intrinsic("sqrt")

    def maximum(self, other: "Operand") -> "Lanes":
        """NaN here stays NaN."""
        return self._choose(
            self.builder.fcmp_ordered(">", self._raw(other), self.value), other, self
        )

    def if_positive(self, then: "Operand", otherwise: "Operand") -> "Lanes":
        positive = self.builder.fcmp_ordered(">", self.value, self._raw(0))
        return self._choose(positive, then, otherwise)

    def if_nonzero(self, then: "Operand", otherwise: "Operand") -> "Lanes":
        nonzero = self.builder.fcmp_unordered("!=", self.value, self._raw(0))
        return self._choose(nonzero, then, otherwise)

    def wide(self) -> "Lanes":
        return self.as_type(DOUBLE)

    def as_type(self, element: Any) -> "Lanes":
        if self.value.type.element == element:
            return self
        resize = self.builder.fpext if element == DOUBLE else self.builder.fptrunc
        return self._new(resize(self.value, ir.VectorType(element, self.width)))

    def folded(self, width: int) -> "Lanes":
        """Halves added together until `width` lanes are left."""
        half = self.width // 2
        if half < width:
            return self
        picks = (ir.VectorType(I32, half)(list(range(at, at + half))) for at in (0, half))
        low, high = (self.builder.shuffle_vector(self.value, self.value, pick) for pick in picks)
        return self._new(self.builder.fadd(low, high)).folded(width)

    def _new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)

    def _raw(self, operand: "Operand") -> Any:
        kind = self.value.type
        return operand.value if isinstance(operand, Lanes) else kind([float(operand)] * kind.count)

    def _choose(self, condition: Any, then: "Operand", otherwise: "Operand") -> "Lanes":
        return self._new(self.builder.select(condition, self._raw(then), self._raw(otherwise)))

    def _intrinsic(self, name: str, *others: Any) -> "Lanes":
        kind = self.value.type
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        return self._new(call(self.builder, name, kind, self.value, *others))


Operand = Lanes | float


def _pointer(builder: Any, address: Any, element: str, width: int) -> Any:
    return builder.inttoptr(address, ir.VectorType(STORED[element], width).as_pointer())


def load(builder: Any, address: Any, element: str, width: int) -> Lanes:
    """Half precision comes as float32."""
    raw = builder.load(_pointer(builder, address, element, width), align=1)
    singles, words = ir.VectorType(SINGLE, width), ir.VectorType(I32, width)
    if element == "float16":
        raw = builder.fpext(raw, singles)
    elif element == "bfloat16":
        raw = builder.bitcast(builder.shl(builder.zext(raw, words), words([16] * width)), singles)
    return Lanes(builder, raw)


def store(address: Any, element: str, lanes: Lanes, past_the_cache: bool = False) -> None:
    """To go `past_the_cache`, the vector must fill whole cache lines."""
    builder, width = lanes.builder, lanes.width
    raw = lanes.as_type(DOUBLE if element == "float64" else SINGLE).value
    if element == "float16":
        raw = builder.fptrunc(raw, ir.VectorType(STORED[element], width))
    elif element == "bfloat16":
        raw = _as_bfloat16(builder, raw)
    target = _pointer(builder, address, element, width)
    if past_the_cache:
        instruction = builder.store(raw, target, align=64)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
    else:
        builder.store(raw, target, align=1)


def size_of(element: str) -> int:
    return int(element[-2:]) // 8


def _as_bfloat16(builder: Any, singles: Any) -> Any:
    width = singles.type.count
    words = ir.VectorType(I32, width)
    one, sixteen, half, nan = (words([n] * width) for n in (1, 16, 0x7FFF, 0x7FC0))
    bits = builder.bitcast(singles, words)
    to_even = builder.add(half, builder.and_(builder.lshr(bits, sixteen), one))
    rounded = builder.lshr(builder.add(bits, to_even), sixteen)
    rounded = builder.select(builder.fcmp_unordered("uno", singles, singles), nan, rounded)
    return builder.trunc(rounded, ir.VectorType(STORED["bfloat16"], width))
