"""A numba type for a SIMD vector of 16 float32 lanes, with the operations that the kernel needs.

numba's auto-vectorizer does not keep accumulators in registers across nested loops. LLVM lowers
this type to the processor's registers: one of AVX-512, two of AVX2, or four of NEON. The order of
the additions is fixed, so results do not depend on the register width.

Each `_define_*` function is a numba intrinsic definition: it takes the typing context and the
argument types, and returns the signature and a function that emits the LLVM instructions.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANE_COUNT = 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_LLVM_INDEX = ir.IntType(32)


class SimdVectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector of `LANE_COUNT` float32 values."""


def _create_data_model(model_manager: Any, numba_type: Any) -> Any:
    return models.PrimitiveModel(model_manager, numba_type, _LLVM_VECTOR)


_vector_type = SimdVectorType("simd_vector")
register_model(SimdVectorType)(_create_data_model)


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a vector pointer from the first two `arguments`: an array and a flat offset."""
    array, offset = arguments[:2]
    array_struct = context.make_array(signature.args[0])(context, builder, array)
    return builder.bitcast(builder.gep(array_struct.data, [offset]), _LLVM_VECTOR.as_pointer())


def _emit_llvm_call(builder: Any, intrinsic_name: str, operands: Any) -> Any:
    function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR] * len(operands))
    symbol = f"llvm.{intrinsic_name}.v{LANE_COUNT}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
    return builder.call(function, operands)


def _emit_shuffle(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    mask = ir.VectorType(_LLVM_INDEX, len(lane_indices))(lane_indices)
    return builder.shuffle_vector(vector, vector, mask)


def _define_load(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load a vector from flat `offset` of a contiguous float32 `array`, without a bounds check."""

    def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        return builder.load(address, align=4, typ=_LLVM_VECTOR)

    return _vector_type(array, types.intp), emit_load


def _define_store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at flat `offset` of a contiguous float32 `array`, without a bounds check."""

    def emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments)
        builder.store(arguments[-1], address, align=4)

    return types.void(array, types.intp, _vector_type), emit_store


def _define_broadcast(typing_context: Any, scalar: Any) -> Any:
    """Define `broadcast`, which copies `scalar` to every lane of a vector."""

    def emit_broadcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        vector = builder.insert_element(_LLVM_VECTOR(None), value, _LLVM_INDEX(0))
        return _emit_shuffle(builder, vector, [0] * LANE_COUNT)

    return _vector_type(types.float32), emit_broadcast


def _define_sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Sum the lanes of `vector` by repeatedly adding its upper half to its lower half."""

    def emit_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (partial_sums,) = arguments
        while partial_sums.type.count > 1:
            half_size = partial_sums.type.count // 2
            lower_half = _emit_shuffle(builder, partial_sums, list(range(half_size)))
            upper_half = _emit_shuffle(builder, partial_sums, list(range(half_size, 2 * half_size)))
            partial_sums = builder.fadd(lower_half, upper_half)
        return builder.extract_element(partial_sums, _LLVM_INDEX(0))

    return types.float32(_vector_type), emit_sum


def _define_elementwise(operand_count: int, emit_operation: Callable[[Any, Any], Any]) -> Any:
    """Return the signature and code generator of an operation on `operand_count` vectors."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_operation(builder, arguments)

    operand_types = [_vector_type] * operand_count
    return _vector_type(*operand_types), emit_code


def _define_multiply(typing_context: Any, x: Any, y: Any) -> Any:
    return _define_elementwise(2, lambda builder, operands: builder.fmul(*operands))


def _define_divide(typing_context: Any, x: Any, y: Any) -> Any:
    return _define_elementwise(2, lambda builder, operands: builder.fdiv(*operands))


def _define_sqrt(typing_context: Any, x: Any) -> Any:
    return _define_elementwise(
        1, lambda builder, operands: _emit_llvm_call(builder, "sqrt", operands)
    )


def _define_fma(typing_context: Any, x: Any, y: Any, z: Any) -> Any:
    """Compute `x * y + z`, as a fused multiply-add if the processor has one."""
    return _define_elementwise(
        3, lambda builder, operands: _emit_llvm_call(builder, "fmuladd", operands)
    )


load = intrinsic(_define_load)
store = intrinsic(_define_store)
broadcast = intrinsic(_define_broadcast)
sum_lanes = intrinsic(_define_sum_lanes)
multiply = intrinsic(_define_multiply)
divide = intrinsic(_define_divide)
sqrt = intrinsic(_define_sqrt)
fma = intrinsic(_define_fma)
