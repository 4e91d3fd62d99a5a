"""Makes text safe to print on a terminal."""


def printable(text: str) -> str:
    """Escape control characters, so that a file's name can't drive the terminal. Lines and tabs stay."""
    return "".join(map(_printable_character, text))


def one_line(text: str) -> str:
    """Escape control characters, and line ends and tabs too."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def _printable_character(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    return repr(character).strip("'")
