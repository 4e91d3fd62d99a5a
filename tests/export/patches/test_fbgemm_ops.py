"""Each ATen form of an FBGEMM op, against FBGEMM: called directly, and through a real export."""

import inspect
import re
from pathlib import Path

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from torch import nn
from torchrec import JaggedTensor

from tests.support.parity import Case, check
from tierserve.export.patches.fbgemm_ops import DECOMPOSITIONS


def arguments(name, lengths):
    """Ops that only pad or cut get a length that some bags exceed."""
    bags, total, longest = len(lengths), int(lengths.sum()), max(int(lengths.max()), 1)
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
    rows, dense = torch.randn(total, 4), torch.randn(bags, 3, 4)
    whole = torch.randn(bags, longest, 4)
    return {
        "asynchronous_complete_cumsum": (lengths,),
        "asynchronous_exclusive_cumsum": (lengths,),
        "asynchronous_inclusive_cumsum": (lengths,),
        "batched_dense_vec_jagged_2d_mul": (torch.randn(bags * 2, 3), rows, offsets),
        "dense_to_jagged": (whole, [offsets]),
        "jagged_1d_to_dense": (torch.arange(total), offsets, 3, -1),
        "jagged_2d_to_dense": (rows, offsets, 3),
        "jagged_dense_bmm": (rows, offsets, torch.randn(bags, 4, 2), 3),
        "jagged_dense_elementwise_add": (rows, [offsets], dense),
        "jagged_dense_elementwise_add_jagged_output": (rows, [offsets], whole),
        "jagged_dense_elementwise_mul": (rows, [offsets], whole),
        "jagged_jagged_bmm": (rows, torch.randn(total, 2), offsets, 3),
        "jagged_softmax": (rows, offsets, longest),
        "jagged_to_padded_dense": (rows, [offsets], [3], 0.5),
        "lengths_range": (lengths,),
        "offsets_range": (offsets[:-1], total),
        "pack_segments": (rows, lengths, 3),
        "segment_sum_csr": (1, offsets.int(), rows[:, 0].contiguous()),
    }[name]


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_it_gives_what_fbgemm_gives(name):
    op = getattr(torch.ops.fbgemm, name)
    names = [argument.name for argument in op.default._schema.arguments]
    assert list(inspect.signature(DECOMPOSITIONS[name]).parameters)[: len(names)] == names
    for seed in range(20):
        torch.manual_seed(seed)
        lengths = torch.randint(1 + seed % 7, (1 + seed % 5,), dtype=(torch.int32, torch.int64)[seed % 2])
        given = arguments(name, lengths)
        torch.testing.assert_close(DECOMPOSITIONS[name](*given), op(*given))


class EveryOp(nn.Module):
    """Calls each op on a request's bags. Those that can read a size from the data are left to do so."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)

    def forward(self, bags, dense):
        lengths, ids = bags.lengths(), bags.values()
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        rows, width = self.table(ids), dense.size(1)
        given = {
            "asynchronous_complete_cumsum": (lengths,),
            "asynchronous_exclusive_cumsum": (lengths,),
            "asynchronous_inclusive_cumsum": (lengths,),
            "batched_dense_vec_jagged_2d_mul": (dense[:, :, 0].contiguous(), rows, offsets),
            "dense_to_jagged": (dense, [offsets]),
            "jagged_1d_to_dense": (ids, offsets, 3, -1),
            "jagged_2d_to_dense": (rows, offsets, int(lengths.max())),
            "jagged_dense_bmm": (rows, offsets, dense.transpose(1, 2).contiguous(), width),
            "jagged_dense_elementwise_add": (rows, [offsets], dense),
            "jagged_dense_elementwise_add_jagged_output": (rows, [offsets], dense),
            "jagged_dense_elementwise_mul": (rows, [offsets], dense),
            "jagged_jagged_bmm": (rows, rows.tanh(), offsets, width),
            "jagged_softmax": (rows, offsets, width),
            "jagged_to_padded_dense": (rows, [offsets], [3], 0.5),
            "lengths_range": (lengths,),
            "offsets_range": (offsets[:-1], ids.size(0)),
            "pack_segments": (rows, lengths, 3),
            "segment_sum_csr": (1, offsets.int(), rows[:, 0].contiguous()),
        }
        outputs = {}
        for name in DECOMPOSITIONS:
            result = getattr(torch.ops.fbgemm, name)(*given[name])
            outputs[name] = result if isinstance(result, torch.Tensor) else result[0]
        return outputs


@pytest.mark.parametrize(
    "format",
    [
        pytest.param("torch", marks=pytest.mark.slow),
        pytest.param("torchscript", marks=pytest.mark.soak),
        pytest.param("onnx", marks=pytest.mark.soak),
    ],
)
def test_every_op_matches_through_an_export(format, tmp_path):
    def batch(size):
        lengths = torch.randint(4, (size,))
        lengths[0] = 3
        bags = JaggedTensor(torch.randint(50, (int(lengths.sum()),)), lengths=lengths)
        return bags, torch.randn(size, 4 + size % 3, 4)

    torch.manual_seed(0)
    check(Case(EveryOp().eval(), batch), tmp_path, format=format)


def test_the_manual_lists_just_these_ops():
    manual = (Path(__file__).parents[3] / "docs/export.md").read_text()
    listing = manual[manual.index("- **Offsets:**") :].partition("\n\n")[0]
    listed = set()
    for start, choices, end in re.findall(r"`(\w+)(?:\{([\w,]+)\}(\w*))?`", listing):
        listed.update(start + choice + end for choice in choices.split(","))
    assert listed == DECOMPOSITIONS.keys()
