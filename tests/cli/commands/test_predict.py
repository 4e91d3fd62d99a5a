import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.shop import INPUTS, expected, shop_folder, tierserve

CSV = """\
note,dense_0,dense_1,user,item,tags,tags.weights
=1+1,0.5,-1.25,7,1|2,3,0.5
café,2,3,9,,,
-5,0,1,7,199,4|5,2|-1
"""
RECORDS = [
    {"dense": [0.5, -1.25], "user": 7, "item": [1, 2], "tags": {"values": [3], "weights": [0.5]}},
    {"dense": [2, 3], "user": 9, "item": None, "tags": {"values": [], "weights": []}},
    {"dense": [0, 1], "user": 7, "item": [199], "tags": {"values": [4, 5], "weights": [2, -1]}},
]
LINES = "\n".join(map(json.dumps, RECORDS))
FILES = {
    "plain.csv": CSV.encode(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "german.csv": CSV.replace(",", ";").replace("0.5", "0,5").replace("1.25", "1,25").encode("cp1252"),
    "report.csv": (
        "Scores by user,,\n\n" + CSV.replace("user", " User ").replace("\n", "\n,,,,,,\n\n")
    ).encode(),
    "lines.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "lines.json": LINES.encode(),
    "records.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "request.json": json.dumps({"inputs": INPUTS}, indent=2).encode(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shop_folder(tmp_path_factory.mktemp("predict"))


def scored(capsys, *arguments):
    status, output, error = tierserve(capsys, "predict", *arguments)
    assert status == 0, error
    return [json.loads(line)["rows"] for line in output.splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(folder, tmp_path, capsys, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert scored(capsys, folder, tmp_path / name, "--batch", 2) == expected()


def test_parquet(folder, tmp_path, capsys):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "part-0")
    assert scored(capsys, folder, tmp_path / "part-0") == expected()


def test_csv_output_is_safe_in_a_spreadsheet(folder, tmp_path, capsys):
    (tmp_path / "in.csv").write_bytes(FILES["german.csv"])
    assert (
        tierserve(
            capsys, "predict", folder, tmp_path / "in.csv", "--keep", "note", "--out", tmp_path / "o.csv"
        )[0]
        == 0
    )
    rows = list(csv.DictReader((tmp_path / "o.csv").read_text().splitlines()))
    assert [(row["note"], row["inverse"]) for row in rows] == [
        ("'=1+1", "2.0"),
        ("café", "0.5"),
        ("-5", "inf"),
    ]
    assert [json.loads(row["rows"]) for row in rows] == expected()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace(",9,", ",200,"), "line 3: "),
        (CSV.replace(",199,", ",1.99E+2,"), "line 4, item"),
        (CSV.replace(",2,3,", ",2,,"), "line 3, dense: the cell of 'dense_1' is empty"),
        (CSV.replace("user", "usr"), "no column 'user'. Did you mean 'usr'"),
        (CSV.replace("note", "user"), "2 columns are named 'user'"),
        (CSV.replace("dense_1", "dense_2"), "skip or repeat"),
        (CSV[:-8], "line 4: it has 6 cells"),
        (CSV.replace("café", '"café'), "line 3"),
        (LINES.replace('"user": 9', '"usr": 9'), "line 2: "),
        (LINES[:-1], "line 3: This is not valid JSON"),
        (CSV.splitlines()[0], "no examples"),
        ("", "empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_place_and_leaves_the_output_alone(folder, tmp_path, capsys, text, message):
    (tmp_path / "in").write_text(text)
    (tmp_path / "out").write_text("earlier")
    status, _, error = tierserve(capsys, "predict", folder, tmp_path / "in", "--out", tmp_path / "out")
    assert status == 1 and message in error
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"in": text, "out": "earlier"}


def test_a_kept_column_is_read_in_the_named_encoding(folder, tmp_path, capsys):
    (tmp_path / "in").write_bytes(CSV.replace("café", "Иван").encode("cp1251"))
    status, output, error = tierserve(
        capsys, "predict", folder, tmp_path / "in", "--keep", "note", "--encoding", "cp1251"
    )
    assert status == 0, error
    rows = [json.loads(line) for line in output.splitlines()]
    assert rows[1]["note"] == "Иван"
    assert [row["rows"] for row in rows] == expected()
