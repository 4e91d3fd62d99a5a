"""The innermost loop, written as LLVM vector code: dequantize one bag's rows and add them up.

Numba's own vectorizer keeps the sums in memory. Here up to 64 columns stay in registers for the
whole bag. The arithmetic is FBGEMM's, in its order, so the bits are too.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from tierserve.tables.formats import HEADER_BYTES
from tierserve.tables.kernels.native import I8, I32, I64, call, emit_prefetch, instruction, pointer

AHEAD = 24  # rows are prefetched this many ids early, so an address list needs as many spare entries
_WIDTHS = (64, 16, 4, 1)  # columns a pass; the widest that still fits is taken
_F16, _F32 = ir.HalfType(), ir.FloatType()


def _load(builder: Any, kind: Any, address: Any, offset: Any = 0) -> Any:
    offset = I64(offset) if isinstance(offset, int) else offset
    return builder.load(pointer(builder, builder.add(address, offset), kind), align=1)


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    vector = ir.Constant(ir.VectorType(value.type, lanes), None)
    first = builder.insert_element(vector, value, I32(0))
    return builder.shuffle_vector(first, vector, ir.Constant(ir.VectorType(I32, lanes), None))


def _values(builder: Any, bits: int, lanes: int, address: Any, shift: Any) -> Any:
    """`lanes` floats, or integer codes as floats, starting `shift` bits into the byte at `address`."""
    floats, ints = ir.VectorType(_F32, lanes), ir.VectorType(I32, lanes)
    if bits == 32:
        return _load(builder, floats, address)
    if bits == 16:
        return builder.fpext(_load(builder, ir.VectorType(_F16, lanes), address), floats)
    if bits == 8:
        return builder.sitofp(builder.zext(_load(builder, ir.VectorType(I8, lanes), address), ints), floats)
    word = builder.zext(_load(builder, ir.IntType(max(8, lanes * bits)), address), I32)
    word = builder.lshr(word, shift) if lanes == 1 else word
    codes = builder.lshr(_splat(builder, word, lanes), ints([lane * bits for lane in range(lanes)]))
    return builder.sitofp(builder.and_(codes, ints([2**bits - 1] * lanes)), floats)


def _pool_columns(builder: Any, bits: int, width: int, column: Any, bag: tuple[Any, ...]) -> None:
    addresses, count, weights, weight_step, factor, out = bag
    lanes = min(width, 8)
    floats = ir.VectorType(_F32, lanes)
    sums = [cgutils.alloca_once_value(builder, ir.Constant(floats, None)) for _ in range(width // lanes)]
    bit = builder.mul(column, I64(bits))
    start = builder.add(builder.lshr(bit, I64(3)), I64(HEADER_BYTES if bits <= 8 else 0))
    shift = builder.trunc(builder.and_(bit, I64(7)), I32)
    size = max(1, width * bits // 8)
    with cgutils.for_range(builder, count) as loop:
        entry = builder.add(addresses, builder.mul(loop.index, I64(8)))
        coming = builder.add(_load(builder, I64, entry, 8 * AHEAD), start)
        for offset in [*range(-HEADER_BYTES if bits <= 8 else 0, size - 4, 64), size - 1]:
            emit_prefetch(builder, builder.add(coming, I64(offset)))
        row = _load(builder, I64, entry)
        scale = weight = _load(builder, _F32, weights, builder.mul(loop.index, weight_step))
        if bits <= 8:
            scale, bias = (
                builder.fmul(builder.fpext(_load(builder, _F16, row, at), _F32), weight) for at in (0, 2)
            )
        for group, total in enumerate(sums):
            address = builder.add(builder.add(row, start), I64(group * lanes * bits // 8))
            before = builder.load(total)
            if bits <= 8:
                before = builder.fadd(before, _splat(builder, bias, lanes))
            terms = _splat(builder, scale, lanes), _values(builder, bits, lanes, address, shift), before
            builder.store(call(builder, f"llvm.fma.v{lanes}f32", floats, *terms), total)
    for group, total in enumerate(sums):
        target = builder.add(out, builder.mul(builder.add(column, I64(group * lanes)), I64(4)))
        result = builder.fmul(builder.load(total), _splat(builder, factor, lanes))
        builder.store(result, pointer(builder, target, floats), align=4)


def _pool_format(builder: Any, bits: int, dim: Any, bag: tuple[Any, ...]) -> None:
    done = I64(0)
    for width in _WIDTHS:
        passes = builder.udiv(builder.sub(dim, done), I64(width))
        with cgutils.for_range(builder, passes) as loop:
            _pool_columns(builder, bits, width, builder.add(done, builder.mul(loop.index, I64(width))), bag)
        done = builder.add(done, builder.mul(passes, I64(width)))


def _emit_pool_bag(
    builder: Any, bits: Any, dim: Any, addresses: Any, count: Any, weights: Any, step: Any, n: Any, out: Any
) -> None:
    factor = builder.fdiv(_F32(1.0), builder.sitofp(n, _F32))
    for known in (8, 4, 16, 32, 2):
        with builder.if_then(builder.icmp_signed("==", bits, I64(known))):
            _pool_format(builder, known, dim, (addresses, count, weights, step, factor, out))


# pool_bag(bits, dim, addresses, count, weights, weight_step, divisor, out). Arrays go by address.
pool_bag: Callable[..., None] = instruction(types.void)(_emit_pool_bag)
