"""Find where in a checkpoint the model's state dict lies."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tierserve.common.errors import ExportError, nearest, shown

Shapes = Mapping[str, tuple[int, ...]]

# What DDP, torch.compile, FSDP, activation checkpointing and DistributedModelParallel add to a path.
WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_dmp_wrapped_module"}
)
LISTED = 8  # names in one message


class _Match(NamedTuple):
    prefix: str
    keys: dict[str, str]  # the model's name -> the checkpoint's


def match_names(
    saved: Shapes, wanted: Shapes, tied: Collection[Sequence[str]], prefix: str | None
) -> dict[str, str]:
    """The checkpoint's key for each wanted name, under the one prefix where names and shapes all match."""
    if not wanted:
        return {}
    if prefix:
        prefix = prefix.removesuffix(".") + "."
    matches = next(filter(None, (_matches(saved, tails, tied, prefix) for tails in _tails(wanted))), [])
    if not matches:
        where = "" if prefix is None else f" under the prefix {shown(prefix)}"
        raise ExportError(
            f"The checkpoint has none of the model's weights{where}. The model has {_listed(list(wanted))}. "
            f"The checkpoint has {_listed([shown(key, 200) for key in saved]) or 'no tensors'}."
        )
    fits = [sum(saved[key] == tuple(wanted[name]) for name, key in m.keys.items()) for m in matches]
    if max(fits) < len(wanted):
        raise _mismatch(matches[fits.index(max(fits))], saved, wanted)
    # "model." and "model.module." are one match where they lead to the same tensors.
    complete = {tuple(m.keys.values()): m for m, fit in zip(matches, fits, strict=True) if fit == len(wanted)}
    if len(complete) > 1:
        raise ExportError(
            f"The checkpoint holds the model's weights {len(complete)} times, under the prefixes "
            f"{_listed([shown(m.prefix) for m in complete.values()])}. Choose one with --prefix (prefix=)."
        )
    return next(iter(complete.values())).keys


def _tails(wanted: Shapes) -> Iterator[dict[str, str]]:
    """The model's names, then the same without each outer module that all of them lie in."""
    tails = {name: name for name in wanted}
    while True:
        yield tails
        heads = {tail.partition(".")[0] for tail in tails.values()}
        tails = {name: tail.partition(".")[2] for name, tail in tails.items()}
        # A bare "weight" would match any layer of that shape.
        if len(heads) > 1 or not any("." in tail for tail in tails.values()):
            return


def _matches(
    saved: Shapes, tails: dict[str, str], tied: Collection[Sequence[str]], only: str | None
) -> list[_Match]:
    """Every prefix under which some name is found."""
    names = defaultdict(list)
    for name, tail in tails.items():
        names[_unwrapped(tail)].append(name)
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in saved:
        for cut in [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]:
            if only in (None, key[:cut]):
                found_names = names.get(_unwrapped(key[cut:]), [])
                for name in found_names:
                    # Where the model itself has both "a.weight" and "a.module.weight", spelling decides.
                    if len(found_names) == 1 or key[cut:] == tails[name]:
                        found[key[:cut]][name].append(key)
    return [_Match(prefix, _choose(prefix, keys, tails, tied)) for prefix, keys in found.items()]


def _choose(
    prefix: str, found: dict[str, list[str]], tails: dict[str, str], tied: Collection[Sequence[str]]
) -> dict[str, str]:
    keys = {}
    for name, candidates in found.items():
        if prefix + tails[name] in candidates:
            keys[name] = prefix + tails[name]
        elif len(candidates) == 1:
            keys[name] = candidates[0]
    for group in tied:
        if key := next((keys[name] for name in group if name in keys), None):
            keys = dict.fromkeys(group, key) | keys
    return {name: keys[name] for name in tails if name in keys}


def _unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(step for step in path if step not in WRAPPERS), last])


def _mismatch(match: _Match, saved: Shapes, wanted: Shapes) -> ExportError:
    unused = saved.keys() - set(match.keys.values())
    problems: list[str] = []
    for name, shape in wanted.items():
        key = match.keys.get(name)
        if key is None:
            alike = (other for other in unused if saved[other] == tuple(shape))
            guess = nearest(match.prefix + name, alike) if len(problems) < LISTED else None
            problems.append(f"{name} is missing" + (f" (is it {shown(guess, 200)}?)" if guess else ""))
        elif saved[key] != tuple(shape):
            problems.append(f"{name} has shape {saved[key]} there and {tuple(shape)} in the model")
    where = f" under {shown(match.prefix)}" if match.prefix else ""
    return ExportError(
        f"The checkpoint{where} does not fit the model: {_listed(problems)}. "
        "Build the model with the settings that it was trained with."
    )


def _listed(items: list[str]) -> str:
    return ", ".join(items[:LISTED]) + (f" and {len(items) - LISTED} more" if len(items) > LISTED else "")
