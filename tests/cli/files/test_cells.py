import pytest

from tierserve.cli.files.cells import Numbers, bag
from tierserve.common.errors import RequestError


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        (["", " ", "NULL", "nan", "[]"], []),
        (["7", " 7 ", "7.0", "007", "+7", "'7", '="7"', "[7]", "(7,)", "['7']"], [7]),
        (["1 2 3", "1|2|3", "1;2;3", "1,2,3", "1, 2, 3", "[1, 2, 3]", "[1 2\n 3]", "{1,2,3}"], [1, 2, 3]),
        (["[101,202]", "101 202", "101, 202"], [101, 202]),
        (["18446744073709551615", "18446744073709551615.0"], [2**64 - 1]),
    ],
)
def test_bags(cells, ids):
    assert [bag(cell) for cell in cells] == [ids] * len(cells)


@pytest.mark.parametrize(
    "cell", ["1,234", "7,0", "1.000", "1\xa0234", "1.23457E+17", "7.5", "1_0", "1,,2", "1,234|5", "x"]
)
def test_an_id_is_never_guessed(cell):
    with pytest.raises(RequestError):
        bag(cell)


def test_decimal_commas():
    numbers = Numbers()
    assert numbers.each(["1,234", "0,5", "-1,5E-02", "3"]) == [1.234, 0.5, -0.015, 3]
    assert numbers.vector("0,5 1,5", 2) == [0.5, 1.5]
    with pytest.raises(RequestError, match="both"):
        numbers.each(["1.234"])
    assert Numbers().vector("1,5", 2) == Numbers().vector("1, 5", 2) == [1, 5]


@pytest.mark.parametrize("cell", ["1,234", "1,234.5", "1_0", "5%", "$5", "1 234", ""])
def test_a_number_is_never_guessed(cell):
    with pytest.raises(RequestError):
        Numbers().each([cell])
