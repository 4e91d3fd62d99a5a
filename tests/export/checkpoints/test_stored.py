import random
from itertools import pairwise, product

import pytest
import torch

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints import in_memory
from tierserve.export.checkpoints.stored import Block, SavedTensor, assemble


def part(tensor, rows, columns):
    values = tensor[slice(*rows), slice(*columns)]
    block = Block((rows[0], columns[0]), tuple(values.shape), lambda: values)
    return SavedTensor(f"file{rows}{columns}", tuple(tensor.shape), [block])


@pytest.mark.parametrize("seed", range(20))
def test_any_grid_of_blocks_reads_as_the_tensor(seed):
    rng = random.Random(seed)
    tensor = torch.arange(40 * 9.0).view(40, 9)
    cuts = [pairwise(sorted({0, n, *rng.sample(range(n), rng.randrange(4))})) for n in tensor.shape]
    parts = [part(tensor, rows, columns) for rows, columns in product(*cuts)]
    rng.shuffle(parts)
    stored, max_rows = assemble("t", parts + parts[:1], is_buffer=False), rng.randint(1, 45)
    picks = torch.tensor(rng.choices(range(40), k=rng.randrange(9)), dtype=torch.int64)
    torch.testing.assert_close(list(stored.chunks(max_rows)), list(tensor.split(max_rows)))
    assert torch.equal(stored.take(picks), tensor[picks])
    with pytest.raises(ExportError, match="lacks"):
        assemble("t", [parts[0]._replace(blocks=[]), *parts[1:]], is_buffer=False)


def test_an_overlap_does_not_make_up_for_a_gap():
    tensor = torch.ones(2, 4)
    with pytest.raises(ExportError, match="disagree"):
        assemble("t", [part(tensor, (0, 2), (0, 2)), part(tensor, (0, 2), (1, 3))], is_buffer=False)


@pytest.mark.parametrize("row", [-1, 3])
def test_rows_out_of_range(row):
    with pytest.raises(IndexError):
        in_memory("t", torch.ones(3, 2)).take(torch.tensor([row]))
