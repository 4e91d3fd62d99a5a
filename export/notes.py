"""What export and reshard tell the user about a model. A manifest stores each note's text alone."""

from enum import Enum, auto
from typing import NamedTuple

# Every stored note of these two kinds has these words. They are part of the format.
_FORMAT_1_ENGINE_FALLBACK = " runs on torch, since "
_PRECISION_WORDS = (" has an int8 dense part, which ", " has a bf16 dense part, which ")


class NoteKind(Enum):
    TABLE_USAGE = auto()  # the model uses a table in a way that matters to those who write to it
    ENGINE_FALLBACK = auto()  # a step or an entry runs on torch, because ONNX didn't do
    PRECISION = auto()  # how far an int8 or bf16 dense part moves the scores
    REQUEST_LIMIT = auto()  # an entry takes only some sizes, or is never given merged requests
    OTHER_ANSWERS = auto()  # the export rightly answers otherwise than the user may expect
    NEW_EXPORT = auto()  # the live updates of the folder's former export don't carry over
    STORED = auto()  # read from a manifest, and of any kind but an engine fallback or a precision


class Note(NamedTuple):
    kind: NoteKind
    text: str


def read_format_1_note(text: str) -> Note:
    """Give a kind to a note from a manifest. This is the only code that looks into a note's text.

    Format 1 stores sentences without their kinds. A reshard that chooses the engines again must drop the
    old notes about engines and keep every other. It can't write those others afresh, because that takes
    the original model, and nothing else in a manifest says which note is which.
    """
    if _FORMAT_1_ENGINE_FALLBACK in text:
        return Note(NoteKind.ENGINE_FALLBACK, text)
    if any(words in text for words in _PRECISION_WORDS):
        return Note(NoteKind.PRECISION, text)
    return Note(NoteKind.STORED, text)
