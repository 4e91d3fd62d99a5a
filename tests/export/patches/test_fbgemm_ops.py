"""Each ATen form of an FBGEMM op, against FBGEMM."""

import inspect

import fbgemm_gpu  # noqa: F401
import pytest
import torch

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
