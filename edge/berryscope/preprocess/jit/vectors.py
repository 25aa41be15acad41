"""SIMD arithmetic, written in Python and compiled by LLVM for the host CPU.

Each operation only appends an instruction to the function that a `Kernel` builds. numba uses the same library, but
importing it takes longer than everything else that `berryscope detect` does for one image.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

LANES = 16
"""The vector width. Where a CPU's registers are narrower, LLVM uses several."""
INDEX, BYTE, FLOAT = ir.IntType(64), ir.IntType(8), ir.FloatType()
_FLOATS, _INTEGERS = ir.VectorType(FLOAT, LANES), ir.VectorType(ir.IntType(32), LANES)
_MANTISSA_BITS = 23


def _define_operator(index_opcode: str, float_opcode: str) -> Callable[[Value, Value | float], Value]:
    def apply_operator(self: Value, other: Value | float) -> Value:
        if self.raw.type == INDEX:
            return Value(self.builder, getattr(self.builder, index_opcode)(self.raw, self.to_operand(other)))
        build_instruction, flags = getattr(self.builder, float_opcode), ("contract",)
        return Value(self.builder, build_instruction(self.raw, self.to_operand(other), "", flags))

    return apply_operator


class Value:
    """One index, one float, or `LANES` floats."""

    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    __add__ = __radd__ = _define_operator("add", "fadd")
    __mul__ = __rmul__ = _define_operator("mul", "fmul")
    __sub__ = _define_operator("sub", "fsub")
    __truediv__ = _define_operator("udiv", "fdiv")
    __and__ = _define_operator("and_", "and_")

    def to_operand(self, other: Value | float) -> Any:
        if isinstance(other, Value):
            return other.raw
        if self.raw.type == _FLOATS:
            return _FLOATS([float(other)] * LANES)
        return INDEX(other) if self.raw.type == INDEX else FLOAT(float(other))

    def select_below(self, limit: Value | float, then: Value | float, otherwise: Value | float) -> Value:
        condition = self.is_below(limit)
        return Value(self.builder, self.builder.select(condition, self.to_operand(then), self.to_operand(otherwise)))

    def is_below(self, limit: Value | float) -> Any:
        compare = self.builder.icmp_signed if self.raw.type == INDEX else self.builder.fcmp_ordered
        return compare("<", self.raw, self.to_operand(limit))

    def clamp_min(self, limit: Value | float) -> Value:
        return self.select_below(limit, limit, self)

    def sum_lanes(self) -> Value:
        lanes = [Value(self.builder, self.builder.extract_element(self.raw, INDEX(lane))) for lane in range(LANES)]
        return sum(lanes[1:], lanes[0])

    def clamp_max(self, limit: Value | float) -> Value:
        return self.select_below(limit, self, limit)

    def sqrt(self) -> Value:
        module, name = self.builder.module, f"llvm.sqrt.v{LANES}f32"
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(_FLOATS, [_FLOATS]), name)
        return Value(self.builder, self.builder.call(function, [self.raw]))

    def fit_polynomial(self, target: Callable[[np.ndarray], np.ndarray], low: float, high: float, degree: int) -> Value:
        """Approximate the smooth function `target` on [`low`, `high`] by a Chebyshev polynomial of `degree`."""
        center = (low + high) / 2
        domain = (low - center, high - center)
        series = np.polynomial.Chebyshev.interpolate(lambda x: target(x + center), degree, domain)
        coefficients: list[float] = np.asarray(series.convert(kind=np.polynomial.Polynomial).coef, float).tolist()
        *lower, second, highest = coefficients
        offset = self - center
        result = offset * highest + second
        for coefficient in reversed(lower):
            result = offset * result + coefficient
        return result

    def log(self) -> Value:
        """Return ln of positive values, from the exponent and a polynomial of the mantissa in [2/3, 4/3]."""
        builder, shift = self.builder, _INTEGERS([_MANTISSA_BITS] * LANES)
        bits, two_thirds = builder.bitcast(self.raw, _INTEGERS), np.float32(2 / 3).view(np.int32).item()
        exponent = builder.ashr(builder.sub(bits, _INTEGERS([two_thirds] * LANES)), shift)
        mantissa = Value(builder, builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _FLOATS))
        log_power = Value(builder, builder.sitofp(exponent, _FLOATS)) * np.log(2)
        return log_power + mantissa.fit_polynomial(np.log, 2 / 3, 4 / 3, 6)


class Memory:
    """A pointer to bytes, floats or indices."""

    def __init__(self, builder: ir.IRBuilder, pointer: Any) -> None:
        self._builder, self._pointer = builder, pointer

    def __add__(self, offset: Value | int) -> Memory:
        steps = offset.raw if isinstance(offset, Value) else INDEX(offset)
        return Memory(self._builder, self._builder.gep(self._pointer, [steps]))

    def read_scalar(self) -> Value:
        return Value(self._builder, self._builder.load(self._pointer))

    def write_scalar(self, value: Value) -> None:
        self._builder.store(value.raw, self._pointer)

    def read(self) -> Value:
        return Value(self._builder, self._builder.load(self._cast_pointer(_FLOATS), align=1))

    def read_broadcast(self) -> Value:
        """Load one float, and broadcast it to all lanes."""
        single = self._builder.insert_element(_FLOATS(ir.Undefined), self.read_scalar().raw, INDEX(0))
        return Value(self._builder, self._shuffle_lanes(single, single, [0] * LANES))

    def write(self, values: Value) -> None:
        self._builder.store(values.raw, self._cast_pointer(_FLOATS), align=1)

    def read_pixels(self) -> list[Value]:
        """Load `LANES` three-byte pixels as one float vector per channel."""
        builder = self._builder
        packed = builder.load(self._cast_pointer(ir.VectorType(BYTE, 3 * LANES)), align=1)
        channels = [self._shuffle_lanes(packed, packed, range(channel, 3 * LANES, 3)) for channel in range(3)]
        return [Value(builder, builder.uitofp(channel, _FLOATS)) for channel in channels]

    def write_pixels(self, channels: Sequence[Value]) -> None:
        """Round and clip three float vectors to bytes, and store them interleaved."""
        builder, narrow = self._builder, ir.VectorType(BYTE, LANES)
        clipped = [value.clamp_min(0).clamp_max(255) + 0.5 for value in channels]
        blue, green, red = (builder.trunc(builder.fptosi(value.raw, _INTEGERS), narrow) for value in clipped)
        blue_green = self._shuffle_lanes(blue, green, range(2 * LANES))
        interleaved = [channel * LANES + lane for lane in range(LANES) for channel in range(3)]
        packed = self._shuffle_lanes(blue_green, self._shuffle_lanes(red, red, range(2 * LANES)), interleaved)
        builder.store(packed, self._cast_pointer(packed.type), align=1)

    def _cast_pointer(self, ir_type: ir.Type) -> Any:
        return self._builder.bitcast(self._pointer, ir_type.as_pointer())

    def _shuffle_lanes(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self._builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


class Kernel:
    """Builds a function named `kernel` that takes pointers to the element types `arrays`, then `indices` integers."""

    def __init__(self, arrays: Sequence[ir.Type], indices: int) -> None:
        ir_type = ir.FunctionType(ir.VoidType(), [*(element.as_pointer() for element in arrays), *[INDEX] * indices])
        function = ir.Function(ir.Module(), ir_type, "kernel")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.arrays = [Memory(self._builder, argument) for argument in function.args[: len(arrays)]]
        self.indices = [Value(self._builder, argument) for argument in function.args[len(arrays) :]]

    @contextmanager
    def emit_loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Like `for index in range(0, stop, step)`, but it runs at least once."""
        builder, before = self._builder, self._builder.block
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = Value(builder, builder.phi(INDEX))
        index.raw.add_incoming(INDEX(0), before)
        yield index
        next_index = (index + step).raw
        index.raw.add_incoming(next_index, builder.block)
        builder.cbranch(builder.icmp_signed("<", next_index, index.to_operand(stop)), body, after)
        builder.position_at_end(after)

    @contextmanager
    def emit_if_not_below(self, value: Value, limit: float) -> Iterator[None]:
        with self._builder.if_then(self._builder.not_(value.is_below(limit))):
            yield

    def allocate_vectors(self, count: int) -> list[Memory]:
        """Allocate `count` vectors on the stack. Call it before any loop."""
        return [Memory(self._builder, self._builder.alloca(FLOAT, LANES)) for _ in range(count)]

    def to_ir(self) -> str:
        """Terminate the function, and return its LLVM IR."""
        self._builder.ret_void()
        return str(self._builder.module)
