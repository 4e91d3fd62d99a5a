import errno
import os
import resource

import pytest

from tests.support.tables import Store, normal, rows
from tierserve.common.errors import UnavailableError
from tierserve.tables.store import mapping


@pytest.mark.parametrize("block_bytes", [512, 4096, 16384])
def test_reads_are_of_the_disks_block_whatever_the_page_size(block_bytes, tmp_path, monkeypatch):
    def read_whole_blocks(fd, buffers, offset):
        if len(buffers[0]) % block_bytes:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(mapping, "PAGE_BYTES", 65536)
    monkeypatch.setattr(os, "O_DIRECT", 0)
    monkeypatch.setattr(os, "preadv", read_whole_blocks)
    (tmp_path / "rows").touch()
    direct = mapping.open_direct(tmp_path / "rows")
    os.close(direct.fd)
    assert direct.block_bytes == block_bytes


@pytest.fixture
def limit_descriptors(monkeypatch):
    """A lowered hard limit can't be raised again. So this lowers the soft one, and calls it the hard one."""
    real = resource.getrlimit(resource.RLIMIT_NOFILE)
    set_limit = resource.setrlimit

    def limit(count):
        set_limit(resource.RLIMIT_NOFILE, (count, real[1]))
        monkeypatch.setattr(resource, "getrlimit", lambda kind: (count, count))
        monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: None)

    yield limit
    set_limit(resource.RLIMIT_NOFILE, real)


def test_under_any_descriptor_limit_ssd_shards_work_or_give_the_remedy(tmp_path, limit_descriptors):
    store = Store(tmp_path)
    values = normal(0, 400, 4)
    store.add("t", values, "fp32", "ssd", buckets=40)
    rows(store.reader().view, "t", [0])
    in_use = len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    refusals = []
    for free in range(8, 100):
        limit_descriptors(in_use + free)
        try:
            reader = store.reader()
        except UnavailableError as error:
            refusals.append(str(error))
            continue
        with (tmp_path / "another").open("w"):  # a reader that opens leaves room to work
            assert (rows(reader.view, "t", [399]) == values[399]).all()
        break
    else:
        pytest.fail("It never opened.")
    assert refusals
    assert all("ulimit -Hn" in refusal and "--buckets" in refusal for refusal in refusals)
