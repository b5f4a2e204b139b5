"""A SIMD vector type for Numba, and loads and stores at raw addresses.

LLVM's own vectoriser gives up on a loop whose output may be its input. Memory is named by an
address and `like`, a scalar whose type says what lies there.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cpu_links.jit import lanes
from cpu_links.jit.lanes import I32, I64, STORED, Lanes

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8
CAN_STREAM = "+sse2" in _FEATURES  # whether stores can go past the cache

ELEMENTS = ["float64", "float32", "bfloat16"]  # what this CPU can load
if "+f16c" in _FEATURES or platform.machine() in ("arm64", "aarch64"):
    ELEMENTS.append("float16")


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _of(STORED[vector.element.name]))


def _of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def _pointer(builder: Any, address: Any, index: Any, vector: Any) -> Any:
    element = builder.gep(builder.inttoptr(address, vector.element.as_pointer()), [index])
    return builder.bitcast(element, vector.as_pointer())


def _masked_access(builder: Any, pointer: Any, count: Any, value: Any, storing: bool) -> Any:
    limit = lanes.repeated(builder, builder.trunc(count, I32), LANES)
    mask = builder.icmp_signed("<", _of(I32)(list(range(LANES))), limit)
    suffix = f"v{LANES}{value.type.element.intrinsic_name}.p0"
    if storing:
        name = f"llvm.masked.store.{suffix}"
        return lanes.call(builder, name, ir.VoidType(), value, pointer, I32(1), mask)
    return lanes.call(
        builder, f"llvm.masked.load.{suffix}", value.type, pointer, I32(1), mask, value
    )


@intrinsic
def load(_: Any, address: Any, index: Any, count: Any, like: Any) -> Any:
    """Up to `count` float32 or float64 from `index` on, then zeros."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _of(STORED[like.name])
        pointer = _pointer(builder, args[0], args[1], vector)
        slot = cgutils.alloca_once(builder, vector)
        is_full = builder.icmp_signed(">=", args[2], I64(LANES))
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(builder.load(pointer, align=1), slot)
            with partial:
                builder.store(_masked_access(builder, pointer, args[2], vector(None), False), slot)
        return builder.load(slot)

    return Vector(like)(types.int64, types.int64, types.int64, like), generate


@intrinsic
def store(_: Any, address: Any, index: Any, count: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointer(builder, args[0], args[1], args[3].type)
        is_full = builder.icmp_signed(">=", args[2], I64(LANES))
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(args[3], pointer, align=1)
            with partial:
                _masked_access(builder, pointer, args[2], args[3], True)

    return types.void(types.int64, types.int64, types.int64, value), generate


@intrinsic
def element_at(_: Any, address: Any, index: Any, element: Any) -> Any:
    """One number as float64. `element` is the position of its type in ELEMENTS."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, lanes.DOUBLE)
        for position, name in enumerate(ELEMENTS):
            with builder.if_then(builder.icmp_signed("==", args[2], I64(position))):
                at = builder.add(args[0], builder.mul(args[1], I64(lanes.size_of(name))))
                value = lanes.load(builder, at, name, 1).wide().value
                builder.store(builder.extract_element(value, I32(0)), result)
        return builder.load(result)

    return types.float64(types.int64, types.int64, types.int64), generate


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
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes.prefetch(builder, args[0], level=2)

    return types.void(types.int64), generate


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as something to index, for scalar access."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(types.int64, like), generate


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return lanes.repeated(builder, args[0], LANES)

    return Vector(scalar)(scalar), generate


def _common_vector(*operands: Any) -> Vector | None:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _generator(emit: Callable[..., Lanes]) -> Any:
    """Scalars among the operands take the vectors' type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        values = (
            arg
            if kind == vector
            else lanes.repeated(builder, context.cast(builder, arg, kind, vector.element), LANES)
            for arg, kind in zip(args, signature.args, strict=True)
        )
        return emit(*(Lanes(builder, value) for value in values)).value

    return generate


def _lanewise(emit: Callable[..., Lanes]) -> Any:
    """An intrinsic over one to three operands."""

    def typed(*operands: Any) -> Any:
        vector = _common_vector(*operands)
        return None if vector is None else (vector(*operands), _generator(emit))

    forms = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
    }
    return intrinsic(forms[emit.__code__.co_argcount])


fma, sqrt = _lanewise(Lanes.fma), _lanewise(Lanes.sqrt)
if_positive, maximum = _lanewise(Lanes.if_positive), _lanewise(Lanes.maximum)


def _define_operator(function: Any) -> None:
    """Lowered in place: an `overload` would compile a function for each pair of types."""

    type_callable(function)(lambda context: lambda a, b: _common_vector(a, b))
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(_generator(function))


for _name in ("add", "iadd", "sub", "isub", "mul", "imul", "truediv"):
    _define_operator(getattr(operator, _name))
