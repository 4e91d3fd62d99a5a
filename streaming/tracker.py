"""Follow a row from its lookup until its update has landed.

A lookup alone changes nothing: it may be an evaluation, or a prefetch for a later step. Its rows count once
its backward pass runs. A fused table is updated right then; any other when an optimizer that holds it steps.
No steps are counted, so the order of a training loop doesn't matter.
"""

import time
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.optim.optimizer import register_optimizer_step_post_hook

from tierserve.streaming.discovery import TrainerShard, TrainerTable
from tierserve.streaming.lookups import LookedUp, LookupModule
from tierserve.streaming.row_set import Ids, RowSet


class Changes:
    """The rows of one table, by global number, that the server doesn't have yet."""

    def __init__(self, table: TrainerTable) -> None:
        self.table = table
        self.landed = RowSet(table.rows)
        self.landed_since: float | None = None  # when `landed` was last empty
        self.awaiting = RowSet(table.rows)  # these have a gradient that no optimizer has applied
        self.awaiting_version: int | None = None  # the weight's count of in-place changes at that time
        self.looked_up = False
        self.updater: Literal["optimizer", "manual"] | None = None

    def add(self, ids: Ids) -> None:
        if len(ids):
            self.landed.add(ids)
            self._start_clock()

    def add_all(self) -> None:
        for shard in self.table.shards:
            if rows := len(shard.weight):
                self.landed.add_range(shard.first_row, shard.first_row + rows)
                self._start_clock()

    def add_awaiting(self) -> None:
        if self.awaiting:
            self.landed.update(self.awaiting)
            self._start_clock()

    def land(self) -> None:
        self.add_awaiting()
        self.awaiting.clear()
        self.awaiting_version = None

    def take(self, limit: int) -> Ids:
        ids = self.landed.take(limit)
        if not self.landed:
            self.landed_since = None
        return ids

    def _start_clock(self) -> None:
        self.landed_since = self.landed_since or time.monotonic()


class Tracker:
    """The hooks that fill each table's Changes."""

    def __init__(self, tables: Iterable[TrainerTable]) -> None:
        self.changes = [Changes(table) for table in tables]
        self._warned: set[tuple[str, TrainerTable]] = set()
        watched: dict[LookupModule, dict[int, tuple[Changes, TrainerShard]]] = {}
        for changes in self.changes:
            for shard in changes.table.shards:
                watched.setdefault(shard.lookup, {})[shard.index] = (changes, shard)
        self._unfused = [pair for lookup in watched if not lookup.fused for pair in watched[lookup].values()]
        self._handles = [_Watch(lookup, shards).attach() for lookup, shards in watched.items()]
        self._handles.append(register_optimizer_step_post_hook(self._after_optimizer))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def land_manual_updates(self) -> None:
        """A loop may update a weight itself, without an optimizer."""
        for changes, shard in self._unfused:
            if changes.updater != "optimizer" and changes.awaiting_version not in (
                None,
                shard.weight._version,
            ):
                changes.updater = "manual"
                changes.land()

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for changes, shard, weight, options in self._held_by(optimizer):
            if changes.updater == "manual":
                changes.add_all()  # what looked like an update was some other write, so rows went too early
            changes.updater = "optimizer"
            if changes.awaiting_version is not None:
                changes.land()
            if weight.grad is None:
                continue
            if not changes.looked_up:
                self._warn(changes.table, "has a gradient from no lookup that the Streamer saw")
            elif cause := _moves_other_rows(options, shard.lookup):
                self._warn(changes.table, f"is trained with {cause}, which moves rows that no step looked up")

    def _held_by(
        self, optimizer: torch.optim.Optimizer
    ) -> Iterator[tuple[Changes, TrainerShard, nn.Parameter, dict[str, Any]]]:
        # By address, since TorchRec gives optimizers views of a module's weights.
        pairs = sorted(self._unfused, key=lambda pair: pair[1].weight.data_ptr())
        addresses = [shard.weight.data_ptr() for _, shard in pairs]
        for options in optimizer.param_groups if pairs else ():
            for weight in options["params"]:
                if isinstance(weight, nn.Parameter) and weight.layout == torch.strided:
                    start = weight.data_ptr()
                    inside = slice(
                        bisect_left(addresses, start), bisect_left(addresses, start + weight.nbytes)
                    )
                    yield from ((changes, shard, weight, options) for changes, shard in pairs[inside])

    def _warn(self, table: TrainerTable, problem: str) -> None:
        if (problem, table) not in self._warned:
            self._warned.add((problem, table))
            warnings.warn(
                f"Table {table.label!r} {problem}. Such changes reach the server only after "
                "Streamer.resync(). Plain SGD, Adagrad, SparseAdam and fused optimizers need none, "
                "if the Streamer is made before the first forward pass.",
                stacklevel=2,
            )


def _moves_other_rows(options: dict[str, Any], lookup: LookupModule) -> str | None:
    """Goes by an optimizer's options, not its class, to see through wrappers and subclasses."""
    if options.get("weight_decay") or options.get("lambd"):
        return "weight decay"
    if options.get("momentum"):
        return "momentum"
    if options.get("betas", (0,))[0] and not lookup.sparse:
        return "dense Adam or one of its kin"
    return None


class _Watch:
    """The forward hook of one lookup module."""

    def __init__(self, lookup: LookupModule, shards: dict[int, tuple[Changes, TrainerShard]]) -> None:
        self._lookup = lookup
        self._shards = shards

    def attach(self) -> Any:
        return self._lookup.module.register_forward_hook(self, with_kwargs=True)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A copy or a pickle of the model isn't the one being streamed."""
        return _Unwatched, ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not isinstance(output, torch.Tensor) or is_fake(output):
            return  # a tracer's stand-in
        looked_up = self._lookup.keep_ids(*args, **kwargs)
        for changes, shard in self._shards.values():
            changes.looked_up = True
            # Owners change in the forward pass, whether or not a backward pass follows.
            if slots := changes.table.slots:
                changes.add(slots.reassigned(looked_up, shard.index) + shard.first_row)
        # An in-place change to a view takes the view's own node out of the graph.
        if node := (output if output._base is None else output._base).grad_fn:
            node.register_prehook(lambda _: self._on_backward(looked_up))

    def _on_backward(self, looked_up: LookedUp) -> None:
        for index, ids in looked_up():
            if index not in self._shards:
                continue
            changes, shard = self._shards[index]
            if self._lookup.fused:
                changes.add(ids + shard.first_row)
            else:
                changes.awaiting.add(ids + shard.first_row)
                changes.awaiting_version = shard.weight._version


class _Unwatched:
    def __call__(self, *_: Any) -> None:
        pass
