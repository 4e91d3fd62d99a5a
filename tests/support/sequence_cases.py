"""Models that read sizes from data, run recurrent layers, test values or loop over their batch.

Each function gives a `Case` whose table is named 'table', and whose histories grow with the batch size.
"""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from tests.support.parity import Case, scrambled
from tests.support.plain_cases import DIM, ROWS


class Sequences(nn.Module):
    """A table, a layer, and whatever `score(self, history, lengths)` does with them."""

    def __init__(self, score, **others):
        super().__init__()
        self.table = nn.Embedding(ROWS, DIM)
        self.head = nn.Linear(DIM, 1)
        self.score = score
        for name, other in others.items():
            setattr(self, name, other)
        scrambled(self)

    def forward(self, history, lengths):
        return self.score(self, history, lengths)


def histories(size, width=None):
    """Padded with 0, with lengths from 1 on."""
    width = width or 3 + size % 11
    lengths = torch.randint(1, width + 1, (size,))
    return torch.randint(1, ROWS, (size, width)) * (torch.arange(width) < lengths[:, None]), lengths


def sizes_from_data():
    def score(model, history, lengths):
        longest = int(lengths.max())
        total = int(lengths.sum().item())
        assert isinstance(longest, int)
        mask = torch.arange(longest) < lengths.to(int)[:, None]
        rows = model.table(history[:, :longest]) + model.places[:longest]
        pooled = (rows * mask[..., None]).amax(1).view(int(history.size(0)), -1)
        flat = rows[mask].view(total, DIM)
        owners = torch.arange(len(lengths))[:, None].expand(-1, longest)[mask]
        summed = torch.zeros_like(pooled).index_add(0, owners, flat)
        return model.head(pooled + summed) * float(rows.size(2)) + int(np.zeros(1, dtype=int)[0])

    return Case(Sequences(score, places=nn.Parameter(torch.randn(20, DIM))), histories)


def recurrent_padded():
    def score(model, history, lengths):
        rows = model.table(history)
        both_ways, last = model.gru(rows)
        outputs, (hidden, cell) = model.lstm(both_ways.transpose(0, 1), (last[:1], last[1:2].tanh()))
        plain, _ = model.rnn(outputs)
        return {"steps": plain.transpose(0, 1), "state": (hidden + cell)[0] + last.sum(0)}

    layers = {
        "gru": nn.GRU(DIM, 4, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5),
        "lstm": nn.LSTM(8, 4),
        "rnn": nn.RNN(4, 3, nonlinearity="relu", bias=False),
    }
    return Case(Sequences(score, **layers), histories)


def recurrent_packed():
    def score(model, history, lengths):
        packed = pack_padded_sequence(model.table(history), lengths, batch_first=True, enforce_sorted=False)
        packed, (hidden, cell) = model.lstm(packed)
        packed, last = model.gru(packed._replace(data=packed.data.tanh()), hidden[:1])
        packed, _ = model.rnn(packed)
        steps, again = pad_packed_sequence(packed, True, -1.0, total_length=history.size(1))
        return {"steps": steps, "state": (hidden + cell).sum(0) + last[0], "lengths": again}

    layers = {"lstm": nn.LSTM(DIM, 4, num_layers=2, bidirectional=True), "gru": nn.GRU(8, 4)}
    return Case(Sequences(score, rnn=nn.RNN(4, 3), **layers), histories)


def recurrent_sorted():
    """It sorts its batch itself, packs by a list, and pads to the longest history."""

    def score(model, history, lengths):
        lengths, order = lengths.sort(descending=True)
        packed = pack_padded_sequence(model.table(history[order]), lengths.tolist(), batch_first=True)
        steps, _ = pad_packed_sequence(model.lstm(packed)[0], batch_first=True)
        last = steps[torch.arange(len(order)), lengths - 1]
        return (last + steps.sum(1))[order.argsort()]

    return Case(Sequences(score, lstm=nn.LSTM(DIM, 6, batch_first=True)), histories)


def recurrent_projected():
    """ONNX has no such LSTM."""

    def score(model, history, lengths):
        packed = pack_padded_sequence(model.table(history), lengths.numpy(), True, enforce_sorted=False)
        _, (hidden, cell) = model.lstm(packed)
        return torch.cat([hidden[0], cell[0]], 1)

    return Case(Sequences(score, lstm=nn.LSTM(DIM, 6, proj_size=3)), histories)


def guards():
    def score(model, history, lengths):
        with torch.no_grad():
            assert (lengths.long() <= history.size(1)).all(), "a length is over the padding"
        has_history = lengths > 0
        pooled = torch.zeros(len(lengths), DIM)
        if has_history.any():
            kept = model.table(history)[has_history]
            pooled[has_history] = kept.sum(1) / lengths[has_history, None]
        if history.max().item() >= ROWS - 1:
            return pooled[:, :1]
        return model.head(pooled)

    def batch(size):
        history, lengths = histories(size)
        lengths[1::3] = 0
        return history.clamp(max=ROWS - 2), lengths

    return Case(Sequences(score), batch)


def guards_on_rows():
    def score(model, history, lengths):
        rows = model.table(history)[history > 0]
        if rows.size(0) == 0:
            return torch.zeros(len(history), 1)
        if rows.abs().max().item() > 100.0:
            rows = rows / 100
        scores = model.head(model.table(history).sum(1) + rows.mean(0))
        assert not torch.isnan(scores).any()
        return scores

    return Case(Sequences(score), histories)


def loops_over_examples():
    def score(model, history, lengths):
        rows = model.table(history)
        pooled = [rows[number, : lengths[number]].mean(0) for number in range(len(history))]
        return model.head(torch.stack(pooled)).squeeze(), torch.ones(2)

    return Case(Sequences(score), histories)


def lengths_as_a_list():
    def score(model, history, lengths):
        pieces = [model.table(ids[:length]) for ids, length in zip(history, lengths.tolist(), strict=True)]
        return model.head(pad_sequence(pieces, batch_first=True).sum(1))

    return Case(Sequences(score), histories)


def tiles_positions():
    """Its `squeeze` fails on a batch of one, as SASRec's does."""

    def score(model, history, lengths):
        positions = np.tile(np.arange(history.shape[1]), (history.shape[0], 1))
        rows = model.table(history[:, None]).squeeze()
        rows += model.places(torch.LongTensor(positions))
        return model.head(rows).sum(1)

    return Case(Sequences(score, places=nn.Embedding(6, DIM)), lambda size: histories(size, 6))
