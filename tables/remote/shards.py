"""All remote shards, as one device of a worker.

The worker resolves ids, and pools the rows that have live updates. It asks a host only for rows of a
file whose name, and so whose contents, are the same there as in its own view. So a batch sees one version.
"""

import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.bags import Bags
from tierserve.tables.kernels.pool import pool
from tierserve.tables.kernels.records import JOB, Records
from tierserve.tables.lookup import Lookups
from tierserve.tables.remote.kernels import NO_HOST, add_answer, question_for, route
from tierserve.tables.remote.messages import Holding, Question, Share, host_of
from tierserve.tables.store.view import View

if TYPE_CHECKING:
    from tierserve.tables.remote.link import Held, Link

TIMEOUT_S = 5  # for all of a batch's answers


class RemoteShards:
    """One lookup at a time. Without a cluster's address, this host stands in and reads the files itself."""

    def __init__(self, view: View, address: str | None, cache_bytes: int) -> None:
        homes = [host_of(shard) for table in view.tables for shard in table.shards]
        names = sorted(set(filter(None, homes)))
        self._hosts = np.array([names.index(home) if home else NO_HOST for home in homes], np.int64)
        self._zeros = np.zeros(max(table.data.row_bytes for table in view.tables), np.uint8)
        self._shares = [Share.of(name, view.tables, cache_bytes) for name in names]
        self._files = view.files
        self.links: list[Link] = []
        self._held: list[Held | None] = []
        self._read_here = np.ones(len(view.files.open), np.uint8)
        if address is not None and names:
            self._connect(address, names)

    def follow(self, view: View) -> None:
        """Have the hosts handed the files that compaction or a rollback has changed."""
        if self._files is not view.files:
            self._files = view.files
            self._held = []
            for link, share in zip(self.links, self._shares, strict=False):
                link.want(*self._holding(share))

    def run(self, view: View, lookups: Lookups, bags: Bags) -> list[Floats]:
        """The remote shards' part of each output. It raises, rather than leave out a host's rows."""
        self.follow(view)
        self._take_stock()
        jobs, shards, rows, output_floats = lookups.resolve(view, bags)
        zeros = self._zeros.ctypes.data
        addresses, asked = route(view.layout, jobs, shards, rows, self._hosts, self._read_here, zeros)
        needed = np.flatnonzero(np.bincount(asked - NO_HOST)[1:]).tolist()
        for host in needed:
            if not self._held[host]:
                raise self.links[host].unavailable()
        calls = [self._ask(host, asked, jobs, bags, rows) for host in needed]
        deadline = time.monotonic() + TIMEOUT_S
        out = np.empty(output_floats, np.float32)
        pool(jobs, bags.offsets, bags.weights, rows, addresses, out)
        for sums, places, answer in calls:
            add_answer(out, jobs, sums, places, np.frombuffer(answer(deadline), np.float32))
        return lookups.split(out)

    def _ask(
        self, host: int, asked: Ints, jobs: Records, bags: Bags, rows: Ints
    ) -> tuple[Records, Ints, Callable[[float], bytes]]:
        sums, offsets, own_rows, weights, places = question_for(
            host, asked, jobs, bags.offsets, bags.weights, rows
        )
        held = self._held[host]
        assert held
        return sums, places, self.links[host].ask(held, Question(sums, offsets, own_rows, weights).encode())

    def _take_stock(self) -> None:
        """Fix what each host holds, for one batch. A file that is still on its way there is read here."""
        now = [link.held for link in self.links]
        if now != self._held:
            self._held, self._read_here = now, np.zeros_like(self._read_here)
            for link, held in zip(self.links, now, strict=True):
                for number, blob in held.holding.files.items() if held else ():
                    self._read_here[number] |= blob != link.wanted.files[number]

    def _holding(self, share: Share) -> tuple[Holding, dict[str, Path]]:
        files = {number: self._files.open[number] for number in share.file_numbers()}
        holding = Holding.of(share, {n: file.blob for n, file in files.items()})
        return holding, {file.path.name: file.path for file in files.values()}

    def _connect(self, address: str, names: list[str]) -> None:
        from tierserve.tables.remote import cluster

        cluster.join(address)  # it says so if Ray is not installed
        from tierserve.tables.remote.link import Link

        for name, share in zip(names, self._shares, strict=True):
            self.links.append(Link(name, *self._holding(share)))
            weakref.finalize(self, self.links[-1].stop)
        _compile()
        for link in self.links:
            link.wait()


def _compile() -> None:
    """The model's example may have no remote row."""
    jobs, ints, floats = np.zeros(0, JOB), np.zeros(0, np.int64), np.zeros(0, np.float32)
    question_for(0, ints, jobs, ints, floats, ints)
    add_answer(floats, jobs, jobs, ints, np.frombuffer(b"", np.float32))
