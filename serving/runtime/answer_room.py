"""The limit on one answer, and on all the answers to one batch of requests."""

from tierserve.common.errors import LimitError, UnavailableError

ALWAYS_FITS_BYTES = 2000  # a small answer is never refused for the sake of its neighbours


class AnswerRoom:
    """The bytes that the answers to one batch may still take.

    Args:
        limit_bytes: The limit on each answer.
        room_bytes: The limit on them all.
    """

    def __init__(self, limit_bytes: int, room_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._room_bytes = room_bytes

    def take(self, size: int) -> None:
        """Take room for one answer.

        Raises:
            LimitError: It would never fit.
            UnavailableError: It would fit without the others.
        """
        if size > self._limit_bytes:
            raise LimitError(
                f"The answer would have {size:,} bytes; the limit is {self._limit_bytes:,}. "
                "Ask for less at a time."
            )
        if size <= ALWAYS_FITS_BYTES:
            return
        if size > self._room_bytes:
            raise UnavailableError("The answer is too large to go with those batched beside it. Try again.")
        self._room_bytes -= size

    def give_back(self, size: int) -> None:
        """Undo a `take`."""
        if size > ALWAYS_FITS_BYTES:
            self._room_bytes += size
