import numpy as np
import pytest

from tierserve.cli.demo import ratings as module
from tierserve.cli.demo.ratings import made_up_ratings, read_ratings
from tierserve.common.errors import RequestError

TWEETINGS = "5::0104257::8::100\n7::0104257::7::200\n7::1259521::10::50\n"
LENS = "userId,movieId,rating,timestamp\n5,104257,4.0,100\n7,104257,3.5,200\n7,1259521,5.0,50\n"


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "ratings").write_bytes(text.encode(encoding))
    return read_ratings(path)


@pytest.mark.parametrize(
    "text",
    [
        TWEETINGS,
        TWEETINGS.replace("::", "\t"),
        TWEETINGS.replace("::", " "),
        TWEETINGS.replace("\n", "\r"),
        "2013 film ratings\n\n" + TWEETINGS.replace("\n", "\n\n"),
        LENS,
        "\ufeff" + LENS.replace("\n", "\r\n"),
        "Ratings;;;\n;;;\n" + LENS.replace(",", ";").replace(".", ",") + ";;;\n",
        LENS.replace("7,1259521", "userId,movieId,rating,timestamp\n7,1259521"),
        ',Rating,"Timestamp",Movie ID,user_id\n0,"4",100,104257,5\n1,3.5,200,104257,7\n2,5,50,1259521,7.0\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_form_gives_the_same_ratings(tmp_path, text, encoding):
    ratings = read(tmp_path, text, encoding)
    assert ratings.user.tolist() == [1, 0, 0]
    assert ratings.film.tolist() == [0, 0, 1]
    assert ratings.liked.tolist() == [True, False, True]
    assert ratings.time.tolist() == [100, 200, 50]
    assert ratings.films == [("Film 104257", []), ("Film 1259521", [])]


@pytest.mark.parametrize("text", ["1,2,3\n", "1,2,3,2013-04-03\n"])
def test_times_may_be_absent(tmp_path, text):
    assert read(tmp_path, text).time is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("movies.dat", "0104257::Léon, The (1994)::Crime|Drama\n1259521::Cabin::Drama\n"),
        ("movies.csv", 'movieId,title,genres\n104257,"Léon, The (1994)",Crime|Drama\n1259521,Cabin,Drama\n'),
        ("u.item", "104257|Léon, The (1994)|01-Jan-1995||url|0|1|1\n1259521|Cabin|||url|0|0|1\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_titles_and_genres_come_from_the_file_beside_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read(tmp_path, TWEETINGS).films == [("Léon, The (1994)", [1, 0]), ("Cabin", [0])]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TWEETINGS + "7::12\n", "line 4: '7::12' lacks"),
        (TWEETINGS + "\nann::12::3::4\n", "line 5: 'ann' is not a whole number"),
        (TWEETINGS + "7::12::good::4\n", "line 4: 'good' is not a plain number"),
        (TWEETINGS + "7::12::nan::4\n", "line 4: 'nan' is not a rating"),
        (TWEETINGS + f"7::{2**63}::3::4\n", "line 4: .* is not an id"),
        ("ann::12::3::4\n" + TWEETINGS, "line 1: .* is neither a row nor a header"),
        ("5,104257,100,4\n", "line 1: '100' is not a rating out of 5 or 10"),
        ("what,who,rating\n1,2,3\n", "line 1: .* nor a header that names user, film, rating"),
        ("userId,movieId,rating\n", "no ratings"),
        ("Dear reader\n", "has no rows of user, film"),
        ('[{"user": 1}]', "holds json"),
        ("", "is empty"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, words):
    with pytest.raises(RequestError, match=words):
        read(tmp_path, text)


def test_a_huge_file_is_read_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_RATINGS", 2)
    assert len(read(tmp_path, TWEETINGS).liked) == 2


def test_made_up_ratings_depend_on_their_seed_alone():
    first, again, other = (made_up_ratings(1000, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first.liked, again.liked) and first.films == again.films
    assert not np.array_equal(first.liked, other.liked)


def test_titles_are_read_in_the_named_encoding(tmp_path):
    (tmp_path / "ratings").write_text(TWEETINGS)
    (tmp_path / "movies.dat").write_bytes("104257::Иван::Drama\n".encode("cp1251"))
    assert read_ratings(tmp_path / "ratings", "cp1251").films[0].title == "Иван"


def test_a_stray_quote_in_a_title_swallows_no_row(tmp_path):
    (tmp_path / "u.item").write_text('104257|"Cats\n1259521|Cabin\n')
    assert [film.title for film in read(tmp_path, TWEETINGS).films] == ["Cats", "Cabin"]
