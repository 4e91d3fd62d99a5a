"""A model's arguments and results as named plain tensors, and back."""

import contextlib
import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tierserve.common.errors import ExportError
from tierserve.export.capture.tracing import keyed
from tierserve.serving.folder.manifest import Feature

Sample = dict[str, Tensor]  # a batch by the names that steps use: 'x', 'user.values', 'user.lengths'
_JAGGED = "torchrec.sparse.jagged_tensor"


class Signature(NamedTuple):
    parameters: inspect.Signature
    inputs: Any  # the example, as it was given
    tensors: list[str]
    features: list[Feature]

    @classmethod
    def of(cls, function: Callable[..., Any], inputs: Any) -> "Signature":
        parameters = inspect.signature(function)
        leaves = _all_leaves(parameters, inputs).items()
        tensors = [path for path, value in leaves if isinstance(value, Tensor)]
        sparse = [
            (path, key, value.weights_or_none() is not None)
            for path, value in leaves
            if _is_jagged(value)
            for key in (value.keys() if hasattr(value, "keys") else [path])
        ]
        taken = tensors + [key for _, key, _ in sparse]
        features = []
        for path, key, weighted in sparse:
            name = key if taken.count(key) == 1 or key == path else f"{path}.{key}"
            features.append(Feature(name, path, key, weighted, f"{name}.ids"))
        return cls(parameters, inputs, tensors, features)

    def flatten(self, inputs: Any) -> Sample:
        """`inputs` are given as the example was."""
        leaves = _all_leaves(self.parameters, inputs)
        if absent := {*self.tensors, *(feature.parameter for feature in self.features)} - leaves.keys():
            raise ExportError(f"A batch lacks '{min(absent)}'. Give it the form of example_inputs.")
        sample = {name: _plain(leaves[name]) for name in self.tensors}
        for feature in self.features:
            jagged = leaves[feature.parameter]
            if hasattr(jagged, "keys"):
                jagged = jagged[feature.key]
            sample[f"{feature.name}.values"] = _plain(jagged.values()).long()
            sample[f"{feature.name}.lengths"] = _plain(jagged.lengths()).long()
            if feature.weighted:
                sample[f"{feature.name}.weights"] = _plain(jagged.weights()).float()
        return sample

    def build(self, sample: Sample) -> tuple[list[Any], dict[str, Any]]:
        """The function's arguments. Whatever is not a tensor stays as it was in the example."""

        def leaf(path: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return sample[path].to(value.dtype) if value.dtype == torch.bfloat16 else sample[path]
            module = sys.modules[_JAGGED]
            mine = [feature for feature in self.features if feature.parameter == path]
            jagged = [
                module.JaggedTensor(
                    **{part: sample.get(f"{f.name}.{part}") for part in ("values", "lengths", "weights")}
                )
                for f in mine
            ]
            return keyed(module, [f.key for f in mine], jagged) if hasattr(value, "keys") else jagged[0]

        example = _arguments(self.parameters, self.inputs)
        by_name = {name: _mapped(name, value, leaf) for name, value in example.items()}
        by_place = []
        for name, parameter in self.parameters.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                by_place += by_name.pop(name, ())
            elif parameter.kind < parameter.KEYWORD_ONLY:
                by_place.append(by_name.pop(name, parameter.default))
        return by_place, by_name


def named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, list | tuple) and not hasattr(result, "_fields"):
        result = {f"output_{number}": value for number, value in enumerate(result)}
    top = _children(result)
    outputs = {}
    for path, value in (
        leaf for name, each in (top or {"output": result}).items() for leaf in _leaves(str(name), each)
    ):
        if isinstance(value, Tensor):
            outputs[path] = value
        elif hasattr(value, "keys"):  # a KeyedTensor or KeyedJaggedTensor is a dict of its keys
            outputs |= named_outputs({f"{path}.{key}": each for key, each in value.to_dict().items()})
        else:
            outputs |= {f"{path}.values": value.values(), f"{path}.lengths": value.lengths()}
    if not outputs:
        raise ExportError(f"The model returns no tensor, but a {type(result).__name__}. Return its scores.")
    return {
        name: value.float() if value.dtype == torch.bfloat16 else value for name, value in outputs.items()
    }


def _arguments(parameters: inspect.Signature, inputs: Any) -> dict[str, Any]:
    """From a tuple in the parameters' order, keyword-only ones too; a dict by name; or the only one."""
    kinds = {name: parameter.kind for name, parameter in parameters.parameters.items()}
    if type(inputs) is dict:
        with contextlib.suppress(TypeError):  # then it is the one argument
            parameters.bind(**inputs)
            return inputs
    values = list(inputs) if type(inputs) in (tuple, list) else [inputs]
    names = [name for name, kind in kinds.items() if kind is not inspect.Parameter.VAR_KEYWORD]
    by_name = {
        name: value
        for name, value in zip(names, values, strict=False)
        if kinds[name] is inspect.Parameter.KEYWORD_ONLY
        and inspect.Parameter.VAR_POSITIONAL not in kinds.values()
    }
    try:
        return dict(parameters.bind(*values[: len(values) - len(by_name)], **by_name).arguments)
    except TypeError as error:
        raise ExportError(
            f"The inputs have {len(values)} values, which don't suit {parameters}: {error}. "
            "Give a tuple with one value for each argument, or a dict of them by name."
        ) from None


def _all_leaves(parameters: inspect.Signature, inputs: Any) -> dict[str, Any]:
    return dict(
        leaf for name, value in _arguments(parameters, inputs).items() for leaf in _leaves(name, value)
    )


def _is_jagged(value: Any) -> bool:
    return hasattr(value, "weights_or_none")


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor) or _is_jagged(value) or hasattr(value, "length_per_key")


def _children(value: Any) -> dict[Any, Any] | None:
    if _is_leaf(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    return None


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _is_leaf(value):
        yield path, value
    elif hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0:
        raise ExportError(
            f"'{path}' is a {type(value).__name__}, which a graph can't take or give. Use a tensor."
        )
    for key, child in (_children(value) or {}).items():
        yield from _leaves(f"{path}.{key}", child)


def _mapped(path: str, value: Any, leaf: Callable[[str, Any], Any]) -> Any:
    children = _children(value)
    if children is None:
        return leaf(path, value) if _is_leaf(value) else value
    children = {key: _mapped(f"{path}.{key}", child, leaf) for key, child in children.items()}
    if isinstance(value, list | tuple):
        return value._make(children.values()) if hasattr(value, "_make") else type(value)(children.values())
    rebuilt = copy.copy(value)
    for key, child in children.items():
        if isinstance(value, Mapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # the dataclass may be frozen
    return rebuilt


def _plain(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise ExportError(
            "An example input is on the meta device. Only the model may be: make the example on the CPU."
        )
    tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
