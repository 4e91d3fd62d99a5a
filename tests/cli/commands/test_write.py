import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from tests.support.shop import WEIGHTS, shop_folder, tierserve
from tierserve.serving import Predictor

IDS = np.array([3, 2**64 - 2, 2**53 + 1, 5, 3], np.uint64)
ROWS = np.arange(20, dtype=np.float32).reshape(5, 4) / 4 + 0.25


def table(delimiter, header, number=str):
    lines = [header, *([str(id), *map(number, row)] for id, row in zip(IDS, ROWS, strict=True))]
    return "\r\n".join(map(delimiter.join, lines))


def npz(path, save=np.savez, **arrays):
    with path.open("wb") as file:
        save(file, **arrays)


HEADER = ["id", "v0", "v1", "v2", "v3"]
RECORDS = [{"item_id": id, "embedding": row} for id, row in zip(IDS.tolist(), ROWS.tolist(), strict=True)]
SAVERS = {
    "csv": lambda path: path.write_text(table(",", HEADER)),
    "german csv": lambda path: path.write_text(
        "sep=;\r\n" + table(";", ["Item", "0", "1", "2", "3"], lambda x: str(x).replace(".", ",")), "utf-16"
    ),
    "jsonl": lambda path: path.write_text("\n".join(map(json.dumps, RECORDS))),
    "npz": lambda path: npz(path, ids=IDS, values=ROWS),
    "npz by columns": lambda path: npz(
        path, np.savez_compressed, ids=IDS.astype(str), values=np.asfortranarray(ROWS)
    ),
    "parquet": lambda path: pq.write_table(
        pa.table({"id": IDS, "vector": ROWS.tolist()}), path, row_group_size=3
    ),
    "wide parquet": lambda path: pq.write_table(
        pa.table({**{f"e{n}": ROWS[:, n] for n in (3, 1, 2, 0)}, "id": IDS}), path
    ),
    "safetensors": lambda path: safetensors.torch.save_file(
        {"ids": torch.from_numpy(IDS.view(np.int64)), "weight": torch.from_numpy(ROWS).bfloat16()}, path
    ),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tierserve.cli.commands.write.CHUNK_VALUES", 32)  # two rows a write
    return shop_folder(tmp_path)


@pytest.mark.parametrize("kind", SAVERS)
def test_every_format_gives_the_same_rows(folder, tmp_path, capsys, kind):
    SAVERS[kind](tmp_path / "rows")
    status, output, error = tierserve(capsys, "write", folder, tmp_path / "rows", "--table", "item")
    assert status == 0 and "Wrote 5 rows" in output, error
    with Predictor(folder) as model:
        assert model.read("item", IDS[1:]).tolist() == ROWS[1:].tolist()


GOOD = "id,values\n1,1 2 3 4\n2,1 2 3 4\n3,1 2 3 4\n"


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: path.write_text(GOOD + "200,1 2 3 4"), "line 5: id 200 is outside"),
        (lambda path: path.write_text(GOOD + "4,1 2 3"), "line 5: it has 3 values"),
        (lambda path: path.write_text(GOOD + "4,1 2 3 nan"), "line 5: the row holds NaN"),
        (
            lambda path: path.write_text(GOOD + "4,1 2 3 1e9"),
            "line 5: the row holds 1e+09, too large for fp16",
        ),
        (lambda path: path.write_text(GOOD.replace("id", "who")), "--ids"),
        (lambda path: path.write_text("id,values\n"), "no rows"),
        (
            lambda path: path.write_text('{"id": 1, "values": [1, 2, 3, 4]}\n{"id": 2}'),
            "line 2: it has no 'values'",
        ),
        (lambda path: npz(path, ids=np.arange(4), values=ROWS), "shape"),
        (lambda path: npz(path, ids=np.arange(5).astype(object), values=ROWS), "can't be read"),
        (lambda path: npz(path, ids=np.full(5, 2**24, np.float32), values=ROWS), "too large for float32"),
        (
            lambda path: pq.write_table(pa.table({"id": [1, 2, None], "values": ROWS[:3].tolist()}), path),
            "row 3",
        ),
        (lambda path: pq.write_table(pa.table({"id": [1, 2], "values": [[1] * 5, [1] * 3]}), path), "row 1"),
        (lambda path: path.write_bytes(b"PAR1 cut short"), "can't be read"),
        (lambda path: None, "No such file"),
    ],
)
def test_a_bad_row_is_found_before_anything_is_written(folder, tmp_path, capsys, save, message):
    save(tmp_path / "rows")
    status, _, error = tierserve(capsys, "write", folder, tmp_path / "rows", "--table", "tags")
    assert status == 1 and message in error
    assert not list(folder.glob("state/**/*.lock"))


def test_a_write_that_stops_halfway_says_how_to_undo_it(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tierserve.cli.commands.write.CHUNK_VALUES", 16 * 500)
    npz(tmp_path / "rows", ids=np.arange(5000), values=np.ones((5000, 4)))
    status, _, error = tierserve(capsys, "write", folder, tmp_path / "rows", "--table", "item")
    assert (
        status == 1 and "The first 1,000 of 5,000 rows were written" in error and "rollback --to 0" in error
    )
    assert tierserve(capsys, "rollback", folder, "--to", 0)[0] == 0
    with Predictor(folder) as model:
        assert model.read("item", [7]).tolist() == [WEIGHTS["item"][7].tolist()]


def test_columns_are_found_in_the_named_encoding(folder, tmp_path, capsys):
    (tmp_path / "rows").write_bytes("Фильм,values\n7,1 2 3 4\n".encode("cp1251"))
    options = ["--table", "item", "--ids", "Фильм", "--encoding", "cp1251"]
    status, _, error = tierserve(capsys, "write", folder, tmp_path / "rows", *options)
    assert status == 0, error
    with Predictor(folder) as model:
        assert model.read("item", [7]).tolist() == [[1, 2, 3, 4]]
