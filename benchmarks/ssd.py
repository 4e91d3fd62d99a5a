"""The SSD tier beside RocksDB and fio, and a whole model on SSD beside itself in RAM."""

import json
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workload
from benchmarks.measure import in_turns, report_rates
from tierserve.serving import Predictor
from tierserve.serving.folder.generations import files_of, read_manifest
from tierserve.tables.formats import FORMATS
from tierserve.tables.kernels.reads import DEPTH

ROWS, DIM, ROW_BYTES, IDS = 16_000_000, 68, 72, 6656
CACHE_BYTES = ROWS * ROW_BYTES // 10


def hit_rate(predictor: Predictor, call: Any, inputs: list[Any]) -> float:
    """Of the ids asked for, the share that needed no read of their own."""
    before = predictor._runner.counters()["ssd_reads"]
    for given in inputs:
        call(given)
    return 1 - (predictor._runner.counters()["ssd_reads"] - before) / (len(inputs) * IDS)


def open_rocksdb(folder: Path, path: Path) -> Any:
    """The same rows in one sorted file: uncompressed, small blocks, and an index outside the cache."""
    import rocksdict

    table = rocksdict.BlockBasedOptions()
    table.set_block_cache(rocksdict.Cache(CACHE_BYTES))
    table.set_block_size(1024)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_use_direct_reads(True)
    writer, row = rocksdict.SstFileWriter(options), 0
    writer.open(f"{path}.sst")
    for blob in read_manifest(folder).tables[0].data.files:
        data = files_of(folder).read(blob)
        for start in range(0, len(data), ROW_BYTES):
            writer[row.to_bytes(4)] = data[start : start + ROW_BYTES]
            row += 1
    writer.finish()
    database = rocksdict.Rdict(str(path), options)
    database.ingest_external_file([f"{path}.sst"])
    return database


def beside_rocksdb(folder: Path, path: Path) -> None:
    zipf, database = workload.Zipf(ROWS, np.random.default_rng(0)), open_rocksdb(folder, path)

    def theirs(ids: Any) -> Any:
        distinct, places = np.unique(ids, return_inverse=True)
        found = database.get(distinct.astype(">u4").view("V4").tolist())
        return np.frombuffer(b"".join(found), np.uint8).reshape(-1, ROW_BYTES)[places]  # not even dequantized

    with Predictor(folder, cache=CACHE_BYTES, threads=1) as predictor:

        def ours(ids: Any) -> Any:
            return predictor.predict({"ids": ids}).outputs["output"]

        ids = zipf.draw(IDS)
        np.testing.assert_allclose(ours(ids), FORMATS["int8"].dequantize(theirs(ids), DIM), atol=1e-6)
        for _ in range(5000):
            ours(zipf.draw(IDS))
        for _ in range(60):  # its cache is full after 25
            theirs(zipf.draw(IDS))
        times = in_turns({"ours": (ours, zipf.draw(3000, IDS)), "peer": (theirs, zipf.draw(500, IDS))}, 12)
        report_rates("SSD, Zipf ids beside RocksDB", IDS / times["ours"], IDS / times["peer"], 10)
        hits = hit_rate(predictor, ours, list(zipf.draw(200, IDS)))
        print(f"  hit rate {hits:.1%}; the best for a tenth of the rows is {zipf.cumulative[ROWS // 10]:.1%}")
    database.close()


def beside_fio(folder: Path) -> None:
    """fio reads one 512-byte block at a time. A row takes two where it crosses a boundary."""
    paths = ":".join(str(files_of(folder).path(blob)) for blob in read_manifest(folder).tables[0].data.files)
    fio = f"fio --name=peer --readonly --rw=randread --bs=512 --direct=1 --ioengine=libaio --iodepth={DEPTH}"
    fio += " --iodepth_batch_submit=32 --iodepth_batch_complete_max=128 --norandommap --randrepeat=0"
    fio += " --file_service_type=random --time_based --runtime=2 --output-format=json"
    rng, ours, peer = np.random.default_rng(0), [], []
    with Predictor(folder, cache=0, threads=1) as predictor:
        for _ in range(5):
            before, started = predictor._runner.counters()["ssd_reads"], time.perf_counter()
            while time.perf_counter() < started + 2:
                predictor.predict({"ids": rng.integers(ROWS, size=IDS)})
            ours.append(
                (predictor._runner.counters()["ssd_reads"] - before) / (time.perf_counter() - started)
            )
            output = subprocess.check_output([*fio.split(), f"--filename={paths}"])
            peer.append(json.loads(output)["jobs"][0]["read"]["iops"])
    report_rates("SSD, every id a miss beside fio", np.median(ours), np.median(peer), 0.75)


def beside_ram(folder: Path) -> None:
    model, rng = workload.dlrm(), np.random.default_rng(0)
    zipf = workload.Zipf(workload.ROWS, rng)
    cache = 26 * workload.ROWS * FORMATS["int8"].row_bytes(workload.DIM) // 10

    def requests(count: int) -> list[Any]:
        return [workload.as_inputs(workload.batch(256, rng, ids=zipf.draw(26, 256))) for _ in range(count)]

    in_ram, on_ssd = (
        workload.exported(model, folder / "ram"),
        workload.exported(model, folder / "ssd", placement="ssd"),
    )
    with Predictor(in_ram, threads=1) as ram, Predictor(on_ssd, cache=cache, threads=1) as ssd:
        for request in requests(1500):
            scores = ssd.predict(request).outputs["output"]
        np.testing.assert_allclose(scores, ram.predict(request).outputs["output"], atol=1e-6)
        times = in_turns({"ssd": (ssd.predict, requests(1500)), "ram": (ram.predict, requests(1500))}, 8)
        report_rates("predict on SSD beside RAM, batch 256", 1 / times["ssd"], 1 / times["ram"], 0.5)
        best = zipf.cumulative[workload.ROWS // 10]
        print(
            f"  hit rate {hit_rate(ssd, ssd.predict, requests(100)):.1%}; "
            f"the best for a tenth of the rows is {best:.1%}"
        )


def main() -> None:
    if not shutil.which("fio"):
        raise SystemExit("This benchmark needs fio. On Debian: apt-get install fio")
    with workload.scratch() as folder:
        workload.one_table(ROWS, DIM, folder / "table", placement="ssd")
        beside_rocksdb(folder / "table", folder / "rocksdb")
        beside_fio(folder / "table")
        beside_ram(folder)


if __name__ == "__main__":
    main()
