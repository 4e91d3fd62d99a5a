"""The figures that `describe`, `inspect` and the metrics give of each table."""

import numpy as np

from tests.support.tables import Store, delete
from tierserve.serving.folder.live_tables import LiveTables
from tierserve.tables.store.changes import Write

ROW_BYTES = 16


def test_each_table_has_its_own_ids_updated_rows_debt_and_bytes_written(tmp_path):
    store = Store(tmp_path)
    store.add("plain", np.zeros((1000, 4), np.float32), "fp32")
    store.add("keyed", np.zeros((1000, 4), np.float32), "fp32", grows_to=5000)
    live = LiveTables(store.row_store().updates)

    def figures_after(*changes, **policy):
        """They are the figures before and after a compaction."""
        writer = store.writer(**policy)
        writer.commit([Write(list(changes))])
        before = live.figures(writer.view)
        writer.compact()
        writer.wait()
        after = live.figures(writer.view)
        writer.close()
        return before, after

    before, after = figures_after(store.upsert("plain", [1, 2, 2, 3], 1), delete("keyed", [5, 6, 7777]))
    assert before == {"plain": (1000, 3, 0, 0), "keyed": (998, 0, 0, 0)}
    assert after["plain"] == (1000, 3, 0, 3 * ROW_BYTES)
    assert after["keyed"].compaction_written_bytes > 0  # its id map's cells

    # With no budget, the rewrite that these rows make due is put off.
    _, after = figures_after(store.upsert("plain", range(500), 2), step_ratio=0, step_bytes=0)
    assert after["plain"] == (1000, 500, 1000 * ROW_BYTES, 503 * ROW_BYTES)

    before, after = figures_after(store.upsert("plain", [0, 999], 3), store.upsert("keyed", [-1, -2, -3], 3))
    assert before["plain"].updated_rows == 501
    assert before["keyed"][:2] == (1001, 3)
    assert after["plain"] == (1000, 0, 0, 1503 * ROW_BYTES)
