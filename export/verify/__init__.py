"""Check an unpublished entry against a reference: the original model, or the former generation.

`verifier` runs the trials that a reference supplies (`original`, `former`) on the entry (`loaded`).
`compare` says whether two answers are equal. For that, `replay` shows what rounding and ties may change, and
`rankings` compares indices by their scores. `merging` says whether requests may be merged or share inputs.
`padding` and `neighbours` vary the batches for both.
`measure` finds the figures for export's report, none of which is too poor to publish.
"""
