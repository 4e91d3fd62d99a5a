"""Batches made from the user's example: one to capture with, and others to verify with."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tierserve.common.errors import ExportError
from tierserve.export.capture.signature import Sample, Signature
from tierserve.serving.folder.manifest import Feature


class Samples:
    def __init__(self, signature: Signature) -> None:
        self.example, self._features = signature.flatten(signature.inputs), signature.features
        self._tensors = signature.tensors
        self.size = _batch_size(self.example, signature)
        # The inputs with one row, or one bag, for each example.
        self.batched = [name for name in signature.tensors if self.example[name].shape[:1] == (self.size,)]
        self.batched += [f"{feature.name}.lengths" for feature in signature.features]

    def pick(self, sample: Sample, examples: Sequence[int]) -> Sample:
        """These examples of a batch, in this order."""
        rows = torch.tensor(examples)
        picked = {
            name: value[rows] if name in self.batched else value.clone() for name, value in sample.items()
        }
        for feature in self._features:
            lengths = sample[f"{feature.name}.lengths"].tolist()
            for name in _jagged_parts(feature):
                bags = sample[name].split(lengths)
                picked[name] = torch.cat([bags[example] for example in examples])
        return picked

    def for_capture(self) -> Sample:
        """torch.export takes a size of 0 or 1 to be fixed, so the batch and each feature get more."""
        if not self.batched:
            return self.example
        sample = self.pick(self.example, [n % self.size for n in range(min(max(self.size, 3), 67))])
        for feature in self._features:
            ids, lengths = f"{feature.name}.values", f"{feature.name}.lengths"
            if len(sample[ids]) < 2:
                known = self.example[ids][:1].tolist() or [0]
                sample[lengths] = torch.ones_like(sample[lengths])
                sample[ids] = sample[lengths] * known[0]
                sample |= {name: sample[lengths].float() for name in _jagged_parts(feature)[1:]}
        return sample

    def emptied(self) -> Sample:
        """The example, with no id in any feature."""
        ids = {name: self.example[name][:0] for feature in self._features for name in _jagged_parts(feature)}
        lengths = [f"{feature.name}.lengths" for feature in self._features]
        return self.example | ids | {name: self.example[name] * 0 for name in lengths}

    def random(self, size: int, seed: int, id_limits: Mapping[str, int]) -> Sample:
        """Examples drawn again, with noise on real values, and new ids where any id below a limit will do."""
        generator = torch.Generator().manual_seed(seed)
        source = self.for_capture()
        count = len(source[self.batched[0]])
        sample = self.pick(source, torch.randint(count, (size,), generator=generator).tolist())
        for name, value in sample.items():
            if name in id_limits:
                new = torch.randint(id_limits[name], value.shape, generator=generator).to(value.dtype)
                sample[name] = torch.where(torch.rand(value.shape, generator=generator) < 0.75, new, value)
            elif value.is_floating_point():  # whole numbers may be ids or flags, so they stay
                noise = 1 + torch.rand(value.shape, generator=generator).to(value.dtype) / 5 - 0.1
                sample[name] = torch.where(value == value.round(), value, value * noise)
        return sample

    def too_alike(self, id_limits: Mapping[str, int], lengths_matter: bool) -> bool:
        """Whether the examples that can be drawn are so alike that mixing them wouldn't show."""
        drawn = self.random(16, 0, id_limits)
        lengths = [drawn[f"{feature.name}.lengths"] for feature in self._features]
        if lengths_matter and lengths and all((each == each[0]).all() for each in lengths):
            return True
        first = self.pick(drawn, [0] * 16)
        return all(torch.equal(first[name], drawn[name]) for name in drawn)

    def request(self, sample: Sample) -> dict[str, Any]:
        """As `predict` takes it."""
        return {name: value.numpy() for name, value in sample.items()}

    def as_json(self, used: set[str]) -> dict[str, Any]:
        """Two examples, as a person would write them."""
        sample = self.pick(self.example, range(min(2, self.size))) if self.batched else self.example
        written: dict[str, Any] = {
            name: sample[name].nan_to_num().tolist() for name in self._tensors if name in used
        }
        for feature in (feature for feature in self._features if feature.name in used):
            ids, lengths = sample[f"{feature.name}.values"], sample[f"{feature.name}.lengths"].tolist()
            written[feature.name] = [bag.tolist() for bag in ids.split(lengths)]
            if feature.weighted:
                weights = sample[f"{feature.name}.weights"].tolist()
                written[feature.name] = {"values": ids.tolist(), "lengths": lengths, "weights": weights}
        return written


def _jagged_parts(feature: Feature) -> list[str]:
    return [f"{feature.name}.values"] + [f"{feature.name}.weights"] * feature.weighted


def _batch_size(example: Sample, signature: Signature) -> int:
    bags = {feature.name: len(example[f"{feature.name}.lengths"]) for feature in signature.features}
    if len(set(bags.values())) > 1:
        raise ExportError(
            f"The example's features have different numbers of bags: {bags}. Give each one bag for each "
            "example; a request can still send a feature once for all, as `shared`."
        )
    rows = Counter(len(example[name]) for name in signature.tensors if example[name].dim())
    size = next(iter(bags.values())) if bags else max(rows, key=lambda n: (rows[n], n), default=1)
    if size == 0:
        raise ExportError("example_inputs holds no example. Give a batch of one or more.")
    return size
