"""Data tables on replicas."""

import numpy as np
import pytest

from tests.support.catalog import Catalog, assert_serves, catalog_folder, random_upserts
from tests.support.replicas import reach

pytestmark = pytest.mark.cluster


@pytest.fixture
def folder(tmp_path):
    return catalog_folder(tmp_path)


def test_attributes_reach_another_replica_and_roll_back(replica):
    a = replica("a")
    b = replica("b")
    rng = np.random.default_rng(0)
    model = Catalog()
    upserts = random_upserts(rng)
    model.apply_upserts(upserts)
    kept = a.apply(upsert=upserts)
    assert_serves(reach(b, kept), model)

    b.apply(upsert=random_upserts(rng))
    assert_serves(reach(a, b.rollback(kept)), model)
