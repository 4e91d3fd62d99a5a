"""The torch function mode under which a graph is recorded. It sees every call that the model makes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tierserve.common.errors import ExportError
from tierserve.export.patches import fbgemm_ops
from tierserve.export.patches.torchrec_jagged import Concatenations, torchrec_patched


class Tracing(TorchFunctionMode):
    """Changes some calls while one graph is recorded, so that jagged tensors need no sizes from data.

    - An FBGEMM op is replaced with ATen ops.
    - A `split` that undoes a `cat` gives back the tensors that went in.
    - A `squeeze` with no axis leaves the free axes alone.

    Args:
        free_sizes: The sizes that must stay symbolic, each under the words that an error uses for it.
    """

    def __init__(self, free_sizes: Mapping[str, torch.SymInt]) -> None:
        self._free_sizes = free_sizes
        self._concatenations = Concatenations()
        self._lengths_by_offsets = WeakIdKeyDictionary()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Turn on this mode, and the patches of TorchRec that depend on it."""
        with torchrec_patched(self._concatenations), self:
            yield

    def lengths_of(self, offsets: Tensor, ids: Tensor, include_last_offset: bool) -> Tensor:
        """Return the length of each bag of an `embedding_bag` call.

        If the offsets were summed from lengths, this is that very tensor, so that the lookup reads the
        request's own lengths.
        """
        if not include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        elif offsets in self._lengths_by_offsets:
            lengths: Tensor = self._lengths_by_offsets[offsets]
            return lengths
        return offsets[1:] - offsets[:-1]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = self._call(func, args, kwargs or {})
        self._check_sizes_are_free()
        return result

    def _check_sizes_are_free(self) -> None:
        """torch reports a fixed size only at the end, when the line that fixed it can't be told."""
        for description, size in self._free_sizes.items():
            if size.node.expr.is_number:
                raise ExportError(
                    f"Here or just before, it fixes {description}. Take sizes from tensor.size(0), and "
                    "neither loop over them in Python nor pass them to int()."
                )

    def _call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, object]) -> object:
        fbgemm_op = fbgemm_ops.op_name(func)
        if fbgemm_op is not None:
            return self._call_in_aten(fbgemm_op, args, kwargs)

        if func in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs:
            return _squeeze_fixed_axes(*args)

        if func in (torch.split, Tensor.split):
            pieces = self._undo_cat(*args)
            if pieces:
                return tuple(pieces)

        result = func(*args, **kwargs)
        if func in (torch.cat, torch.concat) and args and result.dim() == 1:
            pieces, *_ = args
            self._concatenations.remember(result, pieces)
        return result

    def _call_in_aten(self, fbgemm_op: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        decomposition = fbgemm_ops.decomposition_of(fbgemm_op)
        result = decomposition(*args, **kwargs)
        if decomposition is fbgemm_ops.complete_cumsum and args:
            (lengths,) = args
            self._lengths_by_offsets[result] = lengths
        return result

    def _undo_cat(
        self, whole: Tensor, sizes: int | list[int] | tuple[int, ...] = (), *_: object
    ) -> list[Tensor]:
        """Return the tensors that `whole` was joined from, if a split into these sizes gives just those."""
        pieces = self._concatenations.pieces_of(whole)
        if not isinstance(sizes, list | tuple):  # one size for every piece
            sizes = [sizes] * len(pieces)
        if len(sizes) != len(pieces):
            return []
        for piece, size in zip(pieces, sizes, strict=True):
            if not statically_known_true(piece.shape[0] == size):
                return []
        return pieces


def _squeeze_fixed_axes(tensor: Tensor) -> Tensor:
    """A batch of one must keep its axis, which a `squeeze` of all axes would drop."""
    axes = [axis for axis, size in enumerate(tensor.shape) if type(size) is int and size == 1]
    return tensor.squeeze(axes)
