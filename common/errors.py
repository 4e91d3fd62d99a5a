"""The errors a user can meet. Each names its cause and remedy, and carries its HTTP status."""

from collections.abc import Iterable
from difflib import get_close_matches


class TierserveError(Exception):
    """The base of every error that tierserve raises on purpose."""

    status = 500


class RequestError(TierserveError):
    """A request, option or input file is wrong. Nothing was changed."""

    status = 400


class UnknownIdError(RequestError):
    """A table has no row for an id, and was exported to refuse such ids."""


class AuthError(RequestError):
    """A key is missing or wrong."""

    status = 401


class ConflictError(RequestError):
    """The request was meant for another export, or another writer holds the log."""

    status = 409


class LimitError(RequestError):
    """A size is over its stated limit."""

    status = 413


class UnavailableError(TierserveError):
    """The request is fine but can't be served now: a full disk, an overload, no server."""

    status = 503


class ShardError(UnavailableError):
    """Another host can't give its rows now. Requests that need none of them still work."""


class FolderError(TierserveError):
    """A model folder or its state is missing, damaged, or from a newer release."""


class ExportError(TierserveError):
    """A model, checkpoint or plan can't be exported as given."""

    status = 400


def shown(value: object, limit: int = 80) -> str:
    """A caller's value, short and escaped, so that it stays text in messages and logs."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    by_lower = {other[:200].lower(): other for other, _ in zip(known, range(2000), strict=False)}
    matches = get_close_matches(name[:200].lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def choices(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: a guess, else what there is."""
    names = list(known)
    if guess := nearest(name, names):
        return f"Did you mean {shown(guess)}?"
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"Choose from: {', '.join(names[:10])}{more}."
