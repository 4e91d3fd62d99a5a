"""Ctrl-C can come between any two lines. Afterwards every process must agree, and writing must go on."""

import itertools
import linecache
import sys

import numpy as np
import pytest

from tests.support.tables import Store, rows
from tierserve.tables.store.changes import Write
from tierserve.tables.store.disk import Disk

NEW_IDS = 10**12


class NoSync(Disk):
    def sync(self, fd):
        pass

    def sync_folder(self, folder):
        pass


def interrupt_at(line, function):
    """Call it, with Ctrl-C before the nth line that it runs in tables/store. Returns whether that came."""
    lines = itertools.count()
    reached = []

    def trace(frame, event, argument):
        if "/tables/store/" not in frame.f_code.co_filename:
            return None
        # A tracer is also called as a `with` block ends, where Python lets no signal in.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip().startswith("with ")
        if event == "line" and not is_with and next(lines) == line:
            reached.append(frame.f_lineno)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return bool(reached)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.add("t", np.zeros((1, 2), np.float32), "fp32", capacity=5000, missing="zeros")
    return store


def write_of(store, number):
    return Write([store.upsert("t", [NEW_IDS + number], number)], id=f"write {number}")


def values(reader, count):
    reader.refresh()
    return rows(reader.view, "t", [NEW_IDS + number for number in range(count)])[:, 0].tolist()


def test_a_write_that_is_interrupted_anywhere_is_applied_once_or_not_at_all(store):
    writer, watching = store.writer(NoSync()), store.reader()
    for line in itertools.count():
        interrupted, next_one = write_of(store, 2 * line), write_of(store, 2 * line + 1)
        was_interrupted = interrupt_at(line, lambda: writer.commit([interrupted]))  # noqa: B023
        opened_now = store.reader()
        writer.commit([next_one])
        seen = values(writer.follower, 2 * line + 2)
        assert seen[-2] in (0, 2 * line) and seen[-1] == 2 * line + 1
        assert values(watching, len(seen)) == values(opened_now, len(seen)) == seen
        assert writer.commit([interrupted])[0] <= 2 * line + 2 == writer.follower.version
        assert values(opened_now, len(seen)) == list(range(len(seen)))
        if not was_interrupted:
            break
        if line % 16 == 0:  # which keeps the log short, and so each reader's start quick
            writer.compact()
            writer.wait()
    assert line > 100


def test_a_reader_that_is_interrupted_anywhere_catches_up_the_next_time(store):
    writer, reader = store.writer(NoSync()), store.reader()
    for line in itertools.count():
        writer.commit([write_of(store, line)])
        was_interrupted = interrupt_at(line, reader.refresh)
        assert (values(reader, line + 1), reader.version) == (list(range(line + 1)), line + 1)
        if not was_interrupted:
            break
    assert line > 40
