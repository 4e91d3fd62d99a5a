"""The options that say how a file's columns become a model's inputs."""

from typing import Annotated

from typer import Option

HeaderOption = Annotated[
    str | None,
    Option(metavar="NAMES", help="The columns of a CSV file that has no header, as label,I1..I13,C1..C26."),
]
ColumnOption = Annotated[
    list[str] | None,
    Option(
        metavar="INPUT=COLUMNS",
        help="Where inputs lie, as dense=I1..I13 or cat_0..cat_25=C1..C26. Repeatable.",
    ),
]
FillOption = Annotated[
    float | None, Option(metavar="NUMBER", help="What an empty cell of a float input stands for.")
]
