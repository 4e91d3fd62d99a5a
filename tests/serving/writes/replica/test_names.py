"""Names on replicas, over a real nats-server."""

import pytest

from tests.support.named import named_folder, ranked, rows_of
from tests.support.replicas import digest_of, reach

pytestmark = pytest.mark.cluster


@pytest.fixture
def folder(tmp_path):
    return named_folder(tmp_path)


def test_replicas_add_delete_and_roll_back_names_alike(replica, folder):
    a, b = replica("a"), replica("b")
    added = a.write("films", ["né", "other"], rows_of([50, 60]))
    assert ranked(reach(b, added), ["tt1", "né"])["best"] == ["né"]
    changed = b.apply(
        [{"table": "bias", "ids": ["newer"], "values": [5]}], [{"table": "films", "ids": ["né"]}]
    )
    assert ranked(reach(a, changed), ["né", "newer", "other"])["scores"] == [0, 0, 60]
    restored = a.rollback(added)
    assert ranked(reach(b, restored), ["né", "newer"])["scores"] == [50, 0]
    assert digest_of(folder, "a") == digest_of(folder, "b")
