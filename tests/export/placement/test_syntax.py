from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._shard.metadata import ShardMetadata
from torchrec.distributed.utils import get_bucket_metadata_from_shard_metadata

from tierserve.export.placement.buckets import bucket_count, cut, shares_of
from tierserve.export.placement.syntax import format_placement, parse_placement
from tierserve.serving import TierserveError
from tierserve.tables.devices import Device

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
tiers = st.lists(
    st.tuples(st.sampled_from(["cpu", "ssd", "cuda:0", "cuda:1"]), st.integers(1, 9)), min_size=1, max_size=6
)


def shards(text, rows, buckets=None, row_bytes=20, dense="cpu"):
    parsed = parse_placement("t", text, Device.parse(dense))
    return cut(parsed, bucket_count("t", parsed, buckets, rows, row_bytes), rows)


def counted(tiers):
    return ",".join(f"{device}={count}" for device, count in tiers)


@quick
@given(tiers, st.integers(1, 1000))
def test_shard_metadata_is_torchrecs_where_rows_divide_evenly(tiers, bucket_rows):
    buckets = sum(count for _, count in tiers)
    ours = shards(counted(tiers), buckets * bucket_rows)
    theirs = get_bucket_metadata_from_shard_metadata(
        [ShardMetadata([s.row_offset, 0], [s.rows, 16], "rank:0/cpu") for s in ours], buckets
    )
    assert [(s.device, s.buckets) for s in ours] == tiers
    assert [s.buckets for s in ours] == theirs.num_buckets_per_shard
    assert [s.bucket_offset for s in ours] == theirs.bucket_offsets_per_shard
    assert theirs.bucket_size == bucket_rows


@quick
@given(tiers, st.integers(1, 10**10) | st.integers(1, 60))
def test_any_number_of_rows_is_covered_once_by_nearly_equal_buckets(tiers, rows):
    ours = shards(counted(tiers), rows)
    buckets = sum(s.buckets for s in ours)
    assert ours[0].row_offset == ours[0].bucket_offset == 0 and sum(s.rows for s in ours) == rows
    for a, b in pairwise(ours):
        assert (b.row_offset, b.bucket_offset) == (a.row_offset + a.rows, a.bucket_offset + a.buckets)
    assert all(s.rows > 0 and abs(s.rows - s.buckets * rows / buckets) < 1.001 for s in ours)
    assert shards(format_placement(ours), rows, buckets) == ours == cut(shares_of(ours), buckets, rows)


@pytest.mark.parametrize(
    ("text", "buckets", "expected"),
    [
        ("cuda=12.5%,cpu=25%,ssd", None, [("cuda:0", 1), ("cpu", 2), ("ssd", 5)]),
        (" GPU:1 = 50 % , RAM ", None, [("cuda:1", 1), ("cpu", 1)]),
        ("cpu=10%,ssd=80%,cpu=10%", None, [("cpu", 1), ("ssd", 8), ("cpu", 1)]),
        ("cuda=1%,cpu=98%,ssd", 3, [("cuda:0", 1), ("cpu", 1), ("ssd", 1)]),
        ("cpu=30%,ssd", 8, [("cpu", 2), ("ssd", 6)]),
        ("cpu=3,ssd", 7, [("cpu", 3), ("ssd", 4)]),
    ],
)
def test_shares_are_rounded_to_whole_buckets(text, buckets, expected):
    assert [(s.device, s.buckets) for s in shards(text, 1000, buckets)] == expected


def test_a_bare_cuda_is_the_dense_parts_gpu():
    assert [s.device for s in shards("cuda=50%,cuda:0", 10, dense="cuda:1")] == ["cuda:1", "cuda:0"]


def test_buckets_stay_near_64_mb():
    ours = shards("cpu=25%,ssd", 10**8, row_bytes=68)
    assert 60 << 20 < 68 * 10**8 / sum(s.buckets for s in ours) <= 64 << 20
    assert 3 * ours[0].buckets == ours[1].buckets


@pytest.mark.parametrize(
    ("text", "buckets", "says"),
    [
        ("disk", None, "'disk', which is none of"),
        ("cpu:1", None, "'cpu:1'"),
        ("cpu:", None, "'cpu:'"),
        ("cpu=0.25,ssd", None, "neither a percentage"),
        ("cpu=25,ssd", None, "write % after"),
        ("cpu,ssd", None, "without a share"),
        ("cpu=0%,ssd", None, "zero"),
        ("cpu=70%,cuda=40%,ssd", None, "more than the whole"),
        ("cpu=20%,ssd=20%", None, "only 40%"),
        ("cpu=9,ssd", 8, "takes 10"),
        ("cpu=2,ssd=2", 8, "takes 4"),
        ("cpu=50%,ssd", 1, "takes 2"),
        ("cpu", 0, "0 buckets"),
        ("cpu", "8", "'8' buckets"),
        ("cpu=999999,ssd=1", None, "50,000"),
    ],
)
def test_a_slip_is_named(text, buckets, says):
    with pytest.raises(TierserveError, match=says):
        shards(text, 1000, buckets)
