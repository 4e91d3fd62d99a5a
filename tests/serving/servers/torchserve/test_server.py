import pytest

from tests.support.server import row_folder
from tierserve.common.errors import RequestError
from tierserve.serving.servers.torchserve.server import Server


def test_waiting_for_a_server_that_was_not_started_says_how_to_start_it(tmp_path):
    with pytest.raises(RequestError, match="within `with Server"):
        Server(row_folder(tmp_path), port=0).wait()
