"""A model folder on disk: its manifest, how a generation is published, and its checksums."""
