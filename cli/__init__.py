"""The tierserve command. No public API."""
