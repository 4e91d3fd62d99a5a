import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierserve.common.errors import LimitError, RequestError
from tierserve.serving.messages import MAX_NESTING
from tierserve.serving.wire.text import MAX_CONTAINERS, loads

awkward = st.text('[]{}":\\,a\né', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64) | st.floats(allow_nan=False) | awkward,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward, inner, max_size=3),
    max_leaves=10,
)


def depth(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(inner, list) else 0


@settings(derandomize=True, deadline=None, database=None)
@given(values, st.integers(10, MAX_NESTING), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]))
def test_any_json_is_read_exactly_up_to_the_nesting_limit(value, wraps, encoding):
    for _ in range(wraps):
        value = [value]
    text = json.dumps(value, ensure_ascii=False).encode(encoding)
    if depth(value) <= MAX_NESTING:
        assert loads(text) == value
    else:
        with pytest.raises(LimitError, match="nested"):
            loads(text)


def test_pythons_nan_is_left_for_the_model_to_judge():
    nan, infinity, id = loads(b"[NaN, -Infinity, 18446744073709551615]")
    assert math.isnan(nan) and infinity == -math.inf and id == 2**64 - 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"a": 1, "a": 2}', "'a' appears 2 times"),
        (b'[1, {"x": {"a": 1, "\\u0061": 2}}]', "'a' appears 2 times"),
        (b"{'a': 1}", "near"),
        (b'{"a": 1', "truncated"),
        (b"[1e999]", "out of range"),
        (b"[" + b"9" * 5000 + b"]", "JSON"),
        (b'["\xff"]', "UTF-8"),
        (b'[NaN, "\\ud800"]', "JSON"),
        (b"\xff\xfe{", "UTF-8"),
        (b"[" * 100_000, "nested"),
        (b"[" + b"[]," * MAX_CONTAINERS + b"0]", "lists and objects"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(RequestError, match=message):
        loads(text)
