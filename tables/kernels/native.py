"""The `kernel` decorator, and the raw memory and system calls that Numba lacks."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

SCRATCH = 1024
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _cache_folder() -> str:
    # Numba notices a change to a function's own file only, not to those that it calls into.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return str(Path(home).expanduser() / "tierserve" / xxhash.xxh3_64_hexdigest(sources))


_CACHE_FOLDER = _cache_folder()


def kernel(function: Function, counts_references: bool = True) -> Function:
    """Compile on first use, keep the result on disk, and run without the GIL."""
    config: Any = numba.config
    former, config.CACHE_DIR = config.CACHE_DIR, _CACHE_FOLDER
    try:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": counts_references}
        return cast(Function, numba.njit(cache=True, **options)(function))
    finally:
        config.CACHE_DIR = former


def non_allocating_kernel(function: Function) -> Function:
    """A kernel that makes no array and returns none, so it can skip an atomic count for each slice."""
    return kernel(function, counts_references=False)


def instruction(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` callable from kernels, with every argument an int64."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(_: Any, *arguments: Any) -> Any:
            def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                pairs = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
                value = emit(builder, *(context.cast(builder, v, t, types.int64) for v, t in pairs))
                return context.get_dummy_value() if result is types.void else value

            return result(types.StarArgTuple.from_types(arguments)), codegen

        return cast(Callable[..., Any], intrinsic(typer))

    return decorate


def pointer(builder: Any, address: Any, to: Any = I8) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_prefetch(builder: Any, address: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address), I32(0), I32(3), I32(1))


prefetch = instruction(types.void)(emit_prefetch)


@instruction(types.int64)
def load_int64(builder: Any, address: Any) -> Any:
    return builder.load(pointer(builder, address, I64), align=1)


@instruction(types.void)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, pointer(builder, target), pointer(builder, source), size, 1)


@instruction(types.int64)
def scale_hash(builder: Any, hashed: Any, size: Any) -> Any:
    """A 64-bit hash mapped evenly onto [0, size), by its high bits and without a division."""
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(hashed, wide), builder.zext(size, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@instruction(types.void)
def use_huge_pages(builder: Any, address: Any, size: Any) -> None:
    """Advice only, for memory that is yet to be touched and will be read at random."""
    page = builder.and_(address, I64(-mmap.PAGESIZE))
    call(builder, "madvise", I32, page, size, I32(mmap.MADV_HUGEPAGE))


def _scratch(_: Any) -> Any:
    return types.CPointer(types.int64)(), lambda _, builder, *__: cgutils.alloca_once(builder, I64, SCRATCH)


scratch = cast(Callable[[], Any], intrinsic(_scratch))  # a pointer to SCRATCH int64s on the caller's stack


@instruction(types.int64)
def syscall(builder: Any, *values: Any) -> Any:
    """A Linux system call. A failure gives minus its errno."""
    libc = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, [I64], True), "syscall")
    result = builder.call(libc, values)
    errno = builder.sext(builder.load(call(builder, "__errno_location", I32.as_pointer())), I64)
    return builder.select(builder.icmp_signed("<", result, I64(0)), builder.neg(errno), result)


@non_allocating_kernel
def mix(key: int) -> int:
    """SplitMix64's finalizer. Stored indexes and id maps depend on it, so it never changes."""
    x = np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(x ^ (x >> np.uint64(31))))


@non_allocating_kernel
def address_of(array: Any) -> int:
    return int(np.int64(array.ctypes.data))
