import threading
from urllib.parse import quote

import pytest

from tests.support.broker import Broker
from tierserve.serving.writes.replica.stream import Stream

SECRET = "a/b,c@d:e%41#?é"
ENCODED = quote(SECRET, safe="")


def connects(urls):
    stream = Stream(urls, "0123456789abcdef", threading.Event())
    try:
        return stream.info() is None  # the broker has answered that it has no such stream
    finally:
        stream.close()


@pytest.mark.parametrize(
    ("authorization", "in_url"),
    [(f'user: "o@ps", password: "{SECRET}"', f"o%40ps:{ENCODED}"), (f'token: "{SECRET}"', ENCODED)],
    ids=["password", "token"],
)
def test_percent_encoded_credentials_connect(authorization, in_url, tmp_path):
    with Broker(tmp_path, authorization=authorization) as broker:
        assert connects(f"nats://{in_url}@127.0.0.1:{broker.port}")


def test_a_broker_that_is_down_is_passed_over_with_its_credentials(broker, tmp_path):
    (tmp_path / "down").mkdir()
    with Broker(tmp_path / "down") as down:
        pass
    for _ in range(8):  # the order is random
        assert connects(f"nats://other:word@127.0.0.1:{down.port},{broker.url}")
