"""What the other files need of the hardware, as ThisBlock gives it in C++.

Triton's own scalars are one value for a whole block, and its atomics synchronise the block. These
work in each thread by itself, so threads can wait for different peers. An address is an int64, and
a word an int32.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import triton
import triton.language as tl

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


_Function = TypeVar("_Function", bound=Callable[..., Any])


def device_function(function: _Function) -> _Function:
    """triton.jit. The interpreter runs plain Python too, and takes far longer to call this."""
    return function if IS_INTERPRETED else triton.jit(function)


def _scalar(value: int, dtype: tl.dtype = tl.int64) -> tl.tensor:
    return tl.full([], value, dtype)


def _pointer(address: tl.tensor, dtype: tl.dtype = tl.int32) -> tl.tensor:
    return address.to(tl.pointer_type(dtype))


@device_function
def _ptx(code: tl.constexpr, constraints: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """Inline assembly must have a result, even if it sets none."""
    return tl.inline_asm_elementwise(code, constraints, operands, tl.int32, False, 1)


if IS_INTERPRETED:
    # A block is one thread. The interpreter's only ordered accesses are its atomics.

    def thread() -> tl.tensor:
        return _scalar(0)

    def threads() -> tl.tensor:
        return _scalar(1)

    def sync_all(vote: tl.tensor) -> tl.tensor:
        return _scalar(bool(vote), tl.int1)

    def load_constant(address: tl.tensor) -> tl.tensor:
        return tl.load(_pointer(address, tl.int64))

    def load_acquire(address: tl.tensor) -> tl.tensor:
        return tl.atomic_add(_pointer(address), 0, sem="acquire")

    def store_release(address: tl.tensor, word: tl.tensor) -> None:
        tl.atomic_xchg(_pointer(address), tl.cast(word, tl.int32), sem="release")

    load_relaxed, store_relaxed = load_acquire, store_release

    def replace_acquire(address: tl.tensor, old: tl.tensor, new: tl.tensor) -> tl.tensor:
        old, new = tl.cast(old, tl.int32), tl.cast(new, tl.int32)
        return tl.atomic_cas(_pointer(address), old, new, sem="acquire") == old

    def now_ns() -> tl.tensor:
        return _scalar(time.monotonic_ns())

    def rest() -> None:
        time.sleep(0.001)

else:

    @device_function
    def thread() -> tl.tensor:
        return tl.inline_asm_elementwise("cvt.u64.u32 $0, %tid.x;", "=l", [], tl.int64, True, 1)

    @device_function
    def threads() -> tl.tensor:
        return tl.inline_asm_elementwise("cvt.u64.u32 $0, %ntid.x;", "=l", [], tl.int64, True, 1)

    @device_function
    def sync_all(vote: tl.tensor) -> tl.tensor:
        """Synchronises the block, whose warps may have diverged. Whether all voted true."""
        code: tl.constexpr = """{
            .reg .pred vote;
            setp.ne.b32 vote, $1, 0;
            barrier.red.and.pred vote, 0, vote;
            selp.b32 $0, 1, 0, vote;
        }"""
        return _ptx(code, "=r,r,~{memory}", (vote.to(tl.int32),)) != 0

    @device_function
    def load_constant(address: tl.tensor) -> tl.tensor:
        """An int64. It is pure, so the compiler merges repeats and moves it out of loops."""
        code: tl.constexpr = "ld.global.nc.b64 $0, [$1];"
        return tl.inline_asm_elementwise(code, "=l,l", [address], tl.int64, True, 1)

    @device_function
    def load_acquire(address: tl.tensor) -> tl.tensor:
        return _ptx("ld.acquire.sys.global.b32 $0, [$1];", "=r,l,~{memory}", (address,))

    @device_function
    def store_release(address: tl.tensor, word: tl.tensor) -> None:
        operands = address, tl.cast(word, tl.int32)
        _ptx("st.release.sys.global.b32 [$1], $2;", "=r,l,r,~{memory}", operands)

    @device_function
    def load_relaxed(address: tl.tensor) -> tl.tensor:
        return _ptx("ld.relaxed.sys.global.b32 $0, [$1];", "=r,l,~{memory}", (address,))

    @device_function
    def store_relaxed(address: tl.tensor, word: tl.tensor) -> None:
        operands = address, tl.cast(word, tl.int32)
        _ptx("st.relaxed.sys.global.b32 [$1], $2;", "=r,l,r,~{memory}", operands)

    @device_function
    def replace_acquire(address: tl.tensor, old: tl.tensor, new: tl.tensor) -> tl.tensor:
        """Compare and swap, for this device's own memory alone. Whether the word held `old`."""
        operands = address, tl.cast(old, tl.int32), tl.cast(new, tl.int32)
        code: tl.constexpr = "atom.acquire.sys.global.cas.b32 $0, [$1], $2, $3;"
        return _ptx(code, "=r,l,r,r,~{memory}", operands) == old

    @device_function
    def now_ns() -> tl.tensor:
        return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)

    @device_function
    def rest() -> None:
        _ptx("nanosleep.u32 500;", "=r", ())
