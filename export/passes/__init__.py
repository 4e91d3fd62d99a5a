"""The export passes. `export/pipeline.py` calls them, and each opens with what it requires and ensures.

In running order they are `quantize` (or `keep_tables`), `batch`, `shard`, `swap`, `split` and `write`.
The other files serve those: `nodes` names the parts of graph nodes, `branches` belongs to split, and
`extract` and `declare` belong to write.
"""
