import tracemalloc

import pytest

from tierserve.cli.files import lines
from tierserve.cli.files.kinds import kind_of
from tierserve.cli.files.lines import read_lines
from tierserve.common.errors import RequestError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_accent_is_read_in_bounded_memory(path, encoding):
    filler = "7," * 500 + "\r\n"
    path.write_bytes((filler * 15_000 + "Señor\r\n" + filler * 15_000).encode(encoding))
    tracemalloc.start()
    try:
        others = {number: line for number, line in enumerate(read_lines(path, None)) if line != filler}
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert others == {15_000: "Señor\r\n"}
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
    ],
)
def test_the_sample_may_end_within_any_character(path, monkeypatch, mark, encoding):
    text = "id,name\n" + "1,é東😀😀\r\n" * 20
    path.write_bytes((mark + text).encode(encoding))
    for size in range(32, 96):
        monkeypatch.setattr(lines, "SAMPLE_BYTES", size)
        assert "".join(read_lines(path, None)) == text


def test_a_change_of_encoding_beyond_the_sample_is_named_with_its_line(path, monkeypatch):
    monkeypatch.setattr(lines, "SAMPLE_BYTES", 64)
    path.write_bytes(b"id\n" + "café\n".encode() * 5000 + "café\n".encode("cp1252"))
    with pytest.raises(RequestError, match=r"line 5002: it is not utf_8 text.*--encoding"):
        list(read_lines(path, None))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_named_encoding_drops_the_byte_order_mark(path, encoding):
    path.write_bytes("\ufeffid\r7\n".encode(encoding))
    assert list(read_lines(path, encoding)) == ["id\r", "7\n"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_needs_neither_a_byte_order_mark_nor_a_name(path, encoding):
    path.write_bytes('{"id": 7}\n{"name": "Иван"}'.encode(encoding))
    assert kind_of(path, None) == "json"
    assert list(read_lines(path, None)) == ['{"id": 7}\n', '{"name": "Иван"}']
