"""Recurrent layers and packed sequences, recorded so that their lengths stay free.

torch records a recurrent layer one time step after another, which fixes the length, and can't record a packed
sequence at all. Here each layer and direction is one op over padded sequences, and packing is plain indexing.
The engines' converters turn that op into their own.
"""

import contextlib
from collections.abc import Iterator
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from tierserve.common.errors import ExportError
from tierserve.export.patches.guards import at_running_line, require
from tierserve.export.patches.one_thread import methods_replaced

aten = torch.ops.aten
_SHUTS_A_GATE = 1e4  # its sigmoid is 1 in every float type, and it fits in float16

# Each op has the arguments of ATen's, and always one layer and one direction, with time as the first axis.
# Model folders store their names and schemas in their captured graphs, so neither may change.
_OPTIONS = "bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first"
_library = torch.library.Library("tierserve", "FRAGMENT")
ATEN_FORMS: dict[Any, Any] = {}


def _define(name: str, state_type: str, results: str, fake: Any) -> Any:
    _library.define(f"{name}(Tensor input, {state_type} hx, Tensor[] params, {_OPTIONS}) -> {results}")
    aten_form = getattr(aten, name).input
    _library.impl(name, aten_form, "CPU")
    torch.library.register_fake(f"tierserve::{name}", fake, lib=_library)
    op = getattr(torch.ops.tierserve, name).default
    ATEN_FORMS[op] = aten_form
    return op


def _fake_with_one_state(inputs: Tensor, hidden: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return inputs.new_empty((*inputs.shape[:2], hidden.shape[2])), hidden.new_empty(hidden.shape)


def _fake_lstm(inputs: Tensor, state: list[Tensor], *_: object) -> tuple[Tensor, Tensor, Tensor]:
    hidden, cell = state
    return *_fake_with_one_state(inputs, hidden), cell.new_empty(cell.shape)


GRU = _define("gru", "Tensor", "(Tensor, Tensor)", _fake_with_one_state)
RNN_TANH = _define("rnn_tanh", "Tensor", "(Tensor, Tensor)", _fake_with_one_state)
RNN_RELU = _define("rnn_relu", "Tensor", "(Tensor, Tensor)", _fake_with_one_state)
LSTM = _define("lstm", "Tensor[]", "(Tensor, Tensor, Tensor)", _fake_lstm)
_OP_BY_MODE = {"GRU": GRU, "RNN_TANH": RNN_TANH, "RNN_RELU": RNN_RELU, "LSTM": LSTM}


class Packing:
    """Packs and pads sequences as torch does, and remembers the lengths behind each `batch_sizes`."""

    def __init__(self) -> None:
        self._lengths = WeakIdKeyDictionary()

    def pack(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        """Return a packed sequence's data and batch sizes, like `torch._pack_padded_sequence`."""
        if batch_first:
            padded = padded.transpose(0, 1)
        steps = padded.shape[0]
        fits = (lengths >= 1) & (lengths <= steps)
        are_sorted = lengths <= lengths[(torch.arange(lengths.shape[0]) - 1).clamp(min=0)]
        require(
            fits.all() & fits.any() & are_sorted.all(),
            f"the sequences that are packed{at_running_line()} have lengths from 1 to their padded length, "
            "with the longest first unless the model sorts them",
        )
        longest: Any = lengths.max().item()
        _known(longest, 1, steps)

        is_filled = torch.arange(longest)[:, None] < lengths
        batch_sizes = is_filled.sum(1)
        places = is_filled.flatten().nonzero()[:, 0]
        self._lengths[batch_sizes] = (lengths, places)
        return padded.flatten(0, 1)[places], batch_sizes

    def pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
    ) -> tuple[Tensor, Tensor]:
        """Return the padded sequences and their lengths, like `torch._pad_packed_sequence`."""
        lengths, _ = self._layout(batch_sizes)
        is_filled = torch.arange(total_length)[:, None] < lengths
        rows = is_filled.flatten().long().cumsum(0).reshape(is_filled.shape) - 1
        rows = torch.where(is_filled, rows, data.shape[0])
        data_then_padding = torch.cat([data, data.new_full((1, *data.shape[1:]), padding_value)])
        if batch_first:
            rows = rows.transpose(0, 1)
        return data_then_padding[rows], lengths

    def pack_like(self, padded: Tensor, batch_sizes: Tensor) -> Tensor:
        """Return the data of sequences that have the lengths of some that are packed already."""
        _, places = self._layout(batch_sizes)
        return padded.flatten(0, 1)[places]

    def _layout(self, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
        if batch_sizes not in self._lengths:
            raise ExportError(
                "Its packed sequence has batch sizes that pack_padded_sequence didn't make. Take padded "
                "sequences and their lengths, and pack them within `forward`."
            )
        layout: tuple[Tensor, Tensor] = self._lengths[batch_sizes]
        return layout


def _known(size: Any, least: int, most: int) -> None:
    """Tell torch the bounds of a size that a condition already requires, without a second condition."""
    if not isinstance(size, torch.SymInt):
        return
    facts: list[Any] = [size >= least, size <= most]
    for fact in facts:
        size.node.shape_env.guard_or_defer_runtime_assert(fact.node.expr, "required already")


@contextlib.contextmanager
def recurrent_layers_patched(packing: Packing) -> Iterator[None]:
    """Replace the `forward` of nn.RNN, nn.GRU and nn.LSTM, for this thread."""
    with contextlib.ExitStack() as stack:
        for layer_class in (nn.RNN, nn.GRU, nn.LSTM):
            stack.enter_context(methods_replaced(layer_class, forward=partialmethod(_forward, packing)))
        yield


def _forward(
    module: nn.RNNBase, packing: Packing, input: Tensor | PackedSequence, hx: Any = None
) -> tuple[object, object]:
    """The parameters have torch's names, since a model may pass them by keyword."""
    state = []
    if isinstance(hx, Tensor):
        state = [hx]
    elif hx is not None:
        state = list(hx)

    output: Tensor | PackedSequence
    if isinstance(input, PackedSequence):
        output, state = _run_packed(module, packing, input, state)
    elif input.dim() == 2:  # one sequence, with no batch axis
        output, state = _run_layers(module, input[:, None], [each[:, None] for each in state], None)
        output = output[:, 0]
        state = [each[:, 0] for each in state]
    elif module.batch_first:
        output, state = _run_layers(module, input.transpose(0, 1), state, None)
        output = output.transpose(0, 1)
    else:
        output, state = _run_layers(module, input, state, None)

    if module.mode == "LSTM":
        return output, tuple(state)
    return output, state[0]


def _run_packed(
    module: nn.RNNBase, packing: Packing, packed: PackedSequence, state: list[Tensor]
) -> tuple[PackedSequence, list[Tensor]]:
    batch_sizes = packed.batch_sizes
    padded, lengths = packing.pad(packed.data, batch_sizes, False, 0.0, batch_sizes.shape[0])
    if packed.sorted_indices is not None:
        state = [each.index_select(1, packed.sorted_indices) for each in state]
    output, state = _run_layers(module, padded, state, lengths)
    if packed.unsorted_indices is not None:
        state = [each.index_select(1, packed.unsorted_indices) for each in state]
    data = packing.pack_like(output, batch_sizes)
    return PackedSequence(data, batch_sizes, packed.sorted_indices, packed.unsorted_indices), state


def _run_layers(
    module: nn.RNNBase, inputs: Tensor, state: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Run all layers over [time, batch, features]. The state is the hidden one, and an LSTM's cell too."""
    directions = 2 if module.bidirectional else 1
    if not state:
        leading = (module.num_layers * directions, inputs.shape[1])
        state = [inputs.new_zeros((*leading, module.proj_size or module.hidden_size))]
        if module.mode == "LSTM":
            state.append(inputs.new_zeros((*leading, module.hidden_size)))

    last_states = []
    for layer in range(module.num_layers):
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            weights = [getattr(module, name) for name in module._all_weights[number]]
            first_state = [each[number : number + 1] for each in state]
            is_backwards = direction == 1
            sequence = _reversed(inputs, lengths) if is_backwards else inputs
            output, last_state = _run_layer(module, sequence, first_state, weights, lengths)
            outputs.append(_reversed(output, lengths) if is_backwards else output)
            last_states.append(last_state)
        inputs = torch.cat(outputs, 2)
    return inputs, [torch.cat(parts) for parts in zip(*last_states, strict=True)]


def _run_layer(
    module: nn.RNNBase, inputs: Tensor, state: list[Tensor], weights: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Run forwards over every step. What comes out after a sequence's end is never read."""
    op = _OP_BY_MODE[module.mode]
    if op is LSTM and lengths is not None:
        inputs, weights = _holding_the_cell(inputs, weights, lengths)
    first_state = state if op is LSTM else state[0]
    output, hidden, *cell = op(inputs, first_state, weights, module.bias, 1, 0.0, False, False, False)
    if lengths is not None:
        last_steps = (lengths - 1)[None, :, None].expand(1, -1, output.shape[2])
        hidden = output.gather(0, last_steps)
    return output, [hidden, *cell]


def _holding_the_cell(inputs: Tensor, weights: list[Tensor], lengths: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Keep an LSTM's cell as it was at each sequence's end, since only its last value comes out.

    One more feature marks the padding. Its weights shut the input gate, and open the forget gate.
    """
    input_weights, *others = weights
    is_padding = (torch.arange(inputs.shape[0])[:, None] >= lengths)[:, :, None]
    marked = torch.cat([inputs.masked_fill(is_padding, 0), is_padding.to(inputs.dtype)], 2)

    gate = input_weights.new_full((input_weights.shape[0] // 4, 1), _SHUTS_A_GATE)
    mark_weights = torch.cat([-gate, gate, torch.zeros_like(gate), torch.zeros_like(gate)])
    return marked, [torch.cat([input_weights, mark_weights], 1), *others]


def _reversed(sequences: Tensor, lengths: Tensor | None) -> Tensor:
    """Turn each sequence round, and leave its padding at the end."""
    if lengths is None:
        return sequences.flip(0)
    steps = torch.arange(sequences.shape[0])[:, None]
    mirrored = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return sequences.gather(0, mirrored[:, :, None].expand(-1, -1, sequences.shape[2]))
