"""When the writer deletes ids that have expired, and when it holds back. The clocks are the test's."""

import numpy as np
import pytest

from tests.support.tables import Clock, Store, rows
from tierserve.serving.folder.live_tables import LiveTables
from tierserve.serving.writes.expiry import ExportSweep
from tierserve.tables.store.changes import Write

HOUR = 3600
DAY = 24 * HOUR
TRAINED = 100


class Host:
    """A writer of one table whose ids last for 30 days."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr("tierserve.serving.writes.expiry.CHUNK_SLOTS", 40)
        monkeypatch.setattr("tierserve.serving.writes.expiry.MAX_IDS_A_WRITE", 30)
        self.clock = Clock(monkeypatch, "serving.writes.expiry")
        self.store = Store(folder)
        trained = np.ones((TRAINED, 1), np.float32)
        self.store.add("t", trained, "fp32", capacity=200, missing="zeros", expire_s=30 * DAY)
        self.writer = self.store.writer()
        self.restart()

    def restart(self):
        self.sweep = ExportSweep(self.store.tables, self.writer.follower.store.updates)

    def write(self, ids):
        return self.writer.commit([Write([self.store.upsert("t", ids, 2)])])[0]

    def step(self):
        write = self.sweep.step(self.writer.view)
        if write:
            self.writer.commit([write])

    def watch(self, seconds):
        for _ in range(seconds // HOUR):
            self.step()
            self.clock.advance(HOUR)
            self.step()
            while self.sweep.idle_s() == 0:
                self.step()

    @property
    def ids(self):
        return np.flatnonzero(rows(self.writer.view, "t", range(200))).tolist()

    @property
    def hold(self):
        """As another process sees it."""
        reader = self.store.reader()
        return LiveTables(reader.store.updates).fields(reader.view)["t"]["expiry_hold"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path, monkeypatch)
    yield host
    host.writer.close()


def test_an_id_lasts_for_the_period_after_its_last_write_or_the_export(host, caplog):
    host.watch(2 * DAY)
    host.write([5, 150])
    host.watch(28 * DAY - HOUR)
    assert len(host.ids) == TRAINED + 1
    host.watch(HOUR)
    assert (host.ids, host.hold) == ([5, 150], None)
    assert "deleting 99 of the 101 ids of table 't'. Version 1 still had them." in caplog.text
    host.watch(2 * DAY)
    assert host.ids == []
    assert host.writer.expired_ids == {"t": TRAINED + 1}


def go_down(host, seconds):
    host.clock.advance(seconds)
    host.restart()


def jump(host, seconds):
    host.clock.unix_s += seconds


def fail(host, seconds):
    for _ in range(seconds // HOUR):
        host.clock.advance(HOUR)
        with pytest.raises(OSError), host.sweep.watching():
            host.sweep.step(host.writer.view)
            raise OSError


@pytest.mark.parametrize("days", [29.5, 45])
@pytest.mark.parametrize("lose_time", [go_down, jump, fail])
def test_time_that_was_not_watched_empties_no_table_before_a_days_notice(host, caplog, lose_time, days):
    host.watch(HOUR)
    lose_time(host, int(days * DAY))
    host.watch(23 * HOUR)
    assert len(host.ids) == TRAINED
    assert (host.hold["cause"], host.hold["ids"]) == ("unwatched time", TRAINED)
    assert 0 < host.hold["until"] - host.clock.time() <= 2 * HOUR
    assert host.sweep.held() == {"t": 1}
    assert caplog.text.count("100 of the 100 ids of table 't' are due to expire") == 1
    host.write([7])
    host.watch(3 * HOUR)
    assert (host.ids, host.hold) == ([7], None)


def test_a_clock_that_is_set_right_in_time_loses_no_id(host):
    jump(host, 365 * DAY)
    host.watch(2 * HOUR)
    jump(host, -365 * DAY)
    host.watch(2 * DAY)
    assert (len(host.ids), host.hold) == (TRAINED, None)


def test_a_restart_holds_nothing_if_few_ids_are_due(host):
    host.clock.advance(10 * DAY)
    host.write(range(5, TRAINED))
    go_down(host, 21 * DAY)
    host.watch(HOUR)
    assert (host.ids, host.hold) == (list(range(5, TRAINED)), None)


def test_restarts_neither_end_a_hold_nor_renew_it(host):
    go_down(host, 45 * DAY)
    for _ in range(3):
        host.watch(7 * HOUR)
        host.restart()
    assert len(host.ids) == TRAINED
    host.watch(5 * HOUR)
    assert host.ids == []


def test_what_a_rollback_restores_stays_for_a_day_also_over_a_restart(host):
    host.clock.advance(10 * DAY)
    version = host.write(range(5, TRAINED))
    go_down(host, 21 * DAY)
    host.watch(HOUR)
    host.writer.rollback(version)
    host.sweep.note_rollback()
    host.watch(12 * HOUR)
    host.restart()
    host.watch(11 * HOUR)
    assert (len(host.ids), host.hold["cause"]) == (TRAINED, "rollback")
    host.watch(2 * HOUR)
    assert host.ids == list(range(5, TRAINED))


def test_a_damaged_record_of_holds_stops_nothing_and_frees_no_mass_expiry(host):
    go_down(host, 45 * DAY)
    host.watch(2 * HOUR)
    (host.writer.follower.store.updates.folder / "expiry.json").write_text("{")
    assert host.hold is None
    host.restart()
    host.watch(2 * HOUR)
    assert (len(host.ids), host.hold["ids"]) == (TRAINED, TRAINED)
