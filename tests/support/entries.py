"""Entries written by hand, so that parsing can be tested without an export."""

from tierserve.serving.folder.manifest import Entry, Feature


def entry_taking(tensors=(), features=(), ranges=None):
    return Entry(
        tensors=tuple(tensors),
        features=tuple(features),
        ranges=ranges or {},
        outputs=(),
        results=(),
        submodules=(),
        boundary=(),
        unmergeable=None,
        example={},
        captured=None,
    )


def feature(key, parameter="sparse", weighted=False, ids=None):
    return Feature(key, parameter, key, weighted, ids or f"{key}.ids")
