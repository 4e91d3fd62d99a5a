"""A batch of direct reads, many in flight at once, through Linux AIO (see io_submit(2))."""

import errno
import platform

import numpy as np

from tierserve.tables.formats import Bytes
from tierserve.tables.kernels.native import address_of, copy_bytes, kernel, syscall
from tierserve.tables.kernels.records import Record, Records

DEPTH = 128
_BURST = 32  # reads a submission: the disk works on one burst while the next is prepared

_X86 = platform.machine() == "x86_64"  # arm64 and riscv64 share the other numbers
_SETUP, _DESTROY, _GET_EVENTS, _SUBMIT, _PREAD = (206, 207, 208, 209, 17) if _X86 else (0, 1, 4, 2, 67)
_EINTR, _EIO = errno.EINTR, errno.EIO
# struct iocb as eight 64-bit words. An opcode of 0 is a read.
_DATA, _FD, _BUFFER, _SIZE, _OFFSET = 0, 2, 3, 4, 5


@kernel
def open_queue() -> int:
    """An AIO context, or minus the errno."""
    context = np.zeros(1, np.int64)
    status = syscall(_SETUP, DEPTH, address_of(context))
    return int(status if status < 0 else context[0])


@kernel
def close_queue(queue: int) -> None:
    syscall(_DESTROY, queue)


@kernel
def _blocks(read: Record, block: int) -> tuple[int, int]:
    """The offset and size of the whole blocks around a row."""
    start = read["offset"] // block * block
    return start, (read["offset"] + read["size"] - start + block - 1) // block * block


@kernel
def _deliver(read: Record, block: int, got: int, lane: int, buffer: Bytes) -> int:
    """Copy a row out of its blocks. Returns 0, or the errno."""
    skipped = read["offset"] % block
    if got < skipped + read["size"]:
        return -got if got < 0 else _EIO
    copy_bytes(address_of(buffer) + read["target"], lane + skipped, read["size"])
    return 0


@kernel
def read_in_turn(reads: Records, buffer: Bytes, lanes: Bytes, block: int) -> tuple[int, int]:
    """One read at a time. Returns the read that failed and its errno, or (-1, 0)."""
    for number in range(len(reads)):
        offset, size = _blocks(reads[number], block)
        got = syscall(_PREAD, reads[number]["fd"], address_of(lanes), size, offset)
        error = _deliver(reads[number], block, got, address_of(lanes), buffer)
        if error:
            return number, error
    return -1, 0


@kernel
def read_at_once(reads: Records, buffer: Bytes, lanes: Bytes, block: int, queue: int) -> tuple[int, int]:
    """As `read_in_turn`, with up to DEPTH reads in flight, each in a row of `lanes`."""
    requests, events = np.zeros((DEPTH, 8), np.int64), np.empty((DEPTH, 4), np.int64)
    listed, idle = np.empty(DEPTH, np.int64), np.arange(DEPTH)
    sent, idle_count, failed, error = 0, DEPTH, -1, 0
    while (sent < len(reads) and not error) or idle_count < DEPTH:  # never leave a read in flight
        burst = 0 if error else min(_BURST, idle_count, len(reads) - sent)
        for n in range(burst):
            lane = idle[idle_count - 1 - n]
            request = requests[lane]
            request[_DATA], request[_FD] = (sent + n) * DEPTH + lane, reads[sent + n]["fd"] << 32
            request[_BUFFER] = address_of(lanes) + lane * lanes.shape[1]
            request[_OFFSET], request[_SIZE] = _blocks(reads[sent + n], block)
            listed[n] = address_of(requests) + 64 * lane
        taken = syscall(_SUBMIT, queue, burst, address_of(listed)) if burst else 0
        if taken < 0:
            failed, error = sent, -taken
        else:
            sent, idle_count = sent + taken, idle_count - taken
        if sent < len(reads) and idle_count >= _BURST and not error:
            continue
        awaited = min(_BURST, DEPTH - idle_count)
        done = syscall(_GET_EVENTS, queue, awaited, DEPTH, address_of(events), 0)
        if done < 0 and done != -_EINTR:
            return 0, -done
        for n in range(done):
            number, lane = divmod(events[n, 0], DEPTH)
            result = _deliver(reads[number], block, events[n, 2], requests[lane, _BUFFER], buffer)
            if result:
                failed, error = number, result
            idle[idle_count] = lane
            idle_count += 1
    return failed, error
