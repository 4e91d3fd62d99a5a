"""What changes while a graph is recorded, so that jagged tensors trace with no data-dependent sizes.

A KeyedJaggedTensor packs its features with `cat`, and parts them by reading their lengths back.
Here each `cat` is remembered, so a feature is simply the tensor that went in.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tierserve.common.errors import ExportError
from tierserve.export.patches import fbgemm_ops


class Tracing(TorchFunctionMode):
    def __init__(self, free_sizes: Mapping[str, Any]) -> None:
        """`free_sizes` must stay symbolic. Their keys say what they are."""
        self._free_sizes = free_sizes
        self._pieces: Any = WeakIdKeyDictionary()
        self._lengths: Any = WeakIdKeyDictionary()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if module := sys.modules.get("torchrec.sparse.jagged_tensor"):
                stack.enter_context(
                    mock.patch.multiple(module.KeyedJaggedTensor, **self._keyed_methods(module))
                )
                stack.enter_context(mock.patch.multiple(module.JaggedTensor, lengths=_jagged_lengths))
                stack.enter_context(mock.patch.multiple(module.KeyedTensor, regroup=staticmethod(_regroup)))
            if module := sys.modules.get("torchrec.modules.regroup"):
                stack.enter_context(mock.patch.multiple(module.KTRegroupAsDict, forward=_regroup_as_dict))
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(func, args, kwargs or {})
        for what, size in self._free_sizes.items():  # torch would say so only at the end, and not where
            if size.node.expr.is_number:
                raise ExportError(
                    f"Here or just before, it fixes {what}. Take sizes from tensor.size(0), and neither "
                    "loop over them in Python nor pass them to int()."
                )
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        namespace, _, name = getattr(
            getattr(func, "overloadpacket", func), "_qualified_op_name", ""
        ).partition("::")
        if namespace == "fbgemm":
            return self._decomposed(name, args, kwargs)
        if func in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs:
            # A batch of one must keep its axis, which a bare squeeze would drop.
            return args[0].squeeze(
                [axis for axis, size in enumerate(args[0].shape) if type(size) is int and size == 1]
            )
        if func in (torch.split, Tensor.split) and (pieces := self._same_cut(*args[:2])):
            return tuple(pieces)
        result = func(*args, **kwargs)
        if func in (torch.cat, torch.concat) and args and result.dim() == 1:
            self._pieces[result] = result._version, list(args[0])
        return result

    def _decomposed(self, name: str, args: Any, kwargs: Any) -> Any:
        if name not in fbgemm_ops.DECOMPOSITIONS:
            raise ExportError(
                f"fbgemm.{name} has no ATen form here, and a saved model may not need FBGEMM. Write that "
                f"step with torch's own ops, or with these: {', '.join(fbgemm_ops.DECOMPOSITIONS)}."
            )
        result = fbgemm_ops.DECOMPOSITIONS[name](*args, **kwargs)
        if name == "asynchronous_complete_cumsum" and args:
            self._lengths[result] = args[0]
        return result

    def lengths_of(self, offsets: Tensor, ids: Tensor, complete: bool) -> Tensor:
        """The lengths that these offsets came from, so that a lookup reads the request's own."""
        if complete and offsets in self._lengths:
            lengths: Tensor = self._lengths[offsets]
            return lengths
        bounds = offsets if complete else torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        return bounds[1:] - bounds[:-1]

    def bag_numbers(self, lengths: Tensor, size: Any) -> Tensor:
        return fbgemm_ops.bag_numbers(fbgemm_ops.complete_cumsum(lengths)[:-1], size)

    def _joined_from(self, whole: Tensor) -> list[Tensor]:
        version, pieces = self._pieces.get(whole, (None, []))
        unchanged = version == whole._version and all(piece.dtype == whole.dtype for piece in pieces)
        return pieces if unchanged else []

    def _same_cut(self, whole: Tensor, sizes: Any = ()) -> list[Tensor]:
        """The pieces that went in, if a split into these sizes gives just those."""
        pieces = self._joined_from(whole)
        sizes = sizes if isinstance(sizes, list | tuple) else [sizes] * len(pieces)
        same = (
            statically_known_true(piece.shape[0] == size) for piece, size in zip(pieces, sizes, strict=True)
        )
        return pieces if len(pieces) == len(sizes) and all(same) else []

    def _parted(self, whole: Tensor, count: int, sizes: Any) -> list[Tensor]:
        pieces = self._joined_from(whole)
        return pieces if len(pieces) == count else [whole] if count == 1 else list(whole.split(sizes()))

    def _keyed_methods(self, module: Any) -> dict[str, Any]:
        def lengths(kjt: Any) -> list[Tensor]:
            count = len(kjt.keys())
            return self._parted(kjt.lengths(), count, lambda: [kjt.lengths().shape[0] // count] * count)

        def counts(kjt: Any) -> list[Any]:
            if kjt._length_per_key is None:
                values = self._parted(
                    kjt.values(), len(kjt.keys()), lambda: [_total(each) for each in lengths(kjt)]
                )
                kjt._length_per_key = [each.shape[0] for each in values]
            return list(kjt._length_per_key)

        def to_dict(kjt: Any) -> dict[str, Any]:
            count, weights = len(kjt.keys()), kjt.weights_or_none()
            values = self._parted(kjt.values(), count, lambda: counts(kjt))
            weights = [None] * count if weights is None else self._parted(weights, count, lambda: counts(kjt))
            parts = zip(kjt.keys(), values, weights, lengths(kjt), strict=True)
            return {key: module.JaggedTensor(values=v, weights=w, lengths=n) for key, v, w, n in parts}

        def chosen(kjt: Any, indices: Sequence[int], *_: Any, **__: Any) -> Any:
            features, keys = to_dict(kjt), [kjt.keys()[index] for index in indices]
            return keyed(module, keys, [features[key] for key in keys])

        def joined(features: dict[str, Any]) -> Any:
            return keyed(module, list(features), list(features.values()))

        def split(kjt: Any, segments: list[int]) -> list[Any]:
            ends = accumulate(segments)
            return [chosen(kjt, range(end - size, end)) for size, end in zip(segments, ends, strict=True)]

        return {
            "__getitem__": lambda kjt, key: to_dict(kjt)[key],
            "from_jt_dict": staticmethod(joined),
            "length_per_key": counts,
            "offset_per_key": lambda kjt: [0, *accumulate(counts(kjt))],
            "permute": chosen,
            "split": split,
            "stride": lambda kjt: lengths(kjt)[0].shape[0],
            "sync": lambda kjt: kjt,
            "to": lambda kjt, *_, **__: kjt,  # the split decides what lies on which device
            "to_dict": to_dict,
        }


def keyed(module: Any, keys: list[str], features: list[Any]) -> Any:
    """A KeyedJaggedTensor of these JaggedTensors."""
    weights = [feature.weights_or_none() for feature in features]
    return module.KeyedJaggedTensor(
        keys=keys,
        values=torch.cat([feature.values() for feature in features]),
        lengths=torch.cat([feature.lengths() for feature in features]),
        weights=None if weights[0] is None else torch.cat(weights),
    )


def _jagged_lengths(jagged: Any) -> Tensor:
    lengths: Tensor = (
        jagged._offsets[1:] - jagged._offsets[:-1] if jagged._lengths is None else jagged._lengths
    )
    return lengths


def _regroup(keyed_tensors: list[Any], groups: list[list[str]]) -> list[Tensor]:
    columns = {key: value for each in keyed_tensors for key, value in each.to_dict().items()}
    return [torch.cat([columns[key] for key in group], keyed_tensors[0].key_dim()) for group in groups]


def _regroup_as_dict(module: Any, keyed_tensors: list[Any]) -> dict[str, Tensor]:
    return dict(
        zip(module._keys, module.embedding_cast(_regroup(keyed_tensors, module._groups)), strict=True)
    )


def _total(lengths: Tensor) -> Any:
    total = lengths.sum().item()
    torch._check(total >= 0)
    return total
