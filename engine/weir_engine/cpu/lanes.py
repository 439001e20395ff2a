"""A vector of float32 that kernels can hold in registers, for loops that LLVM would not vectorize well."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from weir_engine.cpu.native import declared, operation

LANES = 32
_I32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(types.Type):  # type: ignore[misc]
    pass


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_lanes = _Lanes("lanes")


@operation(_lanes(types.float32))
def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))


@operation(_lanes(types.int64))
def load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _VECTOR.as_pointer()), align=4)


@operation(types.void(types.int64, _lanes))
def save(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, _VECTOR.as_pointer()), align=4)


@operation(_lanes(_lanes, _lanes))
def times(builder: Any, one: Any, other: Any) -> Any:
    return builder.fmul(one, other)


@operation(_lanes(_lanes, _lanes, _lanes))
def times_plus(builder: Any, *values: Any) -> Any:
    return declared(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, *values)


@operation(types.void(types.int64))
def prefetch(builder: Any, address: Any) -> None:
    line = builder.inttoptr(address, ir.IntType(8).as_pointer())
    declared(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))
