"""Swap: a lookup that has an SSD shard gets the SSD kernel in place of the quantized TBE's.

The two kernels differ only in how a row's bytes are found, so they stay in one table batch and give
the same bits. A graph with no SSD shard is unchanged.
"""

import msgspec

from tierserve.export.capture.graph import ModelGraph, is_tbe, lookups_of


def swap(model: ModelGraph) -> None:
    for node in filter(is_tbe, model.graph.nodes):
        node.meta["lookups"] = tuple(
            msgspec.structs.replace(lookup, kernel="ssd")
            if any(s.device == "ssd" for s in lookup.shards)
            else lookup
            for lookup in lookups_of(node)
        )
