import codecs
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tierserve.common.errors import FolderError
from tierserve.serving.http.keys import AccessKeys, keys_in, matches, read_key, write_key


@pytest.fixture(autouse=True)
def no_keys_in_environment(monkeypatch):
    monkeypatch.delenv("TIERSERVE_WRITE_KEY", raising=False)
    monkeypatch.delenv("TIERSERVE_READ_KEY", raising=False)


def test_a_key_is_made_once_and_private(tmp_path):
    state = tmp_path / "state"
    key = write_key(state)
    assert len(key) >= 32 and write_key(state) == key != read_key(state)
    assert {path.name: path.stat().st_mode & 0o777 for path in state.iterdir()} == {
        "write.key": 0o600,
        "read.key": 0o600,
    }


def test_workers_that_start_together_agree(tmp_path):
    barrier = threading.Barrier(8)

    def start(state):
        barrier.wait()
        return write_key(state)

    with ThreadPoolExecutor(8) as pool:
        for attempt in range(10):
            assert len(set(pool.map(start, [tmp_path / str(attempt)] * 8))) == 1


def test_the_environment_replaces_the_file(tmp_path, monkeypatch):
    old = write_key(tmp_path)
    monkeypatch.setenv("TIERSERVE_WRITE_KEY", "from-env\n")
    assert AccessKeys(tmp_path, "write").current() == ["from-env"]
    monkeypatch.setenv("TIERSERVE_WRITE_KEY", "")
    assert write_key(tmp_path) == old


def test_rotation_admits_someone_at_every_step(tmp_path, caplog):
    keys = AccessKeys(tmp_path, "write")
    (old,) = keys.current()
    keys.path.write_bytes(f"\ufeff# rotated\r\nnew\r\n\r\n{old}\r\n".encode())
    assert keys.current() == ["new", old]
    keys.path.write_text("")
    assert keys.current() == ["new", old]
    keys.path.unlink()
    assert keys.current() == ["new", old]
    keys.path.write_text("new")
    assert keys.current() == ["new"]
    assert old not in caplog.text


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("comment", ["# café".encode("cp1252"), "# 鍵、新しい".encode("shift_jis")])
def test_a_comment_in_another_encoding_is_neither_a_key_nor_an_error(tmp_path, mark, comment):
    (tmp_path / "keys").write_bytes(mark + comment + "\nclé\n".encode())
    assert keys_in(tmp_path / "keys") == ["clé"]


@pytest.mark.parametrize("given", ["", " ", "secre", "secrets", "SECRET", "sécret", "\ud800"])
def test_only_the_whole_key_matches(given):
    assert not matches(given, ["other", "secret"])
    assert matches("secret", ["other", "secret"])


def test_a_state_that_cant_hold_a_key_says_what_to_do(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FolderError, match=r"--state, or set TIERSERVE_WRITE_KEY"):
        write_key(tmp_path / "file" / "state")
    (tmp_path / "write.key").touch()
    with pytest.raises(FolderError, match="holds no key"):
        write_key(tmp_path)
