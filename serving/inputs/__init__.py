"""Turns what callers send into checked arrays. Nothing reaches a kernel except through here.

A prediction passes two stages: `forms.py` turns any of the callers' forms into one canonical request, and
`batch.py` checks that request against the model. A write passes `write_schema.py` and then `writes.py`.
"""
