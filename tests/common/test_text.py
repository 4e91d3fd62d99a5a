import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierserve.common.errors import RequestError
from tierserve.common.text import BYTE_ORDER_MARK, check_encoding, guess_encoding


def decode_text(data):
    return data.decode(guess_encoding(data)).removeprefix(BYTE_ORDER_MARK)


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\ufeff\0")),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_utf_8_is_read_as_utf_8_however_little_it_looks_like_prose(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["Señor", "€5 “each”", "ÀÉÎÕÜ ÇÑ", "# é\nQx7_-9zZ-aB_k3Lm"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32"])
def test_what_windows_saves_needs_no_name(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_ascii_survives_in_a_code_page_with_bytes_that_windows_1252_lacks():
    assert decode_text("Müller,7".encode("cp850")).endswith("ller,7")


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(RequestError, match="not a known text encoding"):
        check_encoding(name)
