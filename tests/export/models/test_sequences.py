"""Sizes from data, recurrent layers, guards and loops over the batch: on each engine, and under writes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import library_cases
from tests.support import sequence_cases as cases
from tests.support.parity import assert_close, assert_parity, by_name, check, request
from tests.support.plain_cases import DIM, ROWS
from tests.support.sequence_cases import Sequences, histories
from tierserve.common.errors import ConditionError
from tierserve.export import export
from tierserve.export.placement.options import PlacementOptions
from tierserve.export.reshard import reshard
from tierserve.serving import Predictor, TierserveError
from tierserve.serving.messages import Query
from tierserve.serving.runtime.runner import Runner
from tierserve.serving.settings import Settings

SLOW, SOAK = pytest.mark.slow, pytest.mark.soak
FORMATS = ("torch", "torchscript", "onnx", "onnx-int8", "onnx-bf16")
ONE_AT_A_TIME = [cases.loops_over_examples, cases.lengths_as_a_list, cases.tiles_positions]
KINDS = [
    cases.sizes_from_data,
    cases.recurrent_padded,
    cases.recurrent_packed,
    cases.recurrent_sorted,
    cases.guards,
    cases.guards_on_rows,
    *ONE_AT_A_TIME,
]
# Every kind runs in every format. These few do so outside the soak tests.
EARLY = {
    (cases.guards, "torchscript"): (),
    (cases.loops_over_examples, "torch"): (),
    (cases.recurrent_sorted, "torch"): (),
    (cases.sizes_from_data, "torchscript"): SLOW,
    (cases.recurrent_padded, "onnx"): SLOW,
    (cases.guards_on_rows, "torch"): SLOW,
}
# A history, a length and the words of the answer, for a request that a kind's graph doesn't take.
REFUSED = {
    cases.sizes_from_data: [([0, 0, 0], 0, "sizes suit each other at sequence_cases.py")],
    cases.recurrent_packed: [([0, 0], 0, "lengths from 1 to"), ([1, 2], 3, "lengths from 1 to")],
    cases.recurrent_sorted: [([0, 0], 0, "lengths from 1 to")],
    cases.guards: [
        ([1, 2], 3, "`assert .lengths.long.*check 'history', 'lengths'"),
        ([0, 0], 0, "`if has_history.any.*check 'lengths'"),
        ([1, ROWS - 1], 2, "`if history.max.*check 'history'"),
    ],
    cases.guards_on_rows: [([0, 0], 0, "`if rows.size")],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batches(case):
    """Other sizes and lengths than the example's, down to one example with one id."""
    if case.model.score.__qualname__.startswith("tiles_positions"):  # its original fails on a batch of one
        return [case.batch(size) for size in (2, 7, 30)]
    return [(torch.tensor([[5]]), torch.tensor([1])), *map(case.batch, (1, 2, 7, 30))]


@pytest.mark.parametrize(
    ("make", "format"),
    [pytest.param(make, each, marks=EARLY.get((make, each), SOAK)) for make in KINDS for each in FORMATS],
)
def test_it_matches_before_and_after_writes_and_refuses_what_it_cannot_score(make, format, tmp_path):
    case = make()
    report = export(case.model, case.batch(4), tmp_path, dtype="fp32", format=format, placement="ssd")
    assert bool(report.manifest.entries["main"].per_example) == (make in ONE_AT_A_TIME)
    with Predictor(tmp_path) as served:
        assert_parity(served, case, batches(case))
        case.model.table.weight.data[::2] = torch.randn(ROWS // 2, DIM)
        served.write("table", np.arange(0, ROWS, 2), case.model.table.weight.data[::2])
        assert_parity(served, case, batches(case))

        for history, length, words in REFUSED.get(make, ()):
            with pytest.raises(ConditionError, match=words) as refusal:
                served.predict({"history": [history], "lengths": [length]})
            assert refusal.value.status == 400
        if make is cases.guards_on_rows:
            served.write("table", [7], [[1000.0] * DIM])
            with pytest.raises(ConditionError, match=r"`if rows\.abs"):
                served.predict({"history": [[7]], "lengths": [1]})


@SOAK
def test_an_lstm_that_onnx_lacks_runs_on_torch(tmp_path):
    report = check(cases.recurrent_projected(), tmp_path, format="auto")
    assert "ONNX's LSTM has no proj_size" in report.manifest.notes[0]


def test_a_request_that_goes_the_other_way_is_refused_in_a_merged_batch_and_after_a_reshard(tmp_path):
    def score(model, history, lengths):
        if lengths.max() > 1:
            return model.table(history).sum(1)
        return model.table(history)[:, 0]

    model = Sequences(score)
    example = (histories(4, 3)[0], torch.tensor([1, 1, 3, 2]))  # its first two examples go the other way
    manifest = export(model, example, tmp_path, dtype="fp32", format="torch").manifest
    assert "test_sequences.py:" in manifest.notes[0] and "`if lengths.max() > 1:`" in manifest.notes[0]
    assert str(tmp_path.parent) not in manifest.notes[0] and __file__ not in manifest.notes[0]
    reshard(Settings(str(tmp_path)), PlacementOptions(placement="ssd"), None)

    long, short = (example[0][:1], torch.tensor([3])), (example[0][:1], torch.tensor([1]))
    runner = Runner(Settings(folder=str(tmp_path)))
    first, refused, last = runner.predict_many([Query(request(model, each)) for each in (long, short, long)])
    runner.close()
    assert isinstance(refused, ConditionError)
    assert_close(first.outputs, model(*long))
    assert_close(last.outputs, model(*long))


class Bags(nn.Module):
    def __init__(self, score):
        super().__init__()
        self.table, self.score = nn.Embedding(ROWS, DIM), score

    def forward(self, bags):
        return self.score(self, bags)


def jagged(lengths):
    from torchrec import JaggedTensor

    return JaggedTensor(torch.randint(ROWS, (sum(lengths),)), lengths=torch.tensor(lengths))


def test_a_special_case_for_no_ids_is_refused_by_name(tmp_path):
    def score(model, bags):
        if bags.values().numel() == 0:
            return torch.ones(len(bags.lengths()), DIM)
        return nn.functional.embedding_bag(bags.values(), model.table.weight, bags.offsets()[:-1])

    model = Bags(score)
    export(model, jagged([2, 0, 3]), tmp_path, dtype="fp32", format="torch")
    with Predictor(tmp_path) as served:
        one = jagged([0, 1])
        assert_close(served.predict({"bags": one}).outputs, model(one))
        with pytest.raises(ConditionError, match=r"numel\(\) == 0:`.*check 'bags'"):
            served.predict({"bags": [[], []]})


def test_a_loop_over_bags_runs_for_each_and_the_report_names_its_line(tmp_path):
    def score(model, bags):
        rows = model.table(bags.values()).split(bags.lengths().tolist())
        return torch.stack([each.sum(0) for each in rows])

    model = Bags(score)
    (note,) = export(model, jagged([1, 0, 1]), tmp_path, dtype="fp32", format="torch").manifest.notes
    assert "one example at a time" in note and "bags.lengths().tolist()" in note and " ms of CPU" in note
    with Predictor(tmp_path) as served:
        for bags in (jagged([4]), jagged([0, 5, 1, 2])):
            assert_close(served.predict({"bags": bags}).outputs, model(bags))


def test_a_loop_whose_examples_go_both_ways_is_refused_with_the_branch(tmp_path):
    def score(model, history, lengths):
        rows = model.table(history).sum(1)
        return torch.stack([row if length > 1 else -row for row, length in zip(rows, lengths, strict=True)])

    example = (histories(3)[0], torch.tensor([2, 1, 3]))
    with pytest.raises(TierserveError, match=r"refuse its own example.*row if length > 1.*torch\.where"):
        export(Sequences(score), example, tmp_path, format="torch")


def mixes_in_a_loop(model, history, lengths):
    rows = model.table(history).sum(1)
    return torch.stack([row - rows.mean(0) for row in rows])  # mixes_in_a_loop


def loops_to_a_length(model, history, lengths):
    return sum(model.table(history[:, step]) for step in range(lengths.max()))  # loops_to_a_length


def loops_until(model, history, lengths):
    while lengths.max() > 1:  # loops_until
        lengths = lengths // 2
    return model.table(lengths)


def keys_a_dict(model, history, lengths):
    return model.table(history) * dict.fromkeys(range(99), 2)[int(lengths.max())]  # keys_a_dict


def leaves_torch(model, history, lengths):
    return model.table(torch.from_numpy(history.numpy() // 2))  # leaves_torch


@pytest.mark.parametrize(
    ("score", "advice"),
    [
        (mixes_in_a_loop, "fixes the batch size.*depends on the others in its batch"),
        (loops_to_a_length, "Loop over the padded length"),
        (loops_until, "loops until a tensor's values say stop"),
        (keys_a_dict, "index a tensor in place of a list or a dict"),
        (leaves_torch, "NumPy"),
    ],
)
def test_what_cannot_be_captured_gets_its_line_and_advice_that_fits(score, advice, tmp_path):
    with Path(__file__).open() as file:
        (line,) = [number for number, text in enumerate(file, 1) if text.endswith(f"# {score.__name__}\n")]
    with pytest.raises(TierserveError, match=rf"(?s)captured .* at .*test_sequences.py:{line}\..*{advice}"):
        export(Sequences(score), histories(4), tmp_path / "model", format="torch")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("format", [pytest.param("torch", marks=SLOW), pytest.param("onnx", marks=SOAK)])
def test_sasrec_matches_and_also_scores_the_one_example_that_it_fails_on(format, tmp_path):
    case = library_cases.rechub_sasrec()
    export(case.model, case.batch(4), tmp_path, dtype="fp32", format=format)
    with Predictor(tmp_path) as served:
        assert_parity(served, case, map(case.batch, (2, 9)))
        (pair,) = case.batch(2)
        alone = served.predict({"x": {name: ids[:1] for name, ids in pair.items()}}).outputs
    assert_close(alone, {name: each[:1] for name, each in by_name(case.model(pair)).items()}, case.tolerance)


@pytest.mark.parametrize("format", [pytest.param("torch", marks=SLOW), pytest.param("onnx", marks=SOAK)])
def test_dien_matches_and_refuses_a_request_with_no_history(format, tmp_path):
    case = library_cases.rechub_dien()
    check(case, tmp_path, format=format)
    (inputs,) = case.batch(2)
    with Predictor(tmp_path) as served, pytest.raises(ConditionError, match=r"dien.py:\d+ `if has_hist.any"):
        served.predict({"x": inputs | {"seen": torch.zeros_like(inputs["seen"])}})
