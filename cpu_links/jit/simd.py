"""A SIMD vector type for Numba, and loads and stores at raw addresses.

LLVM's own vectoriser gives up on a loop whose output may be its input, and on float16. Memory is
named by an address and `like`, a scalar whose type says what lies there: see ELEMENTS.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
WIDE = "+avx512f" in _FEATURES
LANES = 16 if WIDE else 8

# Numba has no 16-bit floats, so integer types stand for them.
ELEMENTS = {"float32": np.float32(0), "float64": np.float64(0), "bfloat16": np.int16(0)}
if "+f16c" in _FEATURES or platform.machine() in ("arm64", "aarch64"):
    ELEMENTS["float16"] = np.uint16(0)

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_STORED = {
    types.float32: ir.FloatType(),
    types.float64: ir.DoubleType(),
    types.uint16: ir.IntType(16),
    types.int16: ir.IntType(16),
}


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _of(_STORED[vector.element]))


def _of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def _repeated(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_of(scalar.type)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(first, first, _of(_I32)(None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def _first(builder: Any, count: Any) -> Any:
    """True in the first `count` lanes."""
    lanes = _of(_I32)(list(range(LANES)))
    return builder.icmp_signed("<", lanes, _repeated(builder, builder.trunc(count, _I32)))


def _resized(builder: Any, value: Any, element: Any) -> Any:
    if value.type.element == element:
        return value
    grows = element == ir.DoubleType()
    return (builder.fpext if grows else builder.fptrunc)(value, _of(element))


def _decoded(builder: Any, raw: Any, like: Any) -> Any:
    if like == types.uint16:
        return builder.fpext(builder.bitcast(raw, _of(ir.HalfType())), _of(ir.FloatType()))
    if like == types.int16:
        bits = builder.shl(builder.zext(raw, _of(_I32)), _repeated(builder, _I32(16)))
        return builder.bitcast(bits, _of(ir.FloatType()))
    return raw


def _encoded(builder: Any, value: Any, like: Any) -> Any:
    if like in (types.float32, types.float64):
        return _resized(builder, value, _STORED[like])
    single = _resized(builder, value, ir.FloatType())
    if like == types.uint16:
        return builder.bitcast(builder.fptrunc(single, _of(ir.HalfType())), _of(_STORED[like]))
    one, sixteen, half, nan = (_repeated(builder, _I32(n)) for n in (1, 16, 0x7FFF, 0x7FC0))
    bits = builder.bitcast(single, _of(_I32))
    to_even = builder.add(half, builder.and_(builder.lshr(bits, sixteen), one))
    rounded = builder.lshr(builder.add(bits, to_even), sixteen)
    rounded = builder.select(builder.fcmp_unordered("uno", single, single), nan, rounded)
    return builder.trunc(rounded, _of(_STORED[like]))


def _loaded(like: Any) -> Any:
    return types.float64 if like == types.float64 else types.float32


def _pointer(builder: Any, address: Any, index: Any, element: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [index])


def _masked_access(builder: Any, pointer: Any, count: Any, raw: Any, storing: bool) -> Any:
    name = f"llvm.masked.{'store' if storing else 'load'}.{_suffix(raw.type)}.p0"
    if storing:
        return _call(builder, name, ir.VoidType(), raw, pointer, _I32(1), _first(builder, count))
    return _call(builder, name, raw.type, pointer, _I32(1), _first(builder, count), raw)


@intrinsic
def load(_: Any, address: Any, index: Any, count: Any, like: Any) -> Any:
    """Up to `count` elements from `index` on, then zeros. Half precision comes as float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _of(_STORED[like])
        pointer = builder.bitcast(
            _pointer(builder, args[0], args[1], vector.element), vector.as_pointer()
        )
        slot = cgutils.alloca_once(builder, vector)
        is_full = builder.icmp_signed(">=", args[2], _I64(LANES))
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(builder.load(pointer, align=1), slot)
            with partial:
                builder.store(_masked_access(builder, pointer, args[2], vector(None), False), slot)
        return _decoded(builder, builder.load(slot), like)

    return Vector(_loaded(like))(types.int64, types.int64, types.int64, like), generate


@intrinsic
def store(_: Any, address: Any, index: Any, count: Any, like: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        raw = _encoded(builder, args[4], like)
        pointer = builder.bitcast(
            _pointer(builder, args[0], args[1], _STORED[like]), raw.type.as_pointer()
        )
        is_full = builder.icmp_signed(">=", args[2], _I64(LANES))
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(raw, pointer, align=1)
            with partial:
                _masked_access(builder, pointer, args[2], raw, True)

    return types.void(types.int64, types.int64, types.int64, like, value), generate


@intrinsic
def get(_: Any, address: Any) -> Any:
    """A whole vector of float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _of(ir.FloatType()).as_pointer()), align=1)

    return Vector(types.float32)(types.int64), generate


@intrinsic
def put(_: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, value), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts a cache line on its way to the second-level cache. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))

    return types.void(types.int64), generate


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as something to index, for scalar access."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(types.int64, like), generate


@intrinsic
def size_of(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: _I64(like.bitwidth // 8)


@intrinsic
def as_loaded(_: Any, scalar: Any, like: Any) -> Any:
    """A number in the type that `load` gives for `like`."""
    element = _loaded(like)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[0], scalar, element)

    return element(scalar, like), generate


@intrinsic
def widen(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _resized(builder, args[0], ir.DoubleType())

    return Vector(types.float64)(value), generate


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _repeated(builder, args[0])

    return Vector(scalar)(scalar), generate


@intrinsic
def first_lanes(_: Any, value: Any, count: Any) -> Any:
    """Zero from lane `count` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_first(builder, args[1]), args[0], args[0].type(None))

    return value(value, types.int64), generate


@intrinsic
def total(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, width = args[0], LANES
        while width := width // 2:
            upper = _of(_I32)([(lane + width) % LANES for lane in range(LANES)])
            lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, upper))
        return builder.extract_element(lanes, _I32(0))

    return value.element(value), generate


@intrinsic
def lane_zero(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(args[0], _I32(0))

    return value.element(value), generate


def _common_vector(*operands: Any) -> Vector | None:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _as_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Scalars among the operands take the vectors' type."""
    vector = signature.return_type
    return [
        arg
        if kind == vector
        else _repeated(builder, context.cast(builder, arg, kind, vector.element))
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def _lanewise(emit: Callable[..., Any]) -> Any:
    """An intrinsic over one to three operands."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature, args))

    def typed(*operands: Any) -> Any:
        vector = _common_vector(*operands)
        return None if vector is None else (vector(*operands), generate)

    forms = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
    }
    return intrinsic(forms[emit.__code__.co_argcount - 1])


def _llvm(name: str, builder: Any, *args: Any) -> Any:
    return _call(builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)


fma = _lanewise(lambda builder, a, b, c: _llvm("fmuladd", builder, a, b, c))
sqrt = _lanewise(lambda builder, a: _llvm("sqrt", builder, a))
if_positive = _lanewise(
    lambda builder, x, a, b: builder.select(builder.fcmp_ordered(">", x, x.type(None)), a, b)
)
if_nonzero = _lanewise(
    lambda builder, x, a, b: builder.select(builder.fcmp_unordered("!=", x, x.type(None)), a, b)
)
# NaN in the first operand stays NaN.
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


def _define_operator(instruction: str, *functions: Any) -> None:
    """Lowered in place: an `overload` would compile a function for each pair of types."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, args))

    def typer(context: Any) -> Any:
        return lambda a, b: _common_vector(a, b)

    for function in functions:
        type_callable(function)(typer)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *operands)(generate)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
