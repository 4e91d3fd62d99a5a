"""Film ratings: read from MovieTweetings or MovieLens files, or made up."""

import logging
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tierserve.cli.demo.sheets import read_rows
from tierserve.cli.files.cells import Numbers, whole
from tierserve.cli.files.records import placed
from tierserve.common.errors import RequestError, shown

log = logging.getLogger("tierserve")
Ints = npt.NDArray[np.int64]

MAX_RATINGS = 2_000_000
_FILM = "(movie|film|item|imdb)s?(id)?"
_RATING_COLUMNS = {
    "user": "users?(id)?",
    "film": _FILM,
    "rating": "ratings?|stars",
    "time": "(rating)?time(stamp)?",
}
_FILM_COLUMNS = {"film": _FILM, "title": "(movie|film)?title", "genres": "genres?"}
_FILM_FILES = ("movies.dat", "movies.csv", "u.item")


class Film(NamedTuple):
    title: str
    genres: list[int]


class Ratings(NamedTuple):
    """In the file's order. Users, films and genres are numbered from 0, the commonest first."""

    user: Ints
    film: Ints
    liked: npt.NDArray[np.bool_]  # 8 or more out of 10, or 4 or more out of 5
    time: Ints | None  # in seconds; None unless every rating has one
    films: list[Film]  # by number
    scale: int  # 5 or 10


def read_ratings(path: Path) -> Ratings:
    """Titles and genres come from a movies.dat, movies.csv or u.item beside the file, if there is one."""
    numbers = Numbers()
    rows: list[tuple[int, int, int]] = []
    stars: list[float] = []
    for line, cells in read_rows(path, _RATING_COLUMNS, needed=3):
        if len(rows) == MAX_RATINGS:
            log.warning("Only the first %s ratings of %s are read.", f"{MAX_RATINGS:,}", path)
            break
        try:
            rows.append((_id(cells["user"]), _id(cells["film"]), _time(cells.get("time", ""))))
            stars.append(_stars(cells["rating"], numbers))
        except RequestError as error:
            raise placed(error, path, f"line {line}") from None
    if not rows:
        raise RequestError(f"{path} has a header but no ratings.")
    users, films, time = np.array(rows, np.int64).T
    film, film_ids = _numbered(films)
    scale = 10 if max(stars) > 5 else 5
    liked = np.array(stars) >= 0.8 * scale
    described = _describe(film_ids.tolist(), _read_films(path.parent))
    return Ratings(_numbered(users)[0], film, liked, time if time.min() >= 0 else None, described, scale)


def made_up_ratings(count: int = 100_000, users: int = 20_000, films: int = 4_000, seed: int = 0) -> Ratings:
    """Some users are kinder, some films better, and each user has a taste for some genres."""
    rng = np.random.default_rng(seed)
    user, film = (_numbered((size * rng.random(count) ** 3).astype(np.int64))[0] for size in (users, films))
    genres = rng.integers(18, size=(films, 2))
    taste = rng.normal(size=(users, 18))[user[:, None], genres[film]].mean(axis=1)
    appeal = rng.normal(size=users)[user] + rng.normal(size=films)[film] + taste / 2
    liked = appeal + rng.normal(scale=0.7, size=count) > 0
    described = [Film(f"Film {n}", sorted(set(genres[n].tolist()))) for n in range(film.max() + 1)]
    return Ratings(user, film, liked, np.arange(count), described, 10)


def _id(cell: str) -> int:
    if not 0 <= (number := whole(cell)) < 2**63:
        raise RequestError(f"{shown(cell)} is not an id from 0 to 2^63 - 1.")
    return number


def _time(cell: str) -> int:
    return int(cell) if cell.isdecimal() and len(cell) < 19 else -1


def _stars(cell: str, numbers: Numbers) -> float:
    if not 0 <= (stars := numbers.each([cell])[0]) <= 10:
        raise RequestError(
            f"{shown(cell)} is not a rating out of 5 or 10. The columns are user, film, rating."
        )
    return stars


def _numbered(ids: Ints) -> tuple[Ints, Ints]:
    """Each id's number, and each number's id."""
    distinct, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return np.argsort(order)[places], distinct[order]


def _read_films(folder: Path) -> dict[int, tuple[str, list[str]]]:
    path = next((folder / name for name in _FILM_FILES if (folder / name).is_file()), None)
    if path is None:
        return {}
    # A row of u.item has three other cells after its title, then a 0 or 1 for each of 19 genres.
    flags = {f"cell {n}": "(?!)" for n in range(3, 24)} if path.name == "u.item" else {}
    films = {}
    for line, cells in read_rows(path, _FILM_COLUMNS | flags, needed=2):
        if flags:
            genres = [name for name in list(flags)[2:] if cells.get(name) == "1"]
        else:
            genres = [
                name for name in cells.get("genres", "").split("|") if name not in ("", "(no genres listed)")
            ]
        try:
            films[_id(cells["film"])] = cells["title"], genres
        except RequestError as error:
            raise placed(error, path, f"line {line}") from None
    return films


def _describe(ids: list[int], known: dict[int, tuple[str, list[str]]]) -> list[Film]:
    films = [known.get(id, (f"Film {id}", [])) for id in ids]
    counts = Counter(genre for _, genres in films for genre in genres)
    numbers = {genre: number for number, (genre, _) in enumerate(counts.most_common())}
    return [Film(title, [numbers[genre] for genre in genres]) for title, genres in films]
