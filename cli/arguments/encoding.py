"""The --encoding option of the commands that read a user's text file."""

from typing import Annotated

from typer import Option

from tierserve.common.text import check_encoding

_DEFAULT = "Default: UTF-8, UTF-16 or Windows-1252."


def _checked(name: str | None) -> str | None:
    """Refuse an unknown name while the command line is parsed, before any slow work."""
    if name is not None:
        check_encoding(name)
    return name


EncodingOption = Annotated[
    str | None,
    Option(metavar="NAME", callback=_checked, help=f"A text file's encoding, such as cp1251. {_DEFAULT}"),
]
SampleEncodingOption = Annotated[
    str | None,
    Option(metavar="NAME", callback=_checked, help=f"The encoding of --sample, such as cp1251. {_DEFAULT}"),
]
