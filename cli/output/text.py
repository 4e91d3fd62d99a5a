"""Text on its way to a terminal."""


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a file's name can't drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
