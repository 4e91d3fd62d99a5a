"""Check an unpublished entry against a reference: the original model, or the former generation.

`verifier` runs the trials that a reference supplies (`original`, `former`) on the entry (`loaded`).
`compare` says whether two answers are equal, and `merging` whether requests may be merged or share inputs.
`measure` finds the figures for export's report, none of which can refuse an entry.
"""
